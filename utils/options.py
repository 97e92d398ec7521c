"""Typed groups of config keys."""

from collections.abc import Iterator, Mapping
from decimal import ROUND_HALF_UP, Decimal
from typing import Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from .errors import InputError, sentences, suggestion

Recipe = Literal["pycil", "cflat"]
Stem = Literal["auto", "3x3", "3x3_pooled", "7x7"]
Model = TypeVar("Model", bound=BaseModel)
#: About the largest values that torch's int64 and float32 hold.
_LARGEST = {int: 1e18, float: 1e38}
#: A plan goes through every epoch.
_MOST_EPOCHS = 1e6


class Options(BaseModel):
    """A group of keys. Fields are checked strictly: "10" is no number and 1 is no boolean."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    #: New defaults for inherited keys. Unlike redeclaring a field, this keeps its limits.
    defaults: ClassVar[dict[str, Any]] = {}
    #: The defaults that differ under `"recipe": "cflat"`.
    cflat_defaults: ClassVar[dict[str, Any]] = {}
    #: Where a default has changed, the one before. See `identifying_values`.
    former_defaults: ClassVar[dict[str, Any]] = {}
    #: Other toolboxes' names for keys, each with the dotted key that it stands for.
    aliases: ClassVar[dict[str, str]] = {}

    @classmethod
    def overridden_defaults(cls, recipe: str) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for parent in reversed(cls.__mro__):
            merged |= vars(parent).get("defaults", {})
            if recipe == "cflat":
                merged |= vars(parent).get("cflat_defaults", {})
        return merged

    def switched_off(self) -> dict[str, str]:
        """Name each key that another key leaves without effect, with the end of "... because"."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        return cls.overridden_defaults((info.context or {}).get("recipe", "pycil")) | values


def default_values(model: type[BaseModel], recipe: str = "pycil") -> dict[str, Any]:
    """Return the default of every key that has one."""
    optional = {key: field for key, field in model.model_fields.items() if not field.is_required()}
    values = {
        key: field.get_default(call_default_factory=True)
        if field.default_factory
        else field.default
        for key, field in optional.items()
    }
    return values | (model.overridden_defaults(recipe) if issubclass(model, Options) else {})


def changed_values(options: BaseModel, recipe: str = "pycil") -> dict[str, Any]:
    """Return the keys that differ from their defaults, as JSON data."""
    return _differing(options, default_values(type(options), recipe), recipe)


def identifying_values(options: BaseModel, recipe: str = "pycil") -> dict[str, Any]:
    """Return the keys that differ from their first defaults.

    They name a run. So a stored run keeps its name when a default changes, and a run under the new
    default gets another.
    """
    former: dict[str, Any] = {}
    for own in map(vars, reversed(type(options).__mro__)):
        for key in (*own.get("defaults", ()), *own.get("__annotations__", ())):
            former.pop(key, None)  # A subclass's own default has not changed.
        former |= own.get("former_defaults", {})
    return _differing(options, default_values(type(options), recipe) | former, recipe)


def _differing(options: BaseModel, defaults: dict[str, Any], recipe: str) -> dict[str, Any]:
    changed = {}
    for key, plain in options.model_dump(mode="json").items():
        value = getattr(options, key)
        if key not in defaults or value != defaults[key]:
            changed[key] = changed_values(value, recipe) if isinstance(value, BaseModel) else plain
    return changed


def parse(
    model: type[Model], values: Mapping[str, Any], recipe: str = "pycil", prefix: str = ""
) -> Model:
    """Validate `values`, raising an `InputError` that names each wrong key."""
    try:
        return model.model_validate(_numbers(model, values, prefix), context={"recipe": recipe})
    except ValidationError as error:
        problems: dict[str, dict[str, None]] = {}
        for detail in error.errors():
            key, text = _explain(model, detail)
            # A key that allows several types fails once for each.
            problems.setdefault(key, {})[text] = None
        texts = {key: "; or ".join(found) for key, found in problems.items()}
        lines = (f"{prefix}{key}: {text}" if key else text for key, text in texts.items())
        raise InputError("\n".join(lines)) from None


def _numbers(model: type[BaseModel], values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Read 2.0 as 2 where a key counts something, and refuse numbers that torch cannot hold."""

    def read(value: Any, kinds: list[Any], key: str) -> Any:
        if isinstance(value, list):
            return [read(item, kinds, key) for item in value]
        if isinstance(value, dict):
            if nested := [k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)]:
                return _numbers(nested[0], value, f"{key}.")
            return {name: read(item, kinds, key) for name, item in value.items()}
        kind = float if float in kinds else int if int in kinds else None
        if kind is None or type(value) not in (int, float):
            return value
        limit = _MOST_EPOCHS if "epoch" in key else _LARGEST[kind]
        if abs(value) > limit and not key.endswith("seed"):
            raise InputError(f"{key}: too large to compute with. The limit is {limit:g}.")
        return int(value) if kind is int and type(value) is float and value.is_integer() else value

    return dict(values) | {
        key: read(values[key], list(_types(field.annotation)), prefix + key)
        for key, field in model.model_fields.items()
        if key in values
    }


def _types(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from _types(inner)


def _explain(model: type[BaseModel], detail: Any) -> tuple[str, str]:
    path: list[str] = []
    for part in detail["loc"]:
        path.append(str(part))
        if isinstance(part, int):  # An entry of a list of objects.
            continue
        field = model.model_fields.get(part)
        types = [field.annotation, *getattr(field.annotation, "__args__", ())] if field else []
        nested = [t for t in types if isinstance(t, type) and issubclass(t, BaseModel)]
        if not nested:
            break
        model = nested[0]
    key, given = ".".join(path), detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            listed = f"Choose from: {', '.join(model.model_fields)}."
            return key, f"unknown key. {suggestion(path[-1], model.model_fields) or listed}"
        case "missing":
            return key, "this key is required."
        case "value_error":
            return key, str(detail["ctx"]["error"])
        case "literal_error":
            choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return key, sentences(f"{given!r} is not one of {choices}.", suggestion(given, choices))
        case "string_type" if isinstance(given, int | float):
            return key, f"must be text, not {given!r} (put it in quotes)"
    return key, f"{detail['msg'].replace('Input should', 'must')}, not {repr(given)[:60]}"


def scale_half_up(count: int, factor: float) -> int:
    """Round count·factor in decimal, halves up: 170 × 0.35 gives 60, where floats give 59."""
    return int((Decimal(str(factor)) * count).to_integral_value(ROUND_HALF_UP))
