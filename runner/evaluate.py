"""Testing a trained run, on its own test images or on any labelled folder."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.figures import confusion_counts, draw_confusion
from ..utils.data.image_files import ImageFiles
from ..utils.data.listing import some
from ..utils.data.samples import Samples, Source
from ..utils.data.sets.layouts import list_classes, list_splits
from ..utils.data.sets.lists import listed_splits
from ..utils.data.task_samples import union
from ..utils.errors import FladError, InputError
from ..utils.files import Paths, digest, user_path, write_json
from ..utils.logs import log
from ..utils.plotting import PAGE, literal, new_figure, save_figure
from .load import CLASSIFIERS, TrainedRun, check_classifier, load
from .store.memory import image_hashes
from .training import evaluation
from .training.extension import training_hashes

_ROUNDING = (
    " A GPU may round differently each time, which can change one answer in a thousand. "
    "The gap is within that."
)


def evaluate(
    run: str | Path,
    *,
    on: str | Path | None = None,
    classifier: str = "head",
    task: int | None = None,
    device: str = "auto",
    data_dir: str | Path = "data",
    data_path: str | Path | None = None,
    plugin: Paths = (),
    trust_plugins: bool = False,
    allow_stale: bool = False,
) -> dict[str, Any]:
    """Test a run on its own test images, or `on` a folder of class folders.

    Returns the `task`, its figures `now` and as `stored`, and whether they are `reproduced`; on a
    folder the last two are None, `unknown` names the classes left out, and `trained_on` counts the
    images that were left out because the run trained on them. For the chosen classifier
    it also returns the `classes`, worst first, and the path of the `confusion` picture.
    """
    if on is not None and data_path is not None:
        raise InputError("--on scores other images and --data-path the run's own. Give one.")
    trained = load(
        run,
        task,
        device=device,
        data_path=data_path,
        plugin=plugin,
        trust_plugins=trust_plugins,
        allow_stale=allow_stale,
    )
    learner, task, names = trained.learner, trained.task, trained.class_names
    check_classifier(classifier, learner)
    trained_on = trained.folder.read("run.json")["environments"][-1]["hardware"]
    stem = f"confusion-task-{task}" + ("" if classifier == "head" else f"-{classifier}")
    found: dict[str, Any] = {"task": task, "stored": None, "reproduced": None, "unknown": []}
    with trained.arithmetic(trained_on["threads"] if on is None else None):
        if on is None:
            tests = trained.scenario(data_dir).test[: task + 1]
            samples = union(tests)
            scores = evaluation.class_scores(learner, samples)
            found["now"] = evaluation.evaluate(learner, tests, scores)
            found |= _compare(trained, task, found["now"], trained_on, len(samples))
        else:
            files, found["unknown"] = _labelled_files(trained, user_path(on))
            unseen = _not_trained_on(trained, files, user_path(data_dir))
            found["trained_on"] = len(files) - len(unseen)
            samples = _as_samples(trained, unseen)
            scores = evaluation.class_scores(learner, samples)
            found["now"] = evaluation.figures(scores, samples.labels.to(trained.device))
            stem += f"-on-{_short_name(user_path(on))}"
    predicted = scores[CLASSIFIERS[classifier]].argmax(1).cpu()
    counts = confusion_counts(samples.labels.numpy(), predicted.numpy(), len(names))
    boundaries = [earlier.total for earlier in trained.layout.tasks[:task]]
    found |= {"classes": _worst_first(counts, names), "confusion": None}
    path = trained.folder.path / f"{stem}.png"
    try:
        save_figure(partial(_confusion_figure, counts, names, boundaries), path)
        write_json(path.with_suffix(".json"), {"class_names": names, "counts": counts.tolist()})
    except FladError as error:
        log.warning("The confusion matrix is not saved. %s", error)
        return found
    return found | {"confusion": path}


def _compare(
    run: TrainedRun, task: int, now: dict[str, Any], hardware: dict[str, Any], images: int
) -> dict[str, Any]:
    checkpoints = run.folder.checkpoints()
    stored = checkpoints.load(checkpoints.task_path(task))[1].tasks[task]
    if all(v == stored.get(key, v) for key, v in now.items() if isinstance(v, float)):
        return {"stored": stored, "reproduced": True}
    gap = max(abs(now[key] - stored[key]) for key in ("top1", "nme_top1") if key in now)
    flipped, on_gpu = round(gap * images / 100), "cuda" in (hardware["device"], run.device.type)
    rounding = on_gpu and flipped <= max(1, images // 1000)
    said = f"These differ from the stored figures, which came from {hardware['name']}."
    log.warning(said + (_ROUNDING if rounding else ""))
    return {"stored": stored, "reproduced": rounding}


def _labelled_files(run: TrainedRun, folder: Path) -> tuple[dict[str, int], list[str]]:
    """Return a folder's images of the known classes, and the names of its other classes."""
    if splits := list_splits(folder) or listed_splits(folder):
        log.info("%s is split into training and test images. Using the test images.", folder)
    classes = splits["test"] if splits else list_classes(folder)
    labels = {name: label for label, name in enumerate(run.class_names)}
    unknown = [name for name in classes if name not in labels]
    if len(unknown) == len(classes):
        raise InputError(
            f"The model knows none of the classes in {folder}: {some(unknown, 20)}. "
            f"Name the folders after its classes: {some(labels, 20)}."
        )
    if unknown:
        left_out = sum(len(classes[name]) for name in unknown)
        log.warning(
            f"Leaving out {left_out} image(s) of classes that the model does not know: "
            f"{some(unknown, 20)}."
        )
    known = {file: labels[name] for name in classes if name in labels for file in classes[name]}
    return known, unknown


