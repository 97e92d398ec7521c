"""Styles, titles and legends at the size of print."""

import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ....utils.plotting import COLOURS, DASHES, literal, new_figure, paper_style
from ..pivot import Entry, Pivot

_MOST_LINES = 8
_MARKERS = "os^Dv<P>"
_COMPACT = {"columnspacing": 0.9, "handlelength": 1.6, "handletextpad": 0.4, "labelspacing": 0.25}


class Drawing(NamedTuple):
    """A figure that is not drawn until `draw` is called."""

    caption: str
    make: Callable[[], Any]
    #: What the caption must go on to say.
    note: str = ""
    #: Matplotlib's settings, where the user has changed them.
    settings: Mapping[str, Any] = {}

    def draw(self) -> Any:
        with paper_style(self.settings):
            return self.make()


def full_name(entry: Entry, pivot: Pivot) -> str:
    """Name an entry by its row, and by its block if there are several."""
    block = entry.block if len(pivot.by_block()) > 1 else ""
    name = ", ".join(filter(None, [block, entry.name]))
    return f"{name} (upper bound)" if entry.group.upper_bound else name


def marks_note(pivot: Pivot) -> str:
    """Say which of a figure's rows are dead, stale or incomplete."""
    several, notes = len(pivot.by_benchmark()) > 1, []
    for entry in pivot.finished():
        if marks := "; ".join(filter(None, [entry.group.gaps, *entry.group.marks])):
            where = f" on {entry.benchmark}" if several else ""
            notes.append(f"{full_name(entry, pivot)}{where}: {marks}.")
    return " ".join(notes)


def set_title(panel: Any, title: str, shown: bool = True) -> None:
    """Break the title into as few lines as fit above the panel."""
    figure = panel.figure
    room = (figure.get_figwidth() / panel.get_gridspec().ncols - 0.55) * figure.dpi
    for letters in range(90, 6, -4) if shown else ():
        if panel.set_title(wrapped(title, letters)).get_window_extent().width <= room:
            break


def set_figure_title(figure: Any, title: str, shown: bool = True) -> None:
    if shown and title:
        figure.suptitle(wrapped(title, round(13 * figure.get_figwidth())))


def heading(pivot: Pivot) -> str:
    """Title a panel of all these entries by their benchmark, and their block if they share one."""
    first = pivot.entries[0]
    block = first.block if len(pivot.by_block()) == 1 else ""
    return ": ".join(filter(None, [first.benchmark, block]))


def stand_apart(pivot: Pivot) -> bool:
    """Say whether there are too many methods for one panel, so that each block gets its own."""
    several = len(pivot.by_block()) > 1 and len({entry.name for entry in pivot}) > 1
    return several and len(pivot) > _MOST_LINES


def square_panels(pivot: Pivot) -> tuple[Any, list[Any]]:
    """Return a titled figure with a titled panel for each entry."""
    columns = min(len(pivot), 3 if len(pivot) in (5, 6, 9) else 4)
    figure, panels = new_figure(len(pivot), {1: 2.7, 2: 2.9, 3: 2.4, 4: 2.1}[columns], columns)
    set_figure_title(figure, heading(pivot), pivot.options.titles)
    for panel, entry in zip(panels, pivot, strict=True):
        set_title(panel, full_name(entry, pivot))
    return figure, panels


def count_from_one(panel: Any, size: int, most_ticks: int) -> None:
    """Number the rows and columns of a square image."""
    step = math.ceil(size / most_ticks)
    numbers = range(step, size + 1, step)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_ticks([number - 1 for number in numbers], [*map(str, numbers)])


def share_range(panels: Sequence[Any]) -> None:
    """Give the panels one vertical range, so that heights compare between them."""
    lows, highs = zip(*(panel.get_ylim() for panel in panels), strict=True)
    for panel in panels:
        panel.set_ylim(min(lows), max(highs))


def style(number: int, dashes: int | None = None) -> dict[str, Any]:
    """Tell lines apart by colour and by marker, so that they also differ in grey."""
    from matplotlib import rcParams

    colours = [*dict.fromkeys(rcParams["axes.prop_cycle"].by_key().get("color", COLOURS))]
    turn = number // len(colours) if dashes is None else dashes
    colour, marker = colours[number % len(colours)], _MARKERS[number % len(_MARKERS)]
    return {"color": colour, "marker": marker, "ls": DASHES[turn % len(DASHES)]}


def row_style(
    pivot: Pivot, entry: Entry, number: int | None = None, dashes: int | None = None
) -> dict[str, Any]:
    from matplotlib import rcParams

    look = style(pivot.numbers[entry.name] if number is None else number, dashes)
    if entry.group.upper_bound and not all(e.group.upper_bound for e in pivot.compared_with(entry)):
        look |= {"color": "0.45", "ls": "--", "marker": "_"}
    if entry.stressed:
        look |= {"lw": 1.8 * rcParams["lines.linewidth"], "zorder": 3}
    return look | ({"color": entry.colour} if entry.colour else {})


def wrapped(text: str, width: int = 44) -> str:
    """Break a long name into lines, though not inside a short remark in brackets."""
    joined = re.sub(r"[(\[][^()\[\]]{1,20}[)\]]", lambda found: found[0].replace(" ", "\xa0"), text)
    return literal(textwrap.fill(joined, width, break_on_hyphens=False).replace("\xa0", " "))


def add_legend(figure: Any, markerscale: float = 1) -> None:
    """Put one legend below all panels. The figure grows by its height, and by that of titles."""
    lines = max(panel.get_title().count("\n") for panel in figure.axes)
    lines = lines * figure.axes[0].get_gridspec().nrows + 1.5 * len(figure.texts)
    line = 1.25 * figure.axes[0].title.get_fontsize() / 72
    figure.set_figheight(figure.get_figheight() + lines * line * figure.get_constrained_layout())
    pairs = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in figure.axes)
    entries = {label: handle for own in pairs for handle, label in own}
    if not entries:
        return
    width, height = figure.get_size_inches()
    for rows in range(1, len(entries) + 1):
        columns = math.ceil(len(entries) / rows)
        # Matplotlib fills a legend column by column, and readers go along its rows.
        labels = [label for column in range(columns) for label in list(entries)[column::columns]]
        handles = [entries[label] for label in labels]
        legend = figure.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=columns,
            borderpad=0,
            markerscale=markerscale,
            **_COMPACT,
        )
        box = legend.get_window_extent()
        if box.width / figure.dpi < width - 0.1 or columns == 1:
            figure.set_figheight(height + box.height / figure.dpi)
            return
        legend.remove()
