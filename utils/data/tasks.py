"""Dividing classes into tasks."""

import json
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from ..errors import InputError, suggestion
from ..options import Options
from .dataset import Domain
from .listing import plain_name


@dataclass(frozen=True)
class Task:
    """Task `index` starts with `known` classes and ends with `total`.

    Labels are numbered in the order of arrival.
    """

    index: int
    known: int
    total: int
    #: The labels that it has images of: by default the new ones, or all if none is new.
    labels: tuple[int, ...] = ()
    #: Counts up where the known classes return with another kind of image.
    domain: int = 0
    #: How many classes and tasks there will be when the run that brings this task ends.
    planned_classes: int = field(default=0, compare=False, repr=False)
    planned_tasks: int = field(default=0, compare=False, repr=False)
    #: The class names of `labels`. While a run is only planned, they are the labels as text.
    names: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        labels = tuple(self.labels or range(self.known, self.total) or range(self.total))
        object.__setattr__(self, "labels", labels)
        object.__setattr__(self, "names", tuple(self.names or map(str, labels)))

    @property
    def new(self) -> int:
        return self.total - self.known

    @property
    def revisited(self) -> int:
        """How many known classes get more images of a domain that was met before."""
        return 0 if self.domain else len(self.labels) - self.new

    @property
    def first_taught(self) -> int:
        """The label from which on the task has images: K, or 0 if it has some of known classes."""
        return self.known if len(self.labels) == self.new else 0

    @property
    def old_share(self) -> float:
        """The share of the classes or domains that it has no images of: K/C in the formulas."""
        if self.domain:
            return self.domain / (self.domain + 1)
        return (self.known - self.revisited) / self.total


