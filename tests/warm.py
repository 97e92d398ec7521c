"""Work that the tests' fork server does once, so that none of its processes repeats it."""

import gc

import sklearn.datasets  # noqa: F401
from processes import small

from flad.runner.config import load_config
from flad.runner.store.code.version import CodeVersion

CodeVersion.of(load_config(small(optimizer="flad")))

gc.freeze()
