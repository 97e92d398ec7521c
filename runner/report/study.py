"""The runs of one sweep."""

from dataclasses import dataclass, field
from pathlib import Path

from ..store.runs import Run
from ..sweep.file import Plot, Selection
from ..sweep.report_options import ReportOptions


@dataclass
class Study:
    """The runs of one sweep, and what its file says about reporting them."""

    name: str
    runs: list[Run]
    select: Selection | None = None
    plot: Plot | None = None
    report: ReportOptions | None = None
    #: Each run's `Cell.context`, by its path.
    contexts: dict[Path, str] = field(default_factory=dict)
    #: The study that this one is a slice of.
    whole: "Study | None" = None
