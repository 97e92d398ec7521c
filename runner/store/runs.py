"""Finding runs in folders, records and logs, from their text alone: no plugin of theirs is run."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...utils.errors import InputError
from ...utils.files import Paths, digest, own_or_bundled, user_path
from ...utils.logs import log, warn_of_input
from .code.version import CodeVersion, describe_changes
from .folder import DATA_CHANGED, SUPERSEDED, RunFolder
from .log_files import LoggedRun, is_log, read_log
from .logged_runs import Log, interpreted
from .manifest import listed_cells
from .migrate import CLASS_ORDER, measured_in_class_order, wrong_figures
from .on_disk import CodeOnDisk, DataOnDisk
from .records import (
    Record,
    disagree,
    figures_of,
    holds_records,
    read_records,
    record_of,
    save_records,
)

Repeat = tuple[Any, ...]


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
    #: Set if the run is known only from a file of records, and has no folder here.
    record: Record | None = None
    tasks_done: int = 0
    stale_analysis: str = ""
    #: The fingerprint of the code that gave its results.
    code: str | None = None
    #: The file that its record is from.
    source: Path | None = None
    #: Its images through the backbone, if a sweep has been started for it.
    work: float | None = None
    #: Set if the run is another toolbox's, and known from its log.
    log: Log | None = None

    @property
    def seeds(self) -> tuple[int, int]:
        seed, training = self.config["seed"], self.config["train_seed"]
        return seed, seed if training is None else training

    @property
    def repeat(self) -> Repeat:
        """What tells it from the runs that it is averaged with: its seeds and any class order."""
        order = self.identity.get("class_order")
        return (*self.seeds, json.dumps(order, ensure_ascii=False)) if order else self.seeds

    @property
    def experiment(self) -> dict[str, Any]:
        """Its identity, with which classes were chosen but not in which order."""
        identity, order = _as_compared(self.identity), self.identity.get("class_order")
        return identity | ({"class_order": sorted(order)} if order else {})

    @property
    def name(self) -> str:
        return run_name(self.identity, self.seeds)

    def figures(self) -> dict[str, Any] | None:
        """Return the results, or else what was measured in the tasks that are finished."""
        if self.record:
            return figures_of(self.record)
        if self.log:
            return self.log.figures if self.tasks_done else None
        begun = self.state != "damaged" and (folder := RunFolder(self.path)).started
        return self.results or (folder.figures() if begun else None)


def run_name(identity: dict[str, Any], seeds: tuple[int, int]) -> str:
    """Return what is the same for all copies of a run on like data."""
    return digest([_as_compared(identity), seeds])


def _as_compared(identity: dict[str, Any]) -> dict[str, Any]:
    """Compiling every phase differs from compiling the long ones only as two machines do."""
    return {key: value for key, value in identity.items() if (key, value) != ("compile", True)}


def find_runs(sources: Paths, data_dir: Path | None = None) -> list[Run]:
    """Return the runs in any mix of folders, records and logs. A record fills a sweep's gap."""
    paths = list(dict.fromkeys(path.resolve() for path in own_or_bundled(sources)))
    runs: list[Run] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"There are no runs in {path}: it does not exist.")
        runs += _runs_in(path, data_dir) if path.is_dir() else []
    logs = _logs_in(paths)
    places: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        places.setdefault(run.name, []).append(index)
    for run in recorded_runs([path for path in paths if path not in logs]):
        copies = [i for i in places.get(run.name, ()) if runs[i].data in (None, run.data)]
        alike = [i for i in copies if not disagree(run.results, runs[i].results)]
        for index in alike:
            if _worth(run) > _worth(runs[index]):
                runs[index] = _in_place_of(runs[index], run)
        if not alike:
            places.setdefault(run.name, []).append(len(runs))
            runs.append(_in_place_of(runs[copies[0]], run) if copies else run)
    for file in logs:
        try:  # Of two runs with like settings, the later one counts.
            runs += [_logged(file, run, data_dir or Path("data")) for run in read_log(file)[::-1]]
        except InputError as error:
            if file in paths:
                raise InputError(f"{file}: {error}") from None
            log.warning("Leaving out %s, which cannot be read: %s", file, error)
    if not runs:
        raise InputError(f"There are no runs in {', '.join(map(str, paths))}.")
    return runs


def _logs_in(paths: list[Path]) -> list[Path]:
    files = (sorted(path.rglob("*.[lL][oO][gG]")) if path.is_dir() else [path] for path in paths)
    found = dict.fromkeys(file for some in files for file in some)
    others = (file for file in found if file.is_file() and not file.with_name("run.json").exists())
    return list(filter(is_log, others))


def _logged(file: Path, logged: LoggedRun, data_dir: Path) -> Run:
    found = interpreted(logged, data_dir)
    figures, path = found.figures, file / f"seed-{found.config['seed']}"
    run = Run(path, found.identity, found.config, len(figures["classes_seen"]))
    run.log, run.source, run.tasks_done = found, file, len(figures.get("top1", ()))
    if logged.problem:
        run.state, run.detail, run.tasks_done = "damaged", logged.problem, 0
    elif found.finished:
        run.state, run.results = "finished", figures
    else:
        known = run.tasks if run.tasks > run.tasks_done else "an unknown number of"
        run.state, run.detail = "unfinished", f"{run.tasks_done} of {known} tasks"
    return run


