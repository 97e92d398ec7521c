"""Tables as Markdown, CSV, LaTeX and HTML. In each, whatever a cell says stays text."""

import base64
import csv
import html
import io
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .escaping import inert, latex_text, markdown_text


class Marked(NamedTuple):
    """A cell that is the best (rank 1) or second best (2) of its kind."""

    text: str
    rank: int


Text = str | Marked


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Text]]
    note: str = ""
    #: For each column, a title that it shares with its neighbours, or none.
    spans: Sequence[str] = ()
    #: How many columns at the left name the row. If two, the first names a block of rows.
    names: int = 1
    #: A line below the last row, in LaTeX.
    footer: str = ""
    #: The rows that have a line above them.
    rules: Collection[int] = ()


class Picture(NamedTuple):
    caption: str
    png: bytes


def _spans(table: Table) -> list[tuple[str, int]]:
    return [(title, len(list(same))) for title, same in itertools.groupby(table.spans)]


def _opens_block(table: Table, row: int) -> bool:
    return table.names == 2 and row > 0 and table.rows[row][0] != table.rows[row - 1][0]


def _cells(row: Sequence[Text], escape: Any, best: str, second: str) -> list[str]:
    marked = (cell if isinstance(cell, Marked) else Marked(cell, 0) for cell in row)
    return [{1: best, 2: second}.get(cell.rank, "%s") % escape(cell.text) for cell in marked]


def markdown(title: str, tables: Sequence[Table], pictures: Mapping[str, Picture]) -> str:
    parts = [f"# {markdown_text(title)}"]
    for table in tables:
        titles = itertools.zip_longest(table.spans, table.header)
        header = [": ".join(filter(None, pair)) for pair in titles]
        rows = [_cells(row, markdown_text, "**%s**", "*%s*") for row in (header, *table.rows)]
        rows.insert(1, ["---"] * len(header))
        grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        parts += [f"## {markdown_text(table.title)}", grid, markdown_text(table.note)]
    for file, picture in pictures.items():
        parts += [f"## {markdown_text(picture.caption)}", f"![]({file})"]
    return "\n\n".join(filter(None, parts)) + "\n"


def spreadsheet(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        rounded = round(value, 4) if isinstance(value, float) else value
        return inert(value) if isinstance(value, str) else rounded

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [rows[0].keys(), *(map(cell, row.values()) for row in rows)] if rows else []
    )
    return text.getvalue()


def _tabular(table: Table, columns: str | None = None) -> list[str]:
    """A booktabs table that shrinks if it is wider than the line."""

    def line(row: Sequence[Text]) -> str:
        return " & ".join(_cells(row, latex_text, r"\textbf{%s}", r"\underline{%s}")) + r" \\"

    columns = columns or "".join(
        "r" if all(re.fullmatch(r"[\d.,]*", str(cell)) for cell in column) else "l"
        for column in zip(*table.rows, strict=True)
    )
    lines = [
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
        r"\toprule",
    ]
    if spans := _spans(table):
        ends = itertools.accumulate(count for _, count in spans)
        titles = (rf"\multicolumn{{{count}}}{{c}}{{{latex_text(title)}}}" for title, count in spans)
        rules = (
            rf"\cmidrule(lr){{{end - count + 1}-{end}}}"
            for (title, count), end in zip(spans, ends, strict=True)
            if title
        )
        lines += [" & ".join(titles) + r" \\", "".join(rules)]
    lines += [line(table.header), r"\midrule"]
    for number, row in enumerate(table.rows):
        opens = _opens_block(table, number)
        lines += [r"\midrule"] if number in table.rules else ([r"\addlinespace"] if opens else [])
        lines.append(line(["", *row[1:]] if table.names == 2 and number and not opens else row))
    lines.append(r"\bottomrule")
    return [*lines, r"\end{tabular}}%"]


def fragment(table: Table) -> str:
    """One table to `\\input`. It needs booktabs, and graphicx if it is to shrink."""
    lines = [
        *(f"% {latex_text(text)}" for text in (table.title, table.note) if text),
        r"\begingroup\small\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}%",
        *_tabular(table),
        *(
            [rf"\par\smallskip{{\footnotesize {latex_text(table.footer)}\par}}"]
            if table.footer
            else []
        ),
        r"\endgroup",
    ]
    return "\n".join(lines) + "\n"


