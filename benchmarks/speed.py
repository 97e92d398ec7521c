"""Time our training step beside the textbook one: ResNet-32, batch 128, 32×32 images.

Each contender lives in a process of its own, and they take turns, so that both meet the same noise.
"""

import argparse
import multiprocessing
import os
import statistics
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack

import inspection
import torch
from contenders import VARIANTS, step_seconds

from flad.runner.commands.printing import print_table
from flad.runner.training.device.setup import choose_device, device_name

RULES = ("sgd", "sam", "cflat", "gam", "flad")
Milliseconds = dict[tuple[str, str], float]  # by rule and contender


def process(threads: int) -> ProcessPoolExecutor:
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, torch.set_num_threads, (threads,))


def time_steps(
    pools: dict[str, Executor], device: torch.device, size: int, rounds: int, seconds: float
) -> Milliseconds:
    times: dict[tuple[str, str], list[float]] = {(r, c): [] for r in RULES for c in pools}
    times |= {(rule, c): [] for rule in VARIANTS for c in pools if c != "textbook"}
    for _ in range(rounds):
        for (rule, contender), found in times.items():
            job = pools[contender].submit(step_seconds, contender, rule, device, size, seconds)
            found.append(1000 * job.result())
    return {key: statistics.median(found) for key, found in times.items()}


def steps_table(ms: Milliseconds, ours: list[str]) -> inspection.Table:
    rows: inspection.Table = [["step, ms", "textbook", *ours, *(f"speed-up, {c}" for c in ours)]]
    for rule in RULES:
        theirs, mine = ms[rule, "textbook"], [ms[rule, contender] for contender in ours]
        rows.append([rule, theirs, *mine, *(theirs / time for time in mine)])
    for rule in VARIANTS:
        rows.append([rule, "", *(ms[rule, contender] for contender in ours), *[""] * len(ours)])
    return rows


def sharing_table(
    pools: list[Executor],
    ours: str,
    ms: Milliseconds,
    device: torch.device,
    size: int,
    seconds: float,
) -> inspection.Table:
    """Compare the steps per second of several runs at once, which is their runs per hour."""

    def rate(contender: str, rule: str) -> float:
        for span in (0, seconds):  # All build and warm up first, then run together.
            jobs = [p.submit(step_seconds, contender, rule, device, size, span) for p in pools]
            total = sum(1 / job.result() for job in jobs)
        return total

    count = len(pools)
    rows: inspection.Table = [
        ["steps/s", "textbook", f"{count} of it", f"{count} of ours", "over one", f"over {count}"]
    ]
    for rule in ("sgd", "flad"):
        alone, theirs, mine = 1000 / ms[rule, "textbook"], rate("textbook", rule), rate(ours, rule)
        rows.append([rule, alone, theirs, mine, mine / alone, mine / theirs])
    return rows


def show(table: inspection.Table) -> None:
    print_table(table)
    print(flush=True)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument(
        "--sharing",
        type=int,
        default=4,
        help="runs at once (on a CPU, at most one a core); 0 skips that table",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.batch_size < 1 or arguments.sharing < 0:
        parser.error("--rounds and --batch-size must be positive, and --sharing not negative")
    return arguments


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would print between the tables.
    arguments, threads = read_arguments(), torch.get_num_threads()
    device, size = choose_device(arguments.device), arguments.batch_size
    on_gpu = device.type == "cuda"
    ours, seconds = (["tf32", "bf16"], 0.3) if on_gpu else (["fp32"], 1.5)
    print(f"{device_name(device)}, {threads} threads, torch {torch.__version__}\n", flush=True)
    with ExitStack() as stack:
        pools: dict[str, Executor] = {
            name: stack.enter_context(process(threads)) for name in ("textbook", *ours)
        }
        ms = time_steps(pools, device, size, arguments.rounds, seconds)
        show(steps_table(ms, ours))
        for rule in ("flad", *VARIANTS):
            ratio = ms[rule, ours[0]] / ms["sgd", ours[0]]
            print(f"Our step of {rule} over our SGD step: {ratio:.2f}")
        theirs, mine = (
            pools[name].submit(inspection.peak_megabytes, name, device, size).result()
            for name in ("textbook", ours[0])
        )
        print(f"A FLAD step's peak memory: {mine:.0f} of {theirs:.0f} MB, {mine / theirs:.2f}×")
        print(f"Its floor without recomputing: {inspection.kept_megabytes(size):.0f} MB")
        operations = inspection.step_operations(size)
        print(f"Its arithmetic, with direct convolutions: {operations / 1e9:.0f} GFLOP")
        if on_gpu:
            print()
        else:
            rate = pools["fp32"].submit(inspection.cpu_operations_per_second).result()
            print(f"That takes {1000 * operations / rate:.0f} ms at {rate / 1e9:.0f} GFLOP/s\n")
            show(pools["fp32"].submit(inspection.cpu_profile, size).result())
    show(inspection.precision_errors(device, size))
    if count := arguments.sharing if on_gpu else min(arguments.sharing, threads):
        with ExitStack() as stack:
            sharers: list[Executor] = [
                stack.enter_context(process(max(1, threads // count))) for _ in range(count)
            ]
            show(sharing_table(sharers, ours[0], ms, device, size, 4 * seconds))


if __name__ == "__main__":
    main()
