"""BEEF."""

import copy
from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from . import (
    Batch,
    Branches,
    CosineOptions,
    Epochs,
    ExemplarLearner,
    LearningRate,
    LinearHead,
    MemoryOptions,
    Phase,
    Samples,
    Schedule,
    StepContext,
    TaskData,
    Weight,
    named_sum,
    register_learner,
)
from .parts.lookahead import having_seen
from .parts.reference_keys import without_keys

AS_IN_PYCIL = {"mask_own_entry": False, "keep_old_biases": False, "freeze_statistics": False}


class FusedHead(nn.Module):
    """Reads the older backbones' features f and the newest one's g (Wang et al., ICLR 2023).

    `linear` gives v = [u, forward(g)]. u has one entry for each group of old classes, and then one
    for each new class. An old class c of group j has the logit V_c·f + b_c + (1 + α_j)·u_j + β_j,
    and a new class has its entry of u. V and b are fixed.
    """

    #: Each class's entry of u.
    entries: Tensor
    old_weight: Tensor
    old_bias: Tensor
    alpha: nn.Parameter
    beta: nn.Parameter

    def __init__(self, width: int, groups: list[int], new: int) -> None:
        """Take the width of g, the size of each group, and the number of new classes."""
        super().__init__()
        sizes = torch.tensor(groups + [1] * new)
        self.groups, self.new, self.width = len(groups), new, width
        self.linear = LinearHead(width, len(sizes) + int(sizes.sum()))
        self.register_buffer("entries", torch.repeat_interleave(sizes), persistent=False)

    @torch.no_grad()
    def grown(self, groups: list[int], new: int, keep_bias: bool) -> "FusedHead":
        """Return the next task's head, whose V and b are all that this one has learned."""
        head = FusedHead(self.width, groups, new).to(self.linear.weight)
        weight, bias = self._merged()
        head.register_buffer("old_weight", F.pad(weight, (0, 0, 0, new)))
        head.register_buffer("old_bias", F.pad(bias * keep_bias, (0, new)))
        head.alpha = nn.Parameter(bias.new_zeros(len(groups)))
        head.beta = nn.Parameter(bias.new_zeros(len(groups)))
        return head

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, *self._merged())

    def _merged(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the one linear layer that the head amounts to."""
        weight, bias = self.linear.weight[self.entries], self.linear.bias[self.entries]
        if not self.groups:
            return weight, bias
        alpha, beta = (F.pad(p, (0, self.new))[self.entries] for p in (self.alpha, self.beta))
        weight = torch.cat([self.old_weight, (1 + alpha[:, None]) * weight], 1)
        return weight, self.old_bias + (1 + alpha) * bias + beta


@register_learner("beefiso")
class BEEF(ExemplarLearner):
    """Energy-based expansion by one backbone a task, then fusion (Wang et al., ICLR 2023).

    Expansion: L = CE(u, ỹ) + λ·CE(v(x̃), forward entry of y), where ỹ is an old image's task or a
    new one's class, and x̃ is a made-up image. Fusion: L = CE(z, y). `FusedHead` has u, v and z.
    """

    class Options(CosineOptions, MemoryOptions):
        defaults = {"fixed_memory": True}
        former_defaults = AS_IN_PYCIL

        expansion_epochs: Epochs = Field(170, description="Epochs of expansion.")
        fusion_epochs: Epochs = Field(60, description="Epochs of fusion.")
        fusion_lrate: LearningRate = Field(0.05, description="Its first learning rate.")
        energy_weight: Weight = Field(0.01, description="Weight λ of the energy loss.")
        logits_alignment: PositiveFloat = Field(1.7, description="Divides old tasks' logits.")
        reduce_batch_size: bool = Field(False, description="Shrink batches as backbones are added.")
        mask_own_entry: bool = Field(True, description="The energy loss hides only an image's ỹ.")
        keep_old_biases: bool = Field(True, description="Keep earlier heads' biases and β.")
        freeze_statistics: bool = Field(True, description="Run frozen backbones in eval mode.")

    cflat_phases = ("expansion",)
    needs_new_classes = "it fuses heads that each know the classes of one task"

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_keys(values, fixed={"is_compress": False})

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return AS_IN_PYCIL | values

    def new_head(self, features: int) -> nn.Module:
        return FusedHead(features, [], self.task.total)

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0:
            self.network.backbone = Branches(nn.Identity(), [self.network.backbone])
            self.task_sizes: list[int] = []
        self.task_sizes += [self.task.new] if self.task.new else []

    def grow(self) -> None:
        old, task = self.feature_parts(), self.task
        self.network.backbone = Branches(nn.Identity(), [*old, copy.deepcopy(old[0])])
        # More images of a known class teach nothing unless that class has an entry of its own.
        groups = self.task_sizes if task.first_taught else [1] * task.known
        self.network.head = self.network.head.grown(groups, task.new, self.options.keep_old_biases)

    def feature_parts(self) -> list[Backbone]:
        backbone: Any = self.network.backbone
        return list(backbone.branches)

    def phases(self) -> list[Phase]:
        options, head, index = self.options, self.network.head, self.task.index
        branches, size = self.feature_parts(), options.batch_size
        for count in range(2, index + 1) if options.reduce_batch_size else ():
            size = max(1, size * count // (count + 1))

        # In thirds of a backbone's step: two batches, the making of one, and the older backbones.
        work, plain = (11 + 2 * index, 1 + 3 * index) if index else (13, 3)

        def expansion(name: str, schedule: Schedule) -> Phase:
            return Phase(
                name,
                schedule,
                self.network,
                self.expansion_loss,
                frozen=branches[: index if options.freeze_statistics else min(index, 1)],
                groups=[{"params": [*branches[-1].parameters(), *head.linear.parameters()]}],
                before_step=self.made_up_images,
                whole_batch=True,
                relative_cost=work / plain,
            )

        if index == 0:
            return [expansion("initial", options.initial_schedule())]
        fusion = Phase(
            "fusion",
            options.cosine(options.fusion_epochs, lr=options.fusion_lrate, batch_size=size),
            self.network,
            lambda batch: F.cross_entropy(head(batch.constants), batch.labels),
            lambda batch: self.network.backbone(batch.images),
            self.balanced_samples,
            expected_images=self.task.total * self.exemplar_quota(self.task.known),
            frozen=branches if options.freeze_statistics else branches[:1],
            groups=[{"params": [head.alpha, head.beta]}],
        )
        schedule = options.cosine(options.expansion_epochs, batch_size=size)
        return [expansion("expansion", schedule), fusion]

    def outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return u and the forward entries."""
        head = self.network.head
        both = head.linear(self.feature_parts()[-1](images))
        return both.split([head.groups + head.new, self.task.total], 1)

    def made_up_images(self, step: StepContext) -> Tensor:
        """Return x̃: the batch upside down, after three noisy steps from the forward entries."""
        *older, newest = self.feature_parts()
        images = step.batch.images.flip(2, 3)
        with having_seen(newest, step.batch.images), torch.enable_grad():
            for _ in range(3):
                own, forward = self.outputs(images.requires_grad_())
                shares = forward.logsumexp(1) - torch.cat([own, forward], 1).logsumexp(1)
                (slope,) = torch.autograd.grad(shares.logsumexp(0), images)
                images = images.detach() - 0.01 * slope + 0.001 * torch.randn_like(images)
        for branch in older:
            if branch.training:  # The loss never reads it, but its statistics drift as in PyCIL.
                branch(step.batch.images), branch(images)
        return images

    def expansion_loss(self, batch: Batch) -> Tensor:
        head, options = self.network.head, self.options
        entries = head.entries[batch.labels]
        old, new = self.outputs(batch.images)[0].split([head.groups, head.new], 1)
        learned = F.cross_entropy(torch.cat([old / options.logits_alignment, new], 1), entries)
        own, forward = self.outputs(batch.constants)
        hidden = entries[:, None] == torch.arange(own.shape[1], device=own.device)
        if options.mask_own_entry:
            own = own.masked_fill(hidden, -torch.inf)
        else:
            own = own.masked_fill(hidden.any(0), 1e-9)
        scores = torch.cat([own, forward], 1).log_softmax(1)  # Label smoothing must not reach it.
        energy = F.nll_loss(scores, own.shape[1] + batch.labels)
        return named_sum(classification=learned, energy=options.energy_weight * energy)

    def balanced_samples(self, data: TaskData) -> Samples:
        """Return the exemplars, and as many random images of each new class as an old one has."""
        quota = self.exemplar_quota(self.task.known)
        drawn = [rows[torch.randperm(len(rows))[:quota]] for rows in data.new.positions_by_class()]
        return data.new[torch.cat(drawn)] + self.memory(data)
