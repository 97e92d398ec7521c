"""What differs on Windows and macOS, on a cluster, and behind a proxy."""

import errno
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import ROOT, AtPhases, assert_same_run, tiny, train, write_config, write_images
from processes import small

import flad
from flad.runner.sweep.file import SlurmOptions
from flad.runner.sweep.sbatch import job_script
from flad.utils import files
from flad.utils.data.listing import some

SPAWNED = """
import multiprocessing, sys
import psutil
import flad
from flad.runner.training import trainer

multiprocessing.set_start_method("spawn")
trainer.save_figure = lambda *_: None
print("started")
results = flad.run("config.json", output="spawned", quiet=True)
workers = [child for child in psutil.Process().children() if "popen_loky" in str(child.cmdline())]
print(len(workers), [phase["final_loss"] for phase in results["phases"]])
"""


def test_spawned_workers_start_once_need_no_guard_and_change_no_number():
    write_images("photos", "abcd", 6)
    keys = {"dataset": "folder", "data_path": "photos", "stream": True, "image_size": 8}
    keys |= {"augmentations": ["randaugment"], "num_workers": 1, "batch_size": 4, "threads": 1}
    write_config(config := tiny(**keys, convnet_type="mlp", hidden_sizes=[4], max_classes=4))
    Path("script.py").write_text(SPAWNED)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    out = subprocess.check_output([sys.executable, "script.py"], env=environment, text=True)
    assert out == f"started\n1 {[phase['final_loss'] for phase in train(config)['phases']]}\n"


def test_a_pipe_gets_every_letter_whatever_the_systems_encoding():
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, ROOT / "main.py", "list", "sam"]
    assert "ρ" in subprocess.check_output(command, env=environment).decode("utf-8")


def test_srun_is_told_the_cores_again():
    script = job_script(SlurmOptions(cpus=7), Path("jobs"), 2)
    assert "--cpus-per-task=7" in next(x for x in script.splitlines() if x.startswith("srun"))


@pytest.mark.parametrize("weights", [True, "someone/vit"])
def test_a_cut_transfer_from_the_hub_is_one_line(weights, monkeypatch):
    cut = Mock(side_effect=type("ProtocolError", (Exception,), {})("peer closed\nand more"))
    for name in ("huggingface_hub.hf_hub_download", "timm.models._builder.load_pretrained"):
        monkeypatch.setattr(name, cut)
    with pytest.raises(flad.InputError, match="peer closed") as caught:
        train(tiny(convnet_type="timm:test_vit3.r160_in1k", pretrained=weights))
    assert "\n" not in str(caught.value) and not [*Path().glob("runs/*/*")]


def test_wandb_without_a_login_stops_before_any_work(monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "setup", lambda: Mock(settings=Mock(mode="online")))
    monkeypatch.setattr(wandb, "login", Mock(side_effect=wandb.errors.UsageError("No API key.")))
    with pytest.raises(flad.InputError, match=r"No API key\. Run `wandb login`"):
        train(tiny(loggers=["wandb"]))
    assert not Path("runs").exists()


@pytest.fixture
def windows(monkeypatch):
    """Elsewhere, refuse as Windows does to replace or delete the files in the returned set."""
    held = set()

    def refusing(change):
        def guarded(path, *others, **options):
            if held & {path, *others}:
                raise PermissionError(errno.EACCES, "Access is denied")
            return change(path, *others, **options)

        return guarded

    for name in () if files.WINDOWS else ("replace", "unlink"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    monkeypatch.setattr(files, "WINDOWS", True)
    return held


def test_a_run_waits_for_programs_that_are_reading_its_files(windows):
    opened = []

    def read_everything(view, phase):
        for path in Path("runs").rglob("*"):
            if path.suffix in (".json", ".pt"):
                windows.add(path), opened.append(path.name)
                file = path.open("rb")
                threading.Timer(0.3, lambda f=file, p=path: (f.close(), windows.discard(p))).start()

    config = small(checkpoint_seconds=0, keep_checkpoints="last")
    assert_same_run(train(config, observers=[AtPhases(read_everything)]), train(config, "alone"))
    assert {"latest.pt", "task-0.pt", "run.json"} <= {*opened}


def test_a_file_that_stays_open_is_named_and_left_whole(windows, monkeypatch):
    monkeypatch.setattr(files, "_SECONDS_FOR_READERS", 0.1)
    (table := Path("report.csv")).write_text("old")
    windows.add(table)
    with table.open("rb"), pytest.raises(flad.FladError, match="another program has it open"):
        files.write_atomically(table, "new")
    assert table.read_text() == "old" and list(Path().iterdir()) == [table]


def test_what_windows_forbids_in_a_name_is_refused_and_its_paths_stay_readable(windows):
    with pytest.raises(flad.InputError, match="prefix: Windows allows no : in"):
        train(small(prefix="d:other"))
    assert some([r"C:\photos\a.png", "line\nbreak"]) == r"'C:\photos\a.png', 'line\nbreak'"
    assert files.shell_word(Path("my runs")) == '"my runs"'


def test_a_path_that_is_too_long_for_windows_is_named_as_the_cause(windows, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", Mock(side_effect=FileNotFoundError(2, "No such file")))
    for name, cause in (("a" * 240, "260 characters"), ("a", "No such file")):
        with pytest.raises(flad.FladError, match=cause):
            files.write_atomically(Path(name, "report.md"), "text")
