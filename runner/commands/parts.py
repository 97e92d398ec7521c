"""`new`, `check`, `list` and `schema`: the parts that there are, and those that a user adds."""

import json
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from ...utils.errors import InputError
from ...utils.files import Paths, shell_word, user_path
from .flags import command
from .printing import print_table, printable


@command(
    "kind name --output --like",
    output={"help": "default: here, or models/ and exps/ in a checkout"},
)
def new(kind: str, name: str, output: str | None = None, like: str | None = None) -> None:
    """Write a small working learner or optimizer, and its config."""
    from ..scaffold import new_learner, new_optimizer

    if like and kind != "learner":
        raise InputError("--like chooses a kind of learner, and an optimizer has none.")
    write = partial(new_learner, like=like or "exemplars") if kind == "learner" else new_optimizer
    source, settings, target = write(name, user_path(output) if output else None)
    program = "python main.py" if sys.argv[0].endswith("main.py") else "flad"
    print(f"Wrote {source} and {settings}. Next:")
    print(f"  {program} check {target}\n  {program} --config {shell_word(settings)}")


@command("name --plugin --set")
def check(**keys: Any) -> int:
    """Test a learner or an optimizer against the contract, offline."""
    from ..check import check as findings

    failures = 0
    for title, problem in findings(**keys):
        failures += problem is not None
        line = f"ok    {title}" if problem is None else f"FAIL  {title}\n      {problem}"
        print(line, flush=True)
    return 1 if failures else 0


@command("name --plugin", name={"nargs": "?", "help": "a learner, an optimizer or a data set"})
def list_(name: str | None = None, plugin: Paths = ()) -> None:
    """List the learners, optimizers, data sets and backbones, or the keys of one."""
    from ...convs import BACKBONES
    from ...models import LEARNERS
    from ...optimizers import BASES, RULES
    from ...utils.data import AUGMENTATIONS, DATASETS
    from ..config.plugins import load_learners, load_plugins

    load_learners()
    load_plugins(plugin)
    if name:
        from ..reference import keys_of

        for key, default, meaning in keys_of(name):
            print(printable(f"{key} = {default}") + f"\n    {printable(meaning)}")
        return
    tables: dict[str, Mapping[str, Any]] = {
        f"model_name, with {need}": {n: c for n, c in LEARNERS.items() if c.listed_under == need}
        for need in sorted({learner.listed_under for learner in LEARNERS.values()})
    }
    rules = {name: rule for name, rule in RULES.items() if name not in BASES}
    tables |= {"optimizer": rules, "dataset": DATASETS, "augmentations": AUGMENTATIONS}
    for key, parts in tables.items():
        print(f"{key}:")
        print_table([["", n, (parts[n].__doc__ or "").partition("\n")[0]] for n in sorted(parts)])
    print(f"optimizer.base, or alone as optimizer:\n  {', '.join(sorted(BASES))}")
    print(f"convnet_type:\n  {', '.join(sorted(BACKBONES))}, timm:NAME")


@command("--markdown --plugin")
def schema(markdown: bool = False, plugin: Paths = ()) -> None:
    """Print the JSON Schema of configs, for editors."""
    from ..config.plugins import load_learners, load_plugins
    from ..reference import json_schema, reference_page

    load_learners()
    load_plugins(plugin)
    print(reference_page() if markdown else json.dumps(json_schema(), indent=1, ensure_ascii=False))
