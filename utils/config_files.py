"""Reading JSON and YAML configs, `extends`, and KEY=VALUE overrides."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from .errors import InputError, nearest, sentences
from .files import PROJECT_ROOT, user_path

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted with YAML aliases expanded
SUFFIXES = (".json", ".yaml", ".yml")
Values = dict[str, Any]
_PASTED = {
    "```": "Remove the lines with ```.",
    "\xa0": "There is a non-breaking space here: type an ordinary one.",
    "[“”‘’]": 'There are curly quotes here: type straight ones (").',
    "(?m)^ *\t": "Indent with spaces, not tabs.",
}


def find_config(name: str | Path, beside: Path | None = None) -> Path:
    """Look for a config beside another, then in the working folder, then among the bundled."""
    path = user_path(name)
    for folder in (*([beside] if beside else []), Path(), PROJECT_ROOT):
        if (folder / path).exists():
            return folder / path
    known = [p for folder in (PROJECT_ROOT / "exps", path.parent) for p in folder.glob("*.*")]
    stems = {p.stem: p for p in known if p.suffix in SUFFIXES}
    near = nearest(path.stem, stems)
    hint = f"Did you mean {str(stems[near])!r}?" if near else ""
    raise InputError(sentences(f"The config file {path} does not exist.", hint))


def read_config(path: Path) -> Values:
    """Return a file's keys laid over those of the files that it `extends`."""
    return reduce(merge, read_chain(path), {})


def read_chain(path: Path, _children: tuple[Path, ...] = ()) -> list[Values]:
    """Return the keys of each file that this one `extends`, furthest first, and then its own."""
    if path.resolve() in _children:
        raise InputError(f"extends: cycle {' -> '.join(p.name for p in (*_children, path))}.")
    if len(_children) >= MAX_DEPTH:
        raise InputError(f"extends: more than {MAX_DEPTH} files deep at {path}.")
    values = _parse_file(path)
    values.pop("$schema", None)
    parent = values.pop("extends", None)
    values = anchor_paths(values, path.parent)
    if parent is None:
        return [values]
    if not isinstance(parent, str):
        raise InputError(f"{path}: extends must be the path of one config file.")
    return [*read_chain(find_config(parent, path.parent), (*_children, path.resolve())), values]


