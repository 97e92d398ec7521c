"""What a record must hold for a report to count on it."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

Percent = Annotated[float, Field(ge=0, le=100)]
Amount = Annotated[float, Field(ge=0)]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Phase(_Part):
    task: int
    images: int
    seconds: Amount
    backward_passes: Amount
    hessian_products: Amount


class _Hardware(_Part):
    name: str
    device: str
    threads: int


class _Figures(_Part):
    top1: list[Percent] = Field(min_length=1)
    classes_seen: list[int]
    phases: list[_Phase] = Field(min_length=1)
    hardware: _Hardware
    all_hardware: list[_Hardware] = []
    nme_top1: list[Percent | None] | None = None
    val_top1: list[Percent] | None = None


class _Results(_Figures):
    aaa: Percent
    acc: Percent
    seconds: Amount
    nme_aaa: Percent | None = None
    nme_acc: Percent | None = None
    val_aaa: Percent | None = None
    val_acc: Percent | None = None
    forgetting: float | None = Field(None, ge=-100, le=100)
    accuracy_matrix: list[list[Percent | None]]

    @model_validator(mode="after")
    def _one_figure_a_task(self) -> "_Results":
        for key in ("top1", "nme_top1", "val_top1"):
            if (curve := getattr(self, key)) and len(curve) != len(self.classes_seen):
                raise ValueError(f"{key} has {len(curve)} of {len(self.classes_seen)} tasks")
        return self


class _Optimizer(_Part):
    name: str
    base: str


class _Config(_Part):
    model_name: str
    dataset: str
    convnet_type: str
    seed: int
    train_seed: int | None
    optimizer: _Optimizer


class _Record(_Part):
    folder: str
    labels: dict[str, Any]
    identity: dict[str, Any]
    config: _Config
    data: str
    code: dict[str, str]
    sources: dict[str, Any]
    stale: list[str]
    results: _Results | None


class _Stamped(_Record):
    revisions: dict[str, int]
    edited: dict[str, str]


def problem_of(record: dict[str, Any]) -> str | None:
    """Name the first thing that is wrong with a record."""
    try:
        (_Stamped if record["format_version"] >= 3 else _Record).model_validate(record)
        if record["results"] is None:
            _Figures.model_validate(record.get("unfinished", {}))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            return f"the record lacks {key}."
        return (
            f"{key}: {first['msg'].removeprefix('Value error, ').replace('Input should', 'must')}."
        )
    return None
