"""Runs that differ in nothing but their seeds and class orders, and how such groups relate."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...analysis.health import describe_dead
from ...analysis.metrics import Spread
from ...models.core.base import LEARNERS
from ...optimizers import BASES
from ...utils.data import DATASETS
from ...utils.files import without_paths
from ..config import (
    OBSERVER_KEYS,
    SEED_KEYS,
    labels,
    optimizer_choice,
    without,
)
from ..config.labels import as_text, axis_name, flatten, proper, varying
from ..config.optimizer_choice import OptimizerOptions
from ..published.matching import Setting
from ..store.results import never_ruled
from ..store.runs import Repeat, Run
from ..sweep.report_options import Contrast, ReportOptions
from . import columns, statistics

#: The name of a column, or a function that reads a number from the results.
Figure = str | columns.Reader
#: Keys that leave accuracy as it is.
INCIDENTAL = ("prefix", *OBSERVER_KEYS)
WHEN_KEYS = {f"optimizer.{key}" for key in optimizer_choice.WHEN_KEYS}


@dataclass(eq=False)
class Place:
    """Where a group stands in a report."""

    name: str
    block: str
    column: str
    #: The groups of this block and column, among which the best is bold.
    peers: list["Group"]
    baseline: "Group | None"
    #: The titles of the columns that hold the block and the name.
    headings: tuple[str, str] = ("Learner", "Optimizer")
    #: The keys in which peers are meant to differ.
    compared: Collection[str] = ()
    #: The block without its learner, if gains can be pooled over learners.
    pool: str | None = None
    contrast: Contrast | None = None
    minus: "Group | None" = None
    #: How the report is to look, and what that means for this row.
    options: ReportOptions = field(default_factory=lambda: ReportOptions.model_validate({}))
    stressed: bool = False
    colour: str | None = None
    #: Counts the rows' names, so that a row has one colour in all figures.
    number: int = 0


@dataclass(eq=False)
class Group:
    runs: list[Run]
    #: Set if other code gave results for the same config.
    code: str = ""
    benchmark: str = ""
    optimizer: str = ""
    #: The keys, other than the optimizer's, that differ from another group of this learner.
    variant: str = ""
    #: The groups of the same learner on the same benchmark, this one included.
    same_learner: list["Group"] = field(default_factory=list)
    #: `compare` sets it.
    place: Place = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.identity, self.config = self.runs[0].experiment, without_paths(self.runs[0].config)
        self.learner, self.rule = self.config["model_name"], self.config["optimizer"]["name"]
        self.finished = {run.repeat: run.results for run in self.runs if run.results}
        stored = next(iter(self.finished.values()), {})
        self.title = stored.get("title") or proper("model_name", self.learner)
        known = getattr(LEARNERS.get(self.learner), "upper_bound", False)
        self.upper_bound = bool(stored.get("upper_bound") or known)
        self.data = next((run.data for run in self.runs if run.data), None)
        self.stale = any(run.state == "stale" for run in self.runs)
        self.dead = sum(bool(describe_dead(results)) for results in self.finished.values())
        self.labels = without_paths(without(self.runs[0].labels, *SEED_KEYS))
        # Some learners use their own form of a backbone, which is still that backbone.
        backbone = self.config["convnet_type"].removeprefix("cosine_").removeprefix("memo_")
        #: The dotted keys that differ from their defaults, and all dotted keys.
        self.changed = flatten(self.identity) | {"convnet_type": backbone}
        self.changed |= {"code": self.code} if self.code else {}
        self.values = flatten(self.config) | self.changed
        #: The keys that say which images the data set has.
        self.dataset = {k: v for k, v in self.identity.items() if k in {*data_keys(), "prefix"}}
        #: The options that the optimizer's name needs beside it.
        self.optimizer_keys: list[str] = []
        #: Where its first run was found, and whether a sweep's file gave that order.
        self.position, self.planned = 0, False
        #: Whether a report shows validation scores in place of test scores.
        self.tuning = False

    @property
    def memory(self) -> str:
        """The budget of images, with the number that were kept in the end if that is more."""
        budget = labels.memory_budget(self.config)
        counts = self.by_seed(lambda results: results.get("kept_images", [None])[-1])
        kept = max(counts.values(), default=0)
        if budget.isdigit() and kept <= int(budget):
            return budget
        return f"{kept} kept" if budget == "0" else f"{budget} ({kept} kept)" if kept else budget

    @property
    def anytime_every(self) -> int | None:
        """The images between the tests of a single pass, on which the area under them depends."""
        curves = (results.get("anytime_accuracy") for results in self.finished.values())
        return next((curve[0]["images"] for curve in curves if curve), None)

    @property
    def gaps(self) -> str:
        """Say which runs have no result, such as "1 failed, 2 missing"."""
        counts = Counter(run.state for run in self.runs if not run.results)
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    @property
    def marks(self) -> list[str]:
        """What a reader must know wherever this group's figures stand."""
        return ([f"{self.dead} of {len(self.finished)} dead"] if self.dead else []) + self.caveats

    @property
    def caveats(self) -> list[str]:
        found = {
            "STALE": self.stale,
            f"no {proper('optimizer', self.rule)} step": self.rule not in BASES
            and any(map(never_ruled, self.finished.values())),
            "partly tested": any(self.by_seed("untested_classes").values()),
        }
        return [caveat for caveat, holds in found.items() if holds]

    def marked(self, text: str) -> str:
        return f"{text} [{'; '.join(self.marks)}]" if self.marks else text

    def setting(self, figures: Mapping[Repeat, dict[str, Any]]) -> Setting:
        """Describe how the runs were made that have these figures, by their seeds."""
        some, seeds = next(iter(figures.values())), sorted({repeat[0] for repeat in figures})
        images = some["phases"][0]["images"]
        return Setting(self.config, self.identity, seeds, some["classes_seen"], images)

    def shown(self, figure: str) -> str:
        """Return the key of the results that a report shows for an accuracy."""
        return f"val_{figure}" if self.tuning and figure not in columns.SIZES else figure

    def by_seed(self, figure: Figure) -> dict[Repeat, float]:
        read = figure if callable(figure) else partial(columns.value, figure)
        values = {seeds: read(results) for seeds, results in self.finished.items()}
        return {seeds: value for seeds, value in values.items() if value is not None}

    def spread(self, figure: Figure) -> Spread | None:
        return statistics.mean(self.by_seed(figure))

    def entry(self, column: str) -> Spread | None:
        """Return what a table shows in a column. In tuning, that is never a test figure."""
        return self.spread(partial(columns.number, self.shown(column)))

    def unlike(self, other: "Group", compared: Collection[str] = ()) -> dict[str, str]:
        """Say how two groups differ, apart from their learners, their rules and `compared`."""
        skipped = {"model_name", *compared}
        if self.rule != other.rule:
            shared = {f"optimizer.{key}" for key in OptimizerOptions.model_fields} - WHEN_KEYS
            shared -= {"optimizer.name", *(["optimizer.base"] if self.rule in BASES else [])}
            own = {key for key in self.changed | other.changed if key.startswith("optimizer.")}
            skipped = (skipped | own) - shared
        found = {}
        for key in varying([self.changed, other.changed]):
            values = self.values.get(key), other.values.get(key)
            ours, theirs = ("unset" if value is None else as_text(value) for value in values)
            if key not in skipped and key.partition(".")[0] not in INCIDENTAL and ours != theirs:
                found[key] = f"{axis_name(key)} {ours} against {theirs}"
        return found

    @property
    def baseline(self) -> "Group | None":
        """The group under this rule's base alone that differs least from it, if one does."""
        base = self.config["optimizer"]["base"]
        plain = [
            group for group in self.same_learner if group.rule == base and self.rule not in BASES
        ]
        # Runs that differ in more are a pair only where a sweep has set them side by side.
        swept = [g for g in plain if self.labels and self.labels.keys() == g.labels.keys()]
        return self.nearest([g for g in plain if g.variant == self.variant] or swept)

    def nearest(self, groups: list["Group"]) -> "Group | None":
        return min(groups, key=lambda group: len(self.unlike(group)), default=None)

    def measured_alike(self, other: "Group", figure: str) -> bool:
        return figure != "anytime_auc" or self.anytime_every == other.anytime_every

    def difference(self, other: "Group", figure: str) -> Spread | None:
        """This group's figure minus the other's, seed by seed."""
        if not self.measured_alike(other, figure):
            return None
        return statistics.paired(self.by_seed(figure), other.by_seed(figure))


def data_keys() -> set[str]:
    return {"dataset", "continues"}.union(*(kind.model_fields for kind in DATASETS.values()))


def machines(groups: Iterable[Group]) -> list[str]:
    return sorted({columns.hardware(r) for group in groups for r in group.finished.values()})
