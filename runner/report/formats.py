"""Tables as Markdown, CSV, LaTeX and HTML. In each, whatever a cell says stays text."""

import base64
import csv
import html
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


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


class Picture(NamedTuple):
    caption: str
    png: bytes


def _cells(row: Sequence[Text], escape: Any, best: str, second: str) -> list[str]:
    marked = (cell if isinstance(cell, Marked) else Marked(cell, 0) for cell in row)
    return [{1: best, 2: second}.get(cell.rank, "%s") % escape(cell.text) for cell in marked]


def _markdown_text(text: str) -> str:
    # An underscore inside a word is not emphasis, and a lone [ opens no link.
    return re.sub(r"[\\`*|<>&$~]|\](?=[(\[])|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def markdown(title: str, tables: Sequence[Table], pictures: Mapping[str, Picture]) -> str:
    parts = [f"# {_markdown_text(title)}"]
    for table in tables:
        rows = [
            _cells(row, _markdown_text, "**%s**", "*%s*") for row in (table.header, *table.rows)
        ]
        rows.insert(1, ["---"] * len(table.header))
        grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        parts += [f"## {_markdown_text(table.title)}", grid, _markdown_text(table.note)]
    for file, picture in pictures.items():
        parts += [f"## {_markdown_text(picture.caption)}", f"![]({file})"]
    return "\n\n".join(filter(None, parts)) + "\n"


def spreadsheet(rows: Sequence[Mapping[str, Any]]) -> str:
    def inert(value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # or a spreadsheet would run it as a formula
        return round(value, 4) if isinstance(value, float) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [rows[0].keys(), *(map(inert, r.values()) for r in rows)]
    )
    return text.getvalue()


_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    '"': "''",
    "±": r"$\pm$",
    "Σ": r"$\Sigma$",
}


def _latex_text(text: str) -> str:
    def escape(character: str) -> str:
        # pdflatex stops at a character that its fonts lack.
        safe = " " <= character <= "~" or ("À" <= character <= "ÿ" and character not in "ÐðÞþ")
        return _LATEX.get(character, character if safe else f"(U+{ord(character):04X})")

    return "".join(map(escape, " ".join(text.split())))


def latex(title: str, tables: Sequence[Table]) -> str:
    lines = [
        r"\documentclass{article}",
        r"\usepackage[landscape,margin=15mm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\setlength{\parindent}{0pt}",
        r"\begin{document}",
        rf"\section*{{{_latex_text(title)}}}",
    ]
    for table in tables:
        header, *rows = (
            " & ".join(_cells(row, _latex_text, r"\textbf{%s}", r"\underline{%s}")) + r" \\"
            for row in (table.header, *table.rows)
        )
        columns = "llp{18cm}" if table.title == "Settings" else "l" * len(table.header)
        lines.append(rf"\subsection*{{{_latex_text(table.title)}}}")
        per_page = 10 if table.title == "Settings" else 30
        for start in range(0, len(rows), per_page):
            lines += [
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{columns}}}\toprule",
                header + r"\midrule",
                *rows[start : start + per_page],
                r"\bottomrule\end{tabular}}\par\medskip",
            ]
        lines.append(rf"{{\small {_latex_text(table.note)}\par}}")
    return "\n".join([*lines, r"\end{document}", ""])


_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 90rem; padding: 0 1rem;
       color: #1b1f24; background: white }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: left; border-bottom: 1px solid #e3e6ea }
th { border-bottom: 2px solid #1b1f24; vertical-align: bottom }
td { white-space: nowrap }
td:last-child { white-space: normal }
tr:hover td { background: #f3f6fa }
p { color: #50575e; font-size: 13px; max-width: 60rem }
img { max-width: 100% }
"""


def page(title: str, tables: Sequence[Table], pictures: Mapping[str, Picture]) -> str:
    parts = []
    for table in tables:
        header = "".join(f"<th>{html.escape(name)}</th>" for name in table.header)
        rows = (_cells(row, html.escape, "<b>%s</b>", "<u>%s</u>") for row in table.rows)
        body = "\n".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        parts.append(
            f'<h2>{html.escape(table.title)}</h2>\n<div class="scroll"><table><tr>{header}</tr>\n'
            f"{body}</table></div>\n<p>{html.escape(table.note)}</p>"
        )
    images = [
        f'<h2>{html.escape(caption)}</h2>\n<img alt="{html.escape(caption)}" '
        f'src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for caption, png in pictures.values()
    ]
    # The last table, of settings, is an appendix.
    content = "\n".join([*parts[:-1], *images, *parts[-1:]] if len(parts) > 1 else parts)
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f"<title>{html.escape(title)}</title>\n"
        f'<meta name="viewport" content="width=device-width">\n<style>{_STYLE}</style>\n'
        f"<h1>{html.escape(title)}</h1>\n{content}\n</html>\n"
    )
