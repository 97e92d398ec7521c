"""Our accuracy after each task, beside the published ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...utils.plotting import COLOURS, new_figure
from ..published.figures import Published
from ..report.figures.drawing import Drawing, style, wrapped
from ..report.statistics import partition
from .tables import title_of
from .verdicts import Comparison

_MOST_PANELS = 9


def curve_drawings(comparisons: list[Comparison]) -> list[Drawing]:
    """Draw a panel for each setting with a published curve, and if there is room, with an Acc."""
    alike = (each for each in comparisons if not each.match.departures)
    known = (each for each in alike if each.published.curve or each.published.acc is not None)
    panels = list(partition(known, title_of).items())
    if len(panels) > _MOST_PANELS:
        panels = [panel for panel in panels if any(each.published.curve for each in panel[1])]
    parts = [panels[start : start + _MOST_PANELS] for start in range(0, len(panels), _MOST_PANELS)]
    return [Drawing("Accuracy beside published curves", partial(_figure, part)) for part in parts]


def _figure(settings: list[tuple[str, list[Comparison]]]) -> Any:
    figure, panels = new_figure(len(settings), 2.6)
    for panel, (title, found) in zip(panels, settings, strict=True):
        first = found[0]
        for number, row in enumerate(each.published for each in found):
            _draw_source(panel, first.classes, row, style(number, dashes=1))
        ours = "Ours" if first.finished else "Ours, unfinished"
        done = first.classes[: len(first.curve)]
        panel.plot(done, first.curve, "o-", color=COLOURS[-1], label=ours)
        panel.set(xlabel="Classes", ylabel="Top-1 accuracy (%)")
        panel.set_title(wrapped(title, 44 if len(settings) < 3 else 30))
        # Without a frame, a source's marker in the legend looks like a measured point.
        panel.legend(fontsize=6, loc="upper right", frameon=True, facecolor="none")
    return figure


def _draw_source(panel: Any, classes: Sequence[int], row: Published, look: dict[str, str]) -> None:
    """Draw a curve in a band, or else the last accuracy with a bar. Both show the spread."""
    spread, look = row.spread("acc"), look | {"label": wrapped(row.source, 18), "mfc": "none"}
    if not row.curve:
        panel.errorbar(classes[-1], row.acc, spread, capsize=2, **look | {"ls": ""})
        return
    classes, curve = classes[: len(row.curve)], np.array(row.curve[: len(classes)])
    panel.plot(classes, curve, **look)
    band = curve - spread, curve + spread
    panel.fill_between(classes, *band, color=look["color"], alpha=0.12, lw=0)
