"""Telling known keys and names from unknown ones, and saying what to write instead."""

import re
from collections.abc import Callable
from typing import Any

from ...convs import backbone_name
from ...models.core.base import LEARNERS, Learner
from ...optimizers import RULES
from ...utils.config_files import Values
from ...utils.data import DATASETS, Dataset, TaskOptions
from ...utils.errors import InputError, UnknownKeyError, nearest, sentences, suggestion
from ...utils.logs import tell_of_input
from .optimizer_options import OptimizerOptions
from .plugins import load_learners
from .references import pilots_backbone
from .settings import Machine, Settings

#: The C-Flat repository's command-line options, which its files may also hold.
SHORTHAND_KEYS = ("cflat", "rho", "lamb")
#: The keys by which a run is found and opened, which a learner or data set cannot take over.
_RESERVED = "model_name dataset optimizer recipe seed train_seed plugins continues"
#: What reference configs hold whether or not their learner reads it.
_OFTEN_IDLE = ("memory_size", "memory_per_class", "fixed_memory", "T", "debug", "print_forget")
#: For each key that names a part: what gives the name's spelling, and where other parts come from.
_NAMES: dict[str, tuple[Callable[[Any], str], str]] = {
    "model_name": (LEARNERS.resolve, "--plugin FILE adds a learner of your own."),
    "dataset": (
        DATASETS.resolve,
        "These are kept in --data-dir, and image_size resizes them. "
        'For other images, use "folder" or "npz" with data_path.',
    ),
    "convnet_type": (backbone_name, "Any model of the timm library can be named as timm:NAME."),
}
#: What other toolboxes set in a config, and this one on the command line.
_FLAGS = {
    "--data-dir": r"data(set)?_?(dir|folder|path|root)|root",
    "--output": r"(out(put)?|save|log|results?)_?(dir|folder|path)|output",
}


def part_name(key: str, name: object) -> str:
    """Return the canonical spelling of a learner's, data set's or backbone's name."""
    spelling, others = _NAMES[key]
    try:
        return spelling(name)
    except InputError as error:
        raise InputError(_in_other_toolboxes(key, str(name)) or f"{error} {others}") from None


def _in_other_toolboxes(key: str, name: str) -> str:
    """Point from a name that PILOT or its authors' other repositories use to ours."""
    ours = re.sub(r"^adam_", "aper_", re.sub(r"^slca_.*", "slca", name.lower()))
    if key == "model_name" and ours != name.lower() and ours in LEARNERS:
        return f"model_name: {name!r} is called {ours!r} here."
    if key == "model_name" and ours == "duct":
        return "model_name: DUCT is not implemented. It does not run in PILOT either."
    if key == "convnet_type" and (weights := pilots_backbone(name)):
        return (
            f"convnet_type: {name!r} is a name of PILOT's. Write {weights!r}, or give it as "
            "backbone_type to get all of PILOT's conventions."
        )
    return ""


def required_name(key: str, values: Values, choices: list[str]) -> str:
    if key not in values:
        near = nearest(key, values) or next((k for k in values if key.startswith(k.lower())), "")
        hint, listed = near and f"Did you mean it by {near!r}?", ", ".join(choices)
        raise InputError(
            sentences(f"{key}: this key is required.", hint, f"Choose from: {listed}.")
        )
    return part_name(key, values[key])


def check_keys(values: Values, learner: type[Learner], dataset: type[Dataset]) -> list[str]:
    """Return a note of the keys that reference configs carry in vain, and refuse unknown ones."""
    parts = (Settings, Machine, TaskOptions, learner.Options, dataset)
    names = [key for part in parts for key in part.model_fields]
    own = {*learner.Options.model_fields, *dataset.model_fields}
    if clashes := sorted(own & {*_RESERVED.split(), *SHORTHAND_KEYS}):
        owners = f"{learner.__name__} or {dataset.__name__}"
        raise InputError(f"{owners} reuses the general keys {clashes}.")
    for key in sorted(key for key in own if names.count(key) > 1):
        owner = learner if key in learner.Options.model_fields else dataset
        tell_of_input(f"{key} is a key of {owner.__name__}, in the place of the general one.")
    unknown = [key for key in values if key not in names]
    unused = [key for key in unknown if key in _OFTEN_IDLE]
    if wrong := [key for key in unknown if key not in unused]:
        raise UnknownKeyError("\n".join(_unknown_key(key, names, values) for key in wrong), wrong)
    return [f"{values['model_name']} has no use for: {', '.join(unused)}."] if unused else []


def _unknown_key(key: str, valid: list[str], values: Values) -> str:
    load_learners()
    readers = [
        name for name, other in sorted(LEARNERS.items()) if key in other.Options.model_fields
    ]
    readers += [name for name, other in DATASETS.items() if key in other.model_fields]
    problem = f"{key}: unknown key."
    if readers:
        here = f"{values['model_name']} on {values['dataset']}"
        problem = f"{key}: not a key of {here} (only of {', '.join(readers)})."
    inside = key in OptimizerOptions.model_fields
    inside |= any(key in rule.model_fields for rule in RULES.values())
    hints = sentences(
        suggestion(key, [*valid, "optimizer"]),
        f"The optimizer has such a key: optimizer.{key}." if inside else "",
        *(
            f"That folder is set on the command line, by {flag}."
            for flag, form in _FLAGS.items()
            if re.fullmatch(form, key.lower())
        ),
    )
    return f"{problem} {hints or 'docs/config-reference.md lists the keys.'}"
