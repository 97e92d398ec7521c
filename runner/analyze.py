"""Measuring the flatness of trained runs."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..analysis import (
    Objective,
    filter_normalised_direction,
    loss_landscape,
    principal_plane,
    top_eigenpairs,
)
from ..analysis.learners import choose_samples, learner_objective, measure
from ..analysis.options import AnalysisOptions
from ..analysis.plots import Labelled, line_figure, plane_figure, spectrum_figure
from ..analysis.spectrum import Eigenpairs
from ..convs.kernels import use_kernels
from ..optimizers import NoSecondDerivative
from ..utils.config_files import find_config, merge, read_config
from ..utils.errors import InputError
from ..utils.files import Paths, digest, user_path, user_paths, write_json
from ..utils.logs import log
from ..utils.options import parse
from ..utils.own_files import OwnFiles
from ..utils.plotting import picture
from .config.labels import distinguish
from .load import TrainedRun, load
from .store.files import FORMAT_VERSION, load_file
from .training.device.compilation import quickly_built_kernels
from .training.device.setup import configured

#: About how many gradients an analysis costs, for deciding whether to compile.
_TYPICAL_PASSES = 100
_PICTURES = ("spectrum", "landscape", "surface")


def analyze(
    runs: Paths,
    options: Mapping[str, Any] | None = None,
    *,
    output: str | Path | None = None,
    device: str = "auto",
    data_dir: str | Path = "data",
    data_path: str | Path | None = None,
    plugin: Paths = (),
    trust_plugins: bool = False,
    allow_stale: bool = False,
    overwrite: bool = False,
    config: str | Path | None = None,
    **keys: Any,
) -> list[dict[str, Any]]:
    """Measure one run or several, and write analysis.json and plots into each.

    Analysis keys come from the file `config`, the keywords and `options`, each beating the former.
    Returns one entry for each run and task: its `label` and `folder`, and what was measured.
    """
    values = read_config(find_config(config)) if config else {}
    chosen = parse(AnalysisOptions, merge(values | keys, options or {}))
    log.info(
        f"{chosen.loss} loss on {chosen.data} {chosen.split} images, BatchNorm in "
        f"{chosen.batchnorm} mode, parameters: {', '.join(chosen.parameters) or 'all'}"
    )
    task = chosen.task if isinstance(chosen.task, int) else None
    code: dict[str, Any] = {
        "plugin": plugin,
        "trust_plugins": trust_plugins,
        "allow_stale": allow_stale,
    }
    opened = [load(p, task, device=device, data_path=data_path, **code) for p in user_paths(runs)]
    labels = distinguish([run.folder.config_values() for run in opened])
    together: Labelled = []
    for run, label in zip(opened, labels, strict=True):
        # Curvature in TF32 would carry errors of 1e-3.
        with configured(run.device, "fp32", None):
            try:
                entries = _analyse_run(run, chosen, user_path(data_dir))
            except NoSecondDerivative as error:
                raise InputError(f"The loss of {run.folder.path} has no Hessian: {error}") from None
        _write_record(run, chosen, entries)
        for name in _PICTURES:
            (run.folder.path / f"{name}.png").unlink(missing_ok=True)
        folder = {"folder": str(run.folder.path)}
        titled = [(f"{label}, task {entry['task']}", folder | entry) for entry in entries]
        # Beside its analysis.json, a picture is this command's own.
        _draw(titled, OwnFiles(run.folder.path, "analyze", True), "", min(3, len(titled)))
        together += titled
    if len(opened) > 1:
        columns = len(entries) if len(entries) > 1 else min(3, len(opened))
        files = OwnFiles(
            user_path(output or opened[0].folder.path), "analyze", overwrite or not output
        )
        _draw(together, files, "comparison-", columns)
    elif output and user_path(output).resolve() != run.folder.path.resolve():
        files = OwnFiles(user_path(output), "analyze", overwrite)
        files.add("analysis.json", (run.folder.path / "analysis.json").read_bytes())
        _draw(together, files, "", min(3, len(together)))
    return [{"label": label} | entry for label, entry in together]


def _analyse_run(run: TrainedRun, options: AnalysisOptions, data_dir: Path) -> list[dict[str, Any]]:
    scenario, entries = run.scenario(data_dir), []
    if options.task == "all" and len(run.tasks) <= run.task:
        log.warning(
            f"{run.folder.path} has kept the checkpoint of task {', '.join(map(str, run.tasks))} "
            'only. To measure every task, train with "keep_checkpoints": "all".'
        )
    for task in run.tasks if options.task == "all" else [run.task]:
        learner = run.after(task).learner
        if (samples := choose_samples(learner, scenario, options)) is None:
            continue
        objective, names = learner_objective(
            learner, scenario, samples, options, run.config.settings.label_smoothing
        )
        wants_path = options.landscape == "path"
        path = _training_path(run, task, objective, names) if wants_path else None
        input_format = scenario.layout.input_format
        pixels = _TYPICAL_PASSES * len(samples) * input_format.height * input_format.width
        setting = run.config.settings.compile
        with use_kernels(quickly_built_kernels(setting, objective.model, pixels, run.device)):
            found, pairs = measure(objective, options)
            if options.landscape != "none":
                found["landscape"] = _landscape(objective, options, pairs, path)
        entries.append({"task": learner.task.index, **found, "parameter_names": names})
    if not entries:
        raise InputError(f"data: {run.folder.path} has no {options.data} images at that task.")
    return entries


def _training_path(
    run: TrainedRun, task: int, objective: Objective, names: list[str]
) -> torch.Tensor:
    """Return the task's snapshots as offsets from its final weights."""
    files = sorted((run.folder.path / "snapshots").glob(f"task-{task}-step-*.pt"))
    space = objective.space
    if len(files) < 3:
        raise InputError(
            f"landscape: a path needs three snapshots of task {task}. Train with snapshot_every."
        )
    snapshots = (load_file(file, "snapshot")["parameters"] for file in files)
    return (
        torch.stack([space.flatten([weights[name] for name in names]) for weights in snapshots])
        - space.read()
    )


