"""The baseline: ResNet-32 from stock layers, and each rule written straight from its formula."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

RHO, GAMMA, LAMB, DECAY = 0.2, 0.04, 0.2, 0.9
Vector = Sequence[Tensor]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else x
        return F.relu(self.body(x) + shortcut, inplace=True)


def resnet32(classes: int) -> nn.Module:
    widths = [16] * 6 + [32] * 5 + [64] * 5
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, classes),
    )


def _scaled(vector: Vector, length: float) -> Vector:
    factor = length / (torch.stack([part.norm() for part in vector]).norm() + 1e-12)
    return [part.detach() * factor.detach() for part in vector]


def _plus(left: Vector, right: Vector, weight: float = 1.0) -> Vector:
    return [a.add(b, alpha=weight) for a, b in zip(left, right, strict=True)]


class Textbook:
    def __init__(self, rule: str, model: nn.Module, lr: float) -> None:
        self.rule, self.weights = rule, list(model.parameters())
        self.base = torch.optim.SGD(self.weights, lr, momentum=0.9, weight_decay=2e-4)
        self.averages: dict[str, Vector] = {}

    def step(self, loss: Callable[[], Tensor]) -> None:
        self.loss = loss
        self.start = [] if self.rule == "sgd" else [p.detach().clone() for p in self.weights]
        direction = self._direction()
        if self.start:
            self._move(None)
        for weight, part in zip(self.weights, direction, strict=True):
            weight.grad = part
        self.base.step()

    def _direction(self) -> Vector:
        if self.rule in ("gam", "flad"):
            g, h = self._gradient_and_sharpness(None)
            if self.rule == "flad":
                g, h = self._gradient(_scaled(self._noise("m", g), RHO)), self._noise("n", h)
            return _plus(g, self._gradient_and_sharpness(_scaled(h, RHO))[1], GAMMA)
        g0 = self._gradient(None)
        if self.rule == "sgd":
            return g0
        g1 = self._gradient(_scaled(g0, RHO))
        if self.rule == "sam":
            return g1
        offset = _scaled(_plus(g1, g0, -1), RHO)
        g2 = self._gradient(offset)
        g3 = self._gradient(_plus(offset, _scaled(g2, RHO)))
        return _plus(g1, _plus(g3, g2, -1), LAMB)

    def _noise(self, name: str, vector: Vector) -> Vector:
        old = self.averages.get(name) or [torch.zeros_like(part) for part in vector]
        self.averages[name] = [v.lerp(a, DECAY) for v, a in zip(vector, old, strict=True)]
        return _plus(vector, self.averages[name], -1)

    def _gradient(self, offset: Vector | None, create_graph: bool = False) -> Vector:
        if offset is not None:
            self._move(offset)
        return torch.autograd.grad(self.loss(), self.weights, create_graph=create_graph)

    def _gradient_and_sharpness(self, offset: Vector | None) -> tuple[Vector, Vector]:
        g = self._gradient(offset, create_graph=True)
        return [part.detach() for part in g], torch.autograd.grad(g, self.weights, _scaled(g, 1))

    @torch.no_grad()
    def _move(self, offset: Vector | None) -> None:
        target = self.start if offset is None else _plus(self.start, offset)
        for weight, value in zip(self.weights, target, strict=True):
            weight.copy_(value)
