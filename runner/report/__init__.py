"""Tables and plots of a folder of runs."""

from pathlib import Path

from ...utils.files import user_path, write_atomically
from ...utils.plotting import png_bytes
from ..sweep.runs import find_runs
from . import formats, tables
from .flatness import flatness_table
from .groups import group_runs
from .plots import figures
from .selection import selection_table
from .stability import stability_tables


def report(folder: str | Path = "runs", *, data_dir: str | Path = "data") -> list[Path]:
    """Write tables and plots of the runs in a folder, and return the main files' paths."""
    return write_report(user_path(folder), user_path(data_dir))


def write_report(folder: Path, data_dir: Path) -> list[Path]:
    """Write report.md, .csv, .tex and .html into `folder`, and return their paths."""
    folder = folder.resolve()
    runs = find_runs(folder, data_dir)
    groups = group_runs(runs)
    sections = [
        tables.paper_table(groups),
        *tables.benchmark_tables(groups),
        selection_table(folder, runs),
        *stability_tables(groups),
        flatness_table(groups),
        tables.problem_table(runs, folder),
        tables.settings_table(groups),
    ]
    filled = [table for table in sections if table.rows]
    pictures = {}
    for number, (caption, figure) in enumerate(figures(groups, folder), 1):
        pictures[f"report-{number}.png"] = picture = formats.Picture(caption, png_bytes(figure))
        write_atomically(folder / f"report-{number}.png", picture.png)
    texts = {
        "md": formats.markdown(folder.name, filled, pictures),
        "csv": formats.spreadsheet(tables.numbers(groups)),
        "tex": formats.latex(folder.name, filled),
        "html": formats.page(folder.name, filled, pictures),
    }
    for suffix, text in texts.items():
        write_atomically(folder / f"report.{suffix}", text.encode(errors="replace"))
    return [folder / f"report.{suffix}" for suffix in texts]
