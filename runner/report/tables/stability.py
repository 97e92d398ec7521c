"""The stability-gap tables."""

from collections.abc import Sequence

from ....analysis.metrics import Spread
from ..cells import Cell, Mean, Table
from ..columns import Column
from ..groups import Group
from ..pivot import Pivot
from ..published import ThesisRow, thesis_row
from .parts import Row, entry_table

_NOTE = "Mean ± standard error. Tasks count from 1. Published figures are from Sycheva (2025)."
_GAP_NOTE = (
    "The maximum drop (MD) is the first task's, in points; beside a published figure it is taken "
    "over all later tasks, as the thesis's code does. Recovery steps (RS) count from the switch, "
    "and average only the runs that recovered."
)


def stability_tables(pivot: Pivot) -> list[Table]:
    tables = []
    watched = pivot.where(lambda entry: not pivot.tuning and entry.group.by_seed("stability"))
    for benchmark, part in watched.by_benchmark().items():
        finals = [(entry, _final_cells(entry.group)) for entry in part]
        dips = [
            (entry, _switch_cells(entry.group, switch))
            for entry in part
            for switch in range(1, entry.group.runs[0].tasks)
        ]
        tables += [
            entry_table(f"{benchmark}: final accuracy by task", part, finals, _NOTE),
            entry_table(f"{benchmark}: stability gap", part, dips, f"{_NOTE} {_GAP_NOTE}"),
        ]
    return tables


def _with_error(spread: Spread | None, decimals: int = 2, marks: Sequence[str] = ()) -> Cell:
    return (
        Mean(Column("", decimals=decimals), spread, "error", marks=marks) if spread or marks else ""
    )


def _published(row: ThesisRow | None, column: str) -> str:
    return f"{row[column]} ± {row[f'{column}_error']}" if row and row[column] else ""


def _final_cells(group: Group) -> Row:
    thesis = thesis_row(group)
    row: Row = {"Seeds": str(len(group.finished))}
    last_rows = [results["accuracy_matrix"][-1] for results in group.finished.values()]
    for task in range(group.runs[0].tasks):
        tested = [last[task] for last in last_rows if last[task] is not None]
        row[f"Task {task + 1}"] = _with_error(Spread.of(tested) if tested else None)
        row[f"Published, task {task + 1}"] = _published(thesis, f"acc{task}")
    row["Minimum accuracy"] = _with_error(group.spread("min_acc"))
    row["Worst-case accuracy"] = _with_error(group.spread("wc_acc"))
    return row


def _switch_cells(group: Group, switch: int) -> Row:
    def spread(key: str) -> Spread | None:
        return group.spread(lambda results: results["stability"][switch - 1][key])

    thesis, recovery = thesis_row(group), spread("recovery_steps")
    lost = len(group.finished) - (recovery.n if recovery else 0)
    return {
        "Seeds": str(len(group.finished)),
        "Switch to task": str(switch + 1),
        "Maximum drop": _with_error(spread("max_drop_until_end" if thesis else "max_drop")),
        "Published drop": _published(thesis, f"md{switch}"),
        "Recovery steps": _with_error(recovery, 0, [f"{lost} not recovered"] if lost else []),
        "Published steps": _published(thesis, f"rs{switch}"),
        "Steps from the minimum": _with_error(spread("recovery_from_minimum"), 0),
        "Area": _with_error(spread("area"), 0),
    }
