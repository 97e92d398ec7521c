"""Failures that the user can act on. The command line prints them without a traceback."""

import contextlib
import difflib
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

_OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc|size calculation overflowed"
)


class FladError(Exception):
    """A run or command could not go on."""

    exit_code = 1


class InputError(FladError, ValueError):
    """A config, argument, plugin or data set is wrong. Nothing was trained."""

    exit_code = 2


class UnknownKeyError(InputError):
    """A config has keys, given with dots, that none of its parts reads."""

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = list(keys)


class StaleRunError(FladError):
    """A run folder was made by other code or from other data."""

    exit_code = 3


def explained(error: BaseException) -> FladError | None:
    """Put into words a library's failure that too large a setting causes, or else return None."""
    # torch raises a plain RuntimeError for most of these.
    text = str(error).partition("\n")[0] if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        size = re.search(r"allocate ([\d.]+ (?:bytes|[KMGTPE]iB))", str(error))
        return FladError(
            f"Out of memory{f' when asking for {size[1]}' if size else ''}. Lower batch_size or "
            "image_size, raise accumulate, choose a smaller network, or run fewer jobs at a time. "
            "On a GPU, setting cuda_graph to false saves some memory too."
        )
    if isinstance(error, OverflowError) or "without overflow" in text:
        return FladError(
            "A number grew too large to compute with. Lower the learning rates, their decay "
            "factors, or the weights in the loss."
        )
    return None


def first_line(error: BaseException) -> str:
    """Return a library's reason for an error, to end a sentence with."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def sentences(*parts: str) -> str:
    """Join the parts of a message that are not empty."""
    return " ".join(filter(None, parts))


def letters(name: str) -> str:
    """Return a name without its case and punctuation. "DER++" becomes "derpp"."""
    return re.sub(r"[-_\s]", "", name.lower()).replace("++", "pp")


def suggestion(wrong: object, valid: Iterable[str]) -> str:
    """Return "Did you mean ...?" if `wrong` is a slip for a valid name, or else nothing."""
    near = nearest(wrong, valid)
    return f"Did you mean {near!r}?" if near else ""


def nearest(wrong: object, valid: Iterable[str]) -> str | None:
    """Return the valid name that `wrong` misspells, if there is one."""
    typed, names = letters(str(wrong)), {letters(name): name for name in valid}
    close = difflib.get_close_matches(typed, names, n=5, cutoff=0.5)
    return next((names[name] for name in close if _is_slip(typed, name)), None)


def _is_slip(typed: str, name: str) -> bool:
    if sorted(typed) == sorted(name) and sum(a != b for a, b in zip(typed, name, strict=True)) <= 2:
        return True
    # Another number names another thing (resnet50, resnet20), unless a key was pressed twice.
    numbers = [re.sub(r"(\d)\1+", r"\1", re.sub(r"\D", "", word)) for word in (typed, name)]
    if numbers[0] != numbers[1]:
        return False
    steps = difflib.SequenceMatcher(None, typed, name).get_opcodes()
    edits = sum(max(b - a, d - c) for kind, a, b, c, d in steps if kind != "equal")
    # In a short word, so does another first letter (emnist, mnist).
    return edits <= 2 if len(name) >= 8 else edits == 1 and typed[:1] == name[:1]


def located(error: BaseException) -> str:
    """Describe an exception, with the last line of a method's code that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not _is_machinery(Path(frame.filename))]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def _is_machinery(file: Path) -> bool:
    """Say whether a file is Python's, torch's or the training loop's, and so no method's."""
    toolbox = Path(__file__).parent.parent
    folders = [toolbox / "runner", toolbox / "optimizers", toolbox / "models" / "core"]
    if "torch" in sys.modules:
        folders += map(Path, sys.modules["torch"].__path__)
    return file == Path(contextlib.__file__) or any(map(file.is_relative_to, folders))


def plural(number: int, noun: str) -> str:
    """Write "1 run" or "2 runs"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def duration(seconds: float) -> str:
    """Write an estimated time in its two largest units, such as "2 d 4 h"."""
    for large, small, size, ratio in (("d", "h", 3600, 24), ("h", "min", 60, 60)):
        whole, rest = divmod(round(seconds / size), ratio)
        if whole:
            return f"{whole} {large} {rest} {small}"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"