def anchor_paths(values: Values, folder: Path) -> Values:
    """Read relative paths from the config's own folder, where they exist there."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, dict):
            return anchor_paths(value, folder)
        if isinstance(value, str) and (folder / user_path(value)).exists():
            return str((folder / user_path(value)).resolve())
        return value

    keys = ("plugins", "data_path", "extends", "base")
    if isinstance(weights := values.get("pretrained"), str) and anchor(weights) != weights:
        # Not resolved: the hub's cache links to files without the suffix that tells their format.
        values = values | {"pretrained": str((folder / user_path(weights)).absolute())}
    return values | {key: anchor(values[key]) for key in keys if key in values}


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Values:
    """Lay `changes` over `base`. Objects merge key by key, and "a.b" reaches inside "a"."""
    merged = dict(base)
    for key, value in changes.items():
        key, dot, rest = key.partition(".")
        if dot:
            value = {rest: value}
        if isinstance(value, Mapping):
            old = merged.get(key)
            value = merge(old if isinstance(old, Mapping) else {}, value)
        merged[key] = value
    return merged


def parse_assignments(assignments: Iterable[str]) -> list[tuple[str, Any]]:
    """Read KEY=VALUE pairs. A value is JSON, a YAML list or object, or else text."""
    pairs = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip() or key.count(".") > MAX_DEPTH:
            raise InputError(f"Expected KEY=VALUE, not {assignment!r}.")
        pairs.append((key.strip(), parse_value(text)))
    return pairs


def parse_value(text: str) -> Any:
    plain = {"true": True, "false": False, "null": None, "none": None}
    if text.lower() in plain:
        return plain[text.lower()]
    structured = text.startswith(("[", "{", '"')) or (_FLOAT.match(text) and "_" not in text)
    return _guarded(_parse_yaml, text, text) if structured else text


def _parse_file(path: Path) -> Values:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than a config may be (1 MiB).")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if not text.strip():
        raise InputError(f"{path} is empty. It must hold one object of keys and values.")
    parser = _parse_yaml if path.suffix.lower() in SUFFIXES[1:] else _parse_json
    values = _guarded(parser, text, path)
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold one object of keys and values.")
    return values


def _guarded(parser: Callable[[str], Any], text: str, origin: object) -> Any:
    try:
        return parser(text)
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MAX_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, column = (mark.line, mark.column) if mark else (0, 0)
        # YAML often stumbles one line after the mistake.
        near = "\n".join(text.splitlines()[max(0, line - 1) : line + 1])
        problem = sentences(f"{error.problem} (column {column + 1}).", _pasted(near))
        raise InputError(f"{origin}: line {line + 1}: {problem}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{origin}: {' '.join(str(error).split())}") from None


def _pasted(text: str) -> str:
    """Name what text picks up on its way from a web page or a word processor."""
    return next((advice for mark, advice in _PASTED.items() if re.search(mark, text)), "")


def _check_size(root: Any, children: Callable[[Any], Iterable[Any]]) -> None:
    level, total = [root], 0
    for _ in range(MAX_DEPTH):
        deeper: list[Any] = []
        for item in level:
            deeper += children(item)
            if total + len(deeper) > MAX_VALUES:
                raise ValueError(f"more than {MAX_VALUES:,} values, with aliases expanded.")
        level, total = deeper, total + len(deeper)
    if level:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep.")


def _unique(pairs: Iterable[tuple[Any, Any]]) -> Values:
    values: Values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} appears twice.")
        values[key] = value
    return values


def _parse_json(text: str) -> Any:
    try:
        values = json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        before, after = text[: error.pos].rstrip(), text[error.pos :]
        line, problem = error.lineno, f"{error.msg} (column {error.colno})."
        if after.startswith(("//", "/*", "#")):
            problem = "JSON has no comments. Remove it, or use a YAML file."
        elif "trailing comma" in error.msg or (before[-1:] == "," and after[:1] in ("}", "]")):
            line, problem = before.count("\n") + 1, "JSON allows no trailing comma."
        elif "escape" in error.msg:
            problem = "write a backslash in JSON twice, or use / in paths."
        elif after.startswith(("'", "True", "False", "None")):
            problem = 'JSON is not Python: write "text", true, false and null.'
        else:
            problem = sentences(problem, _pasted(after[:3].lstrip("\t")))
        raise ValueError(f"line {line}: {problem}") from None
    _check_size(values, lambda v: v.values() if type(v) is dict else v if type(v) is list else ())
    return values


class _Loader(yaml.SafeLoader):
    """Reads numbers as they are written.

    To PyYAML's YAML 1.1, 010 is 8, 4:00:00 is 14400, 2026-01-31 is a date and 5e-4 is text.
    """

    yaml_implicit_resolvers = {
        first: [(tag, form) for tag, form in known if tag.endswith(("bool", "null", "merge"))]
        for first, known in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_integer(self, node: Any) -> int:
        text = node.value.replace("_", "")
        return int(text, 10 if text.lstrip("+-").isdigit() else 0)


_INTEGER = re.compile(r"[-+]?([0-9][0-9_]*|0x[0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+)$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|\.(?i:inf|nan))$"
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", _INTEGER, "-+0123456789")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, "-+.0123456789")
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def _yaml_children(node: Any) -> list[Any]:
    if isinstance(node, yaml.MappingNode):
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def _parse_yaml(text: str) -> Any:
    loader = _Loader(text)
    root = loader.get_single_node()
    _check_size(root, _yaml_children)
    return None if root is None else loader.construct_document(root)
