"""What is refused before a new run starts. A stored run goes on as it was made."""

from pathlib import Path
from typing import Any

from ...convs import BACKBONES
from ...models.core.state import begin_task, structure
from ...utils.errors import InputError
from ...utils.seeding import private_randomness
from ..config import Config, without
from ..config.backbones import require_weights
from ..config.resolution import resolve
from ..config.settings import Machine
from ..store.folder import RunFolder
from .plan import CPU, PlannedPhase, earlier_layout, new_learner


def preflight(config: Config, plan: list[PlannedPhase], data_dir: Path, fetch: bool = True) -> None:
    """Refuse keys that would not do what they say. With `fetch`, also load pretrained weights."""
    if config.dataset.users_own:
        config.split.require_one_reading(config.dataset.class_names(data_dir))
    if config.machine.continues:
        _check_extension(config)
        return
    _require_whole_data_set(config, data_dir)
    _require_published_weights(config)
    if config.settings.freeze_backbone and any(phase.trains_backbone for phase in plan):
        raise InputError(
            f"freeze_backbone: {config.settings.model_name} already freezes the pretrained "
            "weights, and trains parts that it adds to them. To train nothing but a head, use "
            "simplecil, or another learner with this key."
        )
    completed = {phase.task for phase in plan if phase.fit}
    unseen = [phase for phase in plan if phase.aside and phase.task in completed]
    for key in ("eval_every", "step_eval") if unseen else ():
        if getattr(config.settings, key):
            raise InputError(
                f"{key}: in phase {unseen[0].name}, {config.settings.model_name} trains under a "
                "head that it does not predict with, and fits the real one afterwards. So it has "
                "no accuracy until the task ends."
            )
    if fetch:
        require_weights(config.settings, config.dataset.input_format(data_dir))


def _require_whole_data_set(config: Config, data_dir: Path) -> None:
    """A run that takes only some classes says so in every table, and any other claims them all."""
    says_so = config.split.max_classes or config.split.class_order
    if not says_so and (missing := config.dataset.missing_classes(data_dir)):
        present = config.dataset.shape(data_dir).classes
        raise InputError(
            f"dataset: this copy of {config.settings.dataset} has only {present} of its "
            f"{present + missing} classes. Complete it, or say that you mean a part: set "
            f'max_classes to {present}, or use "dataset": "folder".'
        )


def _require_published_weights(config: Config) -> None:
    settings, name = config.settings, config.settings.convnet_type
    # A config that a run wrote has both keys, whatever its backbone.
    asked = settings.model_fields_set & {"pretrained", "pretrained_hash"} == {"pretrained"}
    ours = name in BACKBONES and BACKBONES[name].__module__.startswith("flad.convs.")
    if asked and settings.pretrained is True and ours:
        like = name if name in ("resnet34", "resnet50") else "resnet18"
        raise InputError(
            f"pretrained: {name} has no published weights. Use a model of timm's, such as "
            f'"convnet_type": "timm:{like}", or give a file as pretrained.'
        )


def _check_extension(config: Config) -> None:
    if config.split.val_fraction:
        raise InputError(
            "val_fraction: an extension has no held-out images of the earlier classes, so it "
            "cannot validate. Leave the key out."
        )
    stored = RunFolder(Path(str(config.machine.continues))).config_values()
    earlier, layout = resolve(stored | {"plugins": []}), earlier_layout(config)

    def shapes(each: Config) -> object:
        learner = new_learner(each, layout.input_format, layout, pretrained=False)
        with private_randomness(CPU):
            for task in layout.tasks:
                begin_task(learner, task, CPU)
        return structure(learner)

    own, theirs = (
        without(c.settings.model_dump() | c.options.model_dump(), *Machine.model_fields, "dataset")
        for c in (config, earlier)
    )
    changed = [key for key in own if own[key] != theirs.get(key)]
    if changed and shapes(config) != (expected := shapes(earlier)):
        values: dict[str, Any] = earlier.values() | {"plugins": []}
        alone = [key for key in changed if key in theirs and key != "model_name"]
        alone = [key for key in alone if shapes(resolve(values | {key: own[key]})) != expected]
        raise InputError(
            f"{', '.join(alone or changed)}: an extension goes on from its run's network, whose "
            "shape this would change."
        )
