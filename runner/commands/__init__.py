"""The command line. Each module here parses some commands, and prints what they return.

Nothing here imports torch until a command runs, so that `--help` answers at once.
"""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence

from ... import __version__
from ...utils.config_files import parse_assignments
from ...utils.errors import FladError, InputError, explained, suggestion
from ...utils.logs import to_console
from . import parts, results, sweep, train, use
from .flags import COMMANDS


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        atexit.register(gc.freeze)  # Spares the exit a walk through all of torch.
    parser = argparse.ArgumentParser(
        description="Class-incremental learning with any learner under any optimizer.",
        epilog="Without a command, `run` is meant: --config exps/quickstart.json",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True, dest="command")
    for name, (function, flags) in COMMANDS.items():
        own = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
        for flag, form in flags.items():
            own.add_argument(flag, **form)
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
        words.insert(0, "run")
    if hasattr(sys.stdout, "reconfigure"):
        # Not every console can show ±, but a file or a pipe must get each class's name whole.
        piped = not sys.stdout.isatty() and "PYTHONIOENCODING" not in os.environ
        sys.stdout.reconfigure(encoding="utf-8" if piped else None, errors="replace")
    try:
        if not words[0].startswith("-") and words[0] not in commands.choices:
            hint = suggestion(words[0], commands.choices)
            listed = f"Choose from: {', '.join(commands.choices)}."
            raise InputError(f"Unknown command {words[0]!r}. {hint or listed}")
        keys = {k: v for k, v in vars(parser.parse_args(words)).items() if v not in (None, [])}
        if "set" in keys:
            keys["overrides"] = parse_assignments(keys.pop("set"))
        with to_console(quiet="json" in keys):
            code = COMMANDS[keys.pop("command")].function(**keys) or 0
        sys.stdout.flush()
        return code
    except FladError as error:
        if not hasattr(error, "already_shown"):  # by another process of the run
            print(error if error.exit_code > 128 else f"Error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 141
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except Exception as error:
        if (known := explained(error)) is None:
            raise
        print(f"Error: {known}", file=sys.stderr)
        return known.exit_code
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Keep Python from reporting a closed pipe or a full disk once more as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
