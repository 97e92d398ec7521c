"""The contracts that the loop relies on, as tests of a learner or a rule."""

import logging
from collections.abc import Iterator
from pathlib import Path

from ...models import LEARNERS
from ...optimizers import RULES
from ...utils.files import Paths
from ...utils.logs import log
from ...utils.registry import canonical_name
from ..config import Overrides, as_pairs
from ..config.plugins import load_learners, load_plugins
from .learner import Contract
from .rule import RuleContract
from .trials import CheckFailed, describe


def check(
    name: str, overrides: Overrides = None, plugin: Paths = ()
) -> Iterator[tuple[str, str | None]]:
    """Test a learner or a rule, yielding each check's title and its problem, or None.

    NAME.py in the working folder is loaded if the name is unknown.
    """
    pairs = as_pairs(overrides, plugin)
    plugins = [path for key, path in pairs if key == "plugins+"]
    load_learners()
    load_plugins(plugins)
    if name not in {*LEARNERS, *RULES} and not plugins and Path(f"{name}.py").is_file():
        load_plugins([f"{name}.py"])
        pairs.append(("plugins+", f"{name}.py"))

    def silence(record: logging.LogRecord) -> bool:
        return False

    name = canonical_name("learner or optimizer", name, {*LEARNERS, *RULES})
    contract = (Contract if name in LEARNERS else RuleContract)(name, pairs)
    for title, test in contract.checks().items():
        log.addFilter(silence)
        try:
            test()
            problem = None
        except Exception as error:
            problem = describe(error)
        finally:
            log.removeFilter(silence)
        yield title, problem
