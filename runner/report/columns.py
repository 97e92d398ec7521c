"""The flat table behind every report: a row for each run, and these columns."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ...optimizers import Passes
from ...utils.errors import InputError, letters, plural, suggestion

Results = dict[str, Any]
Reader = Callable[[Results], float | None]


class Column(NamedTuple):
    title: str
    #: Without one, the value stands in the results under the column's name.
    read: Reader | None = None
    style: str = ".2f"
    #: 1 if more is better, −1 if less is, and 0 if no entry is to be called the best.
    better: int = 1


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
    on_cpu = all(each["device"] == "cpu" for each in _all_hardware(results))
    return phase_total("processor_seconds")(results) if on_cpu else None


def _size(key: str, title: str, pick: Callable[[list[Any]], Any] = itemgetter(-1)) -> Column:
    def read(results: Results) -> Any:
        sizes = [(entry or {}).get(key) for entry in results.get("sizes") or [None]]
        return None if None in sizes and pick is max else pick(sizes)

    return Column(title, read, ",.0f", -1)


SIZES = {
    "parameters": _size("parameters", "Parameters"),
    "trainable_parameters": _size("trainable_parameters", "Trainable parameters", max),
    "exemplar_bytes": _size("exemplar_bytes", "Exemplar bytes"),
    "state_bytes": _size("state_bytes", "State bytes"),
    "prediction_flops": _size("prediction_flops", "Prediction FLOPs"),
}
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


_PERCENTS = ("top1", "top5", "aaa", "acc")
#: The last task's figure has a name of its own.
_SAME = {f"{kind}top1": f"{kind}acc" for kind in ("", "nme_", "task_aware_", "balanced_")}
COLUMNS = {
    "aaa": Column("AAA"),
    "acc": Column("Acc"),
    "val_aaa": Column("Val AAA"),
    "val_acc": Column("Val Acc"),
    "nme_aaa": Column("Nearest-mean AAA"),
    "nme_acc": Column("Nearest-mean Acc"),
    "task_aware_aaa": Column("Task-aware AAA"),
    "task_aware_acc": Column("Task-aware Acc"),
    "balanced_acc": Column("Balanced Acc"),
    "all_domains_acc": Column("Acc on all domains"),
    "anytime_auc": Column("Anytime AUC"),
    "forgetting": Column("Forgetting", better=-1),
    "backward_transfer": Column("Backward transfer"),
    "forward_transfer": Column("Forward transfer"),
    **SIZES,
    "backward_passes": Column("Gradients", phase_total("backward_passes"), ",.0f", -1),
    "hessian_products": Column("Hessian products", phase_total("hessian_products"), ",.0f", -1),
    "passes": Column("Passes", _passes, ",.0f", -1),
    "seconds": Column("Training", phase_total("seconds"), ",.1f", 0),
    "processor_seconds": Column("Processor", _processor_seconds, ",.1f", 0),
    **{title: Column(title, _last_flatness(read), ".4g", 0) for title, read in FLATNESS.items()},
}
#: The columns of times. The second is the better, where all runs have it.
CLOCKS = "seconds", "processor_seconds"
#: The two by which rows are compared.
FIGURES = {key: COLUMNS[key].title for key in ("aaa", "acc")}


def value(column: str, results: Results) -> Any:
    """Return a run's entry in a column. Any key of the results is one too."""
    read = COLUMNS[column].read if column in COLUMNS else None
    return read(results) if read else results.get(column)


def number(column: str, results: Results) -> float | None:
    """Return a run's number in a column. Of one for each task, that is the last."""
    found = value(column, results)
    by_task = isinstance(found, list) and len(found) == len(results["top1"])
    found = found[-1] if by_task else found
    return found if type(found) in (int, float) and math.isfinite(found) else None


def column_of(key: str) -> Column:
    return COLUMNS.get(key) or Column(
        key, style=".2f" if key.endswith(_PERCENTS) else ".4g", better=0
    )


def chosen_keys(words: Sequence[str], runs: Iterable[Results]) -> list[str]:
    """Find each column by its key or title, or else among the numbers in these results."""
    own = dict.fromkeys(
        key for results in runs for key in results if number(key, results) is not None
    )
    known = {letters(name): key for key in COLUMNS for name in (key, COLUMNS[key].title)}
    known = (
        {letters(key): key for key in own} | known | {letters(word): _SAME[word] for word in _SAME}
    )
    for word in words:
        if word not in own and letters(word) not in known:
            hint = suggestion(word, [*COLUMNS, *own]) or f"Choose from: {', '.join(COLUMNS)}."
            raise InputError(f"columns: these runs have no number called {word!r}. {hint}")
    found = (_SAME.get(word, word) if word in own else known[letters(word)] for word in words)
    return list(dict.fromkeys(found))


def hardware(results: Results) -> str:
    """Name what a run's time depends on."""
    return " + ".join(sorted({*map(_hardware_name, _all_hardware(results))}))


def _all_hardware(results: Results) -> list[dict[str, Any]]:
    return results.get("all_hardware") or [results["hardware"]]


def _hardware_name(found: dict[str, Any]) -> str:
    threads = f", {plural(found['threads'], 'thread')}" if found["device"] == "cpu" else ""
    processes = f", {found['processes']} processes" if "processes" in found else ""
    return found["name"] + threads + processes


def on(machine: str, column: str) -> Reader:
    """Read a column only from the runs on this hardware."""
    return lambda results: value(column, results) if hardware(results) == machine else None
