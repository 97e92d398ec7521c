"""Testing a trained run again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..models import infer
from ..utils.data.scenario import union
from ..utils.files import user_path, write_json
from ..utils.logs import log
from ..utils.plotting import literal, new_figure, save_figure
from .trained import named_device, open_run
from .training import evaluation
from .training.devices import configured


def evaluate(
    run: str | Path,
    *,
    task: int | None = None,
    device: str = "auto",
    data_dir: str | Path = "data",
    data_path: str | Path | None = None,
    plugins: Sequence[str] = (),
    trust_plugins: bool = False,
) -> dict[str, Any]:
    """Test a run on its own test images, and draw its confusion matrix.

    Returns the `task`, its figures `now` and as `stored`, whether they are `reproduced`, and the
    path of the `confusion` picture.
    """
    trained, place = open_run(run, plugins, trust_plugins, data_path), named_device(device)
    learner, checkpoints = trained.learner(task, place), trained.folder.checkpoints()
    task = learner.task.index
    trained_on = trained.folder.read("run.json")["environments"][-1]["hardware"]
    stored = checkpoints.load(checkpoints.task_path(task))[1].tasks[task]
    with configured(place, trained.config.settings.precision, trained_on["threads"]):
        tests = trained.scenario(user_path(data_dir), place).test[: task + 1]
        found = evaluation.evaluate(learner, tests)
        predicted = infer(learner.network, union(tests))[0].argmax(1).cpu()
    names = trained.layout.class_names[: learner.task.total]
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (union(tests).labels.numpy(), predicted.numpy()), 1)
    path = trained.folder.path / f"confusion-task-{task}.png"
    boundaries = [earlier.total for earlier in trained.layout.tasks[:task]]
    save_figure(_confusion_figure(counts, names, boundaries), path)
    write_json(path.with_suffix(".json"), {"class_names": names, "counts": counts.tolist()})
    same = all(v == stored.get(key, v) for key, v in found.items() if isinstance(v, float))
    if not same:
        log.warning("These differ from the stored figures, which came from %s.", trained_on["name"])
    return {"task": task, "now": found, "stored": stored, "reproduced": same, "confusion": path}


def _confusion_figure(counts: np.ndarray, names: list[str], boundaries: list[int]) -> Any:
    figure, (panel,) = new_figure()
    figure.set_size_inches(7.5, 6.5)
    image = panel.imshow(
        100 * counts / counts.sum(1, keepdims=True), cmap="Blues", vmin=0, vmax=100
    )
    panel.grid(False)
    for boundary in boundaries:
        for line in (panel.axhline, panel.axvline):
            line(boundary - 0.5, color="grey", lw=0.6)
    if len(names) <= 40:
        labels = [literal(name[:24]) for name in names]
        panel.set_xticks(range(len(names)), labels, rotation=90)
        panel.set_yticks(range(len(names)), labels)
    panel.set(xlabel="Predicted class", ylabel="True class", title="Confusion, in order of arrival")
    figure.colorbar(image, label="% of the true class")
    return figure
