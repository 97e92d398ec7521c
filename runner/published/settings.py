"""The value of every key in a published run.

Resolving a config imports torch, so settings.json holds the answers for the bundled rows. They also
stay those of the source when a user edits a learner's defaults.
"""

import json
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from ...utils.config_files import Values
from ...utils.files import digest, read_json
from ..config.labels import is_named
from .figures import Published, bundled

TABLE = Path(__file__).with_name("settings.json")


@cache
def published_settings(
    row: Published, reading: int, learner: str, dataset: str
) -> tuple[Values, frozenset[str]]:
    """Return the source's value of each dotted key, and the keys that have no effect there."""
    table = _table()
    if entry := table["rows"].get(_name(row, reading, learner, dataset)):
        return table["usual"] | entry["values"], frozenset(entry["idle"])
    from .resolution import resolved_settings

    return resolved_settings(row, reading, learner, dataset)


@cache
def _table() -> dict[str, Any]:
    return read_json(TABLE)


def _name(row: Published, reading: int, learner: str, dataset: str) -> str:
    stated = row.readings()[reading], row.optimizer, row.init_cls, row.increment, row.backbone
    return f"{learner}-{dataset}-{digest(stated)}"


def table_text() -> str:
    """Return what settings.json should hold. `make reference` writes it."""
    from ...models.core.base import LEARNERS
    from ..config.plugins import load_learners
    from .resolution import resolved_settings

    load_learners()
    cases = [
        (row, reading, learner, row.dataset)
        for row in bundled()
        for learner in sorted(LEARNERS)
        if is_named(row.method, "model_name", learner)
        for reading in range(len(row.readings()))
    ]
    found = {_name(*case): resolved_settings(*case) for case in cases}
    usual = _usual([values for values, _ in found.values()])
    lines = []
    for name, (values, idle) in sorted(found.items()):
        # By their texts, since Python takes 0 and False for equal.
        own = {key: v for key, v in values.items() if repr(usual.get(key, ...)) != repr(v)}
        lines.append(f'"{name}": {json.dumps({"values": own, "idle": sorted(idle)})}')
    rows = ",\n".join(lines)
    return f'{{"usual": {json.dumps(usual)},\n"rows": {{\n{rows}\n}}}}\n'


def _usual(configs: list[Values]) -> Values:
    """Return the commonest value of each key that all configs have."""
    shared = (key for key in configs[0] if all(key in config for config in configs))
    counts = {key: Counter(json.dumps(config[key]) for config in configs) for key in shared}
    return {key: json.loads(count.most_common(1)[0][0]) for key, count in counts.items()}
