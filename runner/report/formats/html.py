"""A report as one page that needs no network."""

import base64
import html
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..cells import Table
from .parts import Markup, Picture, spans_of

_MARKUP = Markup(html.escape, "<b>%s</b>", "<u>%s</u>")


def page(
    title: str, tables: Sequence[Table], pictures: Mapping[str, Picture], appendix: Sequence[Table]
) -> str:
    from jinja2 import Template

    text = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return Template(text, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        title=title,
        tables=tables,
        pictures=pictures.values(),
        appendix=appendix,
        markup=_MARKUP.cell,
        spans_of=spans_of,
        encoded=lambda png: base64.b64encode(png).decode(),
        width_of=lambda png: int.from_bytes(png[16:20]),
    )
