"""Where a FLAD step's time and memory go, and what each precision costs in accuracy."""

import time
from collections import Counter
from itertools import accumulate

import torch
from contenders import CLASSES, make_step, network
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from flad.convs.kernels import CPU_KERNELS, NATIVE, use_kernels
from flad.convs.layers import Conv
from flad.optimizers import Derivatives, ParameterSpace, create_optimizer, unit
from flad.runner.compilation import compiler_works
from flad.runner.devices import configured

Table = list[list[object]]
_META = torch.device("meta")


def cpu_profile(size: int) -> Table:
    """Split our step's time by what it is spent on."""
    run = make_step("fp32", "flad", torch.device("cpu"), size, False)
    with torch.autograd.profiler.profile() as profile:
        run()
    parts = {"conv": "convolution", "norm": "BatchNorm, shortcut, ReLU", "add": "adding gradients"}
    spent: Counter[str] = Counter()
    for event in profile.key_averages():
        name = event.key.lower().replace("vector_norm", "")
        part = next((title for word, title in parts.items() if word in name), "the rest")
        spent[part] += event.self_cpu_time_total
    rows: Table = [[part, f"{us / spent.total():.0%}"] for part, us in spent.most_common()]
    return [["our FLAD step", "time"], *rows]


def step_operations(size: int) -> int:
    """Count the floating-point operations of a FLAD step whose convolutions are direct."""
    model, images = network(_META), torch.empty(size, 3, 32, 32, device=_META)
    optimizer = create_optimizer("flad", model, lr=0.1)
    with FlopCounterMode(display=False) as counter:
        optimizer.step(lambda: model(images).logits.square().sum())
    return counter.get_total_flops()


def cpu_operations_per_second(side: int = 2048) -> float:
    """Return the best rate of a large matrix product, which no direct convolution beats."""
    matrix, times = torch.randn(side, side), []
    for _ in range(10):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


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
