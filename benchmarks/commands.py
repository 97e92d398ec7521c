"""Time each command from the shell, and its Python call in a process that has made it before.

It needs no download. The small run is the quickstart. The large one is a ResNet-32 on 6,000
generated pictures, and the large report is of 3,600 records.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import flad
from flad.runner.commands.printing import print_table
from flad.utils.logs import silenced

ROOT = Path(__file__).resolve().parent.parent
MINI = "exps/flad/measured/table1_mini.jsonl"
RECORDS = 3600
PICTURES = {
    "model_name": "replay",
    "dataset": "folder",
    "data_path": "pictures",
    "image_size": 32,
    "increment": 10,
    "convnet_type": "resnet32",
    "memory_size": 200,
    "steps": 10,
}


class Case(NamedTuple):
    size: str
    #: What follows `python main.py`.
    command: str
    call: Callable[[], Any] | None = None


def write_pictures(folder: Path, classes: range, count: int) -> None:
    """Give each class a pattern of its own, under noise."""
    for label in classes:
        random = np.random.default_rng(label)
        pattern = random.integers(0, 192, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        (folder / str(label)).mkdir(parents=True)
        for number in range(count):
            pixels = (pattern + random.integers(0, 64, pattern.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(folder / str(label) / f"{number}.png")


def write_many_records(file: Path) -> None:
    """Repeat the miniature Table 1 under further seeds."""
    lines = (ROOT / MINI).read_text(encoding="utf-8").splitlines()
    copies = ((copy, json.loads(line)) for copy in itertools.count() for line in lines)
    with file.open("w", encoding="utf-8") as records:
        for copy, record in itertools.islice(copies, RECORDS):
            seed = record["config"]["seed"] + 1000 * copy
            record["config"]["seed"] = record["labels"]["seed"] = record["results"]["seed"] = seed
            record["folder"] = f"{record['folder'].partition('/')[0]}/seed-{seed}"
            print(json.dumps(record), file=records)


def prepare() -> None:
    write_pictures(Path("pictures"), range(20), 300)
    write_pictures(Path("few"), range(20, 22), 10)
    write_pictures(Path("more"), range(20, 30), 100)
    write_many_records(Path("many.jsonl"))
    Path("pictures.json").write_text(json.dumps(PICTURES), encoding="utf-8")
    flad.run("exps/quickstart.json", output="small", quiet=True)
    flad.run("pictures.json", output="large", quiet=True)


def cases() -> Iterator[Case]:
    for size, config, images, added in (
        ("small", "exps/quickstart.json", "few/20/0.png", "few"),
        ("large", "pictures.json", "pictures", "more"),
    ):
        (run,) = (path.as_posix() for path in Path(size).glob("*/seed-1993"))
        anew: dict[str, Any] = {"output": "again", "fresh": True, "quiet": True}
        extend = partial(flad.extend, run, added, {"steps": 10}, **anew)
        analyze = partial(flad.analyze, run, samples=128, landscape="none", measures=["trace"])
        calls: dict[str, Callable[[], Any]] = {
            f"run --config {config} --output again --fresh": partial(flad.run, config, **anew),
            f"evaluate {run}": partial(flad.evaluate, run),
            f"predict {run} {images}": partial(flad.predict, run, images),
            f"extend {run} --data-path {added} --set steps=10 --output again --fresh": extend,
            f"export {run}": partial(flad.export, run),
            f"analyze {run} --samples 128 --landscape none --measures trace": analyze,
        }
        yield from (Case(size, command, call) for command, call in calls.items())
    for size, sweep in (("small", "exps/tutorial.json"), ("large", "exps/flad/table1.json")):
        dry_run = partial(flad.sweep, sweep, dry_run=True, quiet=True)
        yield Case(size, f"sweep --dry-run --config {sweep}", dry_run)
    for size, source in (("small", "small"), ("126 runs", MINI), ("3,600 runs", "many.jsonl")):
        report = partial(flad.report, source, output="tables")
        yield Case(size, f"status {source}")
        yield Case(size, f"compare {source} --output tables", partial(flad.compare, source))
        yield Case(
            f"{size}, no figures",
            f"report {source} --output tables --formats none",
            partial(report, formats="none"),
        )
        yield Case(size, f"report {source} --output tables", report)


def process(*arguments: str) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of a new Python."""
    started = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"This failed: python {' '.join(arguments)}")
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def call_seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    with silenced():
        call()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help="time only these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the inputs here, for the next time")
    asked = parser.parse_args()
    rounds = range(asked.rounds)
    if asked.folder:
        asked.folder.mkdir(parents=True, exist_ok=True)

    def shell(*arguments: str) -> list[object]:
        # A process starts with its parent's peak memory, so the parent must be small.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
            measured = [parent.submit(process, *arguments).result() for _ in rounds]
        seconds, megabytes = zip(*measured, strict=True)
        return [statistics.median(seconds), round(max(megabytes))]

    with tempfile.TemporaryDirectory() as temporary, chdir(asked.folder or temporary):
        if not Path("large").exists():
            with silenced():
                prepare()
        rows: list[list[object]] = [["command", "input", "shell, s", "MB", "Python, s"]]
        rows.append(["import torch", None, *shell("-c", "import torch"), None])
        for size, command, call in cases():
            name, *words = command.split()
            if name in (asked.commands or [name]):
                row = [name, size, *shell(str(ROOT / "main.py"), name, *words), None]
                if call:
                    call_seconds(call)
                    row[-1] = statistics.median(call_seconds(call) for _ in rounds)
                rows.append(row)
                print(name, size, *row[2:], file=sys.stderr)
    print_table(rows)


if __name__ == "__main__":
    main()
