import gc
import multiprocessing
import os
import signal

import pytest
import torch
from helpers import CAN_COMPILE, without_plots

from flad.convs import BACKBONES
from flad.models import LEARNERS
from flad.optimizers import BASES, RULES
from flad.runner.config import plugins
from flad.utils.data import AUGMENTATIONS, DATASETS

# Tests run side by side, and exact comparisons need one thread count everywhere.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"
torch.set_num_threads(1)
# Under nohup or in the background these are ignored, and commands that tests start inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_finish():
    gc.freeze()  # Spares every later collection a walk through all of torch.


@pytest.fixture(autouse=True)
def _no_plot_of_each_run(request, monkeypatch):
    if "plots" not in request.keywords:
        without_plots(monkeypatch.setattr)


@pytest.fixture
def no_count_of_operations(monkeypatch):
    """For tests of every learner: counting takes an eighth of a tiny run."""
    monkeypatch.setattr("flad.analysis.sizes.prediction_flops", lambda *_: None)


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def forget():
    """Unregisters all plugins, as a new process would start."""
    plugins.load_learners()
    registries = LEARNERS, RULES, BASES, BACKBONES, DATASETS, AUGMENTATIONS
    tables = [(table, dict(table)) for table in (*registries, plugins.loaded_sources)]

    def restore():
        for table, content in tables:
            table.clear(), table.update(content)

    yield restore
    restore()


@pytest.fixture(params=dict.fromkeys([multiprocessing.get_all_start_methods()[0], "spawn"]))
def start_method(request):
    """Start workers as this system does, and as macOS and Windows do."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(request.param, force=True)
    yield request.param
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def compiler():
    if not CAN_COMPILE:
        pytest.skip("needs Linux and g++")


@pytest.fixture
def winograd_at_any_size(monkeypatch):
    """Keep small test inputs from being handed to PyTorch's convolution."""
    monkeypatch.setattr("flad.convs.kernels.cpu.conv.repays", lambda *_: True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot pass on a log that names a file which is not UTF-8."""
    report = yield
    report.sections = [(t, text.encode(errors="replace").decode()) for t, text in report.sections]
    return report
