"""Starting another Python that runs the same code as this one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .files import PROJECT_ROOT


@contextmanager
def same_imports() -> Iterator[None]:
    """Have every Python started in this block look for modules where this one does."""
    paths = [os.path.abspath(path) for path in sys.path]
    if (PROJECT_ROOT / "flad.py").exists() and PROJECT_ROOT not in map(Path, paths):
        paths.insert(0, str(PROJECT_ROOT))
    # Without the safe path, a checkout in the working folder would still come first.
    wanted = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)
