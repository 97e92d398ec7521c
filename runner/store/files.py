"""Versioned files of JSON, and of tensors with plain data."""

import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

from ...utils.errors import InputError
from ...utils.files import write_atomically

FORMAT_VERSION = 3


class DamagedFileError(InputError):
    """A file is cut short or corrupt, as opposed to being somebody else's."""


class UnreadableFileError(InputError):
    """The system would not hand a file over, which says nothing about its content."""


def read_whole(path: Path) -> bytes:
    """Read before parsing: parsers report a failing disk as a damaged file."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except OSError as error:
        raise UnreadableFileError(
            f"Cannot read {path}: {error.strerror}. It is left as it is; put that right and run "
            "the same command again."
        ) from None


def read_stored_json(path: Path, remedy: str) -> dict[str, Any]:
    text = read_whole(path)
    try:
        content = json.loads(text)
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise DamagedFileError(f"{path} is cut short or damaged. {remedy}")
    return content


def require_readable_version(content: dict[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by flad-cil.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade flad-cil to open it."
        )


def save_file(path: Path, kind: str, content: dict[str, Any]) -> None:
    import torch

    buffer = io.BytesIO()
    torch.save({"format": f"flad-{kind}", "format_version": FORMAT_VERSION} | content, buffer)
    write_atomically(path, buffer.getbuffer())


def _verified(path: Path, kind: str) -> io.BytesIO:
    stored = read_whole(path)
    try:
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:
            if archive.testzip() is not None:  # torch.load checks no checksums.
                raise zipfile.BadZipFile("wrong checksum")
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise DamagedFileError(f"{path} is damaged, or is no flad-cil {kind} ({error}).") from None
    return io.BytesIO(stored)


def is_damaged(path: Path) -> bool:
    """Say whether a file of tensors exists and is not whole."""
    try:
        if path.exists():
            _verified(path, "file")
    except DamagedFileError:
        return True
    return False


def load_file(path: Path, kind: str) -> dict[str, Any]:
    """Read a file onto the CPU, without running any code in it."""
    import torch

    try:
        content = torch.load(_verified(path, kind), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        content = None
    if not isinstance(content, dict) or content.get("format") != f"flad-{kind}":
        raise InputError(f"{path} is not a flad-cil {kind}.")
    require_readable_version(content, path)
    return content
