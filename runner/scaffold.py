"""Writing a small working learner to start from."""

import keyword
import re
import sys
from pathlib import Path
from string import Template
from typing import Any

from ..models import LEARNERS
from ..utils.errors import InputError
from ..utils.files import PROJECT_ROOT, write_atomically, write_json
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


def new_learner(given: str, output: Path | None = None) -> tuple[Path, Path, str]:
    """Write a learner and its config. Return their paths, and the arguments that `check` needs."""
    name = given.lower().replace("-", "_")
    if not re.fullmatch(r"[a-z]\w{0,60}", name, re.ASCII) or keyword.iskeyword(name):
        raise InputError(f"{given!r} must start with a letter and hold only letters, digits and _.")
    load_learners()
    if name.replace("_", "") in (other.replace("_", "") for other in LEARNERS):
        raise InputError(f"There is a learner called {name} already.")
    if name in {*sys.stdlib_module_names, *sys.modules}:
        raise InputError(f"{name}.py would hide the Python module of that name. Choose another.")
    config: dict[str, Any] = {
        "extends": "exps/quickstart.json",
        "model_name": name,
        "strength": 1.0,
    }
    if output is None and Path.cwd().resolve() == PROJECT_ROOT:
        source, settings, target = Path("models", f"{name}.py"), Path("exps", f"{name}.json"), name
    else:
        source = (output or Path()) / f"{name}.py"
        settings, target = source.with_suffix(".json"), f"{name} --plugin {source}"
        config["plugins"] = [source.name]
    for path in filter(Path.exists, (source, settings)):
        raise InputError(f"{path} exists already, and is left as it is.")
    title = name.title().replace("_", "") + "Learner"
    write_atomically(source, _LEARNER.substitute(name=name, title=title))
    write_json(settings, config)
    return source, settings, target
