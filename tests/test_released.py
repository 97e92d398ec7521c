"""Programs and run folders of earlier releases keep working. The data was recorded from them."""

import importlib
import inspect
import json
import shutil
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch
from helpers import (
    DATA,
    ROOT,
    cli,
    edit_source,
    final_state,
    tiny,
    train,
    write_config,
    write_images,
)

import flad
from flad.runner.commands.flags import COMMANDS
from flad.runner.config.resolution import load_config
from flad.runner.store.folder import folder_name
from flad.runner.store.runs import find_runs, recorded_runs
from flad.runner.sweep.definition import load_sweep
from flad.runner.training.sharing import Sharing
from flad.utils.config_files import read_config
from flad.utils.files import digest

RELEASED = json.loads((DATA / "released.json").read_text())


@pytest.mark.parametrize("place", RELEASED["names"])
def test_every_documented_name_is_there_with_its_arguments(place):
    module, _, path = place.partition(":")
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, importlib.import_module(module))
    declared = (n for kind in getattr(owner, "__mro__", ()) for n in inspect.get_annotations(kind))
    assert hasattr(owner, name) or name in declared
    if arguments := RELEASED["names"][place]:
        inspect.signature(getattr(owner, name)).bind_partial(**dict.fromkeys(arguments))


def test_every_released_flag_is_there():
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= {"-h", "--help", *COMMANDS[command].flags}


@pytest.mark.parametrize("preset", RELEASED["folders"])
def test_every_preset_keeps_its_folders(preset):
    """A preset whose settings change on purpose gets a new entry, and a line in CHANGELOG.md."""
    assert folders(preset) == RELEASED["folders"][preset]


