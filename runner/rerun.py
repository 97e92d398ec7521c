"""From a tuning sweep to the sweep that trains its winners on all training images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..utils.errors import InputError
from ..utils.files import Paths, as_json, digest, own_or_bundled, user_path
from ..utils.logs import log, to_console
from ..utils.own_files import OwnFiles
from .config import SEED_KEYS, Overrides, as_pairs, without
from .report.selection import Choice, choose
from .report.sweep_files import study_of
from .store.runs import find_runs
from .sweep.cluster import as_it_was_run
from .sweep.definition import Sweep, load_sweep
from .sweep.launch import sweep

#: Fewer seeds give intervals too wide to say anything.
_FEWEST_SEEDS = 3


def rerun(
    config: str | Path,
    overrides: Overrides = None,
    *,
    seeds: Sequence[int] = (),
    done: Paths = (),
    output: str | Path = "runs",
    data_dir: str | Path = "data",
    plugin: Paths = (),
    quiet: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **launch: Any,
) -> Any:
    """Train the settings that a sweep with `select` chose, on all training images and new seeds.

    `config`, `overrides` and `output` are those of that sweep. Other keywords are `sweep`'s, and so
    is the result. A `dry_run` only writes the winners' sweep file, and returns its path.
    """
    with to_console(quiet):
        tuning = load_sweep(config, as_pairs(overrides, plugin))
        file = _write_final_sweep(tuning, seeds, done, output, user_path(data_dir), overwrite)
    if dry_run:
        return file
    return sweep(file, done=done, output=output, data_dir=data_dir, quiet=quiet, **launch)


def _write_final_sweep(
    tuning: Sweep,
    seeds: Sequence[int],
    done: Paths,
    output: str | Path,
    data: Path,
    overwrite: bool,
) -> Path:
    """Write OUTPUT/NAME-final.json, an ordinary sweep file of the winners."""
    if not tuning.file.select:
        raise InputError(f'{tuning.name} has no "select", so it chooses nothing to rerun.')
    folder = user_path(output) / tuning.name
    sources = ([folder] if folder.exists() or not done else []) + own_or_bundled(done)
    found = find_runs(sources, data)
    tuning = as_it_was_run(tuning, found, data)
    study = study_of(tuning, found, data)
    if waiting := [run for run in study.runs if not run.results and run.state != "failed"]:
        raise InputError(
            f"{len(waiting)} of the {len(study.runs)} runs of {tuning.name} are not finished. "
            "Run `sweep` to its end first, and give both commands the same --set."
        )
    choices = choose(study)
    judged = {digest(group.identity) for choice in choices for group in choice.candidates}
    for cell in tuning.cells:
        if digest(cell.config.identity()) not in judged:
            raise InputError(f"Every setting has a failed run in the case of {cell.title}.")
    for choice in choices:
        tell = log.warning if choice.group.marks or choice.doubts else log.info
        tell("Chosen on validation: %s", choice)
    files = OwnFiles(user_path(output), "rerun", overwrite)
    path = files.add(f"{tuning.name}-final.json", as_json(_final_file(tuning, choices, seeds)))
    files.write()
    _require_the_winners(as_it_was_run(load_sweep(path), found, data), tuning, choices)
    return path


def _final_file(tuning: Sweep, choices: list[Choice], seeds: Sequence[int]) -> dict[str, Any]:
    assert tuning.file.select
    over, configs = tuning.file.select.over, [cell.config for cell in tuning.cells]
    # A sweep that holds the class order fixed goes on holding it.
    fixed_order = len({c.seed for c in configs}) == 1 and len({c.train_seed for c in configs}) > 1
    key = "train_seed" if fixed_order else "seed"
    used = {getattr(config, key) for config in configs}
    if again := sorted(used & {*seeds}):
        raise InputError(f"--seeds: the choice was made with seed {again[0]}. Give other seeds.")
    following = range(max(used) + 1, max(used) + 1 + max(len(used), _FEWEST_SEEDS))
    last = [(name, value) for name, value in tuning.last if name not in (key, "plugins+")]
    file = tuning.file.model_dump(mode="json", exclude_unset=True, exclude={"select"})
    base = list(tuning.file.base)
    if any(name == "plugins+" for name, _ in tuning.last):
        base.append({"plugins": configs[0].machine.plugins})
    # The file's own overrides may depend on these, and must not beat them.
    base += [{name: value} for name, value in last]
    settings = [{name: value} for name, value in [*last, ("val_fraction", 0.0)]]
    if (plot := tuning.file.plot) and {plot.x, plot.panels} & {*over}:
        del file["plot"]
    if (report := tuning.file.report) and (not report.rows or {*report.row_axes} & {*over}):
        file["report"] = without(file["report"], "rows", "baseline")
    return file | {
        "description": f"The winners of {tuning.name}, on all training images and other seeds.",
        "base": base,
        "axes": without(file["axes"], key) | {key: list(dict.fromkeys(seeds or following))},
        "overrides": [*file.get("overrides", []), *({"when": {}, "set": s} for s in settings)],
        "chosen": [
            {"when": without(place, *over), "use": {axis: place[axis] for axis in over}}
            for place in (_place_of(choice, tuning) for choice in choices)
        ],
    }


def _place_of(choice: Choice, tuning: Sweep) -> dict[str, Any]:
    """Return where the winner stands on the axes along which runs are not averaged."""
    identity = choice.group.runs[0].identity
    place = next(cell.place for cell in tuning.cells if cell.config.identity() == identity)
    return {axis: place[axis] for axis in choice.group.labels}


def _require_the_winners(final: Sweep, tuning: Sweep, choices: list[Choice]) -> None:
    """An override that sets a seed, or depends on one, could make the new file mean other runs."""
    wanted = {digest(without(choice.group.identity, "val_fraction")) for choice in choices}
    old, new = ({(c.config.seed, c.config.train_seed) for c in s.cells} for s in (tuning, final))
    if old & new or wanted != {digest(cell.config.identity()) for cell in final.cells}:
        raise InputError(
            f"The overrides of {tuning.name} set or depend on {', '.join(SEED_KEYS)} or "
            "val_fraction, so its winners cannot be rerun with others. Make the seeds an axis."
        )
