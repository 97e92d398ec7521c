"""What a learner is, and the table of learners."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...convs import Backbone, LinearHead
from ...optimizers.vectors import copy_overlap
from ...utils.data import Task
from ...utils.data.samples import Batch, Samples
from ...utils.errors import InputError
from ...utils.registry import Registry
from .freezing import all_that_learns
from .network import Network, frozen_copy
from .options import LearnerOptions, StandardOptions
from .phase import Fit, Phase
from .task_data import TaskData


class Learner(nn.Module):
    """A continual-learning method.

    For each task the loop sets `task`, calls `before_task`, trains the `phases`, and calls
    `after_task` and `remember`. Checkpoints hold every attribute: modules, which `before_task` must
    create, and tensors, numbers, text, and lists and dicts of those.
    """

    #: The learner's config keys.
    Options: ClassVar[type[LearnerOptions]] = StandardOptions
    default_backbone: ClassVar[str] = "resnet32"
    #: Why it cannot learn a sequence of domains, if that is so. It ends "… because".
    needs_new_classes: ClassVar[str] = ""
    #: Whether `before_task` keeps the previous network as `teacher`.
    distils: ClassVar[bool] = False
    #: The phases in which the C-Flat repository leaves plain SGD.
    cflat_phases: ClassVar[Sequence[str]] = ("main",)
    #: Defaults for keys of the `optimizer` section, such as {"base": "adam"}.
    optimizer_defaults: ClassVar[dict[str, Any]] = {}
    #: A key that marks a file of its authors' own code, for `translate_reference`.
    reference_key: ClassVar[str] = ""
    #: Keys that make it small enough for `check`, which trains on 8×8 digits.
    trial_keys: ClassVar[dict[str, Any]] = {}
    #: Its name in reports, if that is not the registered one.
    title: ClassVar[str] = ""
    #: Whether reports set it apart, as what no continual learner can be expected to reach.
    upper_bound: ClassVar[bool] = False
    #: What it needs, by which `list` groups the learners.
    listed_under: ClassVar[str] = "no exemplars"

    options: Any
    task: Task
    network: Network
    teacher: Network
    #: Unit-length mean feature of each class, for nearest-mean evaluation.
    class_means: Tensor | None
    #: Follows the learner from device to device, even if it has no parameter.
    _place: Tensor

    def __init__(self, options: LearnerOptions, new_backbone: Callable[[], Backbone]) -> None:
        super().__init__()
        self.options, self.new_backbone = options, new_backbone
        self.class_means = None
        self.register_buffer("_place", torch.zeros(0), persistent=False)

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Rewrite another toolbox's keys as this one's own, which must pass unchanged."""
        return values

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Rewrite a file of PyCIL's or PILOT's, so that it trains as it does there."""
        return values

    def before_task(self) -> None:
        """Build or grow the modules. It also runs without data, to plan and to open checkpoints."""
        if self.task.index == 0:
            backbone = self.new_backbone()
            self.network = Network(backbone, self.new_head(backbone.feature_size))
            return
        if self.distils:
            self.teacher = frozen_copy(self.network)
        self.grow()

    def new_head(self, features: int) -> nn.Module:
        """Return a head for all classes so far."""
        return LinearHead(features, self.task.total)

    def grow(self) -> None:
        """Make room for a later task's classes, in a head that starts with the old one's values."""
        old = self.network.head
        if hasattr(old, "grown"):
            self.network.head = old.grown(self.task.total)
            return
        self.network.head = self.new_head(self.network.backbone.feature_size)
        stored = old.state_dict()
        for name, tensor in self.network.head.state_dict().items():
            if name not in stored:
                raise InputError(f"The head has gained {name}, so the learner must define grow.")
            copy_overlap(tensor, stored[name])

    def phases(self) -> Sequence[Phase | Fit]:
        """Declare this task's training."""
        return [self.usual_phase()]

    def usual_phase(self) -> Phase:
        """Train all that is not frozen: by cross-entropy in the first task, and then by `loss`."""
        model = all_that_learns(self, self.network)
        if self.task.index == 0:
            return Phase("initial", self.options.initial_schedule(), model)
        return Phase("main", self.options.main_schedule(), model, self.loss, self.constants)

    def constants(self, batch: Batch) -> Any:
        """Compute what cannot change within a step. By default, the teacher's logits, if any."""
        return self.teacher(batch.images).logits if self.distils else batch.constants

    def loss(self, batch: Batch) -> Tensor:
        """Return the loss of a later task. By default, cross-entropy over all classes."""
        return nn.functional.cross_entropy(self.network(batch.images).logits, batch.labels)

    def training_samples(self, data: TaskData) -> Samples:
        return data.new

    def expected_images(self, task_sizes: Sequence[int]) -> int:
        """Estimate `len(training_samples)` from the image counts of the tasks so far."""
        return task_sizes[-1]

    def after_task(self, data: TaskData) -> None:
        """Post-process the trained network. Gradients are off."""

    def remember(self, data: TaskData) -> None:
        """Update the exemplars, if the learner keeps any."""

    def kept_rows(self) -> Tensor:
        """Return the training rows that a later task will read. Only their images are stored."""
        parts: list[Any] = [part for part in self.modules() if part is not self]
        kept = [part.kept_rows() for part in parts if hasattr(part, "kept_rows")]  # a Reservoir
        return torch.cat([torch.zeros(0, dtype=torch.int64), *kept])

    @property
    def reads_old_data(self) -> bool:
        """Whether it reads `TaskData.seen`, so that it cannot go on without the old images."""
        return False

    def describe_memory(self) -> str:
        """Say what it stores or reads of earlier tasks, for the log."""
        return "all earlier images" if self.reads_old_data else "no exemplars"

    def other_networks(self) -> dict[str, nn.Module]:
        """Networks to evaluate beside `network`; results call them NAME_top1."""
        return {}

    def kept_backbones(self) -> list[nn.Module]:
        """Return the backbones that a later task would need. `memory_bytes` pays for them."""
        return [self.network.backbone]

    def feature_parts(self) -> list[Backbone]:
        """Backbones whose joined outputs are the network's features, if some stop changing.

        Evaluation then takes each test image through each of them once, until its weights move.
        """
        return []

    def other_logits(self, samples: Samples) -> dict[str, Tensor]:
        """Logits of the test images from another way of testing; results call them NAME_top1."""
        return {}

    def extra_results(self) -> dict[str, Any]:
        """Return what results.json should say of this learner besides its figures."""
        return {}

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), self._place).device


LEARNERS: Registry[type[Learner]] = Registry("model_name")
register_learner = LEARNERS.register
