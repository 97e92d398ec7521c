"""A report as Markdown."""

import itertools
from collections.abc import Mapping, Sequence

from ..cells import Table
from .escaping import markdown_text
from .parts import Markup, Picture

_MARKUP = Markup(markdown_text, "**%s**", "*%s*")


def markdown(title: str, tables: Sequence[Table], pictures: Mapping[str, Picture]) -> str:
    parts = [f"# {markdown_text(title)}"]
    for table in tables:
        titles = itertools.zip_longest(table.spans, table.header)
        header = [": ".join(filter(None, pair)) for pair in titles]
        rows = [[*map(_MARKUP.cell, row)] for row in (header, *table.rows)]
        rows.insert(1, ["---"] * len(header))
        grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        parts += [f"## {markdown_text(table.title)}", grid, markdown_text(table.note)]
    for file, picture in pictures.items():
        parts += [
            f"## {markdown_text(picture.caption)}",
            f"![]({file})",
            markdown_text(picture.note),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"
