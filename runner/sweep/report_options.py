"""What a sweep file, or the command, can say about a report."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ...analysis.metrics import SpreadKind
from ...utils.options import Options


def _listed(value: Any) -> Any:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Contrast(Options):
    """One row's mean lead over another, as a last column of the accuracy table."""

    row: str
    minus: str
    title: str = "Mean difference"
    note: str = ""


class ReportOptions(Options):
    #: The axes or keys whose values are compared; by default, whatever varies.
    rows: str | list[str] | None = None
    baseline: str | int | float | bool | None = None
    contrast: Contrast | None = None
    columns: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)] = ["aaa", "acc"]
    spread: SpreadKind = "deviation"
    #: New names for rows, blocks and benchmarks.
    names: dict[str, Annotated[str, Field(min_length=1)]] = {}
    order: Annotated[list[str], BeforeValidator(_as_list)] = []
    stress: Annotated[list[str], BeforeValidator(_as_list)] = []
    colours: dict[str, str] = {}
    #: For each column of ticks in the ablation table, its header and a KEY or a KEY=VALUE.
    ablation: dict[str, str] = {}
    #: Whether comparable published figures stand beside ours.
    published: bool = False
    #: Figures that open the runs' checkpoints.
    confusion: bool = False
    tsne: bool = False
    bands: bool = True
    titles: bool = True
    xlabel: str | None = None
    ylabel: str | None = None
    font: str | None = None
    font_size: float | None = Field(None, ge=3, le=24)

    @property
    def row_axes(self) -> list[str]:
        return [word.strip() for word in _listed(self.rows or [])]
