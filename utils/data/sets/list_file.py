"""Reading one list of images: which of its columns is the path, and which the label."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ...errors import InputError, letters
from ...files import read_text
from ...logs import warn_of_input
from ...spreadsheet import DELIMITERS, Lines, read_lines
from ..listing import SUFFIXES, some

_IMAGE = rf".+?(?:{'|'.join(map(re.escape, SUFFIXES))})"
_SPACED = re.compile(rf'"?({_IMAGE})"?(?:\s+"?(.*?)"?)?', re.IGNORECASE)
#: The names of the column of labels, in order of preference.
_LABELS = ("label", "labels", "class", "classname", "category", "target", "classid", "y")


def listed_images(path: Path, homes: list[Path]) -> Iterator[tuple[Path, str]]:
    """Yield each image, from the first of `homes` that has it, and its label if it has one."""

    def located(name: str) -> Path | None:
        # A list from a Mac may spell accents in another way than the files' names do.
        spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        places = (home / each.replace("\\", "/") for each in spellings for home in homes)
        return next(filter(os.path.isfile, places), None) if _is_image(name) else None

    header, rows = _table(path, located)
    paths = [column for column, cell in enumerate(rows[0][1]) if _is_image(cell)]
    if len(paths) > 1:
        raise InputError(f"{path}, line {rows[0][0]}: it names several images. Keep one column.")
    label = _label_column(path, header, rows, *paths)
    for number, cells in rows:
        name = _cell(cells, *paths)
        if not _is_image(name):
            raise InputError(f"{path}, line {number}: expected an image's path, and its label.")
        if not (image := located(name)):
            raise InputError(f"{path}, line {number}: there is no image {name!r} in {path.parent}.")
        yield image, re.sub(r"^(-?\d+)[.,]0+$", r"\1", _cell(cells, label))


def _is_image(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in SUFFIXES


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _table(path: Path, located: Callable[[str], Path | None]) -> tuple[list[str], Lines]:
    """Return the line above the first image, and the lines from there on.

    A name may hold any delimiter. The right one is that under which the first image exists.
    """
    tables, readings = [*_spaced_tables(path)], []
    for delimiter in DELIMITERS:
        with suppress(InputError):  # Quotes fit one delimiter only.
            tables.append(read_lines(path, delimiter))
    for lines in tables:
        first = next((n for n, (_, cells) in enumerate(lines) if any(map(_is_image, cells))), -1)
        if first >= 0:
            readings.append((lines[first - 1][1] if first else [], lines[first:]))
    if not readings:
        raise InputError(f"{path} lists no image.")

    def fit(reading: tuple[list[str], Lines]) -> tuple[bool, int]:
        cells = reading[1][0][1]
        return any(map(located, cells)), sum(map(bool, cells))

    # Of readings that fit alike, a delimiter's beats those by spaces.
    return max(reversed(readings), key=fit)


def _spaced_tables(path: Path) -> Iterator[Lines]:
    """Paths and labels may have spaces too, so there is more than one way to part them."""
    numbered = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    lines = [(number, text) for number, text in numbered if text.strip(" \t,;")]
    yield [(number, text.split(maxsplit=1)) for number, text in lines]
    words = [(number, text.split()) for number, text in lines]
    if len({len(cells) for _, cells in words}) == 1:
        has_header = {*map(letters, words[0][1])} & {*_LABELS}
        if has_header or all(cell.isdigit() for _, cells in words[1:] for cell in cells[1:]):
            yield words
    found = ((number, text, _SPACED.fullmatch(text)) for number, text in lines)
    yield [(n, [*match.groups("")] if match else [text]) for n, text, match in found]


def _label_column(path: Path, header: list[str], rows: Lines, images: int) -> int | None:
    filled = {column for _, cells in rows for column, cell in enumerate(cells) if cell} - {images}
    titles = {letters(title): column for column, title in enumerate(header) if column != images}
    if header[1:] and (named := [titles[name] for name in _LABELS if name in titles]):
        return named[0]
    if _cell(header, images) and sum(map(bool, header)) > 1:
        filled -= {column for column in filled if not _cell(header, column)}  # pandas' index
    if len(filled) > 1:
        first = some(_cell(rows[0][1], column) for column in sorted(filled))
        raise InputError(
            f"{path}, line {rows[0][0]}: any of {first} could be the label. Give the list a first "
            "line that calls the right column label."
        )
    column = min(filled, default=None)
    if title := _cell(header, images) and _cell(header, column):
        warn_of_input(f"{path} has no column called label, so {title!r} gives the classes.")
    return column
