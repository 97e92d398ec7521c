"""Writing a small working learner or rule to start from."""

import keyword
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from string import Template
from typing import Any

from ..models import LEARNERS
from ..optimizers import RULES
from ..utils.errors import InputError
from ..utils.files import PROJECT_ROOT, shell_word, write_atomically, write_json
from .config.plugins import load_learners

_LEARNER = Template('''"""The $name learner."""

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from flad import Batch, ExemplarLearner, register_learner


@register_learner("$name")
class $title(ExemplarLearner):
    """Rehearsal that also keeps the features: L = CE(z, y) + strength·mean((f − f′)²)."""

    class Options(ExemplarLearner.Options):
        strength: float = Field(1.0, ge=0, description="Weight of the feature term.")

    distils = True  # Keeps the previous network as self.teacher.

    def constants(self, batch: Batch) -> Tensor:
        """Runs once per batch, however many passes the optimizer takes."""
        return self.teacher(batch.images).features

    def loss(self, batch: Batch) -> Tensor:
        """The loss of every task after the first. It must change nothing."""
        output = self.network(batch.images)
        drift = F.mse_loss(output.features, batch.constants)
        return F.cross_entropy(output.logits, batch.labels) + self.options.strength * drift
''')
_PRETRAINED = Template('''"""The $name learner."""

import torch
from pydantic import Field
from torch import Tensor, nn

from flad import (
    Batch,
    Network,
    StandardOptions,
    TaskData,
    new_class_cross_entropy,
    register_learner,
)
from flad.convs.vit import TokenViT
from flad.models.core.pretrained import PretrainedLearner


class LoRA(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        self.merged = nn.Buffer(torch.zeros(outputs, inputs))
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return outputs + inputs @ self.merged.T + self.up(self.down(inputs))

    def merge(self) -> None:
        self.merged += self.up.weight @ self.down.weight
        self.up.weight.zero_()


@register_learner("$name")
class $title(PretrainedLearner):
    """Each task learns a low-rank update of attention by CE(z[K:], y − K), and then merges it."""

    class Options(StandardOptions):
        defaults = {"init_epoch": 5, "epochs": 5, "init_lr": 0.01, "lrate": 0.01}

        rank: int = Field(4, ge=1, description="Rank of each update.")

    def before_task(self) -> None:
        if self.task.index:
            self.grow()
            return
        vit = TokenViT(self.frozen_backbone())
        width, rank = vit.feature_size, self.options.rank
        for block in range(vit.depth):
            vit.insert(f"blocks.{block}.attn.qkv", LoRA(width, 3 * width, rank))
        self.network = Network(vit, self.new_head(width))

    def loss(self, batch: Batch) -> Tensor:
        return new_class_cross_entropy(self.network(batch.images).logits, batch.labels, self.task)

    def after_task(self, data: TaskData) -> None:
        for module in self.network.modules():
            if isinstance(module, LoRA):
                module.merge()
''')
#: For each kind of learner: its source, and the keys of a config that runs offline.
_KINDS: dict[str, tuple[Template, dict[str, Any]]] = {
    "exemplars": (_LEARNER, {"strength": 1.0}),
    "pretrained": (
        _PRETRAINED,
        {"extends": "exps/pretrained/offline.json", "rank": 4},
    ),
}
_RULE = Template('''"""The $name optimizer."""

from pydantic import Field
from torch import Tensor

from flad import Passes, Probe, Rule, register_optimizer


@register_optimizer("$name")
class $title(Rule):
    """SAM on every k-th step. The steps between add its last correction c to their gradient."""

    rho: float = Field(0.05, ge=0, description="Perturbation radius.")
    period: int = Field(2, ge=1, description="A SAM step on every n-th step.")

    replayable = True  # Steps of one variant do the same work, so a GPU may replay them.

    @property
    def passes(self) -> Passes:
        """The mean work of a step, for estimates of time."""
        return Passes(gradients=1 + 1 / self.period)

    def variant(self, step: int) -> bool:
        return step % self.period == 0

    def search(self, probe: Probe) -> Tensor:
        gradient = probe.gradient()
        if not self.variant(probe.step):
            return gradient + probe.recall("c")
        perturbed = probe.gradient(probe.towards(gradient, self.rho))
        probe.store("c", perturbed - gradient)
        return perturbed
''')
#: The source, its config, and the arguments that `check` needs.
Written = tuple[Path, Path, str]


def new_learner(given: str, output: Path | None = None, like: str = "exemplars") -> Written:
    """Write a learner and its config."""
    load_learners()
    name = _free_name(given, LEARNERS)
    template, own_keys = _KINDS[like]
    code = template.substitute(name=name, title=name.title().replace("_", "") + "Learner")
    keys = {"model_name": name} | own_keys
    if output is None and Path.cwd().resolve() == PROJECT_ROOT:
        source, settings = Path("models", f"{name}.py"), Path("exps", f"{name}.json")
        _write(source, code, settings, keys)
        return source, settings, name
    return _write_plugin(name, code, keys, output)


def new_optimizer(given: str, output: Path | None = None) -> Written:
    """Write a rule, as a plugin, and its config."""
    load_learners()
    name = _free_name(given, [*LEARNERS, *RULES])
    code = _RULE.substitute(name=name, title=name.title().replace("_", "") + "Rule")
    return _write_plugin(name, code, {"optimizer": {"name": name, "transition": 1.0}}, output)


def _free_name(given: str, taken: Iterable[str]) -> str:
    name = given.lower().replace("-", "_")
    if not re.fullmatch(r"[a-z]\w{0,60}", name, re.ASCII) or keyword.iskeyword(name):
        raise InputError(f"{given!r} must start with a letter and hold only letters, digits and _.")
    if name.replace("_", "") in (other.replace("_", "") for other in taken):
        raise InputError(f"There is a learner or optimizer called {name} already.")
    if name in {*sys.stdlib_module_names, *sys.modules}:
        raise InputError(f"{name}.py would hide the Python module of that name. Choose another.")
    return name


def _write_plugin(name: str, code: str, keys: dict[str, Any], output: Path | None) -> Written:
    source = (output or Path()) / f"{name}.py"
    _write(source, code, source.with_suffix(".json"), keys | {"plugins": [source.name]})
    return source, source.with_suffix(".json"), f"{name} --plugin {shell_word(source)}"


def _write(source: Path, code: str, settings: Path, keys: dict[str, Any]) -> None:
    for path in filter(Path.exists, (source, settings)):
        raise InputError(f"{path} exists already, and is left as it is.")
    write_atomically(source, code)
    write_json(settings, {"extends": "exps/quickstart.json"} | keys)
