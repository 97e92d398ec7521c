"""The tables of a report. Each is a view of its pivot."""

from collections.abc import Sequence

from ..cells import Table
from ..pivot import Pivot
from ..quotes import Quote
from .ablation import ablation_table
from .accuracy import main_table
from .by_task import task_table
from .cost import cost_table, size_table
from .details import detail_table, flatness_table
from .differences import difference_table, pooled_table
from .stability import stability_tables

#: The tables that each benchmark gets.
_BY_BENCHMARK = (difference_table, pooled_table, task_table, detail_table, cost_table, size_table)


def result_tables(pivot: Pivot, quotes: Sequence[Quote] = ()) -> list[Table]:
    tables = [main_table(pivot, quotes), ablation_table(pivot)]
    for benchmark, part in pivot.by_benchmark().items():
        tables += [make(benchmark, part) for make in _BY_BENCHMARK]
    tables += [*stability_tables(pivot), flatness_table(pivot)]
    return [table for table in tables if table and table.rows]
