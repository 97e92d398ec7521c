"""From groups to their pivot: the order of the rows, their baselines, and the user's names."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...utils.errors import InputError, letters
from ...utils.logs import log
from ..config.labels import as_text, axis_name, in_words, listed_place
from ..sweep.report_options import ReportOptions
from .columns import chosen_keys
from .groups import Group
from .pivot import Entry, Pivot
from .rows import Rows, possible_rows
from .run_table import Kind
from .statistics import partition


def lay_out(
    groups: list[Group],
    options: ReportOptions,
    contexts: Mapping[Path, str],
    usual_rows: Sequence[str] = (),
    in_sweep: bool = False,
    tuning: bool = False,
    sliced: bool = False,
) -> Pivot:
    """Pivot the groups. If all are `in_sweep`, they keep the order of its file.

    If they are `sliced` out of a sweep, its options may name rows that are not among them.
    """
    results = [each for group in groups for each in group.finished.values()]
    options = options.model_copy(update={"columns": chosen_keys(options.columns, results)})
    baseline = _former_name(options.baseline, options)
    possible = partial(possible_rows, groups, contexts, options.row_axes, usual_rows)
    if sliced and baseline is not None and not any(rows.matching(baseline) for rows in possible()):
        log.warning("baseline: no row of this slice is called %r.", as_text(baseline))
        baseline = None
    rows = _rows_with(baseline, possible())
    rows.sliced = sliced
    if not (in_sweep and rows.table.swept):
        groups = sorted(groups, key=lambda group: _usual_place(group, rows))
    groups = sorted(groups, key=lambda group: group.upper_bound)
    entries = _entries(_in_users_order(groups, rows, options), rows, options)
    baselines, contrasts = _baselines(groups, rows, baseline), _contrasts(groups, rows, options)
    names = dict.fromkeys(entry.name for entry in entries.values())
    return Pivot(
        list(entries.values()),
        options,
        (rows.table.heading(rows.block_axes), rows.table.heading(rows.axes)),
        (_prefix(rows.block_axes, rows), _prefix(rows.axes, rows)),
        rows.compared,
        {entries[group]: entries[other] for group, other in baselines.items()},
        {entries[group]: entries[other] for group, other in contrasts.items()},
        {name: number for number, name in enumerate(names)},
        tuning,
        sliced,
    )


def _rows_with(baseline: Any, possible: Iterable[Rows]) -> Rows:
    names: dict[str, None] = {}
    for rows in possible:
        if baseline is None or rows.matching(baseline):
            return rows
        names |= dict.fromkeys(rows.names.values())
    raise InputError(
        f"baseline: no row is called {as_text(baseline)!r}. The rows are: {'; '.join(names)}."
    )


def _usual_place(group: Group, rows: Rows) -> tuple[Any, ...]:
    values = [level.value for level in rows.table.values[group].values()]
    return (
        listed_place("model_name", group.learner),
        listed_place("optimizer", group.rule),
        [value for value in values if type(value) in (int, float)],
        len(group.changed),
        len(rows.names[group]),
        rows.names[group],
    )


def _prefix(axes: list[str], rows: Rows) -> str:
    is_header = len(axes) == 1 and rows.table.heading(axes) == in_words(axes[0])
    return f"{axis_name(axes[0])}=" if is_header else ""


def _comparisons(groups: list[Group], rows: Rows) -> list[list[Group]]:
    return list(partition(groups, lambda g: (rows.benchmarks[g], rows.blocks[g])).values())


def _baselines(groups: list[Group], rows: Rows, wanted: Any) -> dict[Group, Group]:
    # A block that lacks the row must not settle for a looser match.
    named = [] if wanted is None else rows.matching(wanted)
    found = {}
    for compared in _comparisons(groups, rows):
        chosen = [group for group in compared if group in named]
        if len(chosen) > 1:
            names = "; ".join(rows.names[group] for group in chosen)
            raise InputError(f"baseline: {as_text(wanted)!r} fits several rows. Name one: {names}.")
        for group in compared:
            if wanted is None:
                found[group] = _usual_baseline(group, compared, rows, rows.names[groups[0]])
            elif chosen:
                found[group] = chosen[0]
    return {group: other for group, other in found.items() if group is not other}


def _usual_baseline(group: Group, compared: list[Group], rows: Rows, first: str) -> Group:
    """Return a rule's base optimizer where that is a row, and otherwise the first row."""
    plain = [other for other in compared if other.is_plain]
    if plain and any(rows.table.kinds[axis] == Kind.OPTIMIZER for axis in rows.axes):
        base = group.config["optimizer"]["base"]
        own = [other for other in plain if other.rule == base and not group.is_plain]
        return group.nearest(own) or plain[0]
    return next((other for other in compared if rows.names[other] == first), compared[0])


