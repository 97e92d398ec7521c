"""Figures drawn without pyplot, so that a notebook's own backend and state are left alone."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from .files import write_atomically
from .logs import warn_of_input

#: Widths in inches of one column of a two-column paper, and of its whole page.
COLUMN, PAGE = 3.3, 6.9
#: Okabe and Ito's colours, which colour-blind readers can tell apart, without the faint yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", ":", "-.")
#: Text stays text, publishers get no Type 3 fonts, and the same figure gives the same file.
_FILES: Any = {"svg.fonttype": "none", "svg.hashsalt": "flad", "pdf.fonttype": 42}
_MISSING_LETTER = "Glyph |Matplotlib currently does not support"
_DPI = 200
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def new_figure(
    count: int = 1, height: float = 2.3, columns: int | None = None, **subplot: Any
) -> tuple[Any, list[Any]]:
    """Return `count` panels, row by row: in one column of a paper, or else across its page."""
    from matplotlib.figure import Figure

    columns = columns or (2 if count == 4 else min(3, count))
    rows = math.ceil(count / columns)
    size = COLUMN if columns == 1 else PAGE, height * (rows * 0.85 + 0.15)
    figure = Figure(size, layout="constrained")
    places = figure.add_gridspec(rows, columns)
    return figure, [figure.add_subplot(places[number], **subplot) for number in range(count)]


@contextmanager
def paper_style(changes: Mapping[str, Any] = {}) -> Iterator[None]:
    """Give the figures made here the type sizes of print, whatever a notebook's own style."""
    from matplotlib import style

    sizes = {"font.size": 7, "axes.titlesize": "large", "axes.labelsize": "large"}
    queue = f"cycler(linestyle={DASHES}) * cycler(color={COLOURS})"
    grid = {"axes.grid": True, "grid.alpha": 0.25, "axes.prop_cycle": queue}
    # TeX would run the user's names as code.
    own = {**changes, "text.usetex": False}
    lines = {"lines.linewidth": 1.1, "lines.markersize": 3.5, "axes.linewidth": 0.6}
    frame: Any = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    frame["axes.titley"] = 1  # Otherwise each drawing measures the whole panel to place its title.
    with style.context(["default", sizes | lines | frame | grid | own]), warnings.catch_warnings():
        # `_supply_letters` deals with these.
        warnings.filterwarnings("ignore", _MISSING_LETTER)
        yield


def literal(text: object) -> str:
    """Keep a name from being read as mathematics, hidden from a legend, or breaking an SVG file."""
    visible = "".join(c if c.isprintable() or c in "\n\xa0" else repr(c)[1:-1] for c in str(text))
    escaped = visible.replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def figure_bytes(figure: Any, kind: str = "png", dpi: int = _DPI) -> bytes:
    return figure_files(figure, [kind], dpi)[kind]


def figure_files(
    figure: Any, kinds: Sequence[str], dpi: int, changes: Mapping[str, Any] = {}
) -> dict[str, bytes]:
    """Render a figure as each of png, pdf and svg in `kinds`, under these changes to the style."""
    files = {}
    with paper_style({**changes, **_FILES}):
        _supply_letters(figure)
        if engine := figure.get_layout_engine():  # Once is enough for all formats.
            engine.execute(figure)
            figure.set_layout_engine(None)
        for kind in kinds:
            file, resolution = io.BytesIO(), dpi if kind == "png" else _DPI
            figure.savefig(file, format=kind, dpi=resolution, metadata=_UNDATED.get(kind))
            files[kind] = file.getvalue()
    return files


def _supply_letters(figure: Any) -> None:
    """Take the letters that our font lacks from the installed ones."""
    from matplotlib import font_manager
    from matplotlib.text import Text

    for text in figure.findobj(
        lambda part: isinstance(part, Text) and not part.get_text().isascii()
    ):
        own = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        missing = frozenset(map(ord, text.get_text().replace("\n", ""))) - {*own.get_charmap()}
        text.set_fontfamily([*text.get_fontfamily(), *_fonts_with(missing)])


@cache
def _fonts_with(letters: frozenset[int]) -> list[str]:
    from matplotlib import font_manager

    wanted, names = set(letters), []
    for font in font_manager.fontManager.ttflist:
        # The font of last resort has a box for every letter.
        usable = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if not (wanted and usable and Path(font.fname).exists()):
            continue
        if found := wanted & font_manager.get_font(font.fname).get_charmap().keys():
            wanted -= found
            names.append(font.name)
    if wanted:
        warn_of_input(
            "Some letters of your names are in no installed font, and are boxes in the pictures. "
            "A font such as Noto Sans CJK has them. Tables are not affected."
        )
    return names


def picture(draw: Callable[[], Any]) -> bytes:
    """Return the PNG file of the figure that `draw` makes in the style of print."""
    with paper_style():
        return figure_bytes(draw())


def save_figure(draw: Callable[[], Any], path: Path) -> None:
    write_atomically(path, picture(draw))
