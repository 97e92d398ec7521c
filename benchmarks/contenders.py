"""The steps that are compared: "textbook", or ours at some precision."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import textbook
import torch
from torch.nn import functional as F

from flad import LinearHead, Network, Phase, Schedule
from flad.convs import create_backbone
from flad.runner.config.optimizer_choice import OptimizerChoice
from flad.runner.training.device.compilation import compiler_works
from flad.runner.training.device.cuda_graph import GraphedStep
from flad.runner.training.device.setup import configured
from flad.runner.training.step import Step
from flad.utils.data.samples import RawBatch
from flad.utils.data.transform import DRAWS, Transform

CLASSES, LR, PERIOD = 10, 0.01, 8
#: Rules whose steps differ. They have no textbook form, and are timed over whole periods.
VARIANTS = {f"flad, period {PERIOD}": {"name": "flad", "period": PERIOD}}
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
        ours = OptimizerChoice.parse(VARIANTS.get(rule, {"name": rule})).build(
            phase.model, phase.enter(phase.model), phase.schedule
        )
        transform = Transform([0.5], [0.25], 4, True, 0.25).to(device)
        eager = Step(phase, ours, transform, contender == "bf16", compiler_works(device))
        step = GraphedStep(eager) if graph else eager
        pixels = torch.randint(256, (size, 32, 32, 3), dtype=torch.uint8, device=device)
        raw = RawBatch(pixels, labels, torch.rand(size, DRAWS, device=device))

        def run() -> Any:
            return step(raw)

    for _ in range((3 if device.type == "cuda" else 1) * (PERIOD if rule in VARIANTS else 1)):
        run()
    return run


def step_seconds(
    contender: str, rule: str, device: torch.device, size: int, seconds: float
) -> float:
    """Step for about `seconds`, and return the mean time of a step."""
    run, count = make_step(contender, rule, device, size, device.type == "cuda"), 0
    started = time.perf_counter()
    cycle = PERIOD if rule in VARIANTS else 1
    while not count or count % cycle or time.perf_counter() - started < seconds:
        run()
        count += 1
        if device.type == "cuda" and count % 4 == 0:
            torch.cuda.synchronize()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count
