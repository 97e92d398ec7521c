"""The ablation table: a tick for each part of a method that a row has."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....utils.errors import InputError, suggestion
from ...config.labels import as_text, assignments, in_words, is_our_variant, proper, varying
from ...sweep.cell import RunSettings
from ..cells import NOTHING, TICK, Cell, Table
from ..groups import INCIDENTAL, Group
from ..pivot import Entry, Pivot
from ..run_table import RunTable
from ..statistics import partition
from .accuracy import shown_keys
from .parts import ranked_mean, spread_words

_OFF: tuple[Any, ...] = (None, False, 0, [], "none")
#: Says whether a group has one part.
Test = Callable[[Group], bool]
Ticks = dict[Group, list[str]]


def ablation_table(whole: Pivot) -> Table | None:
    """Without the key `ablation`, the parts are the keys that the rows only turn on and off."""
    texts = whole.options.ablation or _switches(whole.finished())
    parts = {title: _test(text, whole) for title, text in texts.items()}
    if not parts or not whole.finished():
        return None
    ticks = {g: [TICK if has(g) else "" for has in parts.values()] for g in whole.groups}
    blocks = _blocks(whole, ticks, {text.partition("=")[0] for text in texts.values()})
    pivot, names = _in_blocks(whole.finished(), ticks, blocks)
    benchmarks = list(dict.fromkeys(entry.benchmark for entry in pivot))
    places = [(benchmark, key) for benchmark in benchmarks for key in shown_keys(pivot)]
    rows: list[list[Cell]] = []
    for line in pivot.lines():
        first, entries = line[0], {entry.benchmark: entry for entry in line}
        means = [
            ranked_mean(pivot, entries[b], key) if b in entries else NOTHING for b, key in places
        ]
        rows.append([first.block, names.get(first.group, ""), *ticks[first.group], *means])
    header = ["Learner", "Setting", *parts, *(pivot.column(key).header for _, key in places)]
    spans = [""] * (2 + len(parts)) + [benchmark for benchmark, _ in places]
    note = f"A tick marks each part that a row has. {spread_words(pivot)} over n seeds."
    table = Table("Ablation", header, rows, note, spans, names=2, foldable=["Learner"])
    if len(benchmarks) == 1:
        table = table._replace(title=f"Ablation on {benchmarks[0]}", spans=())
    return table if names else table.without_columns([1])._replace(names=2)  # It keeps its blocks.


def _blocks(pivot: Pivot, ticks: Ticks, part_keys: set[str]) -> dict[Group, str]:
    """Name each row's learner, and its other settings if they differ without a tick to say so."""
    table, explained = RunTable(pivot.groups), {*part_keys, "optimizer.name", "optimizer.base"}
    for axis in table.swept:
        if any(len({tuple(ticks[g]) for g in line}) > 1 for line in table.lines_along(axis)):
            explained |= table.changed_along(axis)
    blocks = {}
    for alike in partition(pivot.finished(), lambda e: (e.group.learner, e.benchmark)).values():
        groups = [entry.group for entry in alike]
        keys = {key: None for group in groups for key in groups[0].unlike(group, explained)}
        for group in groups:
            blocks[group] = ", ".join(filter(None, [group.title, assignments(group.values, keys)]))
    return blocks


def _in_blocks(
    pivot: Pivot, ticks: Ticks, blocks: dict[Group, str]
) -> tuple[Pivot, dict[Group, str]]:
    """Sort the rows, and return names for them if their ticks do not say all."""
    same_ticks = partition(pivot, lambda e: (blocks[e.group], e.benchmark, *ticks[e.group]))
    ours = any(is_our_variant(group.config["optimizer"]) for group in pivot.groups)
    names = {}
    if ours or any(len(entries) > 1 for entries in same_ticks.values()):
        for entry in pivot:
            block = entry.block.removeprefix(entry.group.title).lstrip(", ")
            names[entry.group] = ", ".join(filter(None, [block, entry.name]))
    elif len({group.rule for group in pivot.groups}) > 1:
        names = {group: proper("optimizer", group.rule) for group in pivot.groups}
    entries = [
        Entry(
            entry.group,
            blocks[entry.group],
            str([names.get(entry.group), ticks[entry.group]]),
            entry.benchmark,
        )
        for entry in pivot
    ]
    learners = list(dict.fromkeys(entry.block for entry in entries))
    # The rows with the fewest parts come first.
    entries.sort(
        key=lambda e: (
            learners.index(e.block),
            ticks[e.group].count(TICK),
            [not t for t in ticks[e.group]],
        )
    )
    return replace(pivot, entries=entries), names


def _test(text: str, pivot: Pivot) -> Test:
    key, equals, wanted = text.partition("=")
    settings = {group: RunSettings(group.config, group.labels) for group in pivot.groups}
    if not pivot.sliced and not any(each.has(key) for each in settings.values()):
        known = {name for each in settings.values() for name in each.values}
        raise InputError(
            f"ablation: {key!r} is neither an axis nor a key. {suggestion(key, known)}"
        )
    if not equals:
        return lambda group: settings[group].get(key) not in _OFF
    if not pivot.sliced and not any(each.matches(key, wanted) for each in settings.values()):
        raise InputError(f"ablation: no run has {text}.")
    return lambda group: settings[group].matches(key, wanted)


def _switches(pivot: Pivot) -> dict[str, str]:
    """Return each key that varies under its title, if there are several and each is on or off."""
    values: dict[str, dict[str, Any]] = {}
    for alike in partition(pivot, lambda e: (e.group.learner, e.benchmark)).values():
        for key in varying([entry.group.changed for entry in alike]):
            found = {
                as_text(e.group.values[key]): e.group.values[key]
                for e in alike
                if key in e.group.values
            }
            if (
                len(found) > 1
                and key != "optimizer.name"
                and key.partition(".")[0] not in INCIDENTAL
            ):
                values.setdefault(key, {}).update(found)
    if len(values) < 2 or any(
        sum(v not in _OFF for v in own.values()) != 1 for own in values.values()
    ):
        return {}
    return {in_words(key): key for key in values}
