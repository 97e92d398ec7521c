"""Tables for pdflatex: each alone for a paper, and all in one document."""

import itertools
import re
from collections.abc import Sequence

from ..cells import NOTHING, TICK, Cell, Mean, Quoted, Table
from .condensing import condensed
from .escaping import latex_text
from .parts import Markup, spans_of

_MARKUP = Markup(latex_text, r"\textbf{%s}", r"\underline{%s}", "$^{%s}$")


def _alignment(cells: Sequence[Cell]) -> str:
    """Centre ticks, and line up figures by their last digit."""
    if all(isinstance(cell, str) and cell in ("", TICK) for cell in cells):
        return "c"
    figures = (
        isinstance(c, Mean | Quoted) or re.fullmatch(rf"[\d.,{NOTHING}]*", str(c)) for c in cells
    )
    return "r" if all(figures) else "l"


def _header(title: str, cells: Sequence[Cell]) -> str:
    """Break a header into two lines if it would make its column wide."""
    room = max(12, *(len(str(cell)) for cell in cells))
    spaces = [found.start() for found in re.finditer(" ", title)]
    if len(title) <= room or not spaces:
        return latex_text(title)
    middle = min(spaces, key=lambda space: abs(2 * space - len(title)))
    lines = rf"{latex_text(title[:middle])}\\{latex_text(title[middle:])}"
    return rf"\begin{{tabular}}[b]{{@{{}}{_alignment(cells)}@{{}}}}{lines}\end{{tabular}}"


def _line(row: Sequence[Cell]) -> str:
    return " & ".join(map(_MARKUP.cell, row)) + r" \\"


def _tabular(table: Table, columns: str | None = None) -> list[str]:
    """A booktabs table that shrinks if it is wider than the line."""
    columns = columns or "".join(map(_alignment, zip(*table.rows, strict=True)))
    lines = [
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
        r"\toprule",
    ]
    if spans := spans_of(table):
        ends = itertools.accumulate(count for _, count in spans)
        titles = (rf"\multicolumn{{{count}}}{{c}}{{{latex_text(title)}}}" for title, count in spans)
        rules = (
            rf"\cmidrule(lr){{{end - count + 1}-{end}}}"
            for (title, count), end in zip(spans, ends, strict=True)
            if title
        )
        lines += [" & ".join(titles) + r" \\", "".join(rules)]
    headers = map(_header, table.header, zip(*table.rows, strict=True))
    lines += [" & ".join(headers) + r" \\", r"\midrule"]
    for number, row in enumerate(table.rows):
        if number in table.rules:
            lines.append(r"\midrule")
        elif table.opens_block(number):
            lines.append(r"\addlinespace")
        repeats_block = table.names == 2 and number and not table.opens_block(number)
        lines.append(_line(["", *row[1:]] if repeats_block else row))
    return [*lines, r"\bottomrule", r"\end{tabular}}%"]


def fragment(whole: Table) -> str:
    """One table to `\\input`. It needs booktabs, and graphicx if it is to shrink."""
    table = condensed(whole)
    lines = [
        *(f"% {latex_text(text)}" for text in (table.title, table.note) if text),
        r"\begingroup\small\setlength{\tabcolsep}{4pt}%",
        r"\providecommand{\resizebox}[3]{#3}\providecommand{\checkmark}{$\surd$}%",
        *_tabular(table),
    ]
    if table.footer:
        lines.append(rf"\par\smallskip{{\footnotesize {latex_text(table.footer)}\par}}")
    return "\n".join([*lines, r"\endgroup", ""])


def latex(title: str, tables: Sequence[Table]) -> str:
    lines = [
        r"\documentclass{article}",
        r"\usepackage[landscape,margin=15mm]{geometry}",
        r"\usepackage{amssymb,booktabs,graphicx}",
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
