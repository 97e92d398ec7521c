"""The figure of accuracy along one axis of a sweep."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....analysis.metrics import SPREAD_WORDS
from ....utils.errors import sentences
from ....utils.plotting import literal, new_figure
from ...config.labels import as_text, axis_name, in_words
from ...sweep.report_options import ReportOptions
from ..benchmarks import benchmark_names
from ..columns import FIGURES, column_of
from ..groups import Group, group_runs
from ..run_table import Kind, RunTable
from ..statistics import partition
from ..study import Study
from . import drawing
from .drawing import Drawing, wrapped


def axis_drawings(studies: list[Study], options: ReportOptions) -> Iterator[Drawing]:
    """Accuracy along the axis of each sweep's `plot`, or else of its `select`."""
    for study in studies:
        x = study.plot.x if study.plot else study.select.over[-1] if study.select else None
        # Runs that an earlier form of the file left may have other axes.
        runs = [run for run in study.runs if run.labels.keys() == study.runs[0].labels.keys()]
        if x and x in runs[0].labels and x != "class_order" and any(run.results for run in runs):
            plot = _AxisPlot(replace(study, runs=runs), x, options)
            what = "Validation accuracy" if study.select else "Accuracy"
            start = f"{study.name}: " if len(studies) > 1 else ""
            yield Drawing(f"{start}{what} against {axis_name(x)}", plot.draw, plot.note())


class _AxisPlot:
    """AAA above Acc, in one such pair of panels for each value of `plot.panels`."""

    def __init__(self, study: Study, x: str, options: ReportOptions) -> None:
        self._x, self._options, self._prefix = x, options, "val_" if study.select else ""
        self._table = table = RunTable(group_runs(study.runs), study.contexts)
        self._numeric = all(type(g.runs[0].labels[x]) in (int, float) for g in table.groups)
        groups = sorted(table.groups, key=lambda g: g.runs[0].labels[x] if self._numeric else 0)
        self._ticks = list(dict.fromkeys(map(self._tick, groups)))
        self._finished = [group for group in groups if group.finished]
        self._panel_axes = [study.plot.panels] if study.plot and study.plot.panels else []
        rest = [axis for axis in table.kinds if axis not in (x, *self._panel_axes)]
        #: The axes whose values are the lines.
        self._line_axes = [a for a in rest if len({table.title(g, [a], False) for g in groups}) > 1]
        self._lines = list(dict.fromkeys(self._line(g) for g in table.groups if g.finished))

    def note(self) -> str:
        several = any(len(group.finished) > 1 for group in self._finished)
        bars = f"Bars are ± {SPREAD_WORDS[self._options.spread]}." if several else ""
        axes = [self._x, *self._panel_axes, *self._line_axes]
        marks = (
            f"{self._table.title(g, axes)}: {'; '.join(g.marks)}."
            for g in self._finished
            if g.marks
        )
        return sentences(bars, *marks)

    def draw(self) -> Any:
        table = self._table
        parts = partition(self._finished, lambda group: table.title(group, self._panel_axes))
        columns = min(3, len(parts))
        figure, panels = new_figure(2 * columns * math.ceil(len(parts) / columns), 2.0, columns)
        # Each part has a panel in one row of the grid, and the panel below that.
        firsts = [
            number // columns * 2 * columns + number % columns for number in range(len(parts))
        ]
        for offset, key in zip((0, columns), FIGURES, strict=True):
            own = [panels[first + offset] for first in firsts]
            for panel, members in zip(own, parts.values(), strict=True):
                self._draw_panel(panel, members, self._prefix + key, 44 if columns < 3 else 28)
            drawing.share_range(own)
        benchmarks = benchmark_names(
            self._finished, [self._x, *self._panel_axes, *self._line_axes], True
        )
        title = [*dict.fromkeys(benchmarks.values())] if len({*benchmarks.values()}) == 1 else []
        fixed = [a for a in table.kinds if a not in (self._x, *self._panel_axes, *self._line_axes)]
        title.append(
            table.title(self._finished[0], [a for a in fixed if table.kinds[a] < Kind.BACKBONE])
        )
        drawing.set_figure_title(figure, ": ".join(filter(None, title)), self._options.titles)
        for first, name in zip(firsts, parts, strict=True):
            drawing.set_title(panels[first], name)
        for panel in panels:
            panel.set_visible(panel.has_data())
        drawing.add_legend(figure)
        return figure

    def _tick(self, group: Group) -> str:
        text = self._table.title(group, [self._x]) or as_text(group.runs[0].labels[self._x])
        return text.removeprefix(f"{axis_name(self._x)}=")

    def _line(self, group: Group) -> str:
        return self._table.title(group, self._line_axes)

    def _draw_panel(self, panel: Any, groups: list[Group], key: str, room: int) -> None:
        """`room` is the number of letters that fit below the panel."""
        ticks, lines = self._ticks, self._lines
        for name, line in partition(groups, self._line).items():
            # Side by side, so that the bars do not hide each other.
            shift = min(0.08, 0.6 / len(lines)) * (lines.index(name) - (len(lines) - 1) / 2)
            spreads = {ticks.index(self._tick(g)) + shift: s for g in line if (s := g.spread(key))}
            errors = [spread.width(self._options.spread) or 0 for spread in spreads.values()]
            look = drawing.style(lines.index(name)) | ({} if self._numeric else {"ls": ""})
            means = [spread.mean for spread in spreads.values()]
            panel.errorbar([*spreads], means, errors, capsize=2, label=wrapped(name), **look)
        slanted = max(map(len, ticks)) * len(ticks) > room
        turn = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
        panel.set_xticks(range(len(ticks)), [wrapped(tick, 16) for tick in ticks], **turn)
        labels = {"xlabel": literal(in_words(self._x)), "ylabel": f"{column_of(key).title} (%)"}
        panel.set(xlim=(-0.5, len(ticks) - 0.5), **labels)
