"""Work that the tests' fork server does once, so that none of its processes repeats it."""

import gc

from processes import small

from flad.runner.config.resolution import load_config
from flad.runner.store.code.running import running_code

running_code(load_config(small(optimizer="flad")))

gc.freeze()
