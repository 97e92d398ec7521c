"""The JSON Schema and the reference page, read off the option types."""

import json
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel

from ..analysis.options import AnalysisOptions, TrackingOptions
from ..convs import BACKBONES
from ..models import LEARNERS
from ..optimizers import BASES, RULES
from ..utils.data import AUGMENTATIONS, DATASETS, TaskOptions
from ..utils.options import default_values
from .config import without
from .config.optimizer_choice import OptimizerOptions
from .config.settings import Machine, Settings, StepEvaluation
from .sweep.file import SlurmOptions

Models = Mapping[str, type[BaseModel]]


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


def _table(title: str, models: Models) -> str:
    """One row per key and meaning, with the names that have each default."""
    rows: dict[tuple[str, str], dict[str, list[str]]] = {}
    for name, model in models.items():
        for key, field in model.model_fields.items():
            choices = [f"`{c}`" for c in get_args(field.annotation) if isinstance(c, str)]
            meaning = (field.description or "") + (
                f" One of {', '.join(choices)}." if choices else ""
            )
            rows.setdefault((key, meaning), {}).setdefault(_default(model, key), []).append(name)
    lines = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for (key, meaning), defaults in rows.items():
        shown = [
            value if len(names) == len(models) else f"{', '.join(names)}: {value}"
            for value, names in defaults.items()
        ]
        lines.append(f"| `{key}` | {'<br>'.join(shown)} | {meaning.replace('|', '&#124;')} |")
    return "\n".join(lines)


def reference_page() -> str:
    sections: dict[str, Models] = {
        "General": {"": Settings},
        "Tasks": {"": TaskOptions},
        "Machine (not part of a run's identity)": {"": Machine},
        "Learners": _learner_options(),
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
        "Where a default follows names, only those learners, rules or data sets have the key.\n\n"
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
    return "\n\n".join([opening, *(_table(title, models) for title, models in sections.items())])
