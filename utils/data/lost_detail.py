"""Noticing when decoding has lost much of what the user's images hold."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .listing import some

#: Images that span fewer of the 256 grey levels than this have lost most of their contrast.
FEW_LEVELS = 32


class Trace(NamedTuple):
    """What is kept of each decoded image."""

    darkest: int
    brightest: int
    #: Its lowest and highest value as stored, if it has more than 8 bits.
    extremes: tuple[float, float] | None
    more_frames: bool

    @classmethod
    def of(cls, pixels: np.ndarray, info: Mapping[str, Any]) -> "Trace":
        return cls(int(pixels.min()), int(pixels.max()), info["extremes"], info["more_frames"])


def decoding_warnings(paths: Sequence[str], traces: Sequence[Trace]) -> list[str]:
    warnings, pairs = [], list(zip(paths, traces, strict=True))
    deep = [trace.extremes for trace in traces if trace.extremes]
    flat = [path for path, t in pairs if t.extremes and t.brightest - t.darkest < FEW_LEVELS]
    darkest, brightest = min(t.darkest for t in traces), max(t.brightest for t in traces)
    if flat and len(flat) >= len(deep) / 10:
        warnings.append(
            f"{len(flat):,} image(s) of more than 8 bits decode to fewer than {FEW_LEVELS} of the "
            f"256 grey levels: {some(flat, 1)}. {range_advice(np.array(deep))}"
        )
    elif brightest - darkest < FEW_LEVELS:
        warnings.append(
            f"These images decode to the levels {darkest} to {brightest} of 255 only: "
            f"{some(paths, 1)}. Colour images of 16 bits keep their top 8, and transparent parts "
            "turn black. If that is the cause, save them with 8 bits and a background."
        )
    if several := [path for path, trace in pairs if trace.more_frames]:
        warnings.append(f"Only the first frame or page is used of {some(several, 3)}.")
    return warnings


def range_advice(values: np.ndarray) -> str:
    ends = f"[{float(values.min()):g}, {float(values.max()):g}]"
    return f'To use all levels, give the values of black and white, such as "pixel_range": {ends}.'
