"""The figures of a report. Each is a view of its pivot."""

from ..pivot import Pivot
from .cost import cost_drawings
from .curves import curve_drawings
from .drawing import Drawing
from .matrix import matrix_drawings


def result_drawings(pivot: Pivot) -> list[Drawing]:
    return [*curve_drawings(pivot), *matrix_drawings(pivot), *cost_drawings(pivot)]
