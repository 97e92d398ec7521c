"""Rows of plain values as CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from .escaping import inert


@lru_cache(maxsize=4096)
def text_cell(text: str) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow([inert(text)])
    return buffer.getvalue().removesuffix("\r\n") if text else ""


def number_cell(value: float | None) -> str:
    return "" if value is None else str(round(value, 4) if isinstance(value, float) else value)


def line(values: Iterable[Any]) -> str:
    return ",".join(text_cell(v) if isinstance(v, str) else number_cell(v) for v in values)


def spreadsheet(rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [*map(line, rows[:1]), *(line(row.values()) for row in rows)]
    return "".join(f"{text}\n" for text in lines)
