"""Tables and figures of runs.

`groups` averages runs over their seeds, `run_table` gives each group its place on every axis, and
`layout` pivots that table. Each file in `tables/` and `figures/` is a view of the `Pivot`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...utils.errors import InputError
from ...utils.files import Paths, own_or_bundled, user_path
from ...utils.logs import log
from ...utils.options import parse
from ..store.runs import Run, save_runs
from ..sweep.report_options import ReportOptions
from .cells import Table
from .figures import result_drawings
from .figures.axis import axis_drawings
from .figures.drawing import Drawing
from .figures.look import figure_settings
from .formats.html import page
from .formats.latex import latex
from .formats.markdown import markdown
from .formats.spreadsheet import spreadsheet
from .groups import group_runs
from .layout import lay_out
from .long_form import RunLines, long_form, long_spreadsheet
from .output import FORMATS, Output
from .pivot import Pivot
from .quotes import Quote, quotes
from .selection import choice_table, choose
from .sources import is_sweep_file, read_sources
from .spreadsheets import numbers
from .study import Study
from .tables import result_tables
from .tables.accuracy import main_numbers
from .tables.appendix import problem_table, settings_table

#: Runs that are compared with each other, and the tuning sweep that they are, if any.
Part = tuple[Study | None, Pivot]
_NO_ROWS_NAMED: dict[str, Any] = {"names": {}, "order": [], "stress": [], "colours": {}}


@dataclass(frozen=True)
class Report:
    """What `report` has written, with the figures and numbers for further work."""

    #: The paths of the main files.
    files: list[Path]
    #: Matplotlib's figures, by the names of their files.
    figures: dict[str, Any]
    #: An entry for each cell of the main table.
    table: list[dict[str, Any]]
    _lines: list[RunLines] = field(repr=False)

    @cached_property
    def runs(self) -> list[dict[str, Any]]:
        """An entry for each line of report-runs.csv."""
        return [entry for run in self._lines for entry in run.entries()]


def report(
    sources: Paths = "runs",
    *,
    data_dir: str | Path = "data",
    output: str | Path | None = None,
    only: Sequence[str] = (),
    quote: Paths = (),
    style: str | Path | None = None,
    formats: str | Sequence[str] = FORMATS,
    save: str | Path | None = None,
    overwrite: bool = False,
    plugin: Paths = (),
    trust_plugins: bool = False,
    allow_stale: bool = False,
    **keys: Any,
) -> Report:
    """Write tables and figures of runs.

    `sources` are folders, files of records and sweep files, and `only` has KEY=VALUE texts that
    keep a slice of their runs. `quote` names CSV files of other papers' figures, `style` a
    Matplotlib style, and `save` a file that gets the runs' records. The `keys` are those of a
    sweep file's `report`, such as `rows`, `baseline` and `columns`. The keys `confusion` and
    `tsne` open checkpoints, for which the last three arguments are those of `load`.
    """
    given = {k: list(v) if isinstance(v, tuple) else v for k, v in keys.items() if v is not None}
    parse(ReportOptions, given)
    if isinstance(formats, str):
        formats = [] if formats == "none" else formats.lower().split(",")
    if unknown := [kind for kind in formats if kind not in FORMATS]:
        raise InputError(f"formats: {unknown[0]!r} is not one of {', '.join(FORMATS)}.")
    paths = own_or_bundled(sources) or [Path("runs")]
    runs, studies = read_sources(paths, user_path(data_dir), only)
    if save is not None:
        log.info("%s holds %d run(s).", save, save_runs(runs, save, overwrite))
    parts = pivots(runs, studies, **given)
    title, usual = home(paths)
    folder = (usual if output is None else user_path(output)).resolve()
    files, every, last = Output(folder, overwrite=overwrite), [p for _, p in parts], parts[-1][1]
    _refuse_test_figures_in_tuning(last, quote)
    quoted = quotes(own_or_bundled(quote), last)
    pictures = {}
    if formats:
        settings, drawings = figure_settings(last.options, style), _drawings(studies, parts)
        if last.options.confusion or last.options.tsne:
            from ..load import load
            from .figures.models import model_drawings

            opener = partial(
                load,
                device="auto",
                plugin=plugin,
                trust_plugins=trust_plugins,
                allow_stale=allow_stale,
            )
            drawings += model_drawings(last, opener, user_path(data_dir))
        pictures = files.add_figures(
            [each._replace(settings=settings) for each in drawings], formats
        )
    files.add_tables(results := _tables(parts, quoted))
    groups = [group for pivot in every for group in pivot.groups]
    problems, appendix = _filled([problem_table(runs, folder)]), _filled([settings_table(groups)])
    shown, by_run = [*results, *problems, *appendix], long_form(every)
    written = [
        files.add("report.md", markdown(title, shown, pictures)),
        files.add("report.csv", spreadsheet(numbers(every))),
        files.add("report.tex", latex(title, shown)),
        files.add("report.html", page(title, results + problems, pictures, appendix)),
        files.add("report-runs.csv", long_spreadsheet(by_run)),
    ]
    files.finish()
    return Report(written, files.figures, main_numbers(last, quoted), by_run)


def _refuse_test_figures_in_tuning(pivot: Pivot, quote: Paths) -> None:
    options = pivot.options
    asked = {
        "quote": quote,
        "published": options.published,
        "confusion": options.confusion,
        "tsne": options.tsne,
    }
    for key in filter(asked.get, asked) if pivot.tuning else ():
        raise InputError(f"{key}: a tuning sweep shows no test accuracy. Use it after rerun.")


def pivots(runs: list[Run], studies: list[Study], **asked: Any) -> list[Part]:
    """Pivot each sweep with `select` alone, and then all other runs together."""
    tuning = [study for study in studies if study.select]
    tuned = {id(run) for study in tuning for run in study.runs}
    rest = [run for run in runs if id(run) not in tuned]
    if "rows" in asked:  # What the file says of its own rows does not hold for others.
        asked = {"baseline": None, **_NO_ROWS_NAMED} | asked
    common = {key: asked[key] for key in asked.keys() & {"spread", "titles", "bands"}}
    parts: list[Part] = [(s, _pivot(s.runs, [s], common if rest else asked)) for s in tuning]
    others = [study for study in studies if not study.select]
    return parts + ([(None, _pivot(rest, others, asked))] if rest else [])


def _pivot(runs: list[Run], studies: list[Study], asked: dict[str, Any]) -> Pivot:
    listed = {id(run) for study in studies for run in study.runs}
    select = studies[0].select if studies else None
    groups = group_runs(runs)
    in_sweep = all(id(group.runs[0]) in listed for group in groups)
    # A file's choices speak of its own axes, so they hold only if no other runs are mixed in.
    agreed = in_sweep and all(group.labels.keys() == groups[0].labels.keys() for group in groups)
    agreed = agreed and all(study.report == studies[0].report for study in studies)
    stated = studies[0].report.model_dump() if agreed and studies[0].report else {}
    contexts = {path: context for study in studies for path, context in study.contexts.items()}
    options = parse(ReportOptions, stated | asked)
    usual = select.over if select and agreed else []
    if options.rows and "baseline" in asked and "rows" not in asked:
        # A baseline that is none of the file's rows asks for other rows.
        options, usual = options.model_copy(update={"rows": None}), options.row_axes
    sliced = any(study.whole for study in studies)
    return lay_out(groups, options, contexts, usual, in_sweep, select is not None, sliced)


def _drawings(studies: list[Study], parts: list[Part]) -> list[Drawing]:
    found = list(axis_drawings(studies, parts[0][1].options))
    for study, pivot in parts:
        start = f"{study.name}: " if study and parts[1:] else ""
        found += [each._replace(caption=start + each.caption) for each in result_drawings(pivot)]
    return found


def _tables(parts: list[Part], quoted: list[Quote]) -> list[Table]:
    found = []
    for study, pivot in parts:
        tables = result_tables(pivot, [] if study else quoted)
        if study:
            tables[1:1] = _filled([choice_table(choose(study.whole or study))])
        start = f"{study.name}: " if study and parts[1:] else ""
        found += [table._replace(title=start + table.title) for table in tables]
    return found


def _filled(tables: list[Table]) -> list[Table]:
    return [table for table in tables if table.rows]


def home(paths: list[Path]) -> tuple[str, Path]:
    """Return a report's title, and where it goes unless the user says."""
    first = next(filter(is_sweep_file, paths), paths[0])
    if first.is_dir():
        return first.resolve().name, first
    return first.stem, Path("runs", f"{first.stem}-report")
