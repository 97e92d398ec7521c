"""The command line. `python main.py --help` lists the commands."""

from flad.runner.commands import main

if __name__ == "__main__":
    raise SystemExit(main())
