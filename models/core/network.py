"""A backbone with a head, and ways to read one."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ...convs import Backbone, as_backbone
from ...convs.shared import SharedBackbone
from ...utils.data.samples import Batch, Samples
from ...utils.distributed import SINGLE_PROCESS, process_group, using_group

Module = TypeVar("Module", bound=nn.Module)


class Output(NamedTuple):
    logits: Tensor
    features: Tensor
    maps: list[Tensor]


class Network(nn.Module):
    """`head(backbone(images))`. `auxiliary` is room for a head that only training uses.

    Its logits are what the learner predicts with. Where the head has more outputs than there are
    classes, `class_outputs` picks those of the classes.
    """

    class_outputs: slice | None = None
    backbone: Backbone

    def __init__(
        self, backbone: nn.Module, head: nn.Module, class_outputs: slice | None = None
    ) -> None:
        super().__init__()
        self.backbone, self.class_outputs = as_backbone(backbone), class_outputs
        self.head: Any = head
        self.auxiliary: Any = None

    def forward(self, images: Tensor) -> Output:
        features, maps = self.backbone.features_and_maps(images)
        return Output(self.classify(features), features, maps)

    def classify(self, features: Tensor) -> Tensor:
        """Return one score for each class so far. A subclass may predict in a way of its own."""
        outputs = self.head(features)
        if isinstance(outputs, dict):  # as PyCIL's heads return
            outputs = outputs["logits"]
        return outputs if self.class_outputs is None else outputs[:, self.class_outputs]


def unit_rows(features: Tensor) -> Tensor:
    return features / (features.norm(dim=1, keepdim=True) + 1e-8)


def copy_module(module: Module) -> Module:
    """Return a deep copy. Most of `deepcopy`'s time would go to the empty tables of hooks."""
    members = (member for each in module.modules() for member in vars(each).values())
    empty = (each for each in members if type(each) in (OrderedDict, dict, set) and not each)
    return copy.deepcopy(module, {id(each): type(each)() for each in empty})


def frozen_copy(module: Module) -> Module:
    """Return a copy in eval mode, without gradients: a teacher."""
    return copy_module(module).eval().requires_grad_(False)


@torch.no_grad()
def infer(network: nn.Module, samples: Samples) -> tuple[Tensor, Tensor]:
    """Return the logits and features of un-augmented images, leaving the network in eval mode.

    Several processes take some of the batches each, and all get the whole result.
    """
    network.eval()
    # Feature maps outgrow a CPU's cache in a large batch; a network without them gains from one.
    has_maps = any(isinstance(module, nn.Conv2d | SharedBackbone) for module in network.modules())
    size, processes = samples.source.evaluation_batch if has_maps else 2048, process_group()
    if processes.world_size == 1 or not samples:
        with passes_through(batch_outputs) as outputs:  # A network may call `infer` itself.
            return _joined(outputs(network, samples, size))
    numbers = processes.shard(math.ceil(len(samples) / size))
    own = samples[numbers.start * size : numbers.stop * size]
    with using_group(SINGLE_PROCESS):
        found = [tensor.cpu() for tensor in infer(network, own)] if own else []
    logits, features = _joined(filter(None, processes.all_gather(found)))
    return logits.to(samples.source.device), features.to(samples.source.device)


def batch_outputs(
    network: nn.Module, samples: Samples, size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in samples.batches(size):
        logits, features = network(batch.images)[:2]
        # A ViT's feature is a view, which would keep all of its tokens in memory and on disk.
        yield logits.clone(), features.clone()


Pass = Callable[[nn.Module, Samples, int], Iterable[tuple[Tensor, Tensor]]]
_pass: ContextVar[Pass] = ContextVar("pass", default=batch_outputs)


@contextmanager
def passes_through(outputs: Pass) -> Iterator[Pass]:
    """Let `infer` get its batches' outputs from this function. Yields the one before."""
    before, token = _pass.get(), _pass.set(outputs)
    try:
        yield before
    finally:
        _pass.reset(token)


def _joined(outputs: Iterable[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    logits, features = zip(*outputs, strict=True)
    return torch.cat(logits), torch.cat(features)


def features_of(backbone: nn.Module, samples: Samples) -> Tensor:
    """Return the features of un-augmented images, leaving the backbone in eval mode."""
    return infer(Network(backbone, nn.Identity()), samples)[1]


def batch_gradients(
    network: nn.Module, loss: Callable[[Batch], Tensor], samples: Samples, batch_size: int
) -> Iterator[dict[str, Tensor]]:
    """Yield each parameter's gradient by name, over one shuffled and augmented pass."""
    names, parameters = zip(*network.requires_grad_().named_parameters(), strict=True)
    for batch in samples.training_batches(batch_size):
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss(batch), parameters, materialize_grads=True)
        yield dict(zip(names, gradients, strict=True))
