"""The keys of a config's `optimizer` section that every rule has."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ...utils.options import Options

PLAIN = "plain"
#: Keys that say when a rule runs, and so mean nothing to a plain optimizer.
WHEN_KEYS = {"transition", "order", "apply_to", "rho_schedule"}


class OptimizerOptions(Options):
    """The keys of every optimizer."""

    name: str = Field("sgd", description="The update rule.")
    base: str = Field("sgd", description="What takes the step: a name from `torch.optim`.")
    base_options: dict[str, Any] = Field({}, description="Further arguments of that class.")
    transition: float = Field(1.0, ge=0, le=1, description="Where in each phase the two swap.")
    order: Literal["sharp_first", "base_first"] = Field(
        "sharp_first", description="Whether the rule runs before or after that point."
    )
    apply_to: Literal["all", "incremental"] | list[str] = Field(
        "all", description="The phases that use the rule; others use the base alone."
    )
    rho_schedule: Literal["constant", "fourth_root"] = Field(
        "constant", description="fourth_root is ρ/i^¼ in a phase's i-th epoch."
    )
    lr_schedule: Literal["learner", "cosine", "inverse_sqrt"] = Field(
        "learner", description="Replaces the learner's schedule: a cosine to 0, or η/√i."
    )
    warmup_epochs: int = Field(
        0, ge=0, le=1_000_000, description="Epochs over which each phase's rate rises linearly."
    )
    backbone_lr_scale: float = Field(1.0, gt=0, description="Multiplies the backbone's rate.")
    clip_norm: float | None = Field(None, gt=0, description="The longest direction of a step.")
    lr: float | None = Field(None, gt=0, description="Replaces the first rate of every phase.")
    weight_decay: float | None = Field(None, ge=0, description="Replaces that of every phase.")
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum.")
    nesterov: bool = Field(False, description="Nesterov's form of it.")
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        [0.9, 0.999], min_length=2, max_length=2, description="Adam's decay rates."
    )
    eps: float = Field(1e-8, gt=0, description="Adam's ε.")
    average_decay: float | None = Field(
        None, ge=0, lt=1, description="Evaluate a running average of the weights; 0.99 is usual."
    )
