"""The table of flatness measured during training."""

from collections.abc import Callable
from typing import Any

from ..config.labels import assignments
from .formats import Table, Text
from .groups import Group
from .layout import figure_title, mean_cell, without_empty_columns

FLATNESS: dict[str, Callable[[dict[str, Any]], float | None]] = {
    "Top eigenvalue": lambda found: found.get("eigenvalues", [None])[0],
    "Trace": lambda found: found.get("trace", {}).get("value"),
    "Tr(HΣ)": lambda found: found.get("noise", {}).get("value"),
    "Sharpness, zeroth order": lambda found: found.get("sharpness", {}).get("zeroth_order"),
    "Sharpness, first order": lambda found: found.get("sharpness", {}).get("first_order"),
}


def flatness_table(groups: list[Group]) -> Table:
    measured = [
        group
        for group in groups
        if group.finished and all(results.get("flatness") for results in group.finished.values())
    ]
    several, rows = len({group.place.column for group in measured}) > 1, []
    for group in measured:
        row: dict[str, Text] = {
            "Benchmark": group.place.column * several,
            figure_title(group, "acc"): str(group.spread(group.shown("acc"))),
            "Forgetting": "" if group.tuning else mean_cell(group, "forgetting", ".2f"),
        }
        for title, read in FLATNESS.items():
            if spread := group.spread(lambda results: read(results["flatness"][-1])):  # noqa: B023
                deviation = f" ± {spread.deviation:.2g}" if spread.deviation else ""
                row[title] = f"{spread.mean:.4g}{deviation}"
        choices = assignments(
            group.config["track_flatness"], ("data", "split", "samples", "loss", "batchnorm")
        )
        rows.append(row | {"Measured on": choices})
    note = "After the last task: mean ± sample deviation."
    return without_empty_columns("Flatness", rows, note, measured)
