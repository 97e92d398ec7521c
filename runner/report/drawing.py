"""Styles, titles, legends and labels at the size of print."""

import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...utils.plotting import COLOURS, DASHES, literal, paper_style
from .groups import Group
from .statistics import partition

_MOST_LINES = 8
_MARKERS = "os^Dv<P>"


class Drawing(NamedTuple):
    """A figure that is not drawn until `draw` is called."""

    caption: str
    make: Callable[[], Any]
    #: Matplotlib's settings, where the user has changed them.
    settings: Mapping[str, Any] = {}

    def draw(self) -> Any:
        with paper_style(self.settings):
            return self.make()


def by_column(groups: list[Group]) -> dict[str, list[Group]]:
    return partition((group for group in groups if group.finished), lambda g: g.place.column)


def full_name(group: Group, groups: list[Group], marked: bool = True) -> str:
    several = len({other.place.block for other in groups}) > 1
    name = ", ".join(filter(None, [group.place.block * several, group.place.name]))
    name += " (upper bound)" if group.upper_bound else ""
    return group.marked(name) if marked else name


def by_block(groups: list[Group]) -> dict[str, list[Group]]:
    return partition(groups, lambda group: group.place.block)


def set_title(panel: Any, title: str, members: list[Group], shown: bool = True) -> None:
    """Where panels share a legend, each also says which of its own rows are dead or stale."""
    figure = panel.figure
    room = (figure.get_figwidth() / panel.get_gridspec().ncols - 0.55) * figure.dpi
    for letters in range(90, 6, -4):
        if panel.set_title(wrapped(title, letters) * shown).get_window_extent().width <= room:
            break
    marks = "\n".join(wrapped(g.marked(g.place.name)) for g in members if g.marks)
    panel.text(0.02, 0.02, marks, transform=panel.transAxes, fontsize="small", in_layout=False)


def heading(groups: list[Group]) -> str:
    """Title a panel of all these groups by their benchmark, and their block if they share one."""
    place = groups[0].place
    return ": ".join(
        filter(None, [place.column, place.block if len(by_block(groups)) == 1 else ""])
    )


def stand_apart(groups: list[Group]) -> bool:
    """Say whether there are too many methods for one panel, so that each block gets its own."""
    several = len(by_block(groups)) > 1 and len({group.place.name for group in groups}) > 1
    return several and len(groups) > _MOST_LINES


def style(number: int, dashes: int | None = None) -> dict[str, Any]:
    """Tell lines apart by colour and by marker, so that they also differ in grey."""
    from matplotlib import rcParams

    colours = [*dict.fromkeys(rcParams["axes.prop_cycle"].by_key().get("color", COLOURS))]
    turn = number // len(colours) if dashes is None else dashes
    colour, marker = colours[number % len(colours)], _MARKERS[number % len(_MARKERS)]
    return {"color": colour, "marker": marker, "ls": DASHES[turn % len(DASHES)]}


def row_style(group: Group, number: int | None = None, dashes: int | None = None) -> dict[str, Any]:
    from matplotlib import rcParams

    look = style(group.place.number if number is None else number, dashes)
    if group.upper_bound and not all(peer.upper_bound for peer in group.place.peers):
        look |= {"color": "0.45", "ls": "--", "marker": "_"}
    if group.place.stressed:
        look |= {"lw": 1.8 * rcParams["lines.linewidth"], "zorder": 3}
    return look | ({"color": group.place.colour} if group.place.colour else {})


def wrapped(text: str, width: int = 44) -> str:
    """Break a long name into lines, though not inside a short remark in brackets."""
    joined = re.sub(r"[(\[][^()\[\]]{1,20}[)\]]", lambda found: found[0].replace(" ", "\xa0"), text)
    return literal(textwrap.fill(joined, width, break_on_hyphens=False).replace("\xa0", " "))


def add_legend(figure: Any) -> None:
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
    for columns in range(min(7, len(entries)), 0, -1):
        legend = figure.legend(
            entries.values(), entries, loc="outside lower center", ncols=columns, columnspacing=1
        )
        box = legend.get_window_extent()
        if box.width / figure.dpi < width - 0.1 or columns == 1:
            figure.set_figheight(height + box.height / figure.dpi)
            return
        legend.remove()


def label_points(panel: Any, points: Sequence[tuple[float, float]], texts: Sequence[str]) -> None:
    """Write each text at the nearest free place, with a line to its point if that is far."""
    figure = panel.figure
    figure.draw_without_rendering()
    figure.set_layout_engine(None)
    scale = 72 / figure.dpi
    spots, frame = panel.transData.transform(points) * scale, panel.bbox.extents * scale
    taken = [np.array([*(spot - 3), *(spot + 3)]) for spot in spots]
    angles = np.linspace(0, math.tau, 24, endpoint=False)
    ways = np.tile(np.stack([np.cos(angles), np.sin(angles)], 1), (20, 1))
    reach = np.repeat(np.arange(1, 21) * 4.5, len(angles))
    crowding = [np.exp(-np.hypot(*(spots - spot).T) / 15).sum() for spot in spots]
    for index in np.argsort(crowding)[::-1]:
        note = panel.annotate(texts[index], points[index], (0, 0), textcoords="offset points")
        note.set(fontsize=0.93 * note.get_fontsize(), ha="center", va="center")
        note.set(bbox={"color": "white", "alpha": 0.7, "pad": 0, "lw": 0})
        half = note.get_window_extent().size * scale / 2 + (1, 0.3)
        anchors = spots[index] + ways * reach[:, None]
        centres = anchors + np.clip(2 * ways, -1, 1) * half
        boxes = np.hstack([centres - half, centres + half])
        lines = spots[index] + np.linspace(0.3, 1, 8)[:, None, None] * (anchors - spots[index])
        others = np.array(taken[:index] + taken[index + 1 :]).reshape(-1, 4)[:, None]
        shared = np.minimum(boxes, others)[..., 2:] - np.maximum(boxes, others)[..., :2]
        crossed = ((lines > others[:, None, :, :2]) & (lines < others[:, None, :, 2:])).all(-1)
        outside = (boxes[:, :2] < frame[:2]).any(1) | (boxes[:, 2:] > frame[2:]).any(1)
        price = 200 * (shared > 0).all(-1).sum(0) + 25 * crossed.any(1).sum(0) + 1000 * outside
        best = np.argmin(price + reach + 2 * abs(ways[:, 1]) - 0.5 * ways[:, 0])
        note.set_position(centres[best] - spots[index])
        taken.append(boxes[best])
        if reach[best] > 5:
            taken += [np.array([*(step - 0.5), *(step + 0.5)]) for step in lines[::2, best]]
        line = {"arrowstyle": "-", "lw": 0.4, "color": "0.35", "shrinkA": 0, "shrinkB": 1.5}
        offset = anchors[best] - spots[index]
        panel.annotate("", points[index], offset, textcoords="offset points", arrowprops=line)
