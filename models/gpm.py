"""Gradient projection memory."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from . import (
    Batch,
    Fit,
    Learner,
    Phase,
    StandardOptions,
    TaskData,
    Weight,
    by_parameter,
    new_class_cross_entropy,
    register_learner,
)
from .parts.subspace import extended


def input_rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return what each row of the layer's weights is multiplied with: vectors, or patches."""
    if isinstance(layer, nn.Conv2d):
        assert not isinstance(layer.padding, str)
        inputs = F.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
    return inputs.flatten(0, -2)


@register_learner("gpm")
class GPM(Learner):
    """Changes no layer's answer to the inputs of earlier tasks (Saha et al., ICLR 2021).

    L = CE(z[K:], y − K). Each layer's change ΔW becomes ΔW − ΔW·Q·Qᵀ, where Q holds a share ε of
    its inputs in each earlier task. The whole step is projected, so this also holds under weight
    decay and Adam. Biases and norms learn in task 0 only, and new classes' rows are free.
    """

    class Options(StandardOptions):
        defaults = {"batch_size": 64, "init_lr": 0.01, "lrate": 0.01}
        defaults |= {"init_weight_decay": 0.0, "weight_decay": 0.0}

        thresholds: list[Annotated[float, Field(gt=0, le=1)]] = Field(
            [0.97], min_length=1, description="ε of each layer in task 0. The last repeats."
        )
        threshold_step: Weight = Field(0.003, description="What each later task adds to ε.")
        subspace_images: PositiveInt = Field(125, description="Images of a task that give Q.")

    optimizer_defaults = {"momentum": 0.0}
    trial_keys = {"init_lr": 0.1, "lrate": 0.1}

    #: Each layer's Q, by the layer's name.
    bases: dict[str, Tensor]

    def before_task(self) -> None:
        super().before_task()
        if self.task.index == 0:
            self.bases = {}

    def layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        found = self.network.named_modules()
        linear = {name: m for name, m in found if isinstance(m, nn.Linear | nn.Conv2d)}
        return {name: m for name, m in linear.items() if getattr(m, "groups", 1) == 1}

    def phases(self) -> list[Phase | Fit]:
        learning = self.usual_phase()
        if self.task.index:
            trained = [*(layer.weight for layer in self.layers().values()), self.network.head.bias]
            norms = [m for m in self.network.modules() if hasattr(m, "running_var")]
            groups = [{"params": trained}]
            learning = replace(
                learning, groups=groups, frozen=norms, update=self.project, relative_cost=1
            )
        return [learning, Phase.fit("memory", self.protect)]

    def loss(self, batch: Batch) -> Tensor:
        return new_class_cross_entropy(self.network(batch.images).logits, batch.labels, self.task)

    def project(self, change: Tensor, batch: Batch) -> Tensor:
        parts, head = by_parameter(change), self.network.head
        parts[head.bias][: self.task.known] = 0
        for name, layer in self.layers().items():
            if layer.weight in parts:
                rows = parts[layer.weight].flatten(1)[: self.task.known if layer is head else None]
                # A layer whose inputs could not be watched stays as it is.
                basis = self.bases[name].to(rows) if name in self.bases else None
                rows -= rows if basis is None else rows @ basis @ basis.T
        return change

    def protect(self, data: TaskData) -> None:
        options, moments = self.options, dict[str, Tensor]()

        def watch(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            rows = input_rows(layer, inputs[0]).double()
            moments[name] = rows.T @ rows + moments.get(name, 0)

        hooks = [m.register_forward_pre_hook(partial(watch, n)) for n, m in self.layers().items()]
        for batch in data.new[torch.randperm(len(data.new))[: options.subspace_images]].batches(32):
            self.network(batch.images)
        for hook in hooks:
            hook.remove()
        for number, (name, moment) in enumerate(moments.items()):
            first = options.thresholds[min(number, len(options.thresholds) - 1)]
            share = min(first + options.threshold_step * self.task.index, 1 - 1e-9)
            values, vectors = torch.linalg.eigh(moment)
            basis = self.bases.get(name, moment[:, :0])
            self.bases[name] = extended(basis, vectors * values.clamp_min(0).sqrt(), share)