def _contrasts(groups: list[Group], rows: Rows, options: ReportOptions) -> dict[Group, Group]:
    if not options.contrast:
        return {}
    leading, subtracted = rows.matching(options.contrast.row), rows.matching(options.contrast.minus)
    return {
        group: other
        for compared in _comparisons(groups, rows)
        for group in compared
        if group in leading and (other := group.nearest([g for g in compared if g in subtracted]))
    }


def _former_name(word: Any, options: ReportOptions) -> Any:
    """A row answers to its old name and to its new one."""
    return {new: old for old, new in options.names.items()}.get(word, word)


def _called(word: str, key: str, rows: Rows, *parts: str) -> tuple[str, list[Group]]:
    """Return which of `Rows`' names, or else of these other parts, a word is, and its groups."""
    if found := rows.matching(word):
        return "names", found
    for part in parts:
        if found := [group for group, name in getattr(rows, part).items() if _spells(word, name)]:
            return part, found
    if rows.sliced:
        return "names", []
    known = (name for part in ("names", *parts) for name in getattr(rows, part).values())
    listed = "; ".join(filter(None, dict.fromkeys(known)))
    raise InputError(f"{key}: nothing is called {word!r}. The names are: {listed}.")


def _spells(word: str, name: str) -> bool:
    return bool(name) and letters(word) in (letters(name), letters(name.partition(" [")[0]))


def _in_users_order(groups: list[Group], rows: Rows, options: ReportOptions) -> list[Group]:
    """Put first what `order` names, and last the upper bounds. Each block stays together."""
    whole = {*rows.names.values(), *rows.blocks.values(), *rows.benchmarks.values()}
    whole |= {*options.names.values()}
    # A comma may belong to a name.
    words = [
        w.strip() for text in options.order for w in ([text] if text in whole else text.split(","))
    ]
    listed = [
        _called(_former_name(w, options), "order", rows, "blocks", "benchmarks") for w in words
    ]

    def rank(group: Group, part: str) -> int:
        places = (n for n, (kind, some) in enumerate(listed) if kind == part and group in some)
        return next(places, len(listed))

    blocks = list(partition(groups, rows.blocks.__getitem__).values())
    blocks.sort(key=lambda block: (all(g.upper_bound for g in block), rank(block[0], "blocks")))
    for block in blocks:
        block.sort(key=lambda g: (g.upper_bound, rank(g, "names"), rank(g, "benchmarks")))
    return [group for block in blocks for group in block]


def _entries(groups: list[Group], rows: Rows, options: ReportOptions) -> dict[Group, Entry]:
    def called(word: str, key: str) -> list[Group]:
        return _called(_former_name(word, options), key, rows, "blocks")[1]

    stressed = {group for word in options.stress for group in called(word, "stress")}
    colours = {
        g: colour for word, colour in options.colours.items() for g in called(word, "colours")
    }
    texts = {part: dict(getattr(rows, part)) for part in ("blocks", "names", "benchmarks")}
    for old, new in options.names.items():
        part, members = _called(old, "names", rows, "blocks", "benchmarks")
        texts[part] |= dict.fromkeys(members, new)
    places = {group: tuple(part[group] for part in texts.values()) for group in groups}
    if len({*places.values()}) < len(
        {(rows.blocks[g], rows.names[g], rows.benchmarks[g]) for g in groups}
    ):
        raise InputError("names: two rows or benchmarks would have the same name.")
    settings = [axis for axis in rows.block_axes if rows.table.kinds[axis] != Kind.LEARNER]
    pooled = settings != rows.block_axes
    return {
        group: Entry(
            group,
            block,
            name,
            benchmark,
            rows.table.title(group, settings) if pooled else None,
            group in stressed,
            colours.get(group),
        )
        for group, (block, name, benchmark) in places.items()
    }
