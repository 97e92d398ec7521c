"""When runs compile, and what they do where they cannot."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, cli, tiny, train, write_config
from processes import Command

from flad.convs import create_backbone
from flad.convs.kernels.cpu import library
from flad.runner.store.code.edits import shipped
from flad.runner.training.device import compilation
from flad.runner.training.observers import Observer
from flad.runner.training.signals import Interrupted

CPU = torch.device("cpu")


@pytest.fixture
def fresh_build(monkeypatch):
    """Build anew, and leave the other tests their library."""
    build = library.cache(library.build.__wrapped__)
    monkeypatch.setattr(library, "build", build)
    monkeypatch.setattr("flad.convs.kernels.cpu.check.build", build)
    compilation.compiler_works.cache_clear()
    yield
    compilation.compiler_works.cache_clear()


@pytest.fixture
def kernels_called(compiler, monkeypatch):
    assert compilation.compiler_works(CPU)
    names = set()

    def spy(name, *arguments):
        names.add(name)
        library.call(name, *arguments)

    monkeypatch.setattr("flad.convs.kernels.cpu.conv.call", spy)
    monkeypatch.setattr("flad.convs.kernels.cpu.norm.call", spy)
    return names


def test_without_a_compiler_the_run_goes_on_and_says_so_once(fresh_build, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    results = train(tiny(compile=True))
    assert not any(phase["compiled"] for phase in results["phases"])
    assert caplog.text.count("Compiling does not work") == 1
    assert_same_run(results, train(tiny(compile=False)))


def test_a_build_that_computes_wrongly_is_not_used(compiler, fresh_build, monkeypatch, caplog):
    source = library._SOURCES["winograd.h"]
    monkeypatch.setitem(library._SOURCES, "winograd.h", source.replace(b"(2 * aa", b"(2.01 * aa"))
    assert not compilation.compiler_works(CPU)
    assert "disagree with PyTorch" in caplog.text


def test_ctrl_c_during_the_build_does_not_change_the_kernels(compiler):
    interrupting = {"CXX": """sh -c 'kill -INT -$PPID; exec g++ "$@"' sh"""}
    config = write_config(tiny(compile=True))
    command = Command("--config", config, environment=interrupting)
    assert command.wait() == 128 + signal.SIGINT and "does not work" not in command.output


def test_auto_compiles_long_phases_only(monkeypatch):
    monkeypatch.setattr(compilation, "compiler_works", lambda device: True)
    model, step, gpu = create_backbone("resnet32"), 128 * 32 * 32, torch.device("cuda")
    assert compilation.should_compile("auto", model, 100 * step, CPU)
    assert not compilation.should_compile("auto", model, 5 * step, CPU)
    assert not compilation.should_compile(False, model, 100 * step, CPU)
    assert compilation.should_compile("auto", model, 100_000 * step, gpu)
    assert not compilation.should_compile("auto", model, 100 * step, gpu)


@pytest.mark.parametrize("learner", ["podnet", "memo"])
def test_a_compiled_run_follows_the_plain_one(learner, kernels_called):
    config = tiny(learner, optimizer="flad", max_classes=4, steps=2, epoch_scale=1)
    plain = train(config | {"compile": False})
    assert not kernels_called
    compiled = train(config | {"compile": True})
    assert len(kernels_called) == 5 and all(phase["compiled"] for phase in compiled["phases"])
    losses = [[phase["final_loss"] for phase in run["phases"]] for run in (compiled, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_a_compiled_run_resumes_exactly(compiler):
    class Interrupt(Observer):
        def wants_step(self, view):
            return view.progress.run_steps == 6

        def before_step(self, view):
            os.kill(os.getpid(), signal.SIGTERM)

    config = tiny("icarl", optimizer="flad", compile=True, max_classes=4)
    with pytest.raises(Interrupted):
        train(config, observers=[Interrupt()])
    assert_same_run(train(config), train(config, "unbroken"))


def test_analyze_finds_the_same_curvature_compiled(kernels_called, capsys, monkeypatch):
    folder, found = Path(train(tiny())["folder"]), []
    for worthwhile in (float("inf"), 0):
        assert not kernels_called
        monkeypatch.setitem(compilation._WORTHWHILE, "cpu", worthwhile)
        options = "--measures", "eigenvalues", "--top-k", 1, "--landscape", "none"
        assert cli(capsys, "analyze", folder, *options)[0] == 0
        found.append(json.loads((folder / "analysis.json").read_text())["tasks"][0]["eigenvalues"])
    assert kernels_called and found[1] == pytest.approx(found[0], rel=1e-3)


def test_the_fingerprint_covers_the_kernels_sources():
    files = shipped().keys()
    assert {f"convs/kernels/cpu/{name}" for name in library._SOURCES} < files
