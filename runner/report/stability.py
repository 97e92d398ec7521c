"""The stability-gap tables."""

from ...analysis.metrics import Spread
from .formats import Table, Text
from .groups import Group
from .layout import without_empty_columns
from .published import Row, thesis_row
from .statistics import partition


def _with_error(spread: Spread | None, digits: int = 2) -> str:
    if spread is None:
        return ""
    error = spread.standard_error
    return f"{spread.mean:.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")


def _published(row: Row | None, column: str) -> str:
    return f"{row[column]} ± {row[f'{column}_error']}" if row and row[column] else ""


def stability_tables(groups: list[Group]) -> list[Table]:
    tables = []
    watched = [group for group in groups if any("stability" in r for r in group.finished.values())]
    for benchmark, members in partition(watched, lambda group: group.place.column).items():
        finals: list[dict[str, Text]] = []
        dips: list[dict[str, Text]] = []
        for group in members:
            row, tasks = thesis_row(group), group.runs[0].tasks
            names: dict[str, Text] = {"n": str(len(finished := group.finished.values()))}
            final, last_rows = dict(names), [r["accuracy_matrix"][-1] for r in finished]
            for task in range(tasks):
                tested = [row[task] for row in last_rows if row[task] is not None]
                final[f"Task {task}"] = _with_error(Spread.of(tested) if tested else None)
                final[f"Published, task {task}"] = _published(row, f"acc{task}")
            worst = {"min-ACC": "min_acc", "WC-ACC": "wc_acc"}
            finals.append(final | {name: _with_error(group.spread(worst[name])) for name in worst})
            dips += [names | _switch_cells(group, switch, row) for switch in range(1, tasks)]
        note = "Mean ± standard error. Published figures are from Sycheva (2025)."
        title = f"{benchmark}: final accuracy by task"
        tables.append(without_empty_columns(title, finals, note, members))
        note += (
            " MD is the first task's largest drop, in points; beside a published figure it is "
            "taken over all later tasks, as the thesis's code does. RS counts steps from the "
            "switch to recovery, and averages only the runs that recovered."
        )
        owners = [group for group in members for _ in range(1, group.runs[0].tasks)]
        tables.append(without_empty_columns(f"{benchmark}: stability gap", dips, note, owners))
    return tables


def _switch_cells(group: Group, switch: int, row: Row | None) -> dict[str, Text]:
    def spread(key: str) -> Spread | None:
        return group.spread(lambda results: results["stability"][switch - 1][key])

    recovery = spread("recovery_steps")
    lost = len(group.finished) - (recovery.n if recovery else 0)
    return {
        "Switch": str(switch),
        "MD": _with_error(spread("max_drop_until_end" if row else "max_drop")),
        "Published MD": _published(row, f"md{switch}"),
        "RS": "; ".join(
            filter(None, [_with_error(recovery, 0), f"{lost} not recovered" if lost else ""])
        ),
        "Published RS": _published(row, f"rs{switch}"),
        "RS from the minimum": _with_error(spread("recovery_from_minimum"), 0),
        "Area": _with_error(spread("area"), 0),
    }
