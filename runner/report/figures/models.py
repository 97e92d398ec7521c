"""Confusion matrices and t-SNE, from the runs' last checkpoints."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....analysis.figures import confusion_counts, draw_confusion
from ....models.core.network import infer, unit_rows
from ....utils.errors import InputError, sentences
from ....utils.logs import log
from ....utils.plotting import literal
from ...load import TrainedRun
from ...store.runs import Run
from ..pivot import Entry, Pivot
from . import drawing
from .drawing import Drawing, full_name, marks_note

#: A t-SNE shows at most this many classes, and images of each.
_CLASSES, _IMAGES = 10, 100


class _Outputs(NamedTuple):
    """What a run's last network makes of its test images."""

    labels: np.ndarray
    predicted: np.ndarray
    features: np.ndarray
    class_names: list[str]
    #: The number of classes after each task but the last.
    boundaries: list[int]


def model_drawings(
    pivot: Pivot, opener: Callable[[Path], TrainedRun], data_dir: Path
) -> Iterator[Drawing]:
    at_hand = pivot.where(_with_folders)
    if not at_hand:
        raise InputError(
            "confusion and tsne need the folders of finished runs. Records hold no weights."
        )
    for benchmark, whole in pivot.by_benchmark().items():
        if not (part := whole.where(_with_folders)):
            continue
        runs, seeds = _runs_of_one_seed(part)
        outputs = {entry: _outputs(opener(run.path), data_dir) for entry, run in runs.items()}
        absent = ", ".join(full_name(entry, whole) for entry in whole if entry not in runs)
        note = sentences(
            seeds, absent and f"The weights of {absent} are not at hand.", marks_note(part)
        )
        if pivot.options.confusion:
            order = (
                "Classes are numbered in the order of their arrival, with lines between the tasks."
            )
            yield Drawing(
                f"{benchmark}: confusion", partial(_confusions, part, outputs), f"{order} {note}"
            )
        if pivot.options.tsne:
            method = (
                f"t-SNE of the unit-length features of up to {_IMAGES} test images of up to "
                f"{_CLASSES} classes, which are spread evenly over the order of arrival. "
                "Triangles are classes of the last task."
            )
            yield Drawing(
                f"{benchmark}: t-SNE", partial(_embeddings, part, outputs), f"{method} {note}"
            )


def _with_folders(entry: Entry) -> dict[Any, Run]:
    return {run.repeat: run for run in entry.group.runs if run.results and not run.source}


def _runs_of_one_seed(pivot: Pivot) -> tuple[dict[Entry, Run], str]:
    """Take the first seed that all have, so that their classes come in one order."""
    runs = {entry: _with_folders(entry) for entry in pivot}
    if not (common := set.intersection(*map(set, runs.values()))):
        raise InputError(
            f"confusion and tsne need a seed that all rows of {pivot.entries[0].benchmark} have. "
            "Choose fewer rows with --only."
        )
    seed = min(common)
    return {
        entry: own[seed] for entry, own in runs.items()
    }, f"After the last task, with seed {seed[0]}."


def _outputs(run: TrainedRun, data_dir: Path) -> _Outputs:
    log.info("Testing %s", run.folder.path)
    with run.arithmetic():
        samples = run.samples("test", data_dir)
        logits, features = infer(run.network, samples)
    return _Outputs(
        samples.labels.cpu().numpy(),
        logits.argmax(1).cpu().numpy(),
        unit_rows(features.float()).cpu().numpy(),
        run.class_names,
        [task.total for task in run.layout.tasks[:-1] if task.total < len(run.class_names)],
    )


def _confusions(pivot: Pivot, outputs: dict[Entry, _Outputs]) -> Any:
    figure, panels = drawing.square_panels(pivot)
    for panel, own in zip(panels, outputs.values(), strict=True):
        counts = confusion_counts(own.labels, own.predicted, classes := len(own.class_names))
        image = draw_confusion(panel, counts, own.boundaries)
        drawing.count_from_one(panel, classes, 5)
        first = panel.get_subplotspec().is_first_col()
        panel.set(xlabel="Predicted class", ylabel="True class" if first else "")
    figure.colorbar(image, ax=panels, label="Share of the true class (%)", shrink=0.8)
    return figure


def _embeddings(pivot: Pivot, outputs: dict[Entry, _Outputs]) -> Any:
    from matplotlib import colormaps
    from sklearn.manifold import TSNE

    figure, panels = drawing.square_panels(pivot)
    for panel, own in zip(panels, outputs.values(), strict=True):
        count = len(own.class_names)
        shown = np.linspace(0, count - 1, min(count, _CLASSES)).round().astype(int)
        rows = np.concatenate([np.flatnonzero(own.labels == label)[:_IMAGES] for label in shown])
        tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", random_state=0)
        places = tsne.fit_transform(own.features[rows])
        for label, colour in zip(shown, colormaps["tab10"](range(_CLASSES)), strict=False):
            newest = bool(own.boundaries) and label >= own.boundaries[-1]
            look = {
                "color": colour,
                "marker": "^" if newest else "o",
                "ms": 1.8,
                "mew": 0,
                "ls": "",
            }
            panel.plot(
                *places[own.labels[rows] == label].T,
                label=literal(own.class_names[label][:24]),
                **look,
            )
        panel.set(xticks=[], yticks=[], box_aspect=1)
        panel.spines[:].set_visible(True)
    drawing.add_legend(figure, markerscale=2.5)
    return figure
