"""The user's names, order, stress and colours for a report's rows."""

from collections.abc import Callable
from typing import Any

from ...utils.errors import InputError, letters
from ..sweep.report_options import ReportOptions
from .columns import chosen_keys
from .groups import Group
from .statistics import partition

Matching = Callable[[list[Group], Any], list[Group]]


def arranged(groups: list[Group], options: ReportOptions, matching: Matching) -> list[Group]:
    """Return the groups in their final order. A row answers to its old name and to its new one."""
    results = [each for group in groups for each in group.finished.values()]
    options = options.model_copy(update={"columns": chosen_keys(options.columns, results)})
    former = {new: old for old, new in options.names.items()}

    def find(key: str, word: str, *parts: str) -> tuple[str, list[Group]]:
        """Return what the word names (a row's name, a block or a column), and its groups."""
        word = word if key == "names" else former.get(word, word)
        found = {"name": matching(groups, word)} | {
            part: [g for g in groups if _spells(word, getattr(g.place, part))] for part in parts
        }
        if part := next(filter(found.get, found), None):
            return part, found[part]
        known = (getattr(group.place, part) for part in ("name", *parts) for group in groups)
        listed = "; ".join(filter(None, dict.fromkeys(known)))
        raise InputError(f"{key}: nothing is called {word!r}. The names are: {listed}.")

    words = [word for text in options.order for word in _words(text, groups, former)]
    listed = [find("order", word, "block", "column") for word in words]
    for word in options.stress:
        for group in find("stress", word, "block")[1]:
            group.place.stressed = True
    for word, colour in options.colours.items():
        for group in find("colours", word, "block")[1]:
            group.place.colour = colour
    before = len({(g.place.block, g.place.name, g.place.column) for g in groups})
    renamings = [(find("names", old, "block", "column"), new) for old, new in options.names.items()]
    for (part, members), new in renamings:
        for group in members:
            setattr(group.place, part, new)
    if len({(g.place.block, g.place.name, g.place.column) for g in groups}) < before:
        raise InputError("names: two rows or benchmarks would have the same name.")

    def rank(group: Group, part: str) -> int:
        places = (n for n, (kind, some) in enumerate(listed) if kind == part and group in some)
        return next(places, len(listed))

    blocks = list(partition(groups, lambda group: group.place.block).values())
    blocks.sort(key=lambda block: (all(g.upper_bound for g in block), rank(block[0], "block")))
    for block in blocks:
        block.sort(key=lambda g: (g.upper_bound, rank(g, "name"), rank(g, "column")))
    ordered = [group for block in blocks for group in block]
    names = list(dict.fromkeys(group.place.name for group in ordered))
    for group in ordered:
        group.place.options, group.place.number = options, names.index(group.place.name)
    return ordered


def _spells(word: str, name: str) -> bool:
    return bool(name) and letters(word) in (letters(name), letters(name.partition(" [")[0]))


def _words(text: str, groups: list[Group], former: dict[str, str]) -> list[str]:
    """Split at commas, unless they belong to a name."""
    whole = text in former or any(text in vars(group.place).values() for group in groups)
    return [text] if whole else [word.strip() for word in text.split(",")]
