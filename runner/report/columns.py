"""The flat table behind every report: a row for each run, and these columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...optimizers import Passes

Results = dict[str, Any]
Reader = Callable[[Results], float | None]


class Column(NamedTuple):
    title: str
    #: Without one, the value stands in the results under the column's name.
    read: Reader | None = None
    style: str = ".2f"


def phase_total(key: str) -> Reader:
    def total(results: Results) -> float | None:
        parts = [phase.get(key) for phase in results["phases"]]
        return None if None in parts else sum(parts)

    return total


def _passes(results: Results) -> float:
    """Count a run's work in gradients, of which a Hessian product is worth two."""
    return Passes(*(value(key, results) for key in ("backward_passes", "hessian_products"))).cost


def _processor_seconds(results: Results) -> float | None:
    """The processor's time says little if a GPU did the work."""
    on_cpu = results["hardware"]["device"] == "cpu"
    return phase_total("processor_seconds")(results) if on_cpu else None


#: Each reads one measurement of flatness.
FLATNESS: dict[str, Reader] = {
    "Top eigenvalue": lambda found: found.get("eigenvalues", [None])[0],
    "Trace": lambda found: found.get("trace", {}).get("value"),
    "Tr(HΣ)": lambda found: found.get("noise", {}).get("value"),
    "Tr(HΣ), top eigenpairs": lambda found: found.get("noise", {}).get("from_eigenpairs"),
    "Sharpness, zeroth order": lambda found: found.get("sharpness", {}).get("zeroth_order"),
    "Sharpness, first order": lambda found: found.get("sharpness", {}).get("first_order"),
}


def _last_flatness(read: Reader) -> Reader:
    return lambda results: read(results["flatness"][-1]) if results.get("flatness") else None


COLUMNS = {
    "aaa": Column("AAA"),
    "acc": Column("Acc"),
    "val_aaa": Column("Val AAA"),
    "val_acc": Column("Val Acc"),
    "nme_acc": Column("Nearest-mean Acc"),
    "forgetting": Column("Forgetting"),
    "backward_passes": Column("Gradients", phase_total("backward_passes"), ",.0f"),
    "hessian_products": Column("Hessian products", phase_total("hessian_products"), ",.0f"),
    "passes": Column("Passes", _passes, ",.0f"),
    "seconds": Column("Training", phase_total("seconds"), ",.1f"),
    "processor_seconds": Column("Processor", _processor_seconds, ",.1f"),
    **{title: Column(title, _last_flatness(read), ".4g") for title, read in FLATNESS.items()},
}
#: The two by which rows are compared.
FIGURES = {key: COLUMNS[key].title for key in ("aaa", "acc")}


def value(column: str, results: Results) -> Any:
    """Return a run's entry in a column. Any key of the results is one too."""
    read = COLUMNS[column].read if column in COLUMNS else None
    return read(results) if read else results.get(column)


def hardware(results: Results) -> str:
    """Name what a run's time depends on."""
    found = results["hardware"]
    threads = f", {found['threads']} thread{'s' * (found['threads'] > 1)}"
    processes = f", {found['processes']} processes" if "processes" in found else ""
    return found["name"] + threads * (found["device"] == "cpu") + processes


def on(machine: str, column: str) -> Reader:
    """Read a column only from the runs on this hardware."""
    return lambda results: value(column, results) if hardware(results) == machine else None
