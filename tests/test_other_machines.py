"""What differs on Windows and macOS, on a cluster, and behind a proxy."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import ROOT, tiny, train, write_config, write_images

import flad
from flad.runner.sweep.file import SlurmOptions
from flad.runner.sweep.sbatch import job_script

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
