"""What a learner tells the training loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional as F

from ...convs import FrozenBackbone
from ...utils.data.samples import Batch, Samples
from ...utils.options import scale_half_up
from .freezing import is_frozen
from .step import StepContext
from .task_data import TaskData


@dataclass(frozen=True)
class Schedule:
    """The length of a phase and its learning rate in each epoch.

    A method with a curve of its own overrides `factor` in a subclass.
    """

    epochs: int
    lr: float
    weight_decay: float
    batch_size: int
    shape: Literal["steps", "cosine", "inverse_sqrt"] = "steps"
    milestones: Sequence[int] = ()
    decay: float = 0.1
    cosine_epochs: int | None = None
    #: If set, the phase takes this many full batches, spread evenly over its epochs.
    steps: int | None = None
    #: The rate at which a cosine ends.
    min_lr: float = 0.0
    #: Whether an epoch leaves out its short last batch.
    drop_last: bool = False
    #: Epochs over which the rate rises linearly to the schedule's own.
    warmup: int = 0
    #: Whether the rate, ρ and the partial schedule move with every step, by parts of an epoch.
    by_step: bool = False

    def factor(self, epoch: float) -> float:
        """Return η_e/η₀, e from 0: decay^(milestones reached), (1 + cos(πe/E))/2 or 1/√(e+1)."""
        if self.shape == "cosine":
            wave = (1 + math.cos(math.pi * epoch / (self.cosine_epochs or self.epochs))) / 2
            return wave + (1 - wave) * self.min_lr / self.lr if self.min_lr else wave
        if self.shape == "inverse_sqrt":
            return 1 / math.sqrt(epoch + 1)
        return self.decay ** sum(epoch >= milestone for milestone in self.milestones)

    def warmed_factor(self, epoch: float) -> float:
        """Return `factor`, times (e + 1)/(w + 1) in the w epochs of warm-up."""
        return self.factor(epoch) * min(1, (epoch + 1) / (self.warmup + 1))

    def position(self, epoch: float) -> float:
        """Return the epoch whose rate and ρ hold at this point."""
        return epoch

    def scaled(self, factor: float) -> "Schedule":
        def scale(count: int) -> int:
            return max(1, scale_half_up(count, factor))

        return replace(
            self,
            epochs=scale(self.epochs),
            milestones=tuple(map(scale, self.milestones)),
            cosine_epochs=self.cosine_epochs and scale(self.cosine_epochs),
            steps=self.steps and scale(self.steps),
            warmup=self.warmup and scale(self.warmup),
        )

    def first_step(self, epoch: int, images: int) -> int:
        """Return how many steps come before `epoch` when training on `images` images."""
        if self.steps is not None:
            return epoch * self.steps // self.epochs
        if self.drop_last:
            return epoch * max(1, images // self.batch_size)
        return epoch * math.ceil(images / self.batch_size)


@dataclass(frozen=True)
class SinglePass(Schedule):
    """One epoch, in whose steps all of the `usual` schedule goes by."""

    usual: Schedule = field(kw_only=True)

    @classmethod
    def of(cls, usual: Schedule) -> "SinglePass":
        return cls(1, usual.lr, usual.weight_decay, usual.batch_size, by_step=True, usual=usual)

    def position(self, epoch: float) -> float:
        return epoch * self.usual.epochs

    def factor(self, epoch: float) -> float:
        return self.usual.warmed_factor(self.position(epoch))

    @property
    def ignores_epochs(self) -> bool:
        """Whether the rates do not depend on the usual schedule's length, as a cosine's do not."""
        longer = SinglePass.of(replace(self.usual, epochs=1000 * self.usual.epochs))
        shares = [step / 16 for step in range(16)]
        return all(math.isclose(self.factor(share), longer.factor(share)) for share in shares)


@dataclass(frozen=True)
class Fit:
    """A phase without steps. `compute` runs once, in eval mode and without gradients."""

    name: str
    compute: Callable[[TaskData], None]


@dataclass(frozen=True, eq=False)
class Phase:
    """Training under one fresh optimizer. All outside `model` is frozen, in eval mode."""

    name: str
    schedule: Schedule
    model: nn.Module
    #: Called any number of times per step, so it must change nothing. None is cross-entropy.
    loss: Callable[[Batch], Tensor] | None = None
    #: Runs once per batch without gradients; the loss finds the result in `batch.constants`.
    constants: Callable[[Batch], Any] | None = None
    #: Chooses the images when the phase starts. None is the learner's `training_samples`.
    samples: Callable[[TaskData], Samples] | None = None
    #: About how many that will be, for time estimates.
    expected_images: int | None = None
    #: Parts of `model` that do not learn and stay in eval mode.
    frozen: Sequence[nn.Module] = ()
    #: torch parameter groups, in place of all that is not frozen. A group's rate is scheduled too.
    groups: Sequence[dict[str, Any]] | None = None
    train_mode: bool = True
    #: Each parameter's final gradient is multiplied by its mask.
    gradient_masks: Mapping[Tensor, Tensor] = field(default_factory=dict)
    #: Runs when the phase has ended.
    after: Callable[[], None] | None = None
    #: Runs once per batch, before `constants` and without gradients, and may change the learner.
    #: Its result is `batch.constants`, which `constants` may read and replace.
    before_step: Callable[[StepContext], Any] | None = None
    #: Runs without gradients once the weights have moved, and may change the learner.
    after_step: Callable[[StepContext], None] | None = None
    #: Turns the direction that the rule found into the one to follow. See `by_parameter`.
    direction: Callable[[Tensor, Batch], Tensor] | None = None
    #: Turns the change that the base optimizer then makes to the weights into the one to keep.
    update: Callable[[Tensor, Batch], Tensor] | None = None
    #: Gives vectors and their labels, which then stand in for the images. It runs again on
    #: resuming, so it must not depend on what the phase trains.
    features: Callable[[TaskData], tuple[Tensor, Tensor]] | None = None
    #: Whether `features` is called anew for every epoch. Their number must stay the same.
    redraw: bool = False
    #: Names of augmentations that this phase adds to the data set's.
    augmentations: Sequence[str] = ()
    #: Whether the loss couples a batch's images, so that the batch cannot be taken in parts.
    whole_batch: bool = False
    #: Whether the network's batches change their size from step to step, as compiled code cannot.
    varying_shapes: bool = False
    #: For time estimates, a step's work in plain steps of the learner's network. None counts the
    #: operations of `loss` and `constants`, which must then work without data.
    relative_cost: float | None = None

    @staticmethod
    def fit(name: str, compute: Callable[[TaskData], None]) -> Fit:
        return Fit(name, compute)

    @property
    def has_hooks(self) -> bool:
        """Whether a step runs code of the learner's that may depend on more than its batch."""
        return bool(self.before_step or self.after_step or self.direction or self.update)

    def __post_init__(self) -> None:
        if self.groups is not None:
            # `module.parameters()` can be read only once.
            groups = [group | {"params": list(group["params"])} for group in self.groups]
            object.__setattr__(self, "groups", groups)

    def prepare(self, batch: Batch) -> Batch:
        """Add the batch's constants. Call it without gradients."""
        return batch if self.constants is None else batch._replace(constants=self.constants(batch))

    def evaluate(self, batch: Batch) -> Tensor:
        if self.loss is None:
            output = self.model(batch.images)
            return F.cross_entropy(getattr(output, "logits", output), batch.labels)
        return self.loss(batch)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return copies of the groups, without frozen parameters."""
        locked = [m for m in self.model.modules() if isinstance(m, FrozenBackbone)]
        frozen = {p for module in (*self.frozen, *locked) for p in module.parameters()}
        everything = {"params": [p for p in self.model.parameters() if not is_frozen(p)]}
        groups = [
            group | {"params": [p for p in group["params"] if p not in frozen]}
            for group in ([everything] if self.groups is None else self.groups)
        ]
        return [group for group in groups if group["params"]]

    def parameters(self) -> list[Tensor]:
        """Return what the phase trains."""
        return [parameter for group in self.parameter_groups() for parameter in group["params"]]

    def enter(self, owner: nn.Module) -> list[dict[str, Any]]:
        """Set the modes and gradient flags of all of `owner`, and return the parameter groups."""
        owner.eval().requires_grad_(False)
        self.model.train(self.train_mode)
        for module in self.frozen:
            module.eval()
        groups = self.parameter_groups()
        for parameter in (parameter for group in groups for parameter in group["params"]):
            parameter.requires_grad_(True)
        return groups
