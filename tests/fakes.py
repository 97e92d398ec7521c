"""Run folders whose figures are set by the test, so that every cell has a known answer."""

import csv
import json
import tempfile
from functools import cache
from pathlib import Path

from helpers import tiny, train, write_config

import flad
from flad.runner.config.resolution import load_config
from flad.runner.store.folder import folder_name
from flad.runner.sweep.definition import load_sweep
from flad.runner.sweep.launch import _list_runs


@cache
def template():
    config = tiny(convnet_type="mlp", hidden_sizes=[8])
    with tempfile.TemporaryDirectory() as output:
        folder = Path(train(config, output)["folder"])
        return [json.loads((folder / name).read_text()) for name in ("run.json", "results.json")]


def fake_run(config, folder, accuracy, val=None, dead=False, machine="Abacus", work=1, tasks=3):
    """A run whose Acc is `accuracy`, and whose AAA is ten more."""
    record, results = template()
    curve = [accuracy + 20, accuracy + 10, accuracy]
    passes = config.optimizer.rule.passes
    counts = {
        "rule_steps": 100 * (not config.optimizer.is_plain),
        "backward_passes": 100 * passes.gradients * work,
        "hessian_products": 100 * passes.hessian_products * work,
        "seconds": 3 * passes.cost * work,
        "processor_seconds": 2 * passes.cost * work,
    }
    results = results | {
        "top1": curve,
        "aaa": accuracy + 10,
        "acc": accuracy,
        "new_top1": [99, 99, 99],
        "peak_memory_bytes": 50_000_000 * passes.cost,
        "one_answer": [False, False, dead],
        "hardware": results["hardware"] | {"name": machine},
        "phases": [phase | counts for phase in results["phases"]],
    }
    if val is not None:
        results |= {"val_top1": [val + 2, val + 1, val], "val_aaa": val + 1, "val_acc": val}
    if config.settings.track_flatness:
        results["flatness"] = [{"task": 2, "epoch": None, "step": 9, "trace": {"value": 7.5}}]
    folder.mkdir(parents=True, exist_ok=True)
    write_config(config.values(), folder / "config.json")
    layout = record["layout"] | {"tasks": record["layout"]["tasks"][:1] * tasks}
    write_config(record | {"identity": config.identity(), "layout": layout}, folder / "run.json")
    write_config(results, folder / "results.json")


def fake(config, *accuracies, output="runs", first_seed=0, **keys):
    for seed, accuracy in enumerate(accuracies, first_seed):
        one = load_config(config, [("seed", seed)])
        fake_run(one, Path(output) / folder_name(one), accuracy, **keys)


def sweep_file(axes, name="grid.json", base=None, **sections):
    return write_config({"base": base or tiny(), "axes": axes} | sections, name)


def fake_sweep(file, outcome, output="runs", **overrides):
    """Fill a sweep's folder. `outcome(labels)` gives an accuracy, `fake_run`'s keys or None."""
    sweep = load_sweep(file, overrides.items())
    folder = Path(output, sweep.name)
    _list_runs(folder, sweep, Path("data"))
    for cell in sweep.cells:
        if (found := outcome(cell.labels)) is not None:
            keys = found if isinstance(found, dict) else {"accuracy": found}
            fake_run(cell.config, folder / cell.folder, **keys)
    return folder


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def report(*sources, formats=(), **keys):
    """Return the Markdown and the rows of report.csv."""
    markdown, table, *_ = flad.report(sources or "runs", formats=formats, **keys).files
    return markdown.read_text(encoding="utf-8"), read_csv(table)


def section(text, title):
    """Return the lines of the first table whose title holds these words, without its rule."""
    part = next(part for part in text.split("\n## ")[1:] if title in part.partition("\n")[0])
    return [line for line in part.splitlines() if line.startswith("|") and "---" not in line]
