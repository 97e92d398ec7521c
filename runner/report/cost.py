"""What runs cost: in passes that were counted, and in time on one kind of hardware."""

from collections.abc import Callable, Iterable
from typing import Any

from ...optimizers import Passes
from .groups import Group

Results = dict[str, Any]


def phase_total(key: str) -> Callable[[Results], float]:
    return lambda results: sum(phase[key] for phase in results["phases"])


def passes(results: Results) -> float:
    """Count a run's work in gradients, of which a Hessian product is worth two."""
    counts = (phase_total(key)(results) for key in ("backward_passes", "hessian_products"))
    return Passes(*counts).cost


def processor_seconds(results: Results) -> float | None:
    """Return the processor's time in training, which says little if a GPU did the work."""
    times = [phase.get("processor_seconds") for phase in results["phases"]]
    return sum(times) if results["hardware"]["device"] == "cpu" and None not in times else None


def hardware(results: Results) -> str:
    """Name what a run's time depends on."""
    found = results["hardware"]
    threads = f", {found['threads']} thread{'s' * (found['threads'] > 1)}"
    processes = f", {found['processes']} processes" if "processes" in found else ""
    return found["name"] + threads * (found["device"] == "cpu") + processes


def machines(groups: Iterable[Group]) -> list[str]:
    return sorted({hardware(results) for group in groups for results in group.finished.values()})


def on(machine: str, read: Callable[[Results], float | None]) -> Callable[[Results], float | None]:
    """Read a figure only from the runs on this hardware."""
    return lambda results: read(results) if hardware(results) == machine else None


def clock(groups: Iterable[Group], machine: str) -> tuple[str, Callable[[Results], float | None]]:
    """Return the name and reader of the best time that all runs on this hardware have."""
    runs = (r for group in groups for r in group.finished.values() if hardware(r) == machine)
    if all(processor_seconds(results) is not None for results in runs):
        return "Processor time", on(machine, processor_seconds)
    return "Training time", on(machine, phase_total("seconds"))
