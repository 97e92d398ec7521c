"""Reading the log files of PyCIL and PILOT. A file holds one run after another."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from ...utils.errors import InputError

_MESSAGE = re.compile(r"\[\S+\.py\] => ([^\r\n]*)")
_SETTING = re.compile(r"(?!CNN:|NME:)(\w+):(?: (.*))?")
_NEEDED = {"model_name", "dataset", "seed", "init_cls", "increment"}
_CURVE = re.compile(r"(CNN|NME) (top[15]) curve: (\[.*\])\s*")
#: NumPy 2 prints its numbers so.
_NUMPY_NUMBER = re.compile(r"np\.\w+\(([^()]*)\)")


@dataclass
class LoggedRun:
    settings: dict[str, Any]
    #: Under the keys of results.json, such as nme_top1.
    curves: dict[str, list[float]] = field(default_factory=dict)
    #: After each task, the head's accuracy on groups of classes, such as "00-09" and "new".
    grouped: dict[int, dict[str, float]] = field(default_factory=dict)
    class_order: list[int] | None = None
    #: Where each task ends, if the learner says so.
    classes_seen: list[int] = field(default_factory=list)
    #: Whether it has the line that follows the last task. Not every version writes one.
    ended: bool = False
    problem: str = ""

    def read(self, message: str) -> None:
        message = _NUMPY_NUMBER.sub(r"\1", message)
        if found := _CURVE.fullmatch(message):
            self._extend(("nme_" if found[1] == "NME" else "") + found[2], _value(found[3]))
        elif message.startswith("CNN: ") and isinstance(groups := _value(message[5:]), dict):
            task = len(self.curves.get("top1", ()))
            self.grouped[task] = groups
        elif found := re.fullmatch(r"Learning on \d+-(\d+)", message):
            self.classes_seen.append(int(found[1]))
        elif re.fullmatch(r"\[[\d, ]+\]", message) and not self.class_order:
            self.class_order = _value(message)
        self.ended |= message.startswith("Forgetting (")

    def _extend(self, key: str, curve: Any) -> None:
        numbers = isinstance(curve, list) and all(type(each) in (int, float) for each in curve)
        earlier = self.curves.get(key, [])
        if not numbers or not curve or not all(0 <= each <= 100 for each in curve):
            self.problem = f"its {key} curve is no list of percentages"
        elif curve[:-1] != earlier:
            self.problem = "its curves do not fit together, as when two runs write to one file"
        else:
            self.curves[key] = [float(each) for each in curve]


def is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return b".py] => model_name: " in file.read(2**20).replace(b"\0", b"")


def read_log(path: Path) -> list[LoggedRun]:
    raw = path.read_bytes()
    # Only ASCII matters here, and the rest is in whatever encoding that machine had.
    messages = _MESSAGE.findall(raw.decode(json.detect_encoding(raw), "replace"))
    runs: list[LoggedRun] = []
    for are_settings, lines in groupby(messages, lambda line: bool(_SETTING.fullmatch(line))):
        if are_settings:
            runs += [LoggedRun(each) for each in _settings(lines) if each.keys() >= _NEEDED]
        for line in lines if runs and not are_settings else ():
            runs[-1].read(line)
    if not runs:
        raise InputError(f"It does not list a run's {', '.join(sorted(_NEEDED))}.")
    return runs


def _settings(lines: Iterator[str]) -> Iterator[dict[str, Any]]:
    """A run that failed at once leaves its settings right before the next one's."""
    settings: dict[str, Any] = {}
    for key, _, text in (line.partition(":") for line in lines):
        if key in settings:
            yield settings
            settings = {}
        settings[key] = text.strip() if key == "prefix" else _value(text.strip())
    yield settings


def _value(text: str) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text