def _in_place_of(known: Run, run: Run) -> Run:
    return replace(run, path=known.path, labels=known.labels or run.labels)


def counted(copies: list[Run]) -> Run:
    """Choose among copies of one run: a finished one, then a current one, then the first found."""
    chosen = max(copies, key=_worth)
    # One run may serve several sweeps, and so come more than once.
    made = {_outcome(run): run for run in reversed(copies) if run.results}
    for (acc, *_), other in made.items():
        if _outcome(other) != _outcome(chosen):
            warn_of_input(
                f"One run was made twice. Counting Acc {_outcome(chosen)[0]:.2f} from "
                f"{chosen.source or chosen.path}, and not {acc:.2f} from "
                f"{other.source or other.path}."
            )
    return chosen


def _outcome(run: Run) -> tuple[float, ...]:
    return tuple((run.results or {})[key] for key in ("acc", "aaa", "seconds"))


def _worth(run: Run) -> tuple[bool, bool, int]:
    return run.results is not None, run.state == "finished", run.tasks_done


def recorded_runs(sources: Paths) -> list[Run]:
    """Return the runs in these files of records, and in the .jsonl files of these folders."""
    runs, today = [], CodeOnDisk()
    for path in own_or_bundled(sources):
        files = filter(holds_records, sorted(path.rglob("*.jsonl"))) if path.is_dir() else [path]
        runs += [_recorded(file, record, today) for file in files for record in read_records(file)]
    return runs


def _recorded(file: Path, record: Record, today: CodeOnDisk) -> Run:
    figures, path = figures_of(record), file.parent / record["folder"]
    run = Run(path, record["identity"], record["config"], len(figures["classes_seen"]))
    run.labels, run.data, run.results = record["labels"], record["data"], record["results"]
    run.record, run.source, run.tasks_done = record, file, len(figures["top1"])
    changed, fingerprint = today.compare(CodeVersion.stored(record))
    reasons = describe_changes(changed) + record["stale"]
    if run.results:
        run.code = fingerprint
        run.state, run.detail = "stale" if reasons else "finished", "; ".join(reasons)
    else:
        run.state = "unfinished"
        run.detail = "; ".join([f"{run.tasks_done} of {run.tasks} tasks", *reasons])
    return run


def save_runs(runs: list[Run], file: str | Path, overwrite: bool = False) -> int:
    """Add the runs that have finished a task to a file of records, and return its new length."""
    if any(run.log for run in runs):
        log.warning("The runs from logs get no records. Keep those logs.")
    begun = (run for run in runs if run.tasks_done and not run.log)
    records = [run.record or record_of(RunFolder(run.path), run.labels) for run in begun]
    return save_records(user_path(file), records, overwrite)


def _runs_in(folder: Path, data_dir: Path | None) -> list[Run]:
    runs = {}
    for manifest in sorted(folder.rglob("sweep.json")):
        for cell in listed_cells(manifest.parent):
            path = manifest.parent / cell["folder"]
            runs[path] = Run(path, cell["identity"], cell["config"], cell["tasks"], cell["labels"])
            runs[path].work = cell.get("work")
    code, data = CodeOnDisk(), DataOnDisk(data_dir)
    for file in sorted(folder.rglob("run.json")):
        if SUPERSEDED not in file.parent.name or file.parent == folder:
            planned = runs.get(file.parent)
            try:
                runs[file.parent] = run = _read_run(RunFolder(file.parent), code, data)
                if planned:
                    run.labels, run.work = planned.labels, planned.work
            except (InputError, KeyError) as error:
                if planned:
                    planned.state, planned.detail = "damaged", str(error)
                else:
                    log.warning("Leaving out %s, which cannot be read: %s", file.parent, error)
    for run in runs.values():
        if run.state in ("missing", "interrupted") and (reason := RunFolder(run.path).failure()):
            run.state, run.detail = "failed", reason
    return list(runs.values())


def _read_run(folder: RunFolder, code: CodeOnDisk, data: DataOnDisk) -> Run:
    record, config = folder.read("run.json"), folder.config_values()
    tasks = len(record["layout"]["tasks"])
    run = Run(folder.path, record["identity"], config, tasks, data=record["data"])
    if not folder.finished:
        run.state, run.tasks_done = "running" if folder.busy else "interrupted", folder.tasks_done()
        run.detail = f"{run.tasks_done} of {run.tasks} tasks"
        return run
    run.results, run.tasks_done = folder.results(), run.tasks
    changed, run.code = code.compare(folder.code_version())
    reasons = describe_changes(changed) + folder.last_seen()
    reasons += wrong_figures(config, run.results)
    if (unchanged := data.is_unchanged(config, record)) is not None:
        reasons = [reason for reason in reasons if reason != DATA_CHANGED]
        reasons += [] if unchanged else [DATA_CHANGED]
    run.detail = "; ".join(dict.fromkeys([*reasons, *record["mixed"]]))
    run.state = "stale" if run.detail else "finished"
    with suppress(InputError, KeyError):
        analysis = folder.read("analysis.json")
        if measured_in_class_order(analysis["options"], analysis["tasks"]):
            run.stale_analysis = f"analysis.json is stale: {CLASS_ORDER}. Run analyze again"
    return run