def _landscape(
    objective: Objective,
    options: AnalysisOptions,
    pairs: Eigenpairs | None,
    path: torch.Tensor | None,
) -> dict[str, Any]:
    count, half = 1 if options.landscape == "1d" else 2, options.resolution // 2
    axes = [(np.arange(-half, half + 1) * options.extent / half).tolist()] * count
    found: dict[str, Any] = {}
    if path is not None:
        plane = principal_plane(path)
        directions, found["path"] = list(plane.directions), plane.coordinates
        labels = [f"Component {i} ({share:.0%})" for i, share in enumerate(plane.explained, 1)]
        axes = [_axis_around(column, 2 * half + 1) for column in np.transpose(plane.coordinates)]
    elif options.directions == "eigenvectors":
        if pairs is None or len(pairs.values) < count:
            pairs = top_eigenpairs(objective, count, options.which, options.tolerance, options.seed)
        directions = list(pairs.vectors[:count])
        labels = [f"Eigenvector {i + 1}" for i in range(count)]
    else:
        seeds = range(2 * options.seed, 2 * options.seed + count)
        directions = [filter_normalised_direction(objective, seed) for seed in seeds]
        labels = [f"Random direction {i + 1}" for i in range(count)]
    losses = loss_landscape(objective, directions, axes)
    grid = losses.astype(object)
    grid[~np.isfinite(losses)] = None  # JSON has no infinity.
    return {"labels": labels, "axes": axes, "loss": grid.tolist()} | found


def _axis_around(values: np.ndarray, points: int) -> list[float]:
    """Return an even grid that covers the values with a margin, and has a point at zero."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    margin = 0.2 * (high - low) or 1.0
    step = (high - low + 2 * margin) / (points - 2)
    return ((np.arange(points) + math.floor((low - margin) / step)) * step).tolist()


def _write_record(run: TrainedRun, options: AnalysisOptions, entries: list[dict[str, Any]]) -> None:
    """Write analysis.json, moving one that was made with other options to a name of its own."""
    path, chosen = run.folder.path / "analysis.json", options.model_dump(mode="json")
    try:
        earlier = run.folder.read(path.name)["options"] if path.exists() else chosen
    except (InputError, KeyError):
        earlier = path.read_bytes().hex()
    if earlier != chosen:
        path.replace(path.with_name(f"analysis-{digest(earlier)[:8]}.json"))
    write_json(path, {"format_version": FORMAT_VERSION, "options": chosen, "tasks": entries})
    log.info("Wrote %s", path)


def _draw(measured: Labelled, files: OwnFiles, prefix: str, columns: int) -> None:
    first, figures = measured[0][1], {}
    if first.keys() & {"density", "eigenvalues"}:
        figures["spectrum"] = partial(spectrum_figure, measured)
    if "landscape" in first and len(first["landscape"]["axes"]) == 1:
        figures["landscape"] = partial(line_figure, measured)
    elif "landscape" in first:
        figures["landscape"] = partial(plane_figure, measured, columns, surface=False)
        figures["surface"] = partial(plane_figure, measured, columns, surface=True)
    paths = [files.add(f"{prefix}{name}.png", picture(f)) for name, f in figures.items()]
    files.write(outdated=rf"{prefix}({'|'.join(_PICTURES)})\.png")
    for path in paths:
        log.info("Wrote %s", path)