class TaskOptions(Options):
    """Which images a run uses, and in which task."""

    init_cls: int = Field(0, ge=0, description="Classes in the first task; 0 is `increment`.")
    increment: int = Field(10, ge=1, description="Classes per later task; the last may have fewer.")
    task_sizes: list[PositiveInt] | None = Field(
        None, min_length=1, description="Classes per task, in place of the two keys above."
    )
    shuffle: bool = Field(True, description="Draw the class order from `seed`, as PyCIL does.")
    class_order: list[int] | list[str] | None = Field(
        None, min_length=1, description="The classes to use, in order, by number or by name."
    )
    max_classes: PositiveInt | None = Field(None, description="Use the first n of the class order.")
    train_per_class: PositiveInt | None = Field(None, description="Keep n training images a class.")
    test_per_class: PositiveInt | None = Field(None, description="Keep n test images a class.")
    val_fraction: float = Field(
        0.0, ge=0, lt=1, description="Share of each class's training images held out to validate."
    )
    label_noise: float = Field(
        0.0, ge=0, le=1, description="Share of training labels redrawn among the run's classes."
    )
    imbalance_factor: float = Field(
        1.0, gt=0, description="A long tail: the rarest class's size over the commonest's, as 0.01."
    )
    imbalance_order: Literal["ordered", "shuffled"] = Field(
        "ordered", description="Whether classes get rarer as they arrive, or `seed` ranks them."
    )
    shots: PositiveInt | None = Field(
        None, description="Few-shot: training images a class in every task after the first."
    )

    @field_validator("imbalance_factor")
    @classmethod
    def _at_most_one(cls, factor: float) -> float:
        if factor > 1:
            raise ValueError(f"must be at most 1. For {factor:g} to 1, write {1 / factor:g}.")
        return factor

    def switched_off(self) -> dict[str, str]:
        replaced = ("init_cls", "increment") if self.task_sizes else ()
        idle = dict.fromkeys(replaced, "task_sizes gives the size of every task")
        if self.imbalance_factor == 1:
            idle["imbalance_order"] = "imbalance_factor is 1"
        return idle

    def tasks(self, available: int) -> list[Task]:
        count = self._class_count(available)
        if self.task_sizes is not None:
            if sum(self.task_sizes) != count:
                raise InputError(
                    f"task_sizes: they add up to {sum(self.task_sizes)}, but there are {count} "
                    "classes. Set max_classes to use fewer."
                )
            totals = list(accumulate(self.task_sizes))
        else:
            first = self.init_cls or self.increment
            if first > count:
                raise InputError(
                    f"init_cls: the first task would have {first} classes, but there are only "
                    f"{count}. Set init_cls and increment."
                )
            totals = [*range(first, count, self.increment), count]
        return _tasks_ending_at(totals)

    def order(self, names: Sequence[str], seed: int, shuffled: bool = True) -> list[int]:
        """Return the data set's class numbers in their order of arrival."""
        count = self._class_count(len(names))
        if self.class_order is not None:
            order = [c if isinstance(c, int) else _number(c, names) for c in self.class_order]
        elif self.shuffle and shuffled:
            # NumPy's legacy generator, since its newer one gives another order than PyCIL's.
            order = np.random.RandomState(seed).permutation(len(names)).tolist()
        else:
            order = list(range(len(names)))
        return order[:count]

    def by_domain(
        self, names: Sequence[str], domains: Sequence[Domain]
    ) -> tuple[list[Task], list[int]]:
        """Return a task for each domain, and the class order: each comes with its first domain."""
        if self.shots:
            raise InputError("shots: it limits later tasks' classes, and these bring none.")
        chosen, labels = self.order(names, 0, shuffled=False), dict[int, int]()
        taught, totals = [], []
        for domain in domains:
            if not (own := [number for number in chosen if number in domain.classes]):
                raise InputError(f"The domain {domain.name} has none of the chosen classes.")
            taught.append(sorted(labels.setdefault(number, len(labels)) for number in own))
            totals.append(len(labels))
        if untaught := [names[number] for number in chosen if number not in labels]:
            raise InputError(f"No domain has training images of {_quoted(untaught)}.")
        pairs = zip(_tasks_ending_at(totals), taught, strict=True)
        return [replace(t, labels=tuple(own), names=(), domain=t.index) for t, own in pairs], [
            *labels
        ]

    def require_one_reading(self, names: Sequence[str]) -> None:
        """Refuse numbers in `class_order` that are also in other classes' names: 2, 02, class_2."""
        numbered = {
            int(found[1] or found[2]): name
            for name in names
            if (found := re.fullmatch(r"(-\d+)|\D*(\d+)\D*", name))
        }
        places = [entry for entry in self.class_order or () if isinstance(entry, int)]
        if not all(place in numbered for place in places):
            return
        used, named = [names[place] for place in places], [numbered[place] for place in places]
        if used != named:
            raise InputError(
                "class_order: these numbers could be the classes' names, or their places in the "
                f"sorted list. For the former write [{_quoted(named, 100)}], and for the latter "
                f"[{_quoted(used, 100)}]."
            )

    def image_limits(self, usual: float, classes: int, full_classes: int, seed: int) -> np.ndarray:
        """Return the most training images that each class keeps, in the order of arrival.

        In a long tail, rank i keeps ⌊usual·ρ^(i/(classes − 1))⌋ (Liu et al., ECCV 2022).
        All but the first `full_classes` keep at most `shots` (Tao et al., CVPR 2020).
        """
        limits = np.full(classes, np.inf)
        if self.imbalance_factor < 1:
            shares = self.imbalance_factor ** np.linspace(0, 1, classes)
            # The margin keeps 100 × 0.29 from being 28.
            limits = np.floor(usual * shares + 1e-9).clip(1)
            if self.imbalance_order == "shuffled":
                np.random.RandomState([seed, *b"long tail"]).shuffle(limits)
        limits[full_classes:] = limits[full_classes:].clip(max=self.shots or np.inf)
        return limits

    def expected_images(
        self, per_class: float, tasks: list[Task], seed: int, first: int = 0
    ) -> list[int]:
        """Estimate each task's training images. An extension's own tasks start at `first`."""
        usual = min(per_class, self.train_per_class or per_class)
        counts = [task.new + task.revisited for task in tasks[first:]]
        limits = self.image_limits(usual, sum(counts), 0 if first else counts[0], seed)
        parts = np.split(limits.clip(max=usual), np.cumsum(counts)[:-1])
        # A later domain shows the classes of the first task again.
        pairs = zip(tasks[first:], parts, strict=True)
        totals = [(parts[0] if task.domain else part).sum() for task, part in pairs]
        earlier = [usual * len(task.labels) for task in tasks[:first]]
        return [max(1, round(total * (1 - self.val_fraction))) for total in earlier + totals]

    def _class_count(self, available: int) -> int:
        for position, entry in enumerate(self.class_order or ()):
            if isinstance(entry, int) and not 0 <= entry < available:
                raise InputError(
                    f"class_order: {entry} is not from 0 to {available - 1}. A number is a place "
                    f'among the sorted classes. For the class named {entry}, write "{entry}".'
                )
            if entry in (self.class_order or ())[:position]:
                raise InputError(f"class_order: {entry!r} appears twice.")
        count = len(self.class_order) if self.class_order else available
        if self.max_classes is not None and self.max_classes > count:
            raise InputError(f"max_classes: {self.max_classes} exceeds the {count} classes.")
        return self.max_classes or count


