"""Tables and figures of runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...utils.errors import InputError
from ...utils.files import Paths, own_or_bundled, user_path
from ...utils.logs import log
from ...utils.options import parse
from ..store.runs import Run, save_runs
from ..sweep.report_options import ReportOptions
from . import tables
from .axis_plot import axis_drawings
from .comparison import compare
from .cost_plot import cost_drawings
from .drawing import Drawing
from .formats import Table, latex, markdown, page, spreadsheet
from .grouping import group_runs, name_groups
from .groups import Group
from .look import figure_settings
from .main_table import main_numbers, main_table
from .matrix_plot import matrix_drawings
from .output import FORMATS, Output
from .plots import curve_drawings
from .quotes import Quote, quotes
from .selection import choice_table, choose
from .sources import Study, is_sweep_file, read_sources
from .spreadsheets import long_form, numbers
from .stability import stability_tables

#: Groups that are compared with each other, and the tuning sweep that they are, if any.
Part = tuple[Study | None, list[Group]]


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
    #: An entry for each line of report-runs.csv.
    runs: list[dict[str, Any]]


def report(
    sources: Paths = "runs",
    *,
    data_dir: str | Path = "data",
    output: str | Path | None = None,
    quote: Paths = (),
    style: str | Path | None = None,
    formats: str | Sequence[str] = FORMATS,
    save: str | Path | None = None,
    overwrite: bool = False,
    **keys: Any,
) -> Report:
    """Write tables and figures of runs.

    `sources` are folders, files of records and sweep files. `quote` names CSV files of other
    papers' figures, `style` a Matplotlib style, and `save` a file that gets the runs' records.
    The `keys` are those of a sweep file's `report`, such as `rows`, `baseline` and `columns`.
    """
    given = {k: list(v) if isinstance(v, tuple) else v for k, v in keys.items() if v is not None}
    parse(ReportOptions, given)
    if isinstance(formats, str):
        formats = [] if formats == "none" else formats.lower().split(",")
    if unknown := [kind for kind in formats if kind not in FORMATS]:
        raise InputError(f"formats: {unknown[0]!r} is not one of {', '.join(FORMATS)}.")
    paths = own_or_bundled(sources) or [Path("runs")]
    runs, studies = read_sources(paths, user_path(data_dir))
    if save is not None:
        log.info("%s holds %d run(s).", save, save_runs(runs, save, overwrite))
    parts = comparisons(runs, studies, **given)
    title, usual = home(paths)
    folder = (usual if output is None else user_path(output)).resolve()
    files, last = Output(folder, overwrite=overwrite), parts[-1][1]
    if quote and last[0].tuning:
        raise InputError(
            "quote: a tuning sweep shows no test accuracy to set other figures beside."
        )
    quoted = quotes(own_or_bundled(quote), last)
    settings = figure_settings(last[0].place.options, style) if formats else {}
    drawings = [drawing._replace(settings=settings) for drawing in _drawings(studies, parts)]
    pictures = files.add_figures(drawings, formats)
    everything = name_groups([group for _, groups in parts for group in groups])
    appendix = [tables.problem_table(runs, folder), tables.settings_table(everything)]
    files.add_tables(results := _tables(parts, quoted))
    shown = results + [table for table in appendix if table.rows]
    by_run = long_form(everything)
    written = [
        files.add("report.md", markdown(title, shown, pictures)),
        files.add("report.csv", spreadsheet(numbers(everything))),
        files.add("report.tex", latex(title, shown)),
        files.add("report.html", page(title, shown, pictures)),
        files.add("report-runs.csv", spreadsheet(by_run)),
    ]
    files.finish()
    return Report(written, files.figures, main_numbers(last, quoted), by_run)


def comparisons(runs: list[Run], studies: list[Study], **asked: Any) -> list[Part]:
    """Group and lay out the runs: each sweep with `select` alone, then all others together."""
    tuning = [study for study in studies if study.select]
    tuned = {id(run) for study in tuning for run in study.runs}
    rest = [run for run in runs if id(run) not in tuned]
    if "rows" in asked:  # What the file says of its own rows does not hold for others.
        asked = {"baseline": None, **_NO_ROWS_NAMED} | asked
    common = {key: asked[key] for key in asked.keys() & {"spread", "titles"}}
    parts: list[Part] = [(s, _compare(s.runs, [s], common if rest else asked)) for s in tuning]
    others = [study for study in studies if not study.select]
    return parts + ([(None, _compare(rest, others, asked))] if rest else [])


def _compare(runs: list[Run], studies: list[Study], asked: dict[str, Any]) -> list[Group]:
    listed = {id(run) for study in studies for run in study.runs}
    select = studies[0].select if studies else None
    groups = group_runs(runs)
    for group in groups:
        group.planned, group.tuning = id(group.runs[0]) in listed, select is not None
    # A file's choices speak of its own axes, so they hold only if no other runs are mixed in.
    agreed = all(g.planned and g.labels.keys() == groups[0].labels.keys() for g in groups)
    agreed = agreed and all(study.report == studies[0].report for study in studies)
    stated = studies[0].report.model_dump() if agreed and studies[0].report else {}
    contexts = {path: context for study in studies for path, context in study.contexts.items()}
    options = parse(ReportOptions, stated | asked)
    usual = select.over if select and agreed else []
    if options.rows and "baseline" in asked and "rows" not in asked:
        # A baseline that is none of the file's rows asks for other rows.
        options, usual = options.model_copy(update={"rows": None}), options.row_axes
    return compare(groups, options, contexts, usual)


def _drawings(studies: list[Study], parts: list[Part]) -> list[Drawing]:
    found = list(axis_drawings(studies, parts[0][1][0].place.options.spread))
    for kind in (curve_drawings, matrix_drawings, cost_drawings):
        for study, groups in parts:
            start = f"{study.name}: " if study and parts[1:] else ""
            found += [drawing._replace(caption=start + drawing.caption) for drawing in kind(groups)]
    return found


def _tables(parts: list[Part], quoted: list[Quote]) -> list[Table]:
    found = []
    for study, groups in parts:
        first, rest = main_table(groups, [] if study else quoted), tables.benchmark_tables(groups)
        if study is None:
            found += [first, *rest, *stability_tables(groups), tables.flatness_table(groups)]
        else:
            own = [first, choice_table(choose(study)), *rest, tables.flatness_table(groups)]
            start = f"{study.name}: " if len(parts) > 1 else ""
            found += [table._replace(title=start + table.title) for table in own]
    return [table for table in found if table.rows]


def home(paths: list[Path]) -> tuple[str, Path]:
    """Return a report's title, and where it goes unless the user says."""
    first = next(filter(is_sweep_file, paths), paths[0])
    if first.is_dir():
        return first.resolve().name, first
    return first.stem, Path("runs", f"{first.stem}-report")
