"""The code that a result came from, and whether today's code could give another."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ....utils.files import digest
from ...config import Config
from ...config.plugins import loaded_sources
from .edits import edited_files, file_hash, module_words, used_files
from .live import LiveCodeHash
from .patches import patches
from .revisions import chosen, names_in_use, revision
from .syntax import parsed, syntax_hash
from .users_files import UsersFiles, users_file

_NO_OWN_CODE = ("flad.", "flad_plugin_", "torch.", "pydantic.", "builtins")
_PATCHED = ", as assigned in Python"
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
    def of(cls, config: Config, learner: bool = True, rule: bool = True) -> "CodeVersion":
        """Describe the code that this process would run, or would with any learner or no rule."""
        values, paths = config.values(), map(Path, config.machine.plugins)
        parts = chosen(values, learner, rule)
        files = UsersFiles({p: loaded_sources[p] for p in paths if p in loaded_sources}, parts)
        live = {name: LiveCodeHash(part) for name, part in _live_code(parts, files).items()}
        words = [
            *(module_words(f.source) for f in files.values()),
            *(b.words for b in live.values()),
        ]
        names, (hashes, places) = names_in_use(values, parts), files.described()
        live |= _patched(used_files(names, set().union(*words), loaded=True), files)
        return cls(
            {name: revision(name) for name in names},
            edited_files(names, set().union(*words), loaded=True),
            hashes | {name: behaviour.hash for name, behaviour in live.items()},
            places,
        )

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
    return name.endswith(_PATCHED)


def _patched(used: Iterable[str], files: UsersFiles) -> dict[str, LiveCodeHash]:
    """Describe what was assigned to the methods' code. A plugin's is part of its file."""
    codes = [code for file in files.values() if (code := parsed(file.source))]
    methods = [file for file in sorted(used) if file.startswith(("models/", "optimizers/"))]
    return {
        f"class {name}{_PATCHED}": LiveCodeHash(value)
        for name, value in patches(methods).items()
        if not any(set(name.split(".")) <= code.words for code in codes)
    }


def _live_code(parts: Mapping[str, list[Any]], files: UsersFiles) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for part in (part for family in parts.values() for part in family):
        module = getattr(part, "__module__", "")
        if not module.startswith(_NO_OWN_CODE) or _is_another_configs_plugin(module, files):
            label = f"class {getattr(part, '__qualname__', type(part).__name__)}"
            # Two augmentations may both be a Compose, or a lambda.
            shared = not isinstance(part, type) and found.get(label, part) is not part
            found[f"{label} {len(found)}" if shared else label] = part
    return found


def _is_another_configs_plugin(module: str, files: UsersFiles) -> bool:
    if not module.startswith("flad_plugin_") or users_file(module) in files:
        return False
    source = loaded_sources.get(Path(vars(sys.modules[module])["__file__"]))
    return all(source != file.source for file in files.values())


def describe_changes(changed: list[str]) -> list[str]:
    more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
    return [f"the code has changed ({', '.join(changed[:3])}{more})"] if changed else []
