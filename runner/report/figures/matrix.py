"""Heat maps of the accuracy on each task after each task."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..groups import Group
from ..pivot import Entry, Pivot
from . import drawing
from .drawing import Drawing, marks_note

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


def matrix_drawings(pivot: Pivot) -> Iterator[Drawing]:
    for benchmark, part in pivot.where(_has_matrices).by_benchmark().items():
        if not pivot.tuning and part.groups[0].runs[0].tasks > 1:
            yield Drawing(
                f"{benchmark}: accuracy matrix", partial(_heat_maps, part), marks_note(part)
            )


def _has_matrices(entry: Entry) -> bool:
    return all("accuracy_matrix" in results for results in entry.group.finished.values())


def _heat_maps(pivot: Pivot) -> Any:
    figure, panels = drawing.square_panels(pivot)
    for panel, entry in zip(panels, pivot, strict=True):
        image = panel.imshow(matrix := mean_matrix(entry.group), cmap="Blues", vmin=0, vmax=100)
        drawing.count_from_one(panel, len(matrix), _MOST_NUMBERED)
        first = panel.get_subplotspec().is_first_col()
        panel.set(xlabel="Tested task", ylabel="After task" if first else "")
        panel.grid(False)
        for (after, tested), accuracy in np.ndenumerate(matrix):
            if len(matrix) <= _MOST_NUMBERED and not np.isnan(accuracy):
                look = {"ha": "center", "va": "center", "color": "w" if accuracy > 55 else "k"}
                panel.text(tested, after, f"{accuracy:.0f}", fontsize="small", **look)
    figure.colorbar(image, ax=panels, label="Top-1 accuracy (%)", shrink=0.8)
    return figure
