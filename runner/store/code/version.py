"""The code that a result came from, and whether today's code could give another."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ....utils.files import digest
from .edits import edited_files, file_hash, module_words
from .revisions import revision
from .syntax import syntax_hash

PATCHED = ", as assigned in Python"
#: Begins the hash of code that an earlier format described in a way that today's cannot compare.
UNKNOWN = "unknown"


@dataclass(frozen=True)
class CodeVersion:
    """What a run records of its code."""

    #: By registered name.
    revisions: dict[str, int]
    #: The hash of each of the toolbox's files that was edited or added.
    edited: dict[str, str]
    #: The hash of each "file" of the user's, and each "class" that exists only in a process.
    code: dict[str, str]
    #: Where each such file is, and which names in it the run uses.
    sources: dict[str, Any]

    @classmethod
    def stored(cls, record: Mapping[str, Any]) -> "CodeVersion":
        return cls(*(record[field.name] for field in fields(cls)))

    def changed_on_disk(self) -> list[str]:
        """Name what differs in today's files. Code that is not at hand cannot be compared."""
        changed, words = [], set[str]()
        for name, place in self.sources.items():
            if (path := Path(place["path"])).is_file():
                words |= module_words(text := path.read_bytes())
                if syntax_hash(text, roots=frozenset(place["roots"])) != self.code[name]:
                    changed.append(name)
        edited = edited_files(self.revisions, words, loaded=False)
        return self._changed_in_toolbox(self.revisions, edited, loaded=False) + changed

    def fingerprint(self) -> str:
        """Name the code. Runs of one config may be averaged only if they agree in this."""
        edited = edited_files(self.revisions, (), loaded=False)
        outdated = self._changed_in_toolbox(self.revisions, edited, loaded=False)
        raised = {name: number for name, number in self.revisions.items() if number > 1}
        return digest([[raised, self.edited] if outdated else None, sorted(self.code.values())])

    def incomparable(self) -> set[str]:
        """Name the code that may or may not have changed."""
        hashes = self.edited | self.code
        return {name for name, known in hashes.items() if known.startswith(UNKNOWN)}

    def changed_in(self, current: "CodeVersion") -> list[str]:
        """Name what differs in the code that this process has loaded."""
        changed = self._changed_in_toolbox(current.revisions, current.edited, loaded=True)
        # The user's files may have been moved or renamed, so they are matched by content.
        for one, other in ((self.code, current.code), (current.code, self.code)):
            changed += [name for name in one if one[name] not in other.values()]
        return list(dict.fromkeys(changed))

    def _changed_in_toolbox(
        self, names: Mapping[str, int], edited: Mapping[str, str], loaded: bool
    ) -> list[str]:
        """An edit that has since been shipped is still that edit."""
        raised = [name for name in names if self.revisions.get(name, 1) != revision(name)]
        files = {**self.edited, **edited}
        return raised + [file for file in files if file_hash(file, loaded) != self.edited.get(file)]


def is_live(name: str) -> bool:
    """Say whether only a process that has defined this code can compare it."""
    return name.startswith("class ")


def is_patch(name: str) -> bool:
    return name.endswith(PATCHED)


def describe_changes(changed: list[str]) -> list[str]:
    more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
    return [f"the code has changed ({', '.join(changed[:3])}{more})"] if changed else []
