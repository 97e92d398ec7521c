"""The code that a result came from, and whether today's code could give another."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.plugins import loaded_sources, source_hash
from .code import format1, parts
from .code.imports import users_file
from .code.live import Behaviour, patches
from .code.syntax import parsed, syntax_hash
from .code.usage import Usage, ancestry

#: Hashes of each file's bytes, which is what format 1 recorded.
PROJECT_HASHES = {file: source_hash(parts.source(file)) for file in parts.project_files()}
_FILE, _LIVE = "file ", ("class ", "patch ")
_NO_OWN_CODE = ("flad.", "flad_plugin_", "torch.", "pydantic.", "builtins")


@dataclass(frozen=True)
class Stamp:
    """What a run records of its code.

    `code` has the state of each part of the toolbox that it uses, and a hash for each "file" of the
    user's, each "class" that exists only in a process, and each "patch" to the toolbox. `sources`
    says where each such file is, and which names in it the run uses.
    """

    code: dict[str, str]
    sources: dict[str, Any]

    @classmethod
    def of(cls, config: Config, learner: bool = True, rule: bool = True) -> "Stamp":
        """Describe the code that this process would run."""
        usage, live = Usage(config.values(), _plugins(config), learner, rule), {}
        for name, value in _live_code(usage).items():
            behaviour = Behaviour(value)
            usage.add_modules(m for m in behaviour.modules if m.startswith("flad."))
            live[name] = behaviour.hash
        files = cls._of_files(usage)
        states = {part: parts.state(part) for part in sorted(usage.parts)}
        return cls(states | files.code | live, files.sources)

    @classmethod
    def _of_files(cls, usage: Usage) -> "Stamp":
        hashes, sources = {}, {}
        for path, (source, roots) in usage.files.items():
            if (code := parsed(source, roots)) is None or code.statements or code.roots:
                name = f"{_FILE}{path if f'{_FILE}{path.name}' in hashes else path.name}"
                hashes[name] = syntax_hash(source, roots=roots)
                sources[name] = {"path": str(path), "roots": sorted(roots)}
        return cls(hashes, sources)

    @classmethod
    def stored(cls, record: Mapping[str, Any], values: Mapping[str, Any], folder: Path) -> "Stamp":
        """Read a run.json of any format, given the run's config.json and its folder."""
        if record["format_version"] > 1:
            return cls(record["code"], record["sources"])
        copies = {
            Path(plugin): folder / "plugins" / f"{number}-{Path(plugin).name}"
            for number, plugin in enumerate(values["plugins"])
        }
        usage = Usage(values, {p: copy.read_bytes() for p, copy in copies.items() if copy.exists()})
        # Format 1 kept nothing of the modules that a plugin imports.
        usage.files = {path: file for path, file in usage.files.items() if path in copies}
        files = cls._of_files(usage)
        return cls(format1.part_states(record["code"], usage) | files.code, files.sources)

    def changed_on_disk(self) -> list[str]:
        """Name what differs in today's files. Code that is not at hand cannot be compared."""
        changed = [
            part
            for part in _parts(self.code)
            if not parts.is_unchanged(part, self.code[part], False)
        ]
        for name, place in self.sources.items():
            path, roots = Path(place["path"]), frozenset(place["roots"])
            if path.is_file() and syntax_hash(path.read_bytes(), roots=roots) != self.code[name]:
                changed.append(name)
        return changed

    def changed_in(self, current: "Stamp") -> list[str]:
        """Name what differs in the code that this process has loaded."""
        # A part that a later release split off was at its first revision when the run was made.
        recorded = dict.fromkeys(_parts(current.code), "1") | self.code
        changed = [
            part for part in _parts(recorded) if not parts.is_unchanged(part, recorded[part])
        ]
        # The user's files may have been moved or renamed, so they are matched by content.
        for one, other in ((self.code, current.code), (current.code, self.code)):
            own = (name for name in one if name.startswith((_FILE, *_LIVE)))
            changed += [name for name in own if one[name] not in other.values()]
        return list(dict.fromkeys(changed))


def _parts(code: Iterable[str]) -> list[str]:
    return [name for name in code if not name.startswith((_FILE, *_LIVE))]


def is_live(name: str) -> bool:
    """Say whether only a process that has defined this code can compare it."""
    return name.startswith(_LIVE)


def _plugins(config: Config) -> dict[Path, bytes]:
    paths = map(Path, config.machine.plugins)
    return {path: loaded_sources[path] for path in paths if path in loaded_sources}


def _live_code(usage: Usage) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for part in ancestry(usage.chosen):
        module = getattr(part, "__module__", "")
        plugin = module.startswith("flad_plugin_") and users_file(module) not in usage.files
        # A plugin that another config loaded is not among this one's files.
        if not module.startswith(_NO_OWN_CODE) or (plugin and not _loaded_twin(module, usage)):
            label = f"class {getattr(part, '__qualname__', type(part).__name__)}"
            # Two augmentations may both be a Compose, or a lambda.
            shared = not isinstance(part, type) and found.get(label, part) is not part
            found[f"{label} {len(found)}" if shared else label] = part
    for file in (file for part in sorted(usage.parts) for file in parts.files_of(part)):
        name = "flad." + file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if loaded := sys.modules.get(name):
            classes: list[Any] = [
                v for v in vars(loaded).values() if isinstance(v, type) and v.__module__ == name
            ]
            for owner in (loaded, *classes):
                found |= {f"patch {owner.__name__}.{k}": v for k, v in patches(owner).items()}
    return found


def _loaded_twin(module: str, usage: Usage) -> bool:
    """Say whether the plugin behind `module` is a copy of one of the run's files."""
    source = loaded_sources.get(Path(vars(sys.modules[module])["__file__"]))
    return any(source == file.source for file in usage.files.values())


def unchanged_in_format_1(recorded: Mapping[str, str], config: Config) -> bool:
    """Compare a notebook's classes with a record of format 1."""
    classes = ancestry(Usage(config.values(), {}).chosen)
    today = {f"class {getattr(kind, '__qualname__', '')}": kind for kind in classes}
    return all(
        name in today and format1.class_hash(today[name]) == value
        for name, value in recorded.items()
        if name.startswith("class ")
    )


def format_1_fingerprint(config: Config, with_learner: bool, rule: bool) -> dict[str, str] | None:
    """Return what release 0.1 would have recorded, if today's code has the same arithmetic."""
    stamp = Stamp.of(config, with_learner, rule)
    if any(stamp.code[part] != "1" for part in _parts(stamp.code)) or any(map(is_live, stamp.code)):
        return None
    used = stamp.code if with_learner else ()
    return format1.shared_code(used, _plugins(config), bool(config.settings.track_flatness))


def code_fingerprint(config: Config, with_learner: bool = True) -> dict[str, str]:
    """Describe each piece of code that can shape this run's numbers."""
    return Stamp.of(config, with_learner).code


def describe_changes(changed: list[str]) -> list[str]:
    more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
    return [f"the code has changed ({', '.join(changed[:3])}{more})"] if changed else []


def code_changes(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Say which entries of one fingerprint another lacks."""
    return describe_changes(
        [name for name, value in recorded.items() if current.get(name) != value]
    )
