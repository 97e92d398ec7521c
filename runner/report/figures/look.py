"""The user's fonts, colours and style file, as Matplotlib's settings."""

import tempfile
from pathlib import Path
from typing import Any, cast

from ....utils.errors import InputError
from ....utils.files import read_text, user_path
from ...sweep.report_options import ReportOptions


def figure_settings(options: ReportOptions, style: str | Path | None) -> dict[str, Any]:
    from matplotlib import colors, font_manager

    settings = {} if style is None else _style(style)
    for row, colour in options.colours.items():
        if not colors.is_color_like(colour):
            raise InputError(f"colours: {colour!r} for {row} is no colour. Write red or #d62728.")
    if options.font:
        try:
            wanted = font_manager.FontProperties(family=[options.font])
            font_manager.findfont(wanted, fallback_to_default=False)
        except ValueError:
            raise InputError(f"font: {options.font!r} is not installed. serif always is.") from None
        settings["font.family"] = options.font
    return settings | ({"font.size": options.font_size} if options.font_size else {})


def _style(style: str | Path) -> dict[str, Any]:
    import matplotlib.style

    if style in matplotlib.style.library:
        return dict(cast(Any, matplotlib.style.library[str(style)]))
    with tempfile.TemporaryDirectory() as folder:
        # Matplotlib reads plain UTF-8 only, and editors save other forms too.
        (copy := Path(folder, Path(style).name)).write_text(read_text(user_path(style)), "utf-8")
        try:
            found = matplotlib.rc_params_from_file(copy, True, use_default_template=False)
        except ValueError as error:
            raise InputError(f"{style}: {error}") from None
    if not found:
        raise InputError(f"{style} has no setting of Matplotlib's, such as font.size: 8.")
    return dict(cast(Any, found))
