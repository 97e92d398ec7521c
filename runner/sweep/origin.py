"""Making a job's process run the code that launched the sweep."""

from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import FladError
from ...utils.files import PROJECT_ROOT
from ..config import Config
from ..store.fingerprints import Stamp


@dataclass(frozen=True)
class Origin:
    """Where a process has the toolbox from, and what it has replaced in it since."""

    root: Path
    patches: frozenset[str]

    @classmethod
    def of(cls, config: Config) -> "Origin":
        patches = (name for name in Stamp.of(config).code if name.startswith("patch "))
        return cls(PROJECT_ROOT, frozenset(patches))

    def require(self, config: Config) -> None:
        """Refuse to run other code in this process."""
        if self.root != PROJECT_ROOT:
            raise FladError(
                f"The sweep was started from {self.root}, but this job found the toolbox in "
                f"{PROJECT_ROOT}. The job needs the sweep's PYTHONPATH."
            )
        if self.patches and (missing := self.patches - Origin.of(config).patches):
            raise FladError(
                f"This job's process lacks the {', '.join(sorted(missing))}. Make that change in "
                'a file listed under "plugins", which every job loads.'
            )
