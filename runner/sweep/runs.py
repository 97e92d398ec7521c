"""Finding the runs in a folder, from their JSON files alone: no plugin of theirs is run."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...utils.data import DATASETS
from ...utils.data.scenario import fingerprint, load_split
from ...utils.errors import InputError
from ...utils.files import digest
from ...utils.options import parse
from ..config.plugins import source_hash
from ..store.fingerprints import PROJECT_HASHES, code_changes
from ..store.folder import SUPERSEDED, RunFolder
from .jobs import failure_path
from .manifest import read_manifest

log = logging.getLogger("flad")


@dataclass
class Run:
    """A run that exists, or that a sweep is still to make."""

    path: Path
    identity: dict[str, Any]
    config: dict[str, Any]
    tasks: int
    labels: dict[str, Any] = field(default_factory=dict)
    data: str | None = None
    results: dict[str, Any] | None = None
    state: str = "missing"
    detail: str = ""

    @property
    def seeds(self) -> tuple[int, int]:
        seed, training = self.config["seed"], self.config["train_seed"]
        return seed, seed if training is None else training


def find_runs(folder: Path, data_dir: Path | None = None) -> list[Run]:
    """Return the runs in and below `folder`. With `data_dir`, their data is checked too."""
    folder, runs = folder.resolve(), {}
    for manifest in sorted(folder.rglob("sweep.json")):
        for cell in read_manifest(manifest.parent)["cells"]:
            path = manifest.parent / cell["folder"]
            runs[path] = Run(path, cell["identity"], cell["config"], cell["tasks"], cell["labels"])
    fingerprints: dict[str, str | None] = {}
    for file in sorted(folder.rglob("run.json")):
        if SUPERSEDED not in file.parent.name or file.parent == folder:
            planned = runs.get(file.parent)
            try:
                runs[file.parent] = run = _read_run(RunFolder(file.parent), data_dir, fingerprints)
                run.labels = planned.labels if planned else {}
            except (InputError, KeyError) as error:
                log.warning("Leaving out %s, which cannot be read: %s", file.parent, error)
    for run in runs.values():
        if run.results is None and run.state != "running" and failure_path(run.path).exists():
            run.state, run.detail = "failed", failure_path(run.path).read_text().partition("\n")[0]
    if not runs:
        raise InputError(f"There are no runs in {folder}.")
    return list(runs.values())


def _read_run(folder: RunFolder, data_dir: Path | None, fingerprints: dict[str, str | None]) -> Run:
    record, config = folder.read("run.json"), folder.config_values()
    run = Run(
        folder.path, record["identity"], config, len(record["layout"]["tasks"]), data=record["data"]
    )
    if not folder.finished:
        done = len(list(folder.path.glob("checkpoints/task-*.pt")))
        run.state, run.detail = (
            "running" if folder.busy else "interrupted",
            f"{done} of {run.tasks} tasks",
        )
        return run
    run.results = folder.read("results.json")
    reasons = code_changes(record["code"], _current_code(record["code"], config)) or record["stale"]
    if data_dir and _current_data(config, data_dir, fingerprints) not in (None, run.data):
        reasons = [*reasons, "the data has changed"]
    run.detail = "; ".join(dict.fromkeys([*reasons, *record["mixed"]]))
    run.state = "stale" if run.detail else "finished"
    return run


def _current_code(recorded: dict[str, str], config: dict[str, Any]) -> dict[str, str]:
    """Hash today's files. A plugin that is gone, or a notebook's class, cannot be compared."""
    current = {
        name: value for name, value in recorded.items() if name.startswith(("plugin ", "class "))
    }
    for path in map(Path, config["plugins"]):
        for name in current:
            if name.startswith("plugin ") and name.split(" ", 2)[2] == path.name and path.is_file():
                current[name] = source_hash(path.read_bytes())
    return current | PROJECT_HASHES


def _current_data(config: dict[str, Any], root: Path, known: dict[str, str | None]) -> str | None:
    """Return the fingerprint of the run's data set as it is now, or None if it is not at hand."""
    kind = DATASETS.get(config["dataset"])
    if kind is None or config["continues"]:
        return None
    values = {key: config[key] for key in kind.model_fields if key in config}
    key = digest([config["dataset"], values])
    if key not in known:
        try:
            dataset = parse(kind, values)
            splits = load_split(dataset, root, "train"), load_split(dataset, root, "test")
            known[key] = fingerprint(dataset.class_names(root), *splits)
        except InputError:
            known[key] = None
    return known[key]
