"""What to measure on a learner, and on which data."""

from typing import Literal

from pydantic import Field, PositiveInt

from ..utils.options import Options

Measure = Literal["eigenvalues", "trace", "density", "sharpness", "noise"]


class MeasureOptions(Options):
    measures: list[Measure] = Field(
        ["eigenvalues", "trace", "density"], description="What to measure; noise is Tr(HΣ)."
    )
    data: Literal["seen", "old", "new", "exemplars"] = Field(
        "seen", description="The classes or images that the loss is taken over."
    )
    split: Literal["train", "test"] = Field("train", description="Their split; never augmented.")
    samples: PositiveInt = Field(512, description="At most this many images, drawn at random.")
    batch_size: PositiveInt | None = Field(
        None, description="Images a batch, which also defines Σ; null is the run's."
    )
    loss: Literal["cross_entropy", "learner"] = Field(
        "cross_entropy",
        description="Cross-entropy, or the loss the learner trained the network on.",
    )
    parameters: list[str] = Field([], description="Name patterns such as head.*; empty is all.")
    batchnorm: Literal["eval", "train"] = Field(
        "eval", description="Use running statistics, or those of each batch."
    )
    top_k: int = Field(5, ge=1, le=200, description="How many eigenvalues.")
    which: Literal["largest", "smallest", "magnitude"] = Field(
        "largest", description="Which end of the spectrum."
    )
    tolerance: float = Field(1e-2, gt=0, description="Their relative residual.")
    probes: int = Field(30, ge=2, description="Hessian products for the trace and for Tr(HΣ).")
    lanczos_steps: int = Field(40, ge=1, description="Lanczos steps per probe of the density.")
    density_probes: PositiveInt = Field(2, description="Probes of the density.")
    rho: float = Field(0.05, gt=0, description="Radius of the sharpness measures.")
    ascent_steps: PositiveInt = Field(10, description="Ascent steps of the sharpness measures.")
    seed: int = Field(0, description="Seed of the sample, the probes and the directions.")


class TrackingOptions(MeasureOptions):
    """Flatness during training."""

    defaults = {"measures": ["eigenvalues", "trace"], "top_k": 1}

    every: PositiveInt | None = Field(
        None, description="Also measure after every n-th epoch; null is at each task's end only."
    )

    def switched_off(self) -> dict[str, str]:
        readers = {
            "top_k which tolerance": {"eigenvalues", "noise"},
            "probes": {"trace", "noise"},
            "lanczos_steps density_probes": {"density"},
            "rho ascent_steps": {"sharpness"},
        }
        idle = (keys.split() for keys, used in readers.items() if not used & {*self.measures})
        return {key: "track_flatness.measures leaves it out" for keys in idle for key in keys}


class AnalysisOptions(MeasureOptions):
    """Flatness of a stored run."""

    task: int | Literal["last", "all"] = Field("last", description="Whose checkpoint, from 0.")
    landscape: Literal["2d", "1d", "path", "none"] = Field(
        "2d", description="A plane, a line, or the training path in its principal plane."
    )
    directions: Literal["random", "eigenvectors"] = Field(
        "random", description="Filter-normalised random directions, or the top eigenvectors."
    )
    extent: float = Field(0.5, gt=0, description="Each axis runs from −extent to extent.")
    resolution: int = Field(15, ge=3, le=201, description="Points per axis, made odd.")
