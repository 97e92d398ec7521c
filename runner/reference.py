"""The JSON Schema and the reference page, read off the option types."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ..analysis.options import AnalysisOptions, TrackingOptions
from ..convs import BACKBONES
from ..models import LEARNERS
from ..optimizers import BASES, RULES
from ..utils.data import AUGMENTATIONS, DATASETS, TaskOptions
from ..utils.options import default_values
from ..utils.registry import canonical_name
from .config import without
from .config.optimizer_options import OptimizerOptions
from .config.settings import Machine, Settings, StepEvaluation
from .sweep.file import SlurmOptions

Models = Mapping[str, type[BaseModel]]
_MOST_NAMES = 6


def _learner_options() -> Models:
    return {name: LEARNERS[name].Options for name in sorted(LEARNERS)}


def _properties(*models: type[BaseModel]) -> dict[str, Any]:
    """Describe each key; one that models declare differently may take any of their forms."""
    forms: dict[str, list[Any]] = {}
    for model in models:
        full = model.model_json_schema()
        for key, form in full.get("properties", {}).items():
            form = _inlined(without(form, "default", "title"), full.get("$defs", {}))
            if form not in forms.setdefault(key, []):
                forms[key].append(form)
    return {key: found[0] if len(found) == 1 else {"anyOf": found} for key, found in forms.items()}


def _inlined(form: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(form, list):
        return [_inlined(item, definitions) for item in form]
    if isinstance(form, dict) and "$ref" in form:
        target = definitions[form["$ref"].rsplit("/", 1)[1]]
        keys = {k: without(v, "default", "title") for k, v in target["properties"].items()}
        return {"type": "object", "additionalProperties": False, "properties": keys}
    return {k: _inlined(v, definitions) for k, v in form.items()} if type(form) is dict else form


def json_schema() -> dict[str, Any]:
    parts = *_learner_options().values(), *DATASETS.values()
    keys = _properties(Settings, Machine, TaskOptions, *parts)
    for key, names in (
        ("model_name", LEARNERS),
        ("dataset", DATASETS),
        ("convnet_type", BACKBONES),
    ):
        keys[key]["examples"] = sorted(names)  # not an enum: plugins add names
    keys["augmentations"]["examples"] = [[name] for name in sorted(AUGMENTATIONS)]
    name = {"type": "string", "examples": sorted(RULES)}
    section = _properties(OptimizerOptions, *RULES.values()) | {"name": name}
    keys["optimizer"] = {"anyOf": [name, {"type": "object", "properties": section}]}
    keys["extends"] = {"type": "string", "description": "A config whose keys this one overrides."}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "type": "object", "properties": keys}


def _default(model: type[BaseModel], key: str) -> str:
    usual, cflat = (default_values(model, recipe) for recipe in ("pycil", "cflat"))
    if key not in usual:
        return "required"
    shown = [
        f"`{json.dumps(round(v, 4) if key == 'brightness' else v)}`"
        for v in (usual[key], cflat[key])
    ]
    return shown[0] if usual[key] == cflat[key] else f"{shown[0]} (cflat: {shown[1]})"


def _meaning(field: FieldInfo) -> str:
    choices = [f"`{choice}`" for choice in get_args(field.annotation) if isinstance(choice, str)]
    return (field.description or "") + (f" One of {', '.join(choices)}." if choices else "")


def keys_of(name: str) -> list[tuple[str, str, str]]:
    """Return each key of a learner, a rule or a data set, with its default and its meaning."""
    models: dict[str, type[BaseModel]] = {**DATASETS, **RULES, **_learner_options()}
    model = models[canonical_name("learner, optimizer or data set", name, models)]
    start = "optimizer." if model in RULES.values() else ""
    return [
        (start + key, _default(model, key).replace("`", ""), _meaning(field).replace("`", ""))
        for key, field in model.model_fields.items()
    ]


def _table(title: str, models: Models) -> str:
    """One row for each key and meaning. Long lists of names and of defaults are left out."""
    rows: dict[tuple[str, str], dict[str, list[str]]] = {}
    for name, model in models.items():
        for key, field in model.model_fields.items():
            rows.setdefault((key, _meaning(field)), {}).setdefault(_default(model, key), []).append(
                name
            )
    lines = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for (key, meaning), defaults in rows.items():
        owners = sum(map(len, defaults.values()))
        if len(defaults) == 1 and owners == len(models):
            shown = next(iter(defaults))
        elif owners > _MOST_NAMES:
            shown = "varies"
        else:
            shown = "<br>".join(f"{', '.join(names)}: {value}" for value, names in defaults.items())
        lines.append(f"| `{key}` | {shown} | {meaning.replace('|', '&#124;')} |")
    return "\n".join(lines)


def _learner_section() -> str:
    """List each learner's keys by name. Their meanings would fill more than all the rest."""
    options = _learner_options()
    counts = Counter(key for model in options.values() for key in model.model_fields)
    common = [key for key, count in counts.most_common() if count > _MOST_NAMES]
    lines = [
        "## Learners",
        "",
        "`python main.py list icarl` prints a learner's keys with their defaults and meanings. "
        f"Many learners have some of these: {', '.join(f'`{key}`' for key in common)}.",
        "",
        "| Learner | Further keys |",
        "|---|---|",
    ]
    for name, model in options.items():
        if own := [f"`{key}`" for key in model.model_fields if key not in common]:
            lines.append(f"| {name} | {', '.join(own)} |")
    return "\n".join(lines)


def reference_page() -> str:
    sections: dict[str, Models] = {
        "General": {"": Settings},
        "Tasks": {"": TaskOptions},
        "Machine (not part of a run's identity)": {"": Machine},
        "`optimizer`": {"": OptimizerOptions},
        "`optimizer`: the rules": {
            name: rule for name, rule in sorted(RULES.items()) if name not in BASES
        },
        "Data sets": dict(sorted(DATASETS.items())),
        "`step_eval`": {"": StepEvaluation},
        "`track_flatness` and `analyze`": {
            "track_flatness": TrackingOptions,
            "analyze": AnalysisOptions,
        },
        "`slurm`, in a sweep file": {"": SlurmOptions},
    }
    opening = (
        "# Config reference\n\nGenerated from the option types by `make reference`. "
        "[Configuration](configuration.md) explains files and overrides.\n"
        "Where a default follows names, only those rules or data sets have the key. Where it "
        "varies, `python main.py list NAME` prints it.\n\n"
        "Some defaults follow from other keys, and `--dry-run` prints the ones that a run gets:\n\n"
        "| With | These defaults change |\n|---|---|\n"
        "| A learner that has its own base, such as Adam | `optimizer.name` and `optimizer.base`, "
        "and for some `optimizer.momentum`, `optimizer.rho` or `optimizer.backbone_lr_scale` |\n"
        "| Another base, or pretrained weights | [The learning rates]"
        "(configuration.md#learning-rates) |\n"
        "| Pretrained weights | Each radius, and the `gamma` of FLAD and GAM, is a tenth. |\n"
        "| A timm backbone | Your own images get its `image_size`. Without its published weights, "
        "`timm_resize` is `bilinear`. |\n"
        '| `"precision": "bf16"` | `bf16_inference` is true. |\n'
        "| The data set `vtab` | `shuffle` is false. |"
    )
    tables = [_table(title, models) for title, models in sections.items()]
    return "\n\n".join([opening, *tables[:3], _learner_section(), *tables[3:]])
