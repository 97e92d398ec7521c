"""Time our training step beside the textbook one: ResNet-32, batch 128, 32×32 images.

Each contender lives in a process of its own, and they take turns, so that both meet the same noise.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import accumulate
from typing import Any

import textbook
import torch
from torch.nn import functional as F

from flad import LinearHead, Network, Phase, Schedule
from flad.convs import create_backbone
from flad.optimizers import Derivatives, ParameterSpace, unit
from flad.runner.commands.arguments import print_table
from flad.runner.compilation import compiler_works
from flad.runner.cuda_graph import GraphedStep
from flad.runner.devices import choose_device, configured, device_name
from flad.runner.optimizer_choice import OptimizerChoice
from flad.runner.step import Step
from flad.utils.data.samples import RawBatch
from flad.utils.data.transform import DRAWS, Transform

RULES = ("sgd", "sam", "cflat", "gam", "flad")
CLASSES, LR = 10, 0.01
_settings = ExitStack()  # held for the life of a contender's process


def network(device: torch.device) -> Network:
    model = Network(create_backbone("resnet32"), LinearHead(64, CLASSES))
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@cache
def make_step(
    contender: str, rule: str, device: torch.device, size: int, graph: bool
) -> Callable[[], Any]:
    """Build a step and warm it up. Ours augments its batch; the textbook is handed one."""
    labels = torch.randint(CLASSES, (size,), device=device)
    if contender == "textbook":
        model, images = (
            textbook.resnet32(CLASSES).to(device),
            torch.randn(size, 3, 32, 32, device=device),
        )
        optimizer = textbook.Textbook(rule, model, LR)

        def run() -> Any:
            return optimizer.step(lambda: F.cross_entropy(model(images), labels))
    else:
        _settings.enter_context(configured(device, contender, None))
        phase = Phase("main", Schedule(1, LR, 2e-4, size), network(device))
        ours = OptimizerChoice.parse(rule, "all").build(
            phase.model, phase.enter(phase.model), phase.schedule
        )
        transform = Transform([0.5], [0.25], 4, True, 0.25).to(device)
        eager = Step(phase, ours, transform, contender == "bf16", compiler_works(device))
        step = GraphedStep(eager) if graph else eager
        pixels = torch.randint(256, (size, 32, 32, 3), dtype=torch.uint8, device=device)
        raw = RawBatch(pixels, labels, torch.rand(size, DRAWS, device=device))

        def run() -> Any:
            return step(raw)

    for _ in range(3 if device.type == "cuda" else 1):
        run()
    return run


def step_seconds(
    contender: str, rule: str, device: torch.device, size: int, seconds: float
) -> float:
    """Step for about `seconds`, and return the mean time of a step."""
    run, count = make_step(contender, rule, device, size, device.type == "cuda"), 0
    started = time.perf_counter()
    while not count or time.perf_counter() - started < seconds:
        run()
        count += 1
        if device.type == "cuda" and count % 4 == 0:
            torch.cuda.synchronize()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def peak_megabytes(contender: str, device: torch.device, size: int) -> float:
    """Return the most that the tensors of one FLAD step hold at once."""
    run = make_step(contender, "flad", device, size, False)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - resting) / 1e6
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def precision_errors(device: torch.device, size: int) -> list[list[object]]:
    """Compare the gradient and H·unit(g) of a new network with their float64 values."""
    torch.manual_seed(0)
    model = network(device)
    images, labels = (
        torch.randn(size, 3, 32, 32, device=device),
        torch.randint(CLASSES, (size,), device=device),
    )
    rows: list[list[object]] = [
        ["precision", "gradient error", "Hessian product error", "its cosine"]
    ]
    for precision in ("fp64", "fp32", "tf32", "bf16"):
        dtype = torch.float64 if precision == "fp64" else torch.float32
        with configured(device, precision, None):
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
                loss = F.cross_entropy(model.to(dtype)(images.to(dtype)).logits, labels)
            found = Derivatives(loss, ParameterSpace(model.parameters()), second_order=True)
            pair = found.gradient.double(), found.hessian_product(unit(found.gradient)).double()
        if precision == "fp64":
            exact = pair
            continue
        errors = [f"{(a - b).norm() / b.norm():.1e}" for a, b in zip(pair, exact, strict=True)]
        rows.append([precision, *errors, f"{F.cosine_similarity(pair[1], exact[1], 0):.4f}"])
    return rows


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def shared_card(pools: list[ProcessPoolExecutor], device: torch.device, size: int) -> None:
    rows: list[list[object]] = [
        [
            "steps/s, all runs",
            "textbook alone",
            f"textbook ×{len(pools)}",
            f"ours ×{len(pools)}",
            "over alone",
            "over shared",
        ]
    ]
    for rule in ("sgd", "flad"):
        rates = []
        for contender, active in (("textbook", pools[:1]), ("textbook", pools), ("tf32", pools)):
            for seconds in (0, 2):  # All build and warm up first, then run together.
                jobs = [
                    p.submit(step_seconds, contender, rule, device, size, seconds) for p in active
                ]
                rate = sum(1 / job.result() for job in jobs)
            rates.append(rate)
        rows.append([rule, *rates, rates[2] / rates[0], rates[2] / rates[1]])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--sharing", type=int, default=4, help="runs that share a GPU")
    arguments = parser.parse_args()
    device, size = choose_device(arguments.device), arguments.batch_size
    on_gpu = device.type == "cuda"
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    contenders = ["textbook", *(["tf32", "bf16"] if on_gpu else ["fp32"])]
    with ExitStack() as stack:
        pools = {name: stack.enter_context(process()) for name in contenders}
        times: dict[tuple[str, str], list[float]] = {(r, c): [] for r in RULES for c in contenders}
        for _ in range(arguments.rounds):
            for (rule, contender), found in times.items():
                job = pools[contender].submit(
                    step_seconds, contender, rule, device, size, 0.3 if on_gpu else 1.5
                )
                found.append(1000 * job.result())
        ms = {key: statistics.median(found) for key, found in times.items()}
        ours = contenders[1:]
        print_table(
            [["step, ms", *contenders, *(f"speed-up, {c}" for c in ours)]]
            + [
                [r, *(ms[r, c] for c in contenders), *(ms[r, "textbook"] / ms[r, c] for c in ours)]
                for r in RULES
            ]
        )
        print(f"\nOur FLAD step over our SGD step: {ms['flad', ours[0]] / ms['sgd', ours[0]]:.2f}")
        theirs, mine = (
            pools[c].submit(peak_megabytes, c, device, size).result() for c in contenders[:2]
        )
        print(f"A FLAD step's peak memory: {mine:.0f} of {theirs:.0f} MB, {mine / theirs:.2f}×\n")
        if on_gpu:
            print_table(precision_errors(device, size))
            print()
            shared_card(
                [stack.enter_context(process()) for _ in range(arguments.sharing)], device, size
            )


if __name__ == "__main__":
    main()
