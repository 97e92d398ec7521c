"""Rows of plain values as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from .escaping import inert


def spreadsheet(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        rounded = round(value, 4) if isinstance(value, float) else value
        return inert(value) if isinstance(value, str) else rounded

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [rows[0].keys(), *(map(cell, row.values()) for row in rows)] if rows else []
    )
    return text.getvalue()
