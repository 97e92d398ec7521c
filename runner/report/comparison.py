"""Which groups are the rows of a table, and which of them is the baseline."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...optimizers import BASES
from ...utils.config_files import parse_value
from ...utils.errors import InputError, suggestion
from ..config import BACKBONE_KEYS, SEED_KEYS
from ..config.labels import as_text, listed_place, proper
from ..sweep.report_options import ReportOptions
from .arrangement import arranged
from .axes import Axes, Kind
from .benchmarks import benchmark_keys, benchmark_names
from .groups import Group, Place
from .statistics import partition

_KINDS = {"learner": Kind.LEARNER, "optimizer": Kind.OPTIMIZER, "backbone": Kind.BACKBONE}
_KINDS["model_name"] = Kind.LEARNER
_KEYS = {"learner": "model_name", "optimizer": "optimizer.name", "backbone": "convnet_type"}


def compare(
    groups: list[Group],
    options: ReportOptions | None = None,
    contexts: Mapping[Path, str] | None = None,
    usual: Sequence[str] = (),
) -> list[Group]:
    """Give each group its `place`, and return them in the order of a table.

    Without `options.rows`, the rows are the `usual` axes, or else whatever varies.
    """
    options = options or ReportOptions.model_validate({})
    names: dict[str, None] = {}
    renamed = {new: old for old, new in options.names.items()}
    if options.baseline in renamed:
        options = options.model_copy(update={"baseline": renamed[str(options.baseline)]})
    for layout in _layouts(groups, contexts, options.row_axes, usual):
        if options.baseline is None or layout.matching(groups, options.baseline):
            return arranged(layout.apply(options), options, layout.matching)
        names |= dict.fromkeys(layout.names.values())
    raise InputError(
        f"baseline: no row is called {as_text(options.baseline)!r}. "
        f"The rows are: {'; '.join(names)}."
    )


def _layouts(
    groups: list[Group],
    contexts: Mapping[Path, str] | None,
    rows: Sequence[str],
    usual: Sequence[str],
) -> Iterator["_Layout"]:
    """Yield the ways to lay out the groups, the most natural first."""

    def along(words: Sequence[str], asked: bool) -> _Layout:
        axes = Axes(groups, contexts)
        return _Layout(axes, [a for word in words for a in _named_axes(axes, word)], asked)

    if rows:
        yield along(rows, True)
        return
    axes = Axes(groups, contexts)
    if usual := [word for word in usual if word not in SEED_KEYS]:
        exact = set(usual) <= set(axes.swept)
        yield _Layout(axes, list(usual), True) if exact else along(usual, True)
    for word in ("optimizer", "learner"):
        rows = [axis for axis, kind in axes.kinds.items() if kind == _KINDS[word]]
        if (layout := _Layout(axes, rows, False)).compares:
            yield layout
    others = [axis for axis, kind in axes.kinds.items() if kind == Kind.OTHER]
    # Of a sweep's other axes, named groups are the likeliest to be the methods.
    others.sort(key=lambda a: not any(a in own and own[a].named for own in axes.of.values()))
    for axis in others:
        if (not axes.swept or axis in axes.swept) and (
            layout := _Layout(axes, [axis], False)
        ).compares:
            yield layout
    if (layout := along(["backbone"], False)).compares:
        yield layout
    rest = [axis for axis, kind in axes.kinds.items() if kind <= Kind.OTHER]
    if len({group.learner for group in groups}) == 1:
        rest = [axis for axis in rest if axes.kinds[axis] != Kind.LEARNER]
    yield _Layout(axes, rest, False, mixed=True)


def _named_axes(axes: Axes, word: str) -> list[str]:
    """Return the axes that a word of `rows` stands for."""
    if word in _KINDS and (word not in axes.swept or axes.kinds[word] == _KINDS[word]):
        if found := [axis for axis, kind in axes.kinds.items() if kind == _KINDS[word]]:
            return found
        word = _KEYS.get(word, word)
    if word in axes.swept:
        return [word]
    known = {key for group in axes.groups for key in group.values} - {*SEED_KEYS}
    if word in (*SEED_KEYS, "class_order"):
        raise InputError("rows: seeds and class orders are averaged. report-runs.csv has each run.")
    if word not in known:
        hint = suggestion(word, [*axes.swept, *_KINDS, *known])
        hint = hint or f"Try {', '.join(dict.fromkeys([*axes.swept, *_KEYS]))}."
        raise InputError(f"rows: {word!r} is neither an axis nor a key of these runs. {hint}")
    if setters := [axis for axis in axes.swept if word in axes.changed_along(axis)]:
        return setters
    axes.add_key(word)
    return [word]


class _Layout:
    """Groups that differ only along the `rows` are peers, and share a block and a column."""

    def __init__(self, axes: Axes, rows: list[str], asked: bool, mixed: bool = False) -> None:
        self._axes, self._rows, groups = axes, rows, axes.groups
        self._compared = set() if mixed else set(rows)
        moved = set(rows)
        for axis in set(rows) & set(axes.swept):
            # Rows stand on different data only at the user's word.
            moved |= axes.changed_along(axis) & (benchmark_keys() if asked else {*BACKBONE_KEYS})
        self._columns = benchmark_names(groups, moved, spelled=True)
        columns = partition(groups, self._columns.__getitem__).values()
        others = [axis for axis in axes.kinds if axis not in rows]
        settled = [
            axis
            for axis in others
            if axes.kinds[axis] >= Kind.BACKBONE
            and all(len({axes.title(g, [axis]) for g in column}) == 1 for column in columns)
        ]
        self._name_columns(settled)
        self._others = [axis for axis in others if axis not in settled]
        self.names = {g: axes.title(g, rows) or "default" for g in groups}
        self._blocks = {g: axes.title(g, self._others) for g in groups}
        self._peers = partition(self._ordered(), lambda g: (self._columns[g], self._blocks[g]))
        self.compares = any(len(peers) > 1 for peers in self._peers.values())

    def _name_columns(self, along: list[str]) -> None:
        """Use the sweep's own names for benchmarks, unless they only abbreviate the usual ones."""

        def own(group: Group) -> str:
            places = (level for axis, level in self._axes.of[group].items() if axis in along)
            named, dataset = (level for level in places if level.named), group.config["dataset"]
            return ", ".join(level.text for level in named if not level.value.startswith(dataset))

        pairs = {(own(group), usual) for group, usual in self._columns.items()}
        enough = len(dict(pairs)) == len(pairs)
        for group, usual in self._columns.items():
            if name := own(group):
                cuts = "".join(usual.partition(" [")[1:])
                self._columns[group] = name + cuts if enough else f"{name}, {usual}"

    def _ordered(self) -> list[Group]:
        """Keep the order of a sweep's file, and sort the runs that none has ordered."""

        def usual(group: Group) -> tuple[Any, ...]:
            values = [level.value for level in self._axes.of[group].values()]
            return (
                listed_place("model_name", group.learner),
                listed_place("optimizer", group.rule),
                [value for value in values if type(value) in (int, float)],
                len(group.changed),
                len(self.names[group]),
                self.names[group],
            )

        groups = self._axes.groups
        if self._axes.swept and all(group.planned for group in groups):
            return sorted(groups, key=lambda group: (group.upper_bound, group.position))
        return sorted(groups, key=lambda group: (group.upper_bound, usual(group)))

    def matching(self, groups: list[Group], wanted: Any) -> list[Group]:
        """Return the groups whose row has this name or, failing that, this value."""
        text = as_text(wanted).strip()
        spellings = {text.lower(), proper("optimizer", text).lower()}

        def has_value(group: Group) -> bool:
            return any(
                text.lower() in (level.text.lower(), as_text(level.value).lower())
                or parse_value(text.removeprefix(f"{axis}=")) == level.value
                for axis, level in self._axes.of[group].items()
                if axis in self._rows
            )

        return (
            [group for group in groups if self.names[group] == text]
            or [group for group in groups if self.names[group].lower() in spellings]
            or [group for group in groups if has_value(group)]
        )

    def _only(self, peers: list[Group], wanted: Any) -> Group | None:
        # A block that lacks the row must not settle for a looser match.
        named = self.matching(self._axes.groups, wanted)
        found = [peer for peer in peers if peer in named]
        if len(found) > 1:
            names = "; ".join(self.names[group] for group in found)
            raise InputError(f"baseline: {as_text(wanted)!r} fits several rows. Name one: {names}.")
        return found[0] if found else None

    def _usual_baseline(self, group: Group, peers: list[Group], first: str) -> Group | None:
        """A rule's base optimizer where that is a row, and otherwise the first row."""
        if any(self._axes.kinds[axis] == Kind.OPTIMIZER for axis in self._rows):
            base = group.config["optimizer"]["base"]
            plain = [peer for peer in peers if peer.rule in BASES]
            own = [peer for peer in plain if peer.rule == base and group.rule not in BASES]
            if plain:
                return group.nearest(own) or plain[0]
        return next((peer for peer in peers if self.names[peer] == first), peers[0])

    def apply(self, options: ReportOptions) -> list[Group]:
        axes, ordered = self._axes, self._ordered()
        headings = axes.heading(self._others), axes.heading(self._rows)
        learners = [axis for axis in self._others if axes.kinds[axis] == Kind.LEARNER]
        for (column, block), peers in self._peers.items():
            chosen = None if options.baseline is None else self._only(peers, options.baseline)
            for group in peers:
                baseline = chosen
                if options.baseline is None:
                    baseline = self._usual_baseline(group, peers, self.names[ordered[0]])
                group.place = Place(
                    self.names[group],
                    block,
                    column,
                    peers,
                    None if baseline is group else baseline,
                    headings,
                    self._compared,
                    axes.title(group, set(self._others) - set(learners)) if learners else None,
                )
        if contrast := options.contrast:
            subtrahends = self.matching(ordered, contrast.minus)
            for row in self.matching(ordered, contrast.row):
                if found := [peer for peer in row.place.peers if peer in subtrahends]:
                    row.place.contrast = contrast
                    row.place.minus = row.nearest(found)
        blocks = partition(ordered, self._blocks.__getitem__).values()
        return [group for block in blocks for group in block]
