"""`run` and `extend`."""

import json
from typing import TYPE_CHECKING, Any

import flad

from ...utils.logs import log
from . import arguments as shared
from .arguments import Arguments, print_table

if TYPE_CHECKING:
    from ..config import Config
    from ..run import Launch, Results


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "run", run)
    parser.add_argument("--config", required=True, metavar="FILE", help="a JSON or YAML config")
    shared.add_launch(parser)
    shared.add_trust(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the config and its phases")
    parser.add_argument("--cflat", action="store_true", help="use C-Flat and its recipe")
    parser.add_argument("--rho", type=float, help="short for --set optimizer.rho=RHO")
    parser.add_argument("--lamb", type=float, help="short for --set optimizer.lamb=LAMB")

    parser = shared.add_command(commands, "extend", extend)
    shared.add_stored_run(parser)
    parser.add_argument(
        "--data-path", required=True, metavar="DIR", help="the images, in one folder per class"
    )
    shared.add_launch(parser)


def run(arguments: Arguments) -> None:
    """Train, resume or report a config."""
    from ..config import load_config
    from ..run import run_seeds
    from ..training.joining import joined

    flags: list[tuple[str, Any]] = [("cflat", True), ("recipe", "cflat")] if arguments.cflat else []
    flags += [
        (key, vars(arguments)[key]) for key in ("rho", "lamb") if vars(arguments)[key] is not None
    ]
    with joined() as members:
        config = load_config(
            arguments.config, flags + shared.overrides(arguments), arguments.trust_plugins
        )
        results = [] if arguments.dry_run else run_seeds(config, shared.launch(arguments))
        if members.first and arguments.dry_run:
            _print_plan(config, shared.launch(arguments), members.size)
    if members.first:
        _print_summary(results)


def extend(arguments: Arguments) -> None:
    """Teach a finished run new classes, or more images of known ones."""
    from ..training.joining import joined

    with joined() as members:
        results = flad.extend(
            arguments.run,
            arguments.data_path,
            shared.overrides(arguments),
            **shared.folders(arguments),
            **shared.code(arguments),
        )
    if members.first:
        _print_summary(results if isinstance(results, list) else [results])


def _print_plan(config: "Config", launch: "Launch", processes: int) -> None:
    from ..admission import admit
    from ..store.folder import folder_name
    from ..training.plan import plan_run, plan_warnings
    from ..training.split import for_processes

    plan, name = plan_run(config, launch.data_dir), config.optimizer.options.name
    config = for_processes(config, plan, processes)
    admit(config, plan, launch.data_dir, fetch=False)
    print(json.dumps(config.values(), indent=2), end="\n\n")
    rows: list[list[object]] = [
        [
            "task",
            "phase",
            "epochs",
            "optimizer",
            "sharp epochs",
            "lr",
            "schedule",
            "decay",
            "steps (about)",
        ]
    ]
    for phase in plan:
        schedule, sharp = phase.schedule, phase.sharp_epochs
        if phase.fit:
            rows.append([phase.task, phase.name, 0, *[None] * 5, 0])
            continue
        rows.append(
            [
                phase.task,
                phase.name,
                schedule.epochs,
                name if sharp else config.optimizer.options.base,
                f"{sharp.start + 1} to {sharp.stop}" if sharp else None,
                f"{schedule.lr:g}",
                f"steps {list(schedule.milestones)}"
                if schedule.shape == "steps"
                else schedule.shape,
                f"{schedule.weight_decay:g}",
                phase.steps,
            ]
        )
    print_table(rows)
    for seed in config.seeds:
        print(f"Folder: {launch.output / folder_name(config.for_seed(seed))}")
    for warning in plan_warnings(config, plan):
        log.warning(warning)


def _print_summary(runs: list["Results"]) -> None:
    from ...analysis.health import describe_dead
    from ...analysis.metrics import Spread

    columns = {
        "top1": "top-1",
        "balanced_top1": "balanced",
        "top5": "top-5",
        "nme_top1": "nearest mean",
        "student_top1": "student",
        "per_image_top1": "each image alone",
        "val_top1": "validation",
    }
    for results in runs:
        shown = {key: title for key, title in columns.items() if results.get(key)}
        if "balanced_top1" in shown and results["balanced_top1"][-1] == results["top1"][-1]:
            del shown["balanced_top1"]
        rows = zip(results["classes_seen"], *(results[key] for key in shown), strict=True)
        print(
            f"\nSeed {results['seed']}{' (STALE)' if results['stale'] else ''}: {results['folder']}"
        )
        print_table(
            [["task", "classes", *shown.values()], *([t, *row] for t, row in enumerate(rows))]
        )
        forgetting = (
            "" if results["forgetting"] is None else f", forgetting {results['forgetting']:.2f}"
        )
        print(
            f"AAA {results['aaa']:.2f}, Acc {results['acc']:.2f}{forgetting}, "
            f"{results['seconds']:.0f} s"
        )
        if dead := describe_dead(results):
            print(f"DEAD: these figures come from {dead}.")
        if count := results.get("test_images_in_training"):
            print(f"LEAK: {count} test image(s) are training images too.")
        if count := results.get("untested_classes"):
            print(f"PARTLY TESTED: the last figures leave out {count} classes without test images.")
        if keys := results.get("batch_dependent"):
            print(
                f"BATCH-DEPENDENT: under {' and '.join(keys)}, top-1 depends on the test batches."
            )
        for switch in results.get("stability", []):
            steps = switch["recovery_steps"]
            recovery = "not recovered" if steps is None else f"recovered after {steps} steps"
            print(f"Switch to task {switch['task']}: drop {switch['max_drop']:.2f}, {recovery}")
    if len(runs) > 1:
        aaa, acc = (Spread.of([results[key] for results in runs]) for key in ("aaa", "acc"))
        count = sum(bool(describe_dead(results)) for results in runs)
        print(f"\nOver seeds: AAA {aaa}, Acc {acc}" + (f" ({count} DEAD)" if count else ""))
