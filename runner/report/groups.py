"""Runs that differ in nothing but their seeds and class orders, and so are averaged."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

from ...analysis.health import describe_dead
from ...analysis.metrics import Spread
from ...utils.data import DATASETS
from ...utils.files import digest, without_paths
from ..config import OBSERVER_KEYS, SEED_KEYS, labels, optimizer_options, without
from ..config.labels import as_text, flatten, proper, varying
from ..config.optimizer_options import OptimizerOptions
from ..config.plugins import learner_files, load_learner
from ..published.figures import Published, bundled
from ..published.matching import Setting, counterparts
from ..store.code.edits import shipped
from ..store.results import never_ruled
from ..store.runs import Repeat, Run, counted
from . import columns, statistics
from .cells import marked
from .statistics import partition

#: The name of a column, or a function that reads a number from the results.
Figure = str | columns.Reader
#: Keys that leave accuracy as it is.
INCIDENTAL = ("prefix", *OBSERVER_KEYS)
WHEN_KEYS = {f"optimizer.{key}" for key in optimizer_options.WHEN_KEYS}


class Group:
    """`code` is set if other code gave results for the same config.

    `repeats` are the axes of its sweep along which it averages, besides those of the seeds.
    """

    def __init__(self, runs: list[Run], code: str = "", repeats: Collection[str] = ()) -> None:
        self.runs, self.code = runs, code
        self._means: dict[str, Spread | None] = {}
        self.identity = runs[0].experiment
        self.config = without_paths(runs[0].config)
        if log := runs[0].log:
            self.config["optimizer"] = {"name": log.origin, "base": log.origin}
        self.log = log
        self.learner = self.config["model_name"]
        self.rule = self.config["optimizer"]["name"]
        self.is_plain = self.rule == self.config["optimizer"]["base"]
        self.labels = without_paths(without(runs[0].labels, *SEED_KEYS, *repeats))
        self.finished = {run.repeat: run.results for run in runs if run.results}
        self.started = any(run.state != "missing" for run in runs)
        self.data = next((run.data for run in runs if run.data), None)
        self.stale = any(run.state == "stale" for run in runs)
        self.dead = sum(bool(describe_dead(results)) for results in self.finished.values())
        # Some learners use their own form of a backbone, which is still that backbone.
        backbone = self.config["convnet_type"].removeprefix("cosine_").removeprefix("memo_")
        #: The dotted keys that differ from their defaults.
        self.changed = flatten(self.identity) | {"convnet_type": backbone}
        if code:
            self.changed["code"] = code
        #: All dotted keys.
        self.values = flatten(self.config) | self.changed
        if log:
            self.values = {
                k: v for k, v in self.values.items() if k in {*log.stated, *self.changed}
            }

    @cached_property
    def title(self) -> str:
        stored = next(iter(self.finished.values()), {})
        return stored.get("title") or proper("model_name", self.learner)

    @cached_property
    def upper_bound(self) -> bool:
        stored = next(iter(self.finished.values()), {})
        known = bool(stored.get("upper_bound")) or self.learner in labels.UPPER_BOUNDS
        if known or not _has_added_learners():
            return known
        from ...models.core.base import LEARNERS

        return self.learner in LEARNERS and LEARNERS[self.learner].upper_bound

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

    @cached_property
    def marks(self) -> list[str]:
        """What a reader must know wherever this group's figures stand."""
        return ([f"{self.dead} of {len(self.finished)} dead"] if self.dead else []) + self.caveats

    @property
    def caveats(self) -> list[str]:
        found = {
            "STALE": self.stale,
            f"no {proper('optimizer', self.rule)} step": not self.is_plain
            and any(map(never_ruled, self.finished.values())),
            "partly tested": any(self.by_seed("untested_classes").values()),
        }
        return [caveat for caveat, holds in found.items() if holds]

    def has_figure(self, key: str) -> bool:
        """A log that tests by sorted batches has no accuracy image by image."""
        return not (key == "top1" and self.log and self.log.is_batchwise)

    def marked(self, text: str) -> str:
        return marked(text, self.marks)

    def setting(self, figures: Mapping[Repeat, dict[str, Any]]) -> Setting:
        """Describe how the runs were made that have these figures, by their seeds."""
        some, seeds = next(iter(figures.values())), sorted({repeat[0] for repeat in figures})
        images = some["phases"][0]["images"] if some["phases"] else None
        config = self.log.config if self.log else self.config
        return Setting(config, self.identity, seeds, some["classes_seen"], images)

    @property
    def task_sizes(self) -> list[int]:
        """The new classes of each task, as the config plans them."""
        config, later = self.config, self.runs[0].tasks - 1
        usual = [config["init_cls"] or config["increment"], *[config["increment"]] * later]
        return config.get("task_sizes") or usual

    @cached_property
    def comparable(self) -> list[Published]:
        """The published rows that `compare` finds comparable, or will when the runs are done."""
        if self.finished:
            setting = self.setting(self.finished)
        else:
            seeds = sorted({run.seeds[0] for run in self.runs})
            setting = Setting(
                self.config, self.identity, seeds, [*accumulate(self.task_sizes)], None
            )
        return [match.row for match in counterparts(setting, bundled()) if not match.departures]

    def by_seed(self, figure: Figure) -> dict[Repeat, float]:
        read = figure if callable(figure) else partial(columns.value, figure)
        values = {seeds: read(results) for seeds, results in self.finished.items()}
        return {seeds: value for seeds, value in values.items() if value is not None}

    def spread(self, figure: Figure) -> Spread | None:
        return statistics.mean(self.by_seed(figure))

    def mean(self, column: str) -> Spread | None:
        """Return what a table shows in a column."""
        if column not in self._means:  # Each cell's rank asks for its neighbours' means.
            self._means[column] = self.spread(partial(columns.number, column))
        return self._means[column]

    def unlike(self, other: "Group", compared: Collection[str] = ()) -> dict[str, tuple[str, str]]:
        """Return the values in which two groups differ, apart from learner, rule and `compared`."""
        skipped = {"model_name", *compared}
        if self.rule != other.rule:
            shared = {f"optimizer.{key}" for key in OptimizerOptions.model_fields} - WHEN_KEYS
            shared -= {"optimizer.name", *(["optimizer.base"] if self.is_plain else [])}
            own = {key for key in self.changed | other.changed if key.startswith("optimizer.")}
            skipped = (skipped | own) - shared
        found = {}
        for key in varying([self.changed, other.changed]):
            values = self.values.get(key), other.values.get(key)
            ours, theirs = ("unset" if value is None else as_text(value) for value in values)
            if key not in skipped and key.partition(".")[0] not in INCIDENTAL and ours != theirs:
                found[key] = ours, theirs
        return found

    def nearest(self, groups: list["Group"]) -> "Group | None":
        return min(groups, key=lambda group: len(self.unlike(group)), default=None)

    def measured_alike(self, other: "Group", figure: str) -> bool:
        return figure != "anytime_auc" or self.anytime_every == other.anytime_every

    def difference(self, other: "Group", figure: str) -> Spread | None:
        """This group's figure minus the other's, seed by seed."""
        if not self.measured_alike(other, figure):
            return None
        return statistics.paired(self.by_seed(figure), other.by_seed(figure))


