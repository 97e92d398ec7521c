"""Paths as users type them, and writes that leave either the old file or the whole new one."""

import hashlib
import json
import os
import re
import shlex
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .errors import FladError, InputError

PROJECT_ROOT = Path(__file__).resolve().parent.parent
WINDOWS = os.name == "nt"
_SECONDS_FOR_READERS = 10
#: An absolute path up to its last name: a whole text that is one, or else a word in a text.
_FOLDERS = re.compile(r"^(~|[A-Za-z]:)?[/\\].*[/\\]|(?<![^\s(='\"])(~|[A-Za-z]:)?[/\\]\S*[/\\]")
Paths = str | Path | Iterable[str | Path]


def user_path(text: str | Path) -> Path:
    """Expand ~ and read backslashes as separators."""
    if any(ord(character) < 32 for character in str(text)):
        raise InputError(
            f"The path {str(text)!r} holds a control character. In JSON, \\t and \\n are escapes: "
            "use / in paths."
        )
    return Path(os.path.expanduser(str(text).replace("\\", "/")))


def user_paths(paths: Paths) -> list[Path]:
    """Read one path or several."""
    return [user_path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]


def own_or_bundled(paths: Paths) -> list[Path]:
    """Read paths. One under exps/ that does not exist here means the file in the package."""

    def located(path: Path) -> Path:
        shipped = path.parts[:1] == ("exps",) and (PROJECT_ROOT / path).exists()
        return PROJECT_ROOT / path if shipped and not path.exists() else path

    return [located(path) for path in user_paths(paths)]


def without_paths(value: Any) -> Any:
    """Cut each absolute path in JSON data down to its last name."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    """Replace `path` in one step, once the content is safely on disk."""
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        when_closed(partial.replace, path)
    except OSError as error:
        raise FladError(
            f"Could not write {path}: {_reason(path, error)}. Earlier files are intact; "
            "put that right and run the same command again."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def _reason(path: Path, error: OSError) -> str:
    """Windows words these two causes as if they were others."""
    if WINDOWS and isinstance(error, PermissionError):
        return f"{error.strerror}, or another program has it open"
    if WINDOWS and isinstance(error, FileNotFoundError) and len(str(path.absolute())) > 240:
        return "Windows limits a path to 260 characters, so choose a shorter --output"
    return str(error.strerror)


def when_closed(change: Callable[..., object], *arguments: Any, **options: Any) -> None:
    """Replace or delete a file. Windows refuses that while `status` or a virus scanner reads it."""
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            change(*arguments, **options)
            return
        except PermissionError:
            if not WINDOWS or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def as_json(content: Any) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, as_json(content))


def read_text(path: Path) -> str:
    """Read a user's file in UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def shell_word(path: Path) -> str:
    """Quote a path for a command that the user is to type. cmd.exe knows double quotes only."""
    if not WINDOWS:
        return shlex.quote(str(path))
    return str(path) if re.fullmatch(r"[\w.:\\/-]+", str(path)) else f'"{path}"'


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"Cannot read {path}: it does not hold a JSON object.")
    return content


_sorted_json = json.JSONEncoder(sort_keys=True).encode


def digest(content: Any) -> str:
    """Return a short hash of JSON data, whatever the order of its keys."""
    return hashlib.sha256(_sorted_json(content).encode()).hexdigest()[:16]
