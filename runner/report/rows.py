"""Choosing the axes along which a report compares, which names each group's row."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...utils.config_files import parse_value
from ...utils.errors import InputError, suggestion
from ..config import BACKBONE_KEYS, SEED_KEYS
from ..config.labels import as_text, proper
from .benchmarks import benchmark_keys, benchmark_names
from .groups import Group
from .run_table import Kind, RunTable
from .statistics import partition

#: The words that stand for a kind of axis, each with that kind and its config key.
_WORDS = {
    "learner": (Kind.LEARNER, "model_name"),
    "optimizer": (Kind.OPTIMIZER, "optimizer.name"),
    "backbone": (Kind.BACKBONE, "convnet_type"),
}


class Rows:
    """A table's groups as rows along `axes`. The other axes name their benchmarks and blocks.

    Rows may stand on different data only if the user has `asked` for these axes.
    """

    #: Whether `only` has left some of a sweep's rows out.
    sliced = False

    def __init__(
        self, table: RunTable, axes: list[str], asked: bool = False, mixed: bool = False
    ) -> None:
        self.table, self.axes, groups = table, axes, table.groups
        #: The keys in which the rows are meant to differ.
        self.compared = set() if mixed else set(axes)
        ignored = set(axes)
        for axis in set(axes) & set(table.swept):
            ignored |= table.changed_along(axis) & (benchmark_keys() if asked else {*BACKBONE_KEYS})
        usual = benchmark_names(groups, ignored, spelled=True)
        others = [axis for axis in table.kinds if axis not in axes]
        benchmark_axes = [axis for axis in others if _follows_benchmark(table, axis, usual)]
        self.block_axes = [axis for axis in others if axis not in benchmark_axes]
        self.benchmarks = _in_the_sweeps_words(table, benchmark_axes, usual)
        self.blocks = {group: table.title(group, self.block_axes) for group in groups}
        self.names = {group: table.title(group, axes) or "default" for group in groups}

    @property
    def compares(self) -> bool:
        """Whether any two groups share a benchmark and a block."""
        return len({(self.benchmarks[g], self.blocks[g]) for g in self.names}) < len(self.names)

    def matching(self, wanted: Any) -> list[Group]:
        """Return the groups whose row has this name or, failing that, this value."""
        text = as_text(wanted).strip()
        spellings = {text.lower(), proper("optimizer", text).lower()}

        def has_value(group: Group) -> bool:
            return any(
                text.lower() in (level.text.lower(), as_text(level.value).lower())
                or parse_value(text.removeprefix(f"{axis}=")) == level.value
                for axis, level in self.table.values[group].items()
                if axis in self.axes
            )

        return (
            [group for group, name in self.names.items() if name == text]
            or [group for group, name in self.names.items() if name.lower() in spellings]
            or [group for group in self.names if has_value(group)]
        )


def _follows_benchmark(table: RunTable, axis: str, benchmarks: Mapping[Group, str]) -> bool:
    parts = partition(table.groups, benchmarks.__getitem__).values()
    return table.kinds[axis] >= Kind.BACKBONE and all(
        len({table.title(group, [axis]) for group in part}) == 1 for part in parts
    )


def _in_the_sweeps_words(
    table: RunTable, axes: list[str], usual: Mapping[Group, str]
) -> dict[Group, str]:
    """Use the sweep's own names for benchmarks, unless they only abbreviate the usual ones."""

    def own_name(group: Group) -> str:
        named = (
            level for axis, level in table.values[group].items() if axis in axes and level.named
        )
        return ", ".join(
            level.text for level in named if not level.value.startswith(group.config["dataset"])
        )

    pairs = {(own_name(group), name) for group, name in usual.items()}
    distinct, names = len(dict(pairs)) == len(pairs), dict(usual)
    for group, name in usual.items():
        if own := own_name(group):
            cuts = "".join(name.partition(" [")[1:])
            names[group] = own + cuts if distinct else f"{own}, {name}"
    return names


def possible_rows(
    groups: list[Group], contexts: Mapping[Path, str], asked: Sequence[str], usual: Sequence[str]
) -> Iterator[Rows]:
    """Yield the rows that were `asked` for, or else the `usual` ones and then whatever varies."""

    def along(words: Sequence[str], asked: bool) -> Rows:
        own = RunTable(groups, contexts)  # A key that is no axis yet is added to it.
        return Rows(own, [axis for word in words for axis in _named_axes(own, word)], asked)

    if asked:
        yield along(asked, True)
        return
    table = RunTable(groups, contexts)
    if usual := [word for word in usual if word not in SEED_KEYS]:
        yield Rows(table, usual, True) if set(usual) <= set(table.swept) else along(usual, True)
    others = [a for a in _of_kind(table, Kind.OTHER) if not table.swept or a in table.swept]
    # Of a sweep's other axes, named groups are the likeliest to be the methods.
    others.sort(key=lambda a: not any(a in own and own[a].named for own in table.values.values()))
    methods = [_of_kind(table, Kind.OPTIMIZER), _of_kind(table, Kind.LEARNER)]
    for axes in [*methods, *([axis] for axis in others)]:
        if (rows := Rows(table, axes)).compares:
            yield rows
    if (rows := along(["backbone"], False)).compares:
        yield rows
    rest = [axis for axis, kind in table.kinds.items() if kind <= Kind.OTHER]
    if len({group.learner for group in groups}) == 1:
        rest = [axis for axis in rest if table.kinds[axis] != Kind.LEARNER]
    yield Rows(table, rest, mixed=True)


def _of_kind(table: RunTable, kind: Kind) -> list[str]:
    return [axis for axis in table.kinds if table.kinds[axis] == kind]


def _named_axes(table: RunTable, word: str) -> list[str]:
    """Return the axes that a word of `rows` stands for."""
    kind, key = _WORDS.get("learner" if word == "model_name" else word, (None, word))
    if kind is not None and (word not in table.swept or table.kinds[word] == kind):
        if found := _of_kind(table, kind):
            return found
        word = key
    if word in table.swept:
        return [word]
    known = {key for group in table.groups for key in group.values} - {*SEED_KEYS}
    if word in (*SEED_KEYS, "class_order"):
        raise InputError("rows: seeds and class orders are averaged. report-runs.csv has each run.")
    if word not in known:
        hint = suggestion(word, [*table.swept, *_WORDS, *known])
        hint = hint or f"Try {', '.join(dict.fromkeys([*table.swept, *_WORDS]))}."
        raise InputError(f"rows: {word!r} is neither an axis nor a key of these runs. {hint}")
    if setters := [axis for axis in table.swept if word in table.changed_along(axis)]:
        return setters
    table.add_key(word)
    return [word]