def _tasks_ending_at(totals: list[int]) -> list[Task]:
    return [
        Task(index, known, total, planned_classes=totals[-1], planned_tasks=len(totals))
        for index, (known, total) in enumerate(pairwise([0, *totals]))
    ]


def held_out(
    classes: Sequence[np.ndarray],
    fraction: float,
    seeds: Sequence[Sequence[int]],
    identities: Sequence[Hashable] | None = None,
) -> list[np.ndarray]:
    """Mark a seeded share of each class's rows: at least one, and never all.

    Rows of equal identity count as one, and so fall on the same side, in whichever class they are.
    """
    sides: dict[Hashable, bool] = {}
    marks = []
    for rows, seed in zip(classes, seeds, strict=True):
        names = [row if identities is None else identities[row] for row in rows.tolist()]
        new = [name for name in dict.fromkeys(names) if name not in sides]
        count = min(len(new) - 1, max(1, round(len(new) * fraction)))
        drawn = np.random.RandomState(list(seed)).permutation(len(new)) < count
        sides.update(zip(new, drawn.tolist(), strict=True))
        marks.append(np.array([sides[name] for name in names], bool))
    return marks


def thinned(classes: list[np.ndarray], limits: np.ndarray, seed: int) -> list[np.ndarray]:
    """Keep a seeded choice of each class's rows. A lower limit keeps a part of the same choice."""
    return [
        rows[np.random.RandomState([seed, label, *b"thinning"]).permutation(len(rows)) < limit]
        for label, (rows, limit) in enumerate(zip(classes, limits, strict=True))
    ]


def with_noisy_labels(classes: list[np.ndarray], share: float, seed: int) -> list[np.ndarray]:
    """Redraw the class of a seeded share of the rows. A draw may give a row its own class again."""
    rows = np.concatenate(classes)
    labels = np.repeat(np.arange(len(classes)), [len(members) for members in classes])
    random = np.random.RandomState([seed, *b"label noise"])
    chosen = random.permutation(len(rows))[: round(share * len(rows))]
    labels[chosen] = random.randint(len(classes), size=len(chosen))
    if len(np.unique(labels)) < len(classes):
        raise InputError("label_noise: it leaves a class without images. Lower it, or use more.")
    return [np.sort(rows[labels == label]) for label in range(len(classes))]


def _number(name: str, names: Sequence[str]) -> int:
    plain = [plain_name(other) for other in names]
    if plain_name(name) not in plain:
        hint = suggestion(name, names) or f"The first classes are {_quoted(names)}."
        raise InputError(f"class_order: there is no class {name!r}. {hint}")
    return names.index(name) if name in names else plain.index(plain_name(name))


def _quoted(names: Sequence[str], limit: int = 12) -> str:
    shown = [json.dumps(name, ensure_ascii=False) for name in names[:limit]]
    return ", ".join(shown + (["…"] if len(names) > limit else []))
