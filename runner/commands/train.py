"""`run` and `extend`."""

import json
from collections.abc import Callable
from typing import Any

import flad

from ...utils.errors import InputError
from .flags import LAUNCH, command
from .printing import print_table


@command(f"--config {LAUNCH} --trust-plugins --dry-run --cflat --rho --lamb")
def run(**keys: Any) -> None:
    """Train, resume or report a config."""
    _train(flad.run, keys)


@command(
    f"run --data-path {LAUNCH} --trust-plugins",
    data_path={"required": True, "help": "the images, in one folder per class"},
)
def extend(**keys: Any) -> None:
    """Teach a finished run new classes, or more images of known ones."""
    _train(flad.extend, keys)


def _train(verb: Callable[..., Any], keys: dict[str, Any]) -> None:
    from ..training.distributed.launch import init_process_group

    with init_process_group() as processes:
        found = verb(**keys)
    if processes.is_main and "dry_run" in keys:
        _print_plan(found)
    elif processes.is_main:
        _print_summary(found if isinstance(found, list) else [found])


def _print_plan(plan: dict[str, Any]) -> None:
    print(json.dumps(plan["config"], indent=2), end="\n\n")
    titles = "task, phase, epochs, optimizer, sharp epochs, lr, schedule, decay, steps (about)"
    rows: list[Any] = [titles.split(", ")]
    for phase in plan["phases"]:
        schedule, sharp = phase.schedule, phase.sharp_epochs
        details = [
            plan["config"]["optimizer"]["name" if sharp else "base"],
            f"{sharp.start + 1} to {sharp.stop}" if sharp else None,
            f"{schedule.lr:g}",
            f"steps {list(schedule.milestones)}" if schedule.shape == "steps" else schedule.shape,
            f"{schedule.weight_decay:g}",
        ]
        shown = [None] * 5 if phase.fit else details
        rows.append([phase.task, phase.name, schedule.epochs, *shown, phase.steps])
    print_table(rows)
    for folder in plan["folders"]:
        print(f"Folder: {folder}")
    if plan["data_error"]:
        raise InputError(plan["data_error"])


def _print_summary(runs: list[dict[str, Any]]) -> None:
    from ...analysis.health import describe_dead
    from ...analysis.metrics import Spread

    columns = {
        "top1": "top-1",
        "balanced_top1": "balanced",
        "top5": "top-5",
        "nme_top1": "nearest mean",
        "student_top1": "student",
        "batchwise_top1": "by sorted batch",
        "val_top1": "validation",
    }
    for results in runs:
        shown = {key: title for key, title in columns.items() if results.get(key)}
        if "balanced_top1" in shown and results["balanced_top1"][-1] == results["top1"][-1]:
            del shown["balanced_top1"]
        rows = zip(results["classes_seen"], *(results[key] for key in shown), strict=True)
        mark = " (STALE)" if results["stale"] else ""
        print(f"\nSeed {results['seed']}{mark}: {results['folder']}")
        header = ["task", "classes", *shown.values()]
        print_table([header, *([task, *row] for task, row in enumerate(rows))])
        summary = {"AAA": results["aaa"], "Acc": results["acc"]}
        summary["forgetting"] = results["forgetting"]
        figures = (f"{name} {value:.2f}" for name, value in summary.items() if value is not None)
        print(f"{', '.join(figures)}, {results['seconds']:.0f} s")
        if dead := describe_dead(results):
            print(f"DEAD: these figures come from {dead}.")
        if count := results.get("untested_classes"):
            print(f"PARTLY TESTED: the last figures leave out {count} classes without test images.")
        for switch in results.get("stability", []):
            steps = switch["recovery_steps"]
            recovery = "not recovered" if steps is None else f"recovered after {steps} steps"
            print(f"Switch to task {switch['task']}: drop {switch['max_drop']:.2f}, {recovery}")
    if len(runs) > 1:
        aaa, acc = (Spread.of([results[key] for results in runs]) for key in ("aaa", "acc"))
        count = sum(bool(describe_dead(results)) for results in runs)
        print(f"\nOver seeds: AAA {aaa}, Acc {acc}" + (f" ({count} DEAD)" if count else ""))
