"""Finding the images in a folder, and saying what else is there."""

import itertools
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from ..errors import InputError
from ..logs import warn_of_input
from .image_files import FORMATS


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


SUFFIXES = frozenset(s for s, kind in Image.registered_extensions().items() if kind in FORMATS)
# Skipping these as stray files would train on part of the user's images.
_UNSUPPORTED = _set(".heic .heif .avif .jxl .jp2 .dcm .dng .cr2 .nef") - SUFFIXES
#: Files that describe images, and so are skipped without a word.
_NOTES = _set(
    ".aae .cache .csv .db .html .ini .ipynb .json .log .md .py .tsv .txt .xlsx .xml .xmp .yaml .yml"
)
#: What operating systems, file servers and tools leave behind, in lower case.
_LEFTOVERS = {"icon\r", "system volume information"} | _set(
    """.@__thumb .appledouble .cache .git .ipynb_checkpoints .picasaoriginals .snapshot .svn
    .thumbnails .thumbs .venv __pycache__ @eadir @recycle @recently-snapshot #recycle #snapshot
    $recycle.bin lost+found"""
)
_LEFTOVER_STARTS = ("._", ".trash", "__macosx")
Skipped = dict[str, list[str]]  # what they are → their paths


def plain_name(name: str) -> str:
    """Return one spelling of accented names: macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name)


def some(names: Iterable[object], limit: int = 5) -> str:
    """List the first names in quotes, and count the rest."""
    # A path on Windows keeps its single backslashes.
    quoted = [repr(str(name)).replace("\\\\", "\\") for name in names]
    rest = len(quoted) - limit
    return ", ".join(quoted[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


@contextmanager
def announced(skipped: Skipped | None = None) -> Iterator[Skipped]:
    """Collect what is skipped, and warn of it at the end, unless a caller is collecting already."""
    collected: Skipped = {} if skipped is None else skipped
    try:
        yield collected
    finally:
        for kind, paths in collected.items() if skipped is None else ():
            warn_of_input(f"Skipping {kind}: {some(dict.fromkeys(paths), 3)}.")


def visible_entries(folder: Path | str, skipped: Skipped | None = None) -> list[os.DirEntry[str]]:
    """List a folder by name, without hidden entries and what systems and editors leave behind."""
    try:
        entries = [entry for entry in os.scandir(folder) if not _is_leftover(entry.name.lower())]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    # By stem first, so that the case or kind of an extension does not change the order.
    entries.sort(key=lambda entry: (os.path.splitext(plain_name(entry.name)), entry.name))
    for entry in entries:
        if skipped is not None and entry.name.startswith(".") and _holds_images(entry.path):
            kind = "images whose name or folder starts with a dot"
            skipped.setdefault(kind, []).append(entry.path)
    return [entry for entry in entries if not entry.name.startswith(".")]


def find_images(
    folder: Path | str, _parents: tuple[str, ...] = (), skipped: Skipped | None = None
) -> list[str]:
    """Return the images in and below `folder`, in a fixed order."""
    real, found = os.path.realpath(folder), []
    if real in _parents:
        raise InputError(f"{folder} is a link to a folder that contains it.")
    with announced(skipped) as skipped:
        for entry in visible_entries(folder, skipped):
            if is_folder(entry):
                found += find_images(entry.path, (*_parents, real), skipped)
            elif (suffix := _suffix(entry.name)) in SUFFIXES:
                found.append(entry.path)
            elif suffix in _UNSUPPORTED:
                raise InputError(f"{entry.path}: {suffix} images cannot be read. Convert them.")
            else:
                skip_file(entry, skipped)
    return found


def is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def skip_file(entry: os.DirEntry[str], skipped: Skipped) -> None:
    """Note a file that is not used, unless it is plainly not meant to be."""
    if entry.is_symlink() and not os.path.exists(entry):
        skipped.setdefault("links that lead nowhere", []).append(entry.path)
    elif _suffix(entry.name) in SUFFIXES | _UNSUPPORTED:
        skipped.setdefault("images outside any class folder", []).append(entry.path)
    elif _suffix(entry.name) not in _NOTES and entry.name.lower() not in ("license", "readme"):
        skipped.setdefault("files whose extension is not an image's", []).append(entry.path)


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _is_leftover(name: str) -> bool:
    return name in _LEFTOVERS or name.startswith(_LEFTOVER_STARTS)


def _holds_images(path: str) -> bool:
    inside = (name for _, _, names in os.walk(path) for name in names)
    return any(_suffix(name) in SUFFIXES for name in itertools.chain([path], inside))
