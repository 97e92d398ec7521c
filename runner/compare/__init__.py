"""Runs beside their published counterparts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...utils.files import Paths, own_or_bundled, user_path
from ..published.figures import Published, bundled
from ..report import home
from ..report.cells import Table
from ..report.descriptions import descriptions
from ..report.formats.markdown import markdown
from ..report.groups import group_runs
from ..report.output import Output
from ..report.quotes import read_quotes
from ..report.sources import read_sources
from ..store.runs import Run
from .curves import curve_drawings
from .logs import Pair, pair_drawing, pair_table, pairs_with_logs
from .table1 import table1_tables
from .tables import curve_tables, unmatched_table, verdict_table
from .verdicts import Comparison, compare_group, run_name


@dataclass(frozen=True)
class ComparisonReport:
    """What `compare` found: one comparison for each setting and source, and the tables of them."""

    comparisons: list[Comparison]
    tables: list[Table]
    files: Sequence[Path] = ()
    #: Each setting of ours beside each log on the same tasks.
    pairs: Sequence[Pair] = ()


def compare(
    sources: Paths = "runs",
    *,
    published: Paths = (),
    data_dir: str | Path = "data",
    output: str | Path | None = None,
    overwrite: bool = False,
) -> ComparisonReport:
    """Set runs beside published figures and PyCIL's logs, and write compare.md with the curves.

    `sources` are folders, records, sweep files and logs. `published` names tables of your own.
    """
    rows = [*bundled(), *(row for path in own_or_bundled(published) for row in read_quotes(path))]
    paths = own_or_bundled(sources) or [Path("runs")]
    found = comparison_report(read_sources(paths, user_path(data_dir))[0], rows)
    title, usual = home(paths)
    files = Output((usual if output is None else user_path(output)).resolve(), "compare", overwrite)
    drawings = [*map(pair_drawing, found.pairs), *curve_drawings(found.comparisons)]
    pictures = files.add_figures(drawings, ("png", "pdf"))
    page = files.add("compare.md", markdown(title, found.tables, pictures))
    files.finish()
    return replace(found, files=[page, *map(page.with_name, pictures)])


def comparison_report(runs: list[Run], rows: Sequence[Published]) -> ComparisonReport:
    described = descriptions(groups := group_runs(runs))
    names = {group: run_name(group, described[group]) for group in groups}
    by_group = {group: compare_group(group, rows, names[group]) for group in groups}
    comparisons = [comparison for found in by_group.values() for comparison in found]
    pairs = list(pairs_with_logs(names))
    paired = {group for pair in pairs for group in pair.groups}
    # Who checks a port need not read why it is like no published run.
    shown = [each for each in comparisons if not (each.group in paired and each.match.departures)]
    unmatched = {g: names[g] for g in groups if not by_group[g] and g not in paired}
    tables = [
        *map(pair_table, pairs),
        verdict_table(shown),
        *curve_tables(comparisons),
        *table1_tables(comparisons),
        unmatched_table(unmatched),
    ]
    return ComparisonReport(comparisons, [table for table in tables if table.rows], pairs=pairs)
