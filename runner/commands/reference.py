"""`list` and `schema`: what there is to choose from."""

import json
from collections.abc import Mapping
from typing import Any

from . import arguments as shared
from .arguments import Arguments, print_table


def add_commands(commands: Any) -> None:
    shared.add_plugin(shared.add_command(commands, "list", list_parts))
    parser = shared.add_command(commands, "schema", schema)
    parser.add_argument("--markdown", action="store_true", help="print the reference page instead")
    shared.add_plugin(parser)


def list_parts(arguments: Arguments) -> None:
    """List the learners, optimizers, data sets, augmentations and backbones."""
    from ...convs import BACKBONES
    from ...models import LEARNERS
    from ...optimizers import RULES
    from ...utils.data import AUGMENTATIONS, DATASETS
    from ..config.plugins import load_plugins

    load_plugins(arguments.plugin)
    tables: dict[str, Mapping[str, Any]] = {
        f"model_name, with {need}": {n: c for n, c in LEARNERS.items() if c.listed_under == need}
        for need in sorted({learner.listed_under for learner in LEARNERS.values()})
    }
    tables |= {"optimizer": RULES, "dataset": DATASETS, "augmentations": AUGMENTATIONS}
    for key, parts in tables.items():
        print(f"{key}:")
        print_table(
            [["", name, (parts[name].__doc__ or "").partition("\n")[0]] for name in sorted(parts)]
        )
    print(f"convnet_type:\n  {', '.join(sorted(BACKBONES))}, timm:NAME")


def schema(arguments: Arguments) -> None:
    """Print the JSON Schema of configs, for editors."""
    from ..config.plugins import load_plugins
    from ..reference import json_schema, reference_page

    load_plugins(arguments.plugin)
    print(
        reference_page()
        if arguments.markdown
        else json.dumps(json_schema(), indent=1, ensure_ascii=False)
    )