def folders(preset):
    """The folder of a preset's run, or a hash of all the folders of its sweep."""
    if "axes" in read_config(ROOT / preset):
        return digest(sorted(cell.folder.as_posix() for cell in load_sweep(preset).cells))
    return folder_name(load_config(preset)).as_posix()


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from flad.runner.commands import main; main(['sweep', '--help'])", "torch"),
        ("from flad.runner.commands import main; main(['--version'])", "torch"),
        ("import flad.optimizers", "flad.runner"),
    ],
)
def test_imports_load_no_more_than_they_need(code, absent):
    script = (
        f"import atexit, sys; atexit.register(lambda: print({absent!r} in sys.modules)); {code}"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.split()[-1] == "False"


def test_a_users_names_and_keys_take_the_place_of_the_toolboxs(capsys):
    Path("mine.py").write_text(
        """
import flad
from flad.optimizers.sam import SAM
from flad.utils.data.sets.mnist import Digits

@flad.register_optimizer("flad")
class Mine(SAM):
    pass

@flad.register_dataset("digits")
class Own(Digits):
    label_noise: float = 0.0
"""
    )
    plain = train(tiny(optimizer="sam", max_classes=2))
    config = write_config(
        tiny(plugins=["mine.py"], max_classes=2, optimizer="flad", label_noise=0.9)
    )
    out = cli(capsys, "--config", config, "--output", "own")[1]
    (own,) = Path("own").glob("*/seed-*")
    torch.testing.assert_close(final_state(own), final_state(plain["folder"]))
    assert json.loads((own / "config.json").read_text())["label_noise"] == 0.9
    assert all(
        words in out
        for words in ("own flad takes", "own digits takes", "label_noise is a key of Own")
    )


def test_version_1_folders_open_and_resume(capsys):
    """These folders were written by format version 1. Never regenerate them."""
    shutil.copytree(DATA / "runs-v1", "runs")
    (finished,), (unfinished,) = (Path("runs").glob(f"*/seed-{seed}") for seed in (1, 2))
    assert cli(capsys, "evaluate", finished)[0] == 0
    code, out, _ = cli(capsys, "--config", finished / "config.json")
    assert code == 0 and "Already finished" in out
    code, out, _ = cli(capsys, "--config", unfinished / "config.json")
    assert code == 0 and "Resuming at task 1" in out
    resumed = json.loads((unfinished / "results.json").read_text())
    anew = flad.run(unfinished / "config.json", output="anew", quiet=True)
    assert resumed["top1"] == anew["top1"] and not resumed["stale"]
    for one, other in zip(resumed["phases"], anew["phases"], strict=True):
        assert one["final_loss"] == pytest.approx(other["final_loss"], rel=1e-3)
        assert one["forward_passes"] == other["forward_passes"]
    write_images("new", "xy", 5)
    assert cli(capsys, "extend", finished, "--data-path", "new")[0] == 0
    assert cli(capsys, "report", "runs")[0] == 0 and "n=2" in Path("runs/report.md").read_text()


@pytest.fixture
def stored_sweep():
    """A sweep that release 0.1 left unfinished, and the config of each of its runs."""
    shutil.copytree(DATA / "sweep-v1", ".", dirs_exist_ok=True)
    return {cell.title: cell.config for cell in load_sweep("grid.json").cells}


def states(folder="runs/grid"):
    return sorted(run.state for run in find_runs(Path(folder)) if run.state != "missing")


def test_a_stored_sweep_goes_on(stored_sweep):
    assert states() == ["finished", "finished", "interrupted"]
    sharing = Sharing(Path("runs/grid/shared-phases"), ())
    found = [
        train(config.values(), "runs/grid", sharing=sharing) for config in stored_sweep.values()
    ]
    assert states() == ["finished"] * 6 and not any(run["stale"] for run in found)


def test_real_edits_still_count_for_a_stored_sweep(stored_sweep, monkeypatch):
    config, plugin = stored_sweep["learner=halved optimizer=sgd"], Path("halved.py")
    plugin.write_text("# A comment.\n" + plugin.read_text().replace("0.5", "0.25"))
    with pytest.raises(flad.StaleRunError, match=r"halved\.py"):
        train(config.values(), "runs/grid")
    plugin.write_text(plugin.read_text().replace("0.25", "0.5"))
    assert train(config.values(), "runs/grid")["stale"] == []
    edit_source(monkeypatch, "models/replay.py", "70", "71")
    assert states() == ["finished", "interrupted", "stale"]


@pytest.mark.parametrize(
    ("file", "state"), [("models/replay.py", "stale"), ("models/wa.py", "finished")]
)
def test_a_run_of_an_edited_release_0_1_is_not_taken_for_an_unedited_one(stored_sweep, file, state):
    (path,) = Path("runs/grid").glob("replay*/*/run.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"code": record["code"] | {file: "edited"}}))
    assert states(path.parent) == [state]


def test_a_notebook_run_of_format_1_opens_but_cannot_be_known_for_current(stored_sweep):
    (folder,) = Path("runs/notebook").glob("*/seed-*")
    exec(Path("noted.py").read_text(), {"__name__": "__main__"})
    with pytest.raises(flad.StaleRunError, match="Noted"):
        train(folder / "config.json", "runs/notebook")
    stored = train(folder / "config.json", "runs/notebook", allow_stale=True)
    assert flad.evaluate(folder)["now"]["top1"] == stored["acc"]


@pytest.mark.parametrize("version", [2, 3])
def test_later_folders_and_records_open_and_resume(version):
    """These were written by that format version. Never regenerate them."""
    shutil.copytree(DATA / f"sweep-v{version}", ".", dirs_exist_ok=True)
    assert states() == ["finished", "finished", "interrupted"]
    stored = {run.name: run.results for run in find_runs(Path("runs")) if run.results}
    assert {run.name: run.results for run in recorded_runs("records.jsonl")} == stored
    for cell in load_sweep("grid.json").cells:
        kept, anew = (train(cell.config.values(), output) for output in ("runs/grid", "anew"))
        assert not kept["stale"] and kept["top1"] == anew["top1"]
        for one, other in zip(kept["phases"], anew["phases"], strict=True):
            assert one["final_loss"] == pytest.approx(other["final_loss"], rel=1e-3)
            assert one["forward_passes"] == other["forward_passes"]
        assert flad.evaluate(kept["folder"])["now"]["top1"] == kept["acc"]