def latex(title: str, tables: Sequence[Table]) -> str:
    lines = [
        r"\documentclass{article}",
        r"\usepackage[landscape,margin=15mm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\setlength{\parindent}{0pt}",
        r"\begin{document}",
        rf"\section*{{{latex_text(title)}}}",
    ]
    for table in tables:
        columns, per_page = ("llp{18cm}", 10) if table.title == "Settings" else (None, 28)
        lines.append(rf"\subsection*{{{latex_text(table.title)}}}")
        for start in range(0, len(table.rows), per_page):
            rules = {number - start for number in table.rules} - {0}
            part = table._replace(rows=table.rows[start : start + per_page], rules=rules, footer="")
            lines += [*_tabular(part, columns), r"\par\medskip"]
        lines.append(rf"{{\small {latex_text(table.note)}\par}}")
    return "\n".join([*lines, r"\end{document}", ""])


_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 80rem; padding: 0 1rem;
       color: #1b1f24; background: white; overflow-wrap: break-word }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: left; border-bottom: 1px solid #e3e6ea }
th { vertical-align: bottom }
th[colspan]:empty { border: none }
thead tr:last-child th { border-bottom: 2px solid #1b1f24 }
.block td { border-top: 2px solid #aab1b9 }
td { white-space: nowrap; background: white }
td.long { white-space: normal; min-width: 24rem }
td.name { position: sticky; left: 0 }
td.name span { display: block; width: max-content; min-width: min-content; max-width: 36vw;
               white-space: normal }
tr:hover td { background: #f3f6fa }
p { color: #50575e; font-size: 13px; max-width: 60rem }
figure { display: inline-block; vertical-align: top; margin: 2rem 1.5rem 0 0; max-width: 100% }
figcaption { font-weight: 600; margin-bottom: .5rem }
img { width: 100% }
@media (max-width: 40rem) { th, td { padding: .25rem .35rem } table { font-size: 12px } }
"""


def _html_table(table: Table) -> str:
    spans = "".join(f'<th colspan="{n}">{html.escape(title)}</th>' for title, n in _spans(table))
    header = "".join(f"<th>{html.escape(name)}</th>" for name in table.header)
    rows = []
    for number, row in enumerate(table.rows):
        # The row's name stays in sight while a narrow screen scrolls the rest.
        cells = (
            f'<td class="name"><span>{cell}</span></td>'
            if column == table.names - 1
            else f'<td class="long">{cell}</td>'
            if len(cell) > 80
            else f"<td>{cell}</td>"
            for column, cell in enumerate(_cells(row, html.escape, "<b>%s</b>", "<u>%s</u>"))
        )
        start = (
            '<tr class="block">' if _opens_block(table, number) or number in table.rules else "<tr>"
        )
        rows.append(f"{start}{''.join(cells)}</tr>\n")
    return (
        f'<h2>{html.escape(table.title)}</h2>\n<div class="scroll"><table>\n'
        f"<thead>{spans and f'<tr>{spans}</tr>'}<tr>{header}</tr></thead>\n"
        f"<tbody>\n{''.join(rows)}</tbody></table></div>\n<p>{html.escape(table.note)}</p>"
    )


def _html_picture(picture: Picture) -> str:
    caption, pixels = html.escape(picture.caption), int.from_bytes(picture.png[16:20])
    source = f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"
    return (
        f'<figure style="width: {pixels * 0.55:.0f}px"><figcaption>{caption}</figcaption>\n'
        f'<img alt="{caption}" src="{source}"></figure>'
    )


def page(title: str, tables: Sequence[Table], pictures: Mapping[str, Picture]) -> str:
    parts, images = list(map(_html_table, tables)), map(_html_picture, pictures.values())
    # The last table, of settings, is an appendix.
    content = "\n".join([*parts[:-1], *images, *parts[-1:]] if len(parts) > 1 else parts)
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f"<title>{html.escape(title)}</title>\n"
        f'<meta name="viewport" content="width=device-width">\n<style>{_STYLE}</style>\n'
        f"<h1>{html.escape(title)}</h1>\n{content}\n</html>\n"
    )
