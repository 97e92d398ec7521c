"""Figures drawn without pyplot, so that a notebook's own backend and state are left alone."""

import io
from pathlib import Path
from typing import Any

from .files import write_atomically


def new_figure(rows: int = 1, columns: int = 1, **subplot: Any) -> tuple[Any, list[Any]]:
    """Return a figure and its panels, row by row."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6.4, 4.8 * columns), 3.9 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, subplot_kw=subplot).flat)
    for panel in panels:
        panel.grid(alpha=0.25)
    return figure, panels


def literal(text: object) -> str:
    """Keep a name from being read as mathematics, or hidden from a legend."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def png_bytes(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def save_figure(figure: Any, path: Path) -> None:
    write_atomically(path, png_bytes(figure))
