"""Writing a name beside each point of a plot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

#: Each label tries this many directions, at each of these distances in points.
_DIRECTIONS, _DISTANCES = 24, np.arange(1, 21) * 4.5
#: What a place costs, in points of distance, if its box covers something or leaves the panel.
_COVERING, _CROSSING, _OUTSIDE = 400, 25, 1000


def label_points(panel: Any, points: Sequence[tuple[float, float]], texts: Sequence[str]) -> None:
    """Write each text at the nearest free place, with a line to its point if that is far."""
    figure = panel.figure
    figure.draw_without_rendering()
    figure.set_layout_engine(None)
    scale = 72 / figure.dpi
    spots, frame = panel.transData.transform(points) * scale, panel.bbox.extents * scale
    # Boxes are rows of left, bottom, right and top. The points' own come first.
    taken = [np.array([*(spot - 3), *(spot + 3)]) for spot in spots]
    bars = [bar for lines in panel.collections for bar in lines.get_segments() if len(bar)]
    bar_boxes = np.array([panel.transData.transform(bar).ravel() * scale for bar in bars]).reshape(
        -1, 1, 4
    )
    angles = np.linspace(0, math.tau, _DIRECTIONS, endpoint=False)
    ways = np.tile(np.stack([np.cos(angles), np.sin(angles)], 1), (len(_DISTANCES), 1))
    reach = np.repeat(_DISTANCES, _DIRECTIONS)
    crowding = [np.exp(-np.hypot(*(spots - spot).T) / 15).sum() for spot in spots]
    for index in np.argsort(crowding)[::-1]:
        label = panel.annotate(texts[index], points[index], (0, 0), textcoords="offset points")
        label.set(fontsize=0.93 * label.get_fontsize(), ha="center", va="center")
        label.set(bbox={"color": "white", "alpha": 0.8, "pad": 0, "lw": 0})  # It hides the grid.
        half = label.get_window_extent().size * scale / 2 + (1, 0.3)
        anchors = spots[index] + ways * reach[:, None]
        centres = anchors + np.clip(2 * ways, -1, 1) * half
        boxes = np.hstack([centres - half, centres + half])
        leaders = spots[index] + np.linspace(0.3, 1, 8)[:, None, None] * (anchors - spots[index])
        others = np.array(taken[:index] + taken[index + 1 :]).reshape(-1, 1, 4)
        crossed = ((leaders > others[:, None, :, :2]) & (leaders < others[:, None, :, 2:])).all(-1)
        outside = (boxes[:, :2] < frame[:2]).any(1) | (boxes[:, 2:] > frame[2:]).any(1)
        price = _COVERING * _overlaps(boxes, np.array(taken)[:, None]) + _OUTSIDE * outside
        price += _CROSSING * (crossed.any(1).sum(0) + _overlaps(boxes, bar_boxes))
        # Of equal places, those to the right read best.
        best = np.argmin(price + reach + 2 * abs(ways[:, 1]) - 0.5 * ways[:, 0])
        label.set_position(centres[best] - spots[index])
        taken.append(boxes[best])
        if reach[best] > _DISTANCES[0]:
            taken += [np.array([*(step - 0.5), *(step + 0.5)]) for step in leaders[::2, best]]
            line = {"arrowstyle": "-", "lw": 0.4, "color": "0.35", "shrinkA": 0, "shrinkB": 1.5}
            offset = anchors[best] - spots[index]
            panel.annotate("", points[index], offset, textcoords="offset points", arrowprops=line)


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Count for each box how many of the others it touches."""
    shared = np.minimum(boxes, others)[..., 2:] - np.maximum(boxes, others)[..., :2]
    return (shared >= 0).all(-1).sum(0)
