"""Typed groups of config keys."""

from collections.abc import Mapping
from decimal import ROUND_HALF_UP, Decimal
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from .errors import InputError, suggestion

Recipe = Literal["pycil", "cflat"]
Model = TypeVar("Model", bound=BaseModel)


class Options(BaseModel):
    """A group of keys. Fields are checked strictly: "10" is no number and 1 is no boolean."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    #: New defaults for inherited keys. Unlike redeclaring a field, this keeps its limits.
    defaults: ClassVar[dict[str, Any]] = {}
    #: The defaults that differ under `"recipe": "cflat"`.
    cflat_defaults: ClassVar[dict[str, Any]] = {}

    @classmethod
    def overridden_defaults(cls, recipe: str) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for parent in reversed(cls.__mro__):
            merged |= vars(parent).get("defaults", {})
            if recipe == "cflat":
                merged |= vars(parent).get("cflat_defaults", {})
        return merged

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        return cls.overridden_defaults((info.context or {}).get("recipe", "pycil")) | values


def default_values(model: type[BaseModel], recipe: str = "pycil") -> dict[str, Any]:
    """Return the default of every key that has one."""
    values = {
        key: field.get_default(call_default_factory=True)
        for key, field in model.model_fields.items()
        if not field.is_required()
    }
    return values | (model.overridden_defaults(recipe) if issubclass(model, Options) else {})


def changed_values(options: BaseModel, recipe: str = "pycil") -> dict[str, Any]:
    """Return the keys that differ from their defaults, as JSON data."""
    defaults, changed = default_values(type(options), recipe), {}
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
        return model.model_validate(dict(values), context={"recipe": recipe})
    except ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            key, text = _explain(model, detail)
            # A key that allows several types fails once for each.
            problems[key] = f"{problems[key]}; or {text}" if key in problems else text
        lines = (f"{prefix}{key}: {text}" if key else text for key, text in problems.items())
        raise InputError("\n".join(lines)) from None


def _explain(model: type[BaseModel], detail: Any) -> tuple[str, str]:
    path: list[str] = []
    for part in detail["loc"]:
        path.append(str(part))
        field = model.model_fields.get(part)
        types = [field.annotation, *getattr(field.annotation, "__args__", ())] if field else []
        nested = [t for t in types if isinstance(t, type) and issubclass(t, BaseModel)]
        if not nested:
            break
        model = nested[0]
    key, given = ".".join(path), detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            return key, f"unknown key. {suggestion(path[-1], model.model_fields)}"
        case "missing":
            return key, "this key is required."
        case "value_error":
            return key, str(detail["ctx"]["error"])
        case "literal_error":
            choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return key, f"{given!r} is not one of {choices}. {suggestion(given, choices)}"
    return key, f"{detail['msg'].replace('Input should', 'must')}, not {repr(given)[:60]}"


def scale_half_up(count: int, factor: float) -> int:
    """Round count·factor in decimal, halves up: 170 × 0.35 gives 60, where floats give 59."""
    return int((Decimal(str(factor)) * count).to_integral_value(ROUND_HALF_UP))
