"""The config that a published row stands for."""

from ...models.core.base import LEARNERS
from ...optimizers import RULES
from ...utils.config_files import Values
from ...utils.data import DATASETS
from ...utils.errors import InputError
from ..config import Config
from ..config.labels import flatten, is_named
from ..config.plugins import load_learner
from ..config.resolution import resolve
from .figures import Published


def resolved_settings(
    row: Published, reading: int, learner: str, dataset: str
) -> tuple[Values, frozenset[str]]:
    """No plugin is run for this, so the keys of a user's own parts have only the row's values."""
    load_learner(learner)
    stated = row.readings()[reading]
    rule = next(
        (name for name in RULES if is_named(row.optimizer, "optimizer", name)), row.optimizer
    )
    if learner not in LEARNERS or dataset not in DATASETS or (rule and rule not in RULES):
        general = flatten(_resolved(row, {"model_name": "finetune", "dataset": "digits"}).values())
        own = LEARNERS["finetune"].Options.model_fields.keys() | DATASETS["digits"].model_fields
        known = {key: value for key, value in general.items() if key not in own}
        return known | flatten(stated) | {"optimizer.name": rule or "sgd"}, frozenset()
    keys: Values = {"model_name": learner, "dataset": dataset, "optimizer.name": rule or "plain"}
    if row.increment:
        keys |= {"init_cls": row.init_cls or 0, "increment": row.increment}
    if row.backbone.startswith("timm:"):
        keys["convnet_type"] = row.backbone
    config = _resolved(row, stated, keys)
    return flatten(config.values()), frozenset(config.options.switched_off())


def _resolved(row: Published, *layers: Values) -> Config:
    try:
        return resolve(*layers)
    except InputError as error:
        raise InputError(f"In the settings of {row.method} from {row.source}: {error}") from None
