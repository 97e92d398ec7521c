"""The layers of a config: its files, a sweep's axes and overrides, the flags and each `--set`.

Later layers beat earlier ones. Each is brought to one spelling before they are merged.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...utils.config_files import Values, find_config, merge, read_chain
from ...utils.errors import InputError, letters
from ...utils.files import Paths, user_paths
from .earlier import upgraded
from .plugins import plugins_at_hand, untrusted

Source = str | Path | Mapping[str, Any]
Overrides = Mapping[str, Any] | Iterable[tuple[str, Any]] | None
#: The C-Flat repository's options, which its files may hold too.
SHORTHANDS = {"rho": "optimizer.rho", "lamb": "optimizer.lamb"}


def as_pairs(overrides: Overrides, plugin: Paths = ()) -> list[tuple[str, Any]]:
    """Return overrides and further plugins as pairs, each of which is one layer."""
    pairs = list(overrides.items() if isinstance(overrides, Mapping) else overrides or ())
    return pairs + [("plugins+", str(path)) for path in user_paths(plugin)]


def without(values: Mapping[str, Any], *keys: str) -> Values:
    return {key: value for key, value in values.items() if key not in keys}


def read_layers(source: Source, trust_plugins: bool = False) -> list[Values]:
    """Return the keys of each file that a config extends, and then its own."""
    if isinstance(source, Mapping):
        parents = read_layers(source["extends"], trust_plugins) if "extends" in source else []
        return [*parents, upgraded(without(source, "extends", "$schema"))]
    path = find_config(source)
    layers = [upgraded(layer) for layer in read_chain(path)]
    plugins = merged(layers).get("plugins")
    if plugins and path.with_name("run.json").exists():
        if not trust_plugins:
            raise untrusted(path.parent, plugins)
        if isinstance(plugins, list):
            layers[-1]["plugins"] = plugins_at_hand(path.parent, plugins)
    return layers


def full_key(key: str, value: Any, aliases: Mapping[str, str] = {}) -> tuple[str, Any]:
    """Return the dotted key and the value that one entry of a layer stands for."""
    if key == "optimizer" and isinstance(value, str):
        return "optimizer.name", value
    if key == "cflat" and value is True:
        return "optimizer.name", "cflat"
    return {**SHORTHANDS, **aliases}.get(key, key), value


def respelled(layer: Mapping[str, Any], aliases: Mapping[str, str] = {}) -> Values:
    """Write a layer with objects in place of dotted keys, and without shorthands or aliases."""
    values: Values = {}
    for key, value in layer.items():
        values = merge(values, dict([full_key(key, value, aliases)]))
    if values.get("cflat", False) is not False:
        raise InputError("cflat: must be true or false.")
    if not isinstance(values.get("optimizer"), Mapping | None):
        raise InputError("optimizer: must be a name, or an object with a name and options.")
    return values


def merged(layers: Iterable[Mapping[str, Any]]) -> Values:
    """Lay each layer over those before it. "plugins+" adds, and a null optimizer resets."""
    values: Values = {}
    for layer in map(respelled, layers):
        name = values.get("optimizer", {}).get("name")
        if "cflat" in layer and letters(str(name)) == "cflat":
            values = merge(values, {"optimizer.name": "plain"})
        if "pretrained" in layer:
            values.pop("pretrained_hash", None)  # It belongs to the earlier weights.
        if "plugins+" in layer and isinstance(listed := values.get("plugins", []), list):
            values["plugins"] = [*listed, layer["plugins+"]]
        values = merge(values, without(layer, "cflat", "plugins+"))
        if values.get("optimizer", {}) is None:
            del values["optimizer"]
    return values


def inherited_options(layers: Sequence[Values]) -> set[str]:
    """Return the optimizer's keys that were last set before another layer chose the optimizer."""
    given: set[str] = set()
    inherited: set[str] = set()
    for layer in layers:
        keys = (layer.get("optimizer") or {}).keys()
        if "cflat" in layer or keys & {"name", "base"}:
            inherited = set(given)
        inherited -= keys
        given |= keys
    return inherited
