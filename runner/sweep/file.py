"""What a sweep file holds, and reading one with those that it extends."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from ...utils.config_files import Values, read_chain
from ...utils.errors import InputError
from ...utils.options import Options
from ..config import read_layers
from .report_options import ReportOptions


class SlurmOptions(Options):
    partition: str | None = Field(None, description="The partition; null is the cluster's default.")
    minutes: int = Field(240, ge=2, description="Time limit of a job, which then requeues itself.")
    nodes: int = Field(1, ge=1, description="Machines per run.")
    gpus: int = Field(1, ge=0, description="GPUs per machine; a run has a process on each.")
    cpus: int = Field(4, ge=1, description="Cores per process.")
    memory_gb: int | None = Field(None, ge=1, description="Memory per machine.")
    parallel: int = Field(64, ge=1, description="Most jobs at a time.")
    max_requeues: int = Field(50, ge=0, description="How often a job may run out of time.")
    sbatch: dict[str, str | int | bool] = Field({}, description="More options, such as account.")

    @model_validator(mode="after")
    def _on_one_line(self) -> "SlurmOptions":
        for text in map(str, [self.partition, *self.sbatch, *self.sbatch.values()]):
            if not text.isprintable():
                raise ValueError(f"{text!r} holds a line break, or another control character.")
        return self

    @property
    def processes(self) -> int:
        return self.nodes * max(1, self.gpus)


class Override(Options):
    when: dict[str, Any]
    set: dict[str, Any]


class Selection(Options):
    over: list[str] = Field(min_length=1)
    metric: Literal["val_aaa", "val_acc"] = "val_aaa"


class Plot(Options):
    x: str
    panels: str | None = None


class Chosen(Options):
    """Where the axes in `when` have these values, those in `use` take only these."""

    when: dict[str, Any] = {}
    use: dict[str, Any]


class SweepFile(Options):
    description: str = ""
    #: The layers of the config that every run starts from.
    base: list[dict[str, Any]] = []
    #: A list gives values of the key of that name; an object gives named groups of keys.
    axes: dict[str, list[Any] | dict[str, dict[str, Any]]]
    overrides: list[Override] = []
    select: Selection | None = None
    chosen: list[Chosen] = []
    plot: Plot | None = None
    report: ReportOptions | None = None
    slurm: SlurmOptions = SlurmOptions.model_validate({})


def read_sweeps(path: Path) -> list[Values]:
    """Return each sweep that a file extends, and then its own. Each includes those before it."""
    sweeps: list[Values] = []
    for own in read_chain(path):
        sweeps.append(_extended(sweeps[-1] if sweeps else {}, own))
    if not isinstance(sweeps[-1].get("axes"), dict):
        raise InputError(f'{path} is not a sweep file: it needs an object "axes".')
    return sweeps


def _extended(parent: Values, child: Values) -> Values:
    """Lay a sweep file over the one it extends. Axes are replaced whole, one by one."""
    combined = parent | child
    base = child.get("base", [])
    sources = base if isinstance(base, list) else [base]
    if not all(isinstance(source, str | dict) for source in sources):
        raise InputError("base: must be a config, or the path of one.")
    layers = [layer for source in sources for layer in read_layers(source)]
    combined["base"] = [*parent.get("base", []), *layers]
    for key in ("axes", "report", "slurm"):
        if isinstance(parent.get(key), dict) and isinstance(child.get(key), dict):
            combined[key] = parent[key] | child[key]
    return combined