def group_runs(runs: list[Run]) -> list[Group]:
    """Return the groups in the order in which their first runs come."""
    for learner in {run.config["model_name"] for run in runs} if _has_added_learners() else ():
        load_learner(learner)  # Its file may also define a data set.
    parts = []
    for same_config in partition(runs, lambda run: digest(run.experiment)).values():
        for same_data in _separated_by("data", same_config):
            for same_code in (versions := _separated_by("code", same_data)):
                copies = partition(same_code, lambda run: run.repeat).values()
                code = next((run.code for run in same_code if run.code), "")[:6]
                parts.append(([*map(counted, copies)], code if versions[1:] else ""))
    repeats = {axis for own, _ in parts for axis in _class_order_axes(own)}
    return [Group(own, code, repeats) for own, code in parts]


def _has_added_learners() -> bool:
    """Say whether `models/` has files of the user's. Only those are worth importing torch for."""
    return not learner_files().keys() <= shipped().keys()


def _separated_by(fingerprint: str, runs: list[Run]) -> list[list[Run]]:
    """Separate runs by their data or their code. Those that have none yet go with a current one."""
    read = attrgetter(fingerprint)
    usual = read(max(runs, key=lambda run: (bool(read(run)), run.state != "stale")))
    return [*partition(runs, lambda run: read(run) or usual).values()]


def _class_order_axes(runs: list[Run]) -> list[str]:
    alike = partition(runs, lambda run: frozenset(run.labels)).values()
    return [
        axis
        for some in alike
        if len({run.repeat[2:] for run in some}) > 1
        for axis in varying([run.labels for run in some])
    ]


def data_keys() -> set[str]:
    return {"dataset", "continues"}.union(*(kind.model_fields for kind in DATASETS.values()))


def machines(groups: Iterable[Group]) -> list[str]:
    results = (each for group in groups if not group.log for each in group.finished.values())
    return sorted({*map(columns.hardware, results)})
