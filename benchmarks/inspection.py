"""Where a FLAD step's time and memory go, and what each precision costs in accuracy."""

import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from contenders import CLASSES, LR, make_step, network
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from flad.convs.kernels import CPU_KERNELS, NATIVE, Kernels, use_kernels
from flad.convs.layers import Conv
from flad.optimizers import Derivatives, ParameterSpace, create_optimizer, unit
from flad.runner.training.device.compilation import compiler_works
from flad.runner.training.device.setup import configured

Table = list[list[object]]
_CPU, _META = torch.device("cpu"), torch.device("meta")


def cpu_profile(size: int, steps: int = 3) -> Table:
    """Split our step's time between its kernels. PyTorch's profiler would add page faults."""
    spent: dict[str, float] = defaultdict(float)

    def timed(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = kernel(*arguments, **options)
            spent[name] += time.perf_counter() - started
            return result

        return run

    kernels = CPU_KERNELS if compiler_works(_CPU) else NATIVE
    step = timed("whole step", _flad_step(_CPU, size))
    with (
        configured(_CPU, "fp32", None),
        use_kernels(Kernels(*map(timed, Kernels._fields, kernels))),
    ):
        step()
        spent.clear()
        for _ in range(steps):
            step()
    total = spent.pop("whole step")
    spent["the rest"] = total - sum(spent.values())
    rows: Table = [
        [name, 1000 * s / steps, f"{s / total:.0%}"] for name, s in sorted(spent.items())
    ]
    return [["our FLAD step", "ms", "share"], *rows]


def _flad_step(device: torch.device, size: int) -> Callable[[], Any]:
    model, images = network(device), torch.randn(size, 32, 32, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(CLASSES, (size,), device=device)
    optimizer = create_optimizer("flad", model, lr=LR)
    return lambda: optimizer.step(lambda: F.cross_entropy(model(images).logits, labels))


def step_operations(size: int) -> int:
    """Count the floating-point operations of a FLAD step whose convolutions are direct."""
    with FlopCounterMode(display=False) as counter:
        _flad_step(_META, size)()
    return counter.get_total_flops()


def cpu_operations_per_second() -> float:
    """Return the best rate that PyTorch's convolution reaches, on a shape that favours it."""
    x, weight = (torch.randn(64, side, side, 64).permute(0, 3, 1, 2) for side in (16, 3))
    fastest = min(timeit.repeat(lambda: F.conv2d(x, weight, padding=1), number=1, repeat=200))
    return 2 * x.numel() * weight[0].numel() / fastest


def kept_megabytes(size: int) -> float:
    """Return what a Hessian product keeps: each layer's values and gradients, around its norm."""
    model, outputs = network(_META), []
    for module in model.modules():
        if isinstance(module, Conv):
            module.register_forward_hook(lambda _, __, output: outputs.append(output.nbytes))
    model(torch.empty(size, 3, 32, 32, device=_META))
    return 4 * sum(outputs) / 1e6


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


def precision_errors(device: torch.device, size: int) -> Table:
    """Compare the gradient and H·unit(g) of a new network with their float64 values."""
    torch.manual_seed(0)
    model = network(device)
    images, labels = (
        torch.randn(size, 3, 32, 32, device=device),
        torch.randint(CLASSES, (size,), device=device),
    )
    rows: Table = [["precision", "gradient error", "Hessian product error", "its cosine"]]
    variants = [("fp64", NATIVE), ("fp32", NATIVE)]
    if device.type == "cuda":
        variants += [("tf32", NATIVE), ("bf16", NATIVE)]
    elif compiler_works(device):
        variants += [("fp32", CPU_KERNELS)]
    for precision, kernels in variants:
        dtype = torch.float64 if precision == "fp64" else torch.float32
        with configured(device, precision, None), use_kernels(kernels):
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
                loss = F.cross_entropy(model.to(dtype)(images.to(dtype)).logits, labels)
            found = Derivatives(loss, ParameterSpace(model.parameters()), second_order=True)
            pair = found.gradient.double(), found.hessian_product(unit(found.gradient)).double()
        if precision == "fp64":
            exact = pair
            continue
        errors = [f"{(a - b).norm() / b.norm():.1e}" for a, b in zip(pair, exact, strict=True)]
        name = precision if kernels is NATIVE else f"{precision}, compiled"
        rows.append([name, *errors, f"{F.cosine_similarity(pair[1], exact[1], 0):.4f}"])
    return rows