def _not_trained_on(run: TrainedRun, files: dict[str, int], data_dir: Path) -> dict[str, int]:
    if (trained_on := training_hashes(run.config, run.folder, data_dir)) is None:
        log.warning(
            "The run's training images are not at hand, so this cannot check that none of them "
            "is scored. Pass the --data-dir that it was trained with."
        )
        return files
    unseen = {}
    for file, label in files.items():
        # A run knows an image by its file if it streams, and otherwise by its pixels.
        as_file = ImageFiles([file], run.layout.input_format)
        forms = as_file, as_file.decode([0])
        if trained_on.isdisjoint(image_hashes(form, np.arange(1))[0] for form in forms):
            unseen[file] = label
    if not unseen:
        raise InputError(f"The run has trained on all {len(files):,} of these images.")
    if count := len(files) - len(unseen):
        log.warning(f"Leaving out {count:,} of {len(files):,} images: the run trained on them.")
    return unseen


def _as_samples(run: TrainedRun, files: dict[str, int]) -> Samples:
    images, labels = ImageFiles(list(files), run.input_format), np.array(list(files.values()))
    return Source(images, labels, run.transform, run.device).select(np.arange(len(files)))


def _short_name(folder: Path) -> str:
    """Name a folder within a file name. Many folders are called "test", so a hash follows."""
    place = folder.resolve()
    return "-".join([*re.findall(r"\w+", place.name[:40]), digest(str(place))[:6]])


def _worst_first(counts: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
    """Describe each class that has images, with the class that most of its errors go to."""
    errors = counts - np.diag(counts.diagonal())
    classes = [
        {
            "class": name,
            "accuracy": round(100 * int(row[label]) / int(row.sum()), 2),
            "images": int(row.sum()),
            "mistaken_for": names[wrong.argmax()] if wrong.any() else None,
        }
        for label, (name, row, wrong) in enumerate(zip(names, counts, errors, strict=True))
        if row.any()
    ]
    return sorted(classes, key=lambda entry: entry["accuracy"])


def _confusion_figure(counts: np.ndarray, names: list[str], boundaries: list[int]) -> Any:
    figure, (panel,) = new_figure()
    figure.set_size_inches(PAGE, 6)
    image = draw_confusion(panel, counts, boundaries)
    if len(names) <= 40:
        # A folder name that is not UTF-8 holds characters that no font can be asked for.
        labels = [literal(name[:24].encode(errors="replace").decode()) for name in names]
        panel.set_xticks(range(len(names)), labels, rotation=90)
        panel.set_yticks(range(len(names)), labels)
    panel.set(xlabel="Predicted class", ylabel="True class", title="Confusion, in order of arrival")
    figure.colorbar(image, label="% of the true class")
    return figure
