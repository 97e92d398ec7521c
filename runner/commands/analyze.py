"""`analyze`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...analysis import (
    Objective,
    filter_normalised_direction,
    loss_landscape,
    principal_plane,
    top_eigenpairs,
)
from ...analysis.learners import choose_samples, learner_objective, measure
from ...analysis.options import AnalysisOptions
from ...analysis.plots import Labelled, line_figure, plane_figure, spectrum_figure
from ...analysis.spectrum import Eigenpairs
from ...convs.kernels import CPU_KERNELS, NATIVE, use_kernels
from ...utils.config_files import find_config, merge, parse_assignments, parse_value, read_config
from ...utils.errors import InputError
from ...utils.files import digest, user_path, write_json
from ...utils.options import parse
from ...utils.plotting import save_figure
from ..checkpoints import FORMAT_VERSION, load_file
from ..compilation import should_compile
from ..devices import configured
from ..logs import log
from ..report.labels import distinguish
from ..trained import TrainedRun
from . import arguments as shared
from .arguments import Arguments, print_table

_FLAGS = (
    "task",
    "measures",
    "landscape",
    "directions",
    "data",
    "split",
    "samples",
    "loss",
    "parameters",
    "batchnorm",
    "top_k",
)
_LISTS = ("measures", "parameters")
#: About how many gradients an analysis costs, for deciding whether to compile.
_TYPICAL_PASSES = 100


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "analyze", analyze)
    shared.add_stored_run(parser, several=True)
    parser.add_argument("--config", metavar="FILE", help="a file of analysis keys")
    for key in _FLAGS:
        field = AnalysisOptions.model_fields[key]
        choices = [c for c in getattr(field.annotation, "__args__", ()) if isinstance(c, str)]
        text = f"{field.description} Default: {field.default}."
        text += " Use commas." if key in _LISTS else ""
        parser.add_argument(
            f"--{key.replace('_', '-')}", metavar="|".join(choices) or None, help=text
        )
    shared.add_set(parser)
    parser.add_argument(
        "--output", type=user_path, metavar="DIR", help="for shared plots (default: the first RUN)"
    )
    shared.add_stored_data(parser)
    shared.add_device(parser)
    shared.add_plugin(parser)


def _options(arguments: Arguments) -> AnalysisOptions:
    values = read_config(find_config(arguments.config)) if arguments.config else {}
    for key in _FLAGS:
        if (text := vars(arguments)[key]) is not None:
            plain = text if key == "landscape" else parse_value(text)
            values[key] = [part for part in text.split(",") if part] if key in _LISTS else plain
    return parse(AnalysisOptions, merge(values, dict(parse_assignments(arguments.set))))


def analyze(arguments: Arguments) -> None:
    """Measure the flatness of trained runs."""
    options, device = _options(arguments), shared.device(arguments)
    runs = [shared.open_run(arguments, path, moved=True) for path in arguments.run]
    labels = distinguish([run.folder.config_values() for run in runs])
    together: Labelled = []
    for run, label in zip(runs, labels, strict=True):
        # Curvature in TF32 would carry errors of 1e-3.
        with configured(device, "fp32", None):
            entries = _analyse_run(run, options, arguments.data_dir, device)
        _write_record(run, options, entries)
        titled = [(f"{label}, task {entry['task']}", entry) for entry in entries]
        _draw(titled, run.folder.path, "", min(3, len(titled)))
        together += titled
    print(
        f"{options.loss} loss on {options.data} {options.split} images, "
        f"BatchNorm in {options.batchnorm} mode, "
        f"parameters: {', '.join(options.parameters) or 'all'}"
    )
    _print_measures(together)
    if len(runs) > 1:
        columns = len(entries) if len(entries) > 1 else min(3, len(runs))
        _draw(together, arguments.output or runs[0].folder.path, "comparison-", columns)


def _analyse_run(
    run: TrainedRun, options: AnalysisOptions, data_dir: Path, device: torch.device
) -> list[dict[str, Any]]:
    scenario, entries = run.scenario(data_dir, device), []
    chosen: Any = [None if options.task == "last" else options.task]
    for task in run.finished_tasks() if options.task == "all" else chosen:
        learner = run.learner(task, device)
        if (samples := choose_samples(learner, scenario, options)) is None:
            continue
        objective, names = learner_objective(learner, samples, options)
        path = (
            _training_path(run, learner.task.index, objective, names)
            if options.landscape == "path"
            else None
        )
        framing = scenario.layout.framing
        pixels = _TYPICAL_PASSES * len(samples) * framing.height * framing.width
        compiled = device.type == "cpu" and should_compile(
            run.config.settings.compile, objective.model, pixels, device
        )
        with use_kernels(CPU_KERNELS if compiled else NATIVE):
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
    files, space = (
        sorted((run.folder.path / "snapshots").glob(f"task-{task}-step-*.pt")),
        objective.space,
    )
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
        directions = [
            filter_normalised_direction(objective, 2 * options.seed + i) for i in range(count)
        ]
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
    if path.exists() and (earlier := run.folder.read(path.name)["options"]) != chosen:
        path.replace(path.with_name(f"analysis-{digest(earlier)[:8]}.json"))
    write_json(path, {"format_version": FORMAT_VERSION, "options": chosen, "tasks": entries})
    log.info("Wrote %s", path)


def _draw(measured: Labelled, folder: Path, prefix: str, columns: int) -> None:
    first, figures = measured[0][1], {}
    if first.keys() & {"density", "eigenvalues"}:
        figures["spectrum"] = spectrum_figure(measured)
    if "landscape" in first and len(first["landscape"]["axes"]) == 1:
        figures["landscape"] = line_figure(measured)
    elif "landscape" in first:
        figures["landscape"] = plane_figure(measured, columns, surface=False)
        figures["surface"] = plane_figure(measured, columns, surface=True)
    for name, figure in figures.items():
        save_figure(figure, folder / f"{prefix}{name}.png")
        log.info("Wrote %s", folder / f"{prefix}{name}.png")


def _print_measures(measured: Labelled) -> None:
    def figures(found: dict[str, Any]) -> dict[str, str]:
        row = {"images": str(found["images"]), "loss": f"{found['loss']:.4g}"}
        if "eigenvalues" in found:
            row["eigenvalues"] = " ".join(f"{value:.4g}" for value in found["eigenvalues"][:5])
        for key, title in (("trace", "trace"), ("noise", "Tr(HΣ)")):
            if key in found:
                row[title] = f"{found[key]['value']:.4g} ± {found[key]['standard_error']:.2g}"
        return row | {
            f"sharpness, {k.replace('_', ' ')}": f"{v:.4g}"
            for k, v in found.get("sharpness", {}).items()
        }

    print_table(
        [
            ["run", *figures(measured[0][1])],
            *([label, *figures(found).values()] for label, found in measured),
        ]
    )
