"""The figure of accuracy along one axis of a sweep."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ...analysis.metrics import SpreadKind
from ...utils.plotting import literal, new_figure
from ..config.labels import as_text, axis_name
from .axes import Axes
from .columns import FIGURES
from .drawing import Drawing, add_legend, style, wrapped
from .grouping import group_runs
from .groups import Group
from .sources import Study
from .statistics import partition


def axis_drawings(studies: list[Study], kind: SpreadKind = "deviation") -> Iterator[Drawing]:
    """Accuracy along the axis of each sweep's `plot`, or else of its `select`."""
    for study in studies:
        x = study.plot.x if study.plot else study.select.over[-1] if study.select else None
        # Runs that an earlier form of the file left may have other axes.
        runs = [run for run in study.runs if run.labels.keys() == study.runs[0].labels.keys()]
        if x and x in runs[0].labels and x != "class_order" and any(run.results for run in runs):
            what = "Validation accuracy" if study.select else "Accuracy"
            start = f"{study.name}: " if len(studies) > 1 else ""
            draw = partial(_along_axis, replace(study, runs=runs), x, kind)
            yield Drawing(f"{start}{what} against {axis_name(x)}", draw)


def _along_axis(study: Study, x: str, kind: SpreadKind) -> Any:
    groups = group_runs(study.runs)
    numeric = all(type(group.runs[0].labels[x]) in (int, float) for group in groups)
    groups.sort(key=lambda group: (group.runs[0].labels[x] if numeric else 0, group.position))
    axes, split = Axes(groups, study.contexts), study.plot and study.plot.panels
    rest = [axis for axis in axes.kinds if axis not in (x, split)]
    others = [a for a in rest if len({axes.title(g, [a], False) for g in groups}) > 1]

    def tick(group: Group) -> str:
        text = axes.title(group, [x]) or as_text(group.runs[0].labels[x])
        return text.removeprefix(f"{axis_name(x)}=")

    places = list(dict.fromkeys(map(tick, groups)))
    finished = [group for group in groups if group.finished]
    parts = partition(finished, lambda group: axes.title(group, [split] if split else []))
    names = list(dict.fromkeys(axes.title(g, others) for g in axes.groups if g.finished))
    columns = min(3, len(parts))
    figure, panels = new_figure(2 * columns * -(-len(parts) // columns), 2.0, columns)
    for number, (title, members) in enumerate(parts.items()):
        first = number // columns * 2 * columns + number % columns
        for panel, key in zip(panels[first::columns], FIGURES, strict=False):
            for name, line in partition(members, lambda g: axes.title(g, others)).items():
                shift = min(0.08, 0.6 / len(names)) * (names.index(name) - (len(names) - 1) / 2)
                look = style(names.index(name)) | ({} if numeric else {"ls": ""})
                spots = {places.index(tick(group)) + shift: group for group in line}
                _draw_spots(panel, spots, f"val_{key}" if study.select else key, name, look, kind)
            slanted = max(map(len, places)) * len(places) > (44 if columns < 3 else 28)
            turn = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
            panel.set_xticks(range(len(places)), [wrapped(place, 16) for place in places], **turn)
            up = f"Val {FIGURES[key]} (%)" if study.select else f"{FIGURES[key]} (%)"
            across = axes.heading([x]) if x == "model_name" else axis_name(x)
            panel.set(xlim=(-0.5, len(places) - 0.5), xlabel=literal(across), ylabel=up)
        panels[first].set_title(
            wrapped(title or axes.title(members[0], axes.kinds.keys() - {x, *others}), 30)
        )
    for panel in panels:
        panel.set_visible(panel.has_data())
    add_legend(figure)
    return figure


def _draw_spots(
    panel: Any, spots: dict[float, Group], key: str, name: str, look: Any, kind: SpreadKind
) -> None:
    points = [(x, spread) for x in sorted(spots) if (spread := spots[x].spread(key))]
    means, errors = [s.mean for _, s in points], [s.width(kind) or 0 for _, s in points]
    panel.errorbar([x for x, _ in points], means, errors, capsize=2, label=wrapped(name), **look)
    for x, spread in points:
        if marks := spots[x].marks:
            place = {"xytext": (3, 3), "textcoords": "offset points", "color": look["color"]}
            panel.annotate("; ".join(marks), (x, spread.mean), fontsize=6, **place)
