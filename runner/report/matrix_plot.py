"""Heat maps of the accuracy on each task after each task."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...utils.plotting import new_figure
from . import drawing
from .drawing import Drawing, full_name, wrapped
from .groups import Group

#: More tasks than this leave no room for a number in each cell.
_MOST_NUMBERED = 6


def mean_matrix(group: Group) -> np.ndarray:
    """Return the mean over the runs, with NaN where a task was not tested."""
    tasks = group.runs[0].tasks
    padded = [
        [[*row, *[None] * (tasks - len(row))] for row in results["accuracy_matrix"]]
        for results in group.finished.values()
    ]
    return np.array(padded, float).mean(0)


def matrix_drawings(groups: list[Group]) -> Iterator[Drawing]:
    for column, members in drawing.by_column(groups).items():
        if not members[0].tuning and members[0].runs[0].tasks > 1:
            yield Drawing(f"{column}: accuracy matrix", partial(_heat_maps, members))


def _heat_maps(groups: list[Group]) -> Any:
    columns = min(len(groups), 3 if len(groups) in (5, 6, 9) else 4)
    figure, panels = new_figure(len(groups), {1: 2.7, 2: 2.9, 3: 2.4, 4: 2.1}[columns], columns)
    for panel, group in zip(panels, groups, strict=True):
        image = panel.imshow(matrix := mean_matrix(group), cmap="Blues", vmin=0, vmax=100)
        ticks = range(0, len(matrix), -(-len(matrix) // _MOST_NUMBERED))
        first = panel.get_subplotspec().is_first_col()
        panel.set(
            xticks=ticks, yticks=ticks, xlabel="Tested task", ylabel="After task" if first else ""
        )
        panel.grid(False)
        drawing.set_title(panel, full_name(group, groups), [])
        for (after, tested), accuracy in np.ndenumerate(matrix):
            if len(matrix) <= _MOST_NUMBERED and not np.isnan(accuracy):
                look = {"ha": "center", "va": "center", "color": "w" if accuracy > 55 else "k"}
                panel.text(tested, after, f"{accuracy:.0f}", fontsize="small", **look)
    figure.colorbar(image, ax=panels, label="Top-1 accuracy (%)", shrink=0.8)
    if groups[0].place.options.titles:
        figure.suptitle(wrapped(drawing.heading(groups), 40 if columns == 1 else 90))
    return figure
