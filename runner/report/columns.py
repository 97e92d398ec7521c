"""The numbers that a report can show of a run. A new column is one more entry in `COLUMNS`."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ...utils.errors import InputError, letters, plural, suggestion
from ..config.labels import in_words

Results = dict[str, Any]
Reader = Callable[[Results], float | None]


class Column(NamedTuple):
    title: str
    #: Without one, the value stands in the results under the column's name.
    read: Reader | None = None
    #: 1 if more is better, −1 if less is, and 0 if no entry is to be called the best.
    better: int = 1
    #: None shows three significant digits.
    decimals: int | None = 2
    #: What tables divide the value by, and the name of that unit.
    scale: float = 1
    unit: str = ""

    @property
    def header(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def text(self, mean: float, width: float | None = None) -> str:
        """Write a mean, and after ± its spread."""
        decimals, shown = self.decimals, abs(mean) / self.scale
        if decimals is None:
            decimals = max(0, 2 - math.floor(math.log10(shown))) if shown else 0
        figures = [mean] if width is None else [mean, width]
        return " ± ".join(f"{figure / self.scale:,.{decimals}f}" for figure in figures)


def phase_total(key: str) -> Reader:
    def total(results: Results) -> float | None:
        parts = [phase.get(key) for phase in results["phases"]]
        return sum(parts) if parts and None not in parts else None

    return total


def _passes(results: Results) -> float | None:
    """Count a run's work in gradients, of which a Hessian product is worth two."""
    gradients, products = value("backward_passes", results), value("hessian_products", results)
    return None if gradients is None or products is None else gradients + 2 * products


def _processor_seconds(results: Results) -> float | None:
    """The processor's time says little if a GPU did the work."""
    on_cpu = all(each["device"] == "cpu" for each in _all_hardware(results))
    return phase_total("processor_seconds")(results) if on_cpu else None


def _size(key: str, pick: Callable[[list[Any]], Any] = itemgetter(-1)) -> Reader:
    def read(results: Results) -> Any:
        sizes = [(entry or {}).get(key) for entry in results.get("sizes") or [None]]
        return None if None in sizes and pick is max else pick(sizes)

    return read


def _cost(title: str, read: Reader | None, scale: float, unit: str) -> Column:
    return Column(title, read, better=-1, decimals=None, scale=scale, unit=unit)


SIZES = {
    "parameters": _cost("Parameters", _size("parameters"), 1e6, "M"),
    "trainable_parameters": _cost(
        "Trainable parameters", _size("trainable_parameters", max), 1e6, "M"
    ),
    "exemplar_bytes": _cost("Exemplars", _size("exemplar_bytes"), 1e6, "MB"),
    "state_bytes": _cost("Other state", _size("state_bytes"), 1e6, "MB"),
    "prediction_flops": _cost("Prediction", _size("prediction_flops"), 1e9, "GFLOPs"),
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
COLUMNS = {
    "aaa": Column("AAA"),
    "acc": Column("Acc"),
    "top5": Column("Top-5 Acc"),
    "val_aaa": Column("Validation AAA"),
    "val_acc": Column("Validation Acc"),
    "nme_aaa": Column("Nearest-mean AAA"),
    "nme_acc": Column("Nearest-mean Acc"),
    "task_aware_aaa": Column("Task-aware AAA"),
    "task_aware_acc": Column("Task-aware Acc"),
    "balanced_acc": Column("Balanced Acc"),
    "base_acc": Column("Base"),
    "novel_acc": Column("Novel"),
    "harmonic_acc": Column("Harmonic mean"),
    "many_shot_acc": Column("Many-shot"),
    "medium_shot_acc": Column("Medium-shot"),
    "few_shot_acc": Column("Few-shot"),
    "all_domains_acc": Column("Acc on all domains"),
    "anytime_auc": Column("Anytime AUC"),
    "forgetting": Column("Forgetting", better=-1),
    "backward_transfer": Column("Backward transfer"),
    "forward_transfer": Column("Forward transfer"),
    **SIZES,
    "backward_passes": Column("Gradients", phase_total("backward_passes"), -1, decimals=0),
    "hessian_products": Column("Hessian products", phase_total("hessian_products"), -1, decimals=0),
    "passes": Column("Passes", _passes, -1, decimals=0),
    "seconds": Column("Training time", phase_total("seconds"), 0, decimals=1, unit="s"),
    "processor_seconds": Column("Processor time", _processor_seconds, 0, decimals=1, unit="s"),
    "peak_memory_bytes": Column("Peak memory", None, 0, decimals=0, scale=1e6, unit="MB"),
    **{
        title: Column(title, _last_flatness(read), 0, decimals=None)
        for title, read in FLATNESS.items()
    },
}
#: The columns of times. The second is the better, where all runs have it.
CLOCKS = "seconds", "processor_seconds"
#: The columns that compare only between runs on the same hardware.
BY_HARDWARE = (*CLOCKS, "peak_memory_bytes")
#: The columns whose values are whole numbers.
COUNTS = (*SIZES, "backward_passes", "hessian_products", "passes", "peak_memory_bytes")
#: Other names by which a column is found. The last task's top1 is called Acc.
_ALIASES = {key.removesuffix("acc") + "top1": key for key in COLUMNS if key.endswith("acc")} | {
    "Val AAA": "val_aaa",
    "Val Acc": "val_acc",
    "Training": "seconds",
    "Processor": "processor_seconds",
}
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
    """Return one of ours, or a plain one for a number that a learner has added to its results."""
    return COLUMNS.get(key) or Column(
        in_words(key), better=0, decimals=2 if key.endswith(_PERCENTS) else None
    )


def spellings(key: str) -> list[str]:
    column = column_of(key)
    return [key, column.title, *(alias for alias in _ALIASES if _ALIASES[alias] == key)]


def chosen_keys(words: Sequence[str], runs: Iterable[Results]) -> list[str]:
    """Find each column by its key or title, or else among the numbers in these results."""
    own = dict.fromkeys(
        key for results in runs for key in results if number(key, results) is not None
    )
    known = {letters(key): key for key in own}
    known |= {letters(name): key for key in COLUMNS for name in spellings(key)}
    found = []
    for word in words:
        if word in own and word not in _ALIASES:
            found.append(word)
        elif letters(word) in known:
            found.append(known[letters(word)])
        else:
            hint = suggestion(word, [*COLUMNS, *own]) or f"Choose from: {', '.join(COLUMNS)}."
            raise InputError(f"columns: these runs have no number called {word!r}. {hint}")
    return list(dict.fromkeys(found))


def hardware(results: Results) -> str:
    """Name what a run's time depends on."""
    return " + ".join(sorted({*map(_hardware_name, _all_hardware(results))}))


def _all_hardware(results: Results) -> list[dict[str, Any]]:
    return results.get("all_hardware") or ([results["hardware"]] if "hardware" in results else [])


def _hardware_name(found: dict[str, Any]) -> str:
    threads = f", {plural(found['threads'], 'thread')}" if found["device"] == "cpu" else ""
    processes = f", {found['processes']} processes" if "processes" in found else ""
    return found["name"] + threads + processes


def on(machine: str, column: str) -> Reader:
    """Read a column only from the runs on this hardware."""
    return lambda results: value(column, results) if hardware(results) == machine else None
