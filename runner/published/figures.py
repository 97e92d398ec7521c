"""The table of published figures, and users' own tables in its form."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, create_model, model_validator

from ...utils.config_files import Values, parse_assignments
from ...utils.errors import letters
from ...utils.spreadsheet import Count, Number, read_rows, whole_number
from ..config.layers import respelled

#: Each classifier, and the prefix of its figures in the results.
CLASSIFIERS = {"head": "", "nearest-mean": "nme_", "svm": "svm_", "task-aware": "task_aware_"}
CLASSIFIERS |= {"batchwise": "batchwise_"}
TABLE_1 = "FLAD paper, Table 1"


def _classifier(name: str) -> str:
    spellings = {letters(known): known for known in CLASSIFIERS}
    return (spellings | {"cnn": "head", "nme": "nearest-mean"}).get(letters(name), name)


def _memory(cell: str) -> str:
    count, per_class, unit = cell.partition("/")
    if not (count := whole_number(count.strip())).isdigit() or unit.strip() not in ("", "class"):
        raise ValueError("Write a number of images, such as 2000 or 20/class")
    return f"{count}/class" if per_class else count


@cache
def _readings(settings: str) -> list[Values]:
    return [respelled(dict(parse_assignments(text.split()))) for text in settings.split("|")]


Percent = Annotated[Number, Field(ge=0, le=100)]


class Published(BaseModel, frozen=True):
    """One source's result in one setting. What it does not state is None or empty."""

    method: str = Field(validation_alias=AliasChoices("method", "learner", "model"))
    optimizer: str = ""
    classifier: Annotated[
        Literal["head", "nearest-mean", "svm", "task-aware", "batchwise"] | None,
        BeforeValidator(_classifier),
    ] = None
    dataset: str = ""
    #: A report's name for the benchmark, in place of the data set and the split.
    benchmark: str = ""
    init_cls: int | None = Field(None, ge=0)
    increment: int | None = Field(None, ge=1)
    tasks: int | None = Field(None, ge=1, le=100_000)
    memory: Annotated[str, BeforeValidator(_memory)] = ""
    backbone: str = ""
    seed: int | None = Field(None, ge=0)
    aaa: Percent | None = None
    aaa_std: Percent | None = None
    acc: Percent | None = None
    acc_std: Percent | None = None
    curve: Annotated[tuple[Percent, ...], BeforeValidator(str.split)] = ()
    #: Whether an accuracy pools all test images, or is the mean of the tasks' accuracies.
    averaged: Literal["images", "tasks"] = "images"
    #: Without a deviation: by how many points a repeat may differ after a task.
    tolerance: Percent = 2.0
    #: KEY=VALUE for what is not at its default. A bar separates readings of an unclear source.
    settings: str = ""
    unstated: Annotated[tuple[str, ...], BeforeValidator(str.split)] = ()
    #: What sets it apart from every run of this toolbox, as the end of "... because".
    differs: str = ""
    source: str = Field(validation_alias=AliasChoices("source", "paper", "reference"))
    url: str = ""
    note: str = ""

    @model_validator(mode="after")
    def _has_figures(self) -> "Published":
        figures = [figure for figure in (self.aaa, self.acc, *self.curve) if figure is not None]
        if not figures and not self.model_fields_set - Published.model_fields.keys():
            raise ValueError("it needs aaa, acc or a curve")
        if max(figures, default=100) <= 1:
            raise ValueError("accuracies must be in percent, as 59.3, and not from 0 to 1")
        self.readings()
        return self

    @model_validator(mode="before")
    @classmethod
    def _reads_its_benchmark(cls, values: dict[str, Any]) -> dict[str, Any]:
        found = re.fullmatch(r"(.*?),? ?B(\d+)[ -]?Inc(\d+)", values.get("benchmark", ""), re.I)
        if not found:
            return values
        split = {"dataset": found[1], "init_cls": found[2], "increment": found[3]}
        return split | values | {"benchmark": ""}

    def readings(self) -> list[Values]:
        return _readings(self.settings)

    @property
    def task_count(self) -> int | None:
        return self.tasks or len(self.curve) or None

    def fits_split(self, sizes: Sequence[int]) -> bool:
        """Say whether all that it states of its tasks holds for tasks with so many new classes."""
        first, later = self.init_cls or self.increment, sizes[1:]
        if self.task_count not in (None, len(sizes)) or first not in (None, sizes[0]):
            return False
        # The last task takes the classes that are left.
        step = self.increment
        return not (step and later) or ({*later[:-1]} <= {step} and later[-1] <= step)

    def spread(self, figure: str) -> float:
        """Repeats in the bundled table mostly lie within 2 points in a task, and 1 in AAA."""
        deviation: Any = getattr(self, f"{figure}_std")
        usual = min(1.0, self.tolerance) if figure == "aaa" else self.tolerance
        return usual if deviation is None else deviation


def read_published(
    path: Path, metrics: Mapping[str, tuple[Sequence[str], bool]] = {}
) -> list[Published]:
    """`metrics` names further columns, each with its spellings and whether it holds counts."""
    fields: dict[str, Any] = {}
    for key, (names, whole) in metrics.items():
        for end in ("", "_std") if key not in Published.model_fields else ():
            spellings = AliasChoices(*(name + end for name in names))
            fields[key + end] = (
                (Count if whole else Number) | None,
                Field(None, validation_alias=spellings),
            )
    return read_rows(path, create_model("Published", __base__=Published, **fields))


@cache
def bundled() -> list[Published]:
    return read_published(Path(__file__).with_name("published.csv"))
