"""`check`."""

import logging
from pathlib import Path
from typing import Any

from ...models import LEARNERS
from ..logs import log
from . import arguments as shared
from .arguments import Arguments
from .contract import Contract, describe


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "check", check)
    parser.add_argument(
        "name", metavar="NAME", help="a learner; NAME.py in this folder is loaded if need be"
    )
    shared.add_plugin(parser)
    shared.add_set(parser)


def check(arguments: Arguments) -> int:
    """Test a learner against the contract, offline."""
    shared.load_plugins(arguments)
    if (
        arguments.name not in LEARNERS
        and not arguments.plugin
        and Path(f"{arguments.name}.py").is_file()
    ):
        arguments.plugin = [f"{arguments.name}.py"]
        shared.load_plugins(arguments)
    contract, failures = Contract(LEARNERS.resolve(arguments.name), shared.overrides(arguments)), 0

    def silence(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(silence)
    try:
        for title, test in contract.checks().items():
            try:
                test()
                print(f"ok    {title}", flush=True)
            except Exception as error:
                failures += 1
                print(f"FAIL  {title}\n      {describe(error)}", flush=True)
    finally:
        log.removeFilter(silence)
    return 1 if failures else 0
