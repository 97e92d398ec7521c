"""What a learner has frozen itself. Phases change `requires_grad`, so that flag cannot tell."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_frozen = WeakTensorKeyDictionary()
_built_in_eval_mode: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def is_frozen(parameter: Tensor) -> bool:
    return bool(_frozen.get(parameter, False))


@contextmanager
def recording_frozen(learner: nn.Module) -> Iterator[None]:
    """Give the learner the gradient flags that it last set, and record those that it leaves."""
    learner.eval()
    for parameter in learner.parameters():
        parameter.requires_grad_(not is_frozen(parameter))
    yield
    for parameter in learner.parameters():
        _frozen[parameter] = not parameter.requires_grad
    for module in learner.children():
        _built_in_eval_mode.setdefault(module, not module.training)


class NetworkWithAuxiliaries(nn.Module):
    """The network, and the learner's other modules and parameters that learn beside it."""

    def __init__(
        self, network: nn.Module, modules: list[nn.Module], parameters: list[nn.Parameter]
    ) -> None:
        super().__init__()
        self.network = network
        self.auxiliary_modules = nn.ModuleList(modules)
        self.auxiliary_parameters = nn.ParameterList(parameters)

    def forward(self, images: Tensor) -> Any:
        return self.network(images)

    def train(self, mode: bool = True) -> Self:
        # A copy of the network, such as a teacher, must keep its BatchNorm statistics.
        for module in self.auxiliary_modules:
            module.train(mode and not _built_in_eval_mode.get(module, False))
        self.network.train(mode)
        self.training = mode
        return self


def all_that_learns(learner: nn.Module, network: nn.Module) -> nn.Module:
    """Return the network, with whatever else the learner holds and has not frozen."""
    inside = set(network.parameters())

    def learns(parameter: Tensor) -> bool:
        return parameter not in inside and not is_frozen(parameter)

    modules = [module for module in learner.children() if any(map(learns, module.parameters()))]
    parameters = list(filter(learns, learner.parameters(recurse=False)))
    if not modules and not parameters:
        return network
    return NetworkWithAuxiliaries(network, modules, parameters)
