"""Whether a run's folder may answer for a config, and repairing what can be repaired."""

from contextlib import suppress
from typing import Any

from ...utils.data.scenario import ScenarioData
from ...utils.errors import InputError, StaleRunError
from ...utils.files import write_json
from ...utils.logs import log
from ..config import Config, without
from ..config.settings import Machine
from .code.running import running_code
from .code.version import describe_changes, is_live
from .files import DamagedFileError, is_damaged
from .folder import DATA_CHANGED, RunFolder
from .migrate import wrong_figures


def verify(folder: RunFolder, config: Config, fingerprint: str, allow_stale: bool) -> list[str]:
    """Refuse another config's folder, and return why this run is stale, if it may be."""
    record = folder.read("run.json")
    if not folder.has_config and record["identity"] == config.identity():
        log.warning("%s was damaged or missing, and is written anew.", folder.path / "config.json")
        write_json(folder.path / "config.json", config.values())
    stored = folder.config_values()
    differing = _differing_keys(stored, config)
    if record["identity"] != config.identity():
        raise InputError(
            f"{folder.path} holds a run with other settings "
            f"({', '.join(differing) or 'see run.json'}). Use --fresh to set it aside."
        )
    changed = _changed_code(folder, config)
    other_data = [DATA_CHANGED] if record["data"] != fingerprint else []
    folder.update(stale=describe_changes(list(filter(is_live, changed))) + other_data)
    reasons = describe_changes(changed) + other_data
    with suppress(DamagedFileError):
        reasons += wrong_figures(stored, folder.figures())
    if differing:
        reasons.append(f"the default of {', '.join(differing)} has changed")
    if reasons and not allow_stale:
        state = "finished" if folder.finished else "unfinished"
        raise StaleRunError(
            f"The {state} run in {folder.path} is stale: {' and '.join(reasons)}. "
            "Use --fresh to run it anew (in a sweep, --redo-stale; the old folder is kept), "
            "or --allow-stale to go on with it, marked as stale."
        )
    if reasons and not folder.finished:
        # An extension's keys decide which of the earlier images it gets.
        if other_data or (differing and config.machine.continues):
            raise StaleRunError(f"{folder.path} cannot resume on changed data. Use --fresh.")
        folder.update(mixed=["it was resumed after the code had changed"])
    return reasons + folder.read("run.json")["mixed"]


def is_stale(folder: RunFolder, config: Config, data: ScenarioData) -> bool:
    try:
        return folder.started and bool(verify(folder, config, data.fingerprint, allow_stale=False))
    except (StaleRunError, DamagedFileError):
        return True


def _differing_keys(stored: dict[str, Any], config: Config) -> list[str]:
    elsewhere = (
        "data_path",
        "pretrained",
        "train_seed",
        *(["optimizer"] if config.optimizer.is_plain else []),
    )
    current = without(config.values(), *Machine.model_fields, *elsewhere)
    return [key for key, value in current.items() if not _agrees(stored.get(key, value), value)]


def _agrees(stored: Any, current: Any) -> bool:
    """Compare on the keys that both know: a later release may have added some."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(_agrees(stored[key], current[key]) for key in stored.keys() & current.keys())
    return bool(stored == current)


def _changed_code(folder: RunFolder, config: Config) -> list[str]:
    stored, current = folder.code_version(), running_code(config)
    changed = stored.changed_in(current)
    if not changed and current.sources != stored.sources:
        folder.update(code=current.code, sources=current.sources)  # The user's files have moved.
    # An edit that this process has not imported must not be answered with the old result.
    unloaded = current.changed_on_disk() if folder.finished else []
    return changed + [f"{name}: restart Python" for name in unloaded if name not in changed]


def reopen_if_damaged(folder: RunFolder, may_train: bool) -> bool:
    """Make a finished run unfinished if a file that it ended with is not whole.

    Files that are missing were deleted on purpose, and do not count.
    """
    last = folder.checkpoints().task_path(len(folder.read("run.json")["layout"]["tasks"]) - 1)
    memory, results = folder.path / "memory.pt", folder.path / "results.json"
    if folder.is_cut(results.name):
        damaged = results
    elif may_train and is_damaged(last):
        damaged = last
    elif may_train and last.exists() and is_damaged(memory):
        damaged = memory
    else:
        return False
    results.replace(folder.path / "results.earlier.json")
    log.warning("%s is damaged, so the run goes on from its last whole checkpoint.", damaged)
    return True
