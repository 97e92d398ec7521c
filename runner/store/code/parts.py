"""The registered parts that a run relies on."""

from collections.abc import Iterator, Mapping
from typing import Any

from ....convs import BACKBONES
from ....convs.pretrained import PREFIX
from ....models.core.base import LEARNERS
from ....optimizers import BASES, RULES
from ....utils.data import AUGMENTATIONS, DATASETS
from ....utils.registry import is_built_in
from ...config.plugins import load_learner
from .revisions import SWITCHES


def registered() -> Iterator[tuple[str, Any]]:
    """Yield the name and the class or function of each built-in part that has been imported."""
    tables: list[Mapping[str, Any]] = [LEARNERS, RULES, DATASETS, BACKBONES]
    return ((name, part) for table in tables for name, part in table.items() if is_built_in(part))


def chosen(values: Mapping[str, Any], learner: bool = True, rule: bool = True) -> dict[str, Any]:
    """Return the names in a config, each with its classes and their parents if they are loaded."""
    load_learner(values["model_name"])
    names: list[tuple[str, Mapping[str, Any]]] = [
        *([(values["model_name"], LEARNERS)] if learner else []),
        *([(values["optimizer"]["name"], RULES)] if rule else []),
        (values["dataset"], DATASETS),
        (
            "timm" if values["convnet_type"].startswith(PREFIX) else values["convnet_type"],
            BACKBONES,
        ),
    ]
    base = values["optimizer"]["base"]
    if base in BASES and not BASES[base].__module__.startswith("torch."):
        names.append((base, BASES))
    if isinstance(listed := values.get("augmentations"), list):  # It may be a plugin's own key.
        names += [(name, AUGMENTATIONS) for name in map(str, listed) if name in AUGMENTATIONS]
    found: dict[str, list[Any]] = {}
    for name, table in names:
        parts = getattr(table[name], "__mro__", [table[name]]) if name in table else []
        found.setdefault(name, []).extend(parts)
    return found


def names_in_use(values: Mapping[str, Any], parts: Mapping[str, list[Any]]) -> list[str]:
    """Return the names that a run relies on. A subclass of iCaRL relies on "icarl" too."""
    parents = [parent for family in parts.values() for parent in family[1:]]
    inherited = (name for name, part in registered() if part in parents)
    switched = (key for key in SWITCHES if {**values, **values["optimizer"]}.get(key))
    return sorted({"core", *parts, *inherited, *switched})


def file_of(part: Any) -> str:
    return f"{part.__module__.removeprefix('flad.').replace('.', '/')}.py"
