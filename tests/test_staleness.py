"""A run is stale when its numbers could differ, and only then."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, cli, edit_source, interrupted, tiny, train, write_config, write_images

import flad
from flad.models.icarl import ICaRL
from flad.runner.config.resolution import load_config
from flad.runner.store.code import edits
from flad.runner.store.code.revisions import REVISIONS
from flad.runner.store.code.running import running_code
from flad.runner.store.code.syntax import syntax_hash
from flad.runner.store.code.users_files import is_library
from flad.runner.store.runs import find_runs


def small(learner="wa", **changes):
    return tiny(learner, max_classes=4, convnet_type="mlp", hidden_sizes=[8]) | changes


def states(folder="runs"):
    return [run.state for run in find_runs(Path(folder))]


@pytest.mark.parametrize(
    ("file", "old", "new", "counts"),
    [
        ("models/wa.py", "1 - old_share", "1 + old_share", True),
        ("models/wa.py", "Temperature = 2.0", "Temperature = 3.0", True),
        ("models/wa.py", "Weight alignment", "Other words", False),
        ("models/wa.py", "1 - old_share", "(1  # why\n - old_share)", False),
        ("models/parts/losses.py", "return", "return 2 *", True),
        ("models/parts/prompts.py", "return", "return 2 *", False),
        ("models/core/exemplars.py", "argmin", "argmax", True),
        ("models/core/expansion.py", "return", "return 2 *", True),
        ("models/icarl.py", "=kept", "=-kept", False),
        ("optimizers/cflat.py", "g3 - g2", "g3 + g2", False),
        ("optimizers/sam.py", "self.rho", "-self.rho", True),
        ("optimizers/probe.py", "+ offset", "- offset", True),
        ("convs/resnet.py", "return", "return 2 *", True),
        ("convs/mlp.py", "ReLU", "Tanh", False),
        ("convs/kernels/cpu/conv.cpp", "+=", "-=", True),
        ("convs/kernels/cpu/conv.cpp", "+=", " /* why */ +=", False),
        ("utils/data/sets/mnist.py", "255 / 16", "255 / 17", True),
        ("utils/data/sets/cifar.py", "0.4914", "0.5", False),
        ("runner/training/phase_trainer.py", "current.step + 1", "current.step + 2", True),
        ("runner/training/observers/console.py", "= 10", "= 20", False),
        ("analysis/spectrum.py", "return", "return 2 *", False),
    ],
)
def test_which_edits_count(file, old, new, counts, monkeypatch):
    config = load_config(tiny("wa", optimizer="sam"))
    code_version = running_code(config)
    edit_source(monkeypatch, file, old, new)
    assert (
        bool(code_version.changed_on_disk())
        == bool(code_version.changed_in(running_code(config)))
        == counts
    )


def test_no_file_depends_on_its_formatting():
    for file in (file for file in flad._sources if file.startswith("models/")):
        source = (ROOT / file).read_bytes()
        windows = b"\xef\xbb\xbf" + ast.unparse(ast.parse(source)).encode().replace(b"\n", b"\r\n")
        assert syntax_hash(source) == syntax_hash(windows)


def test_changed_code_is_never_passed_off_as_current(monkeypatch, capsys):
    train(small()), interrupted(small(seed=2))
    with monkeypatch.context() as patch:
        edit_source(patch, "models/wa.py", "1 - old_share", "1 + old_share")
        code, out, error = cli(capsys, "--config", write_config(small()))
        assert code == 3 and "stale" in error and "models/wa.py" in error and "Acc" not in out
        assert "STALE" in cli(capsys, "--config", "config.json", "--allow-stale")[1]
        with pytest.raises(flad.StaleRunError):
            train(small(seed=2))
        train(small(seed=2), allow_stale=True)
        assert states() == ["stale", "stale"]
    assert states() == ["finished", "stale"] and train(small())["stale"] == []
    assert train(small(seed=2))["stale"] == ["it was resumed after the code had changed"]


def test_an_upgrade_counts_only_if_it_raises_a_revision(monkeypatch):
    train(small())
    edit_source(monkeypatch, "models/wa.py", "old_share * kept", "kept * old_share")
    train(small(seed=2))
    monkeypatch.setitem(
        edits.shipped(), "models/wa.py", ["", edits.file_hash("models/wa.py", True)]
    )
    assert states() == ["finished", "finished"]
    monkeypatch.setitem(REVISIONS, "icarl", 2)
    assert states() == ["finished", "finished"]
    monkeypatch.setitem(REVISIONS, "wa", 2)
    assert states() == ["stale", "stale"]


def test_moving_a_file_makes_no_run_stale():
    train(small())
    for folder in flad._FOLDERS:
        shutil.copytree(ROOT / folder, f"copy/{folder}")
    shutil.copy(ROOT / "flad.py", "copy")
    Path("copy/models/parts/losses.py").rename("copy/models/parts/terms.py")
    for file in Path("copy/models").rglob("*.py"):
        file.write_text(file.read_text().replace(".losses import", ".terms import"))
    script = "import revisions, main; revisions.write_hashes(); main.main(['status', '../runs'])"
    shutil.copy(ROOT / "tests" / "revisions.py", "copy"), shutil.copy(ROOT / "main.py", "copy")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd="copy", capture_output=True, text=True
    )
    assert "1 run: 1 finished" in done.stdout, done.stderr


def test_an_edit_in_a_checkout_counts_even_before_python_restarts():
    for folder in flad._FOLDERS:
        shutil.copytree(ROOT / folder, f"copy/{folder}")
    shutil.copy(ROOT / "flad.py", "copy")
    Path("copy/session.py").write_text(
        f"""
import flad, pathlib
config, file = {small("icarl")!r}, pathlib.Path("models/icarl.py")
first, source = flad.run(config, quiet=True), file.read_text()
pathlib.Path("utils/notes.py").write_text("x = 1")
file.write_text("# A comment.\\n" + source)
assert flad.run(config, quiet=True) == first
file.write_text(source.replace("=kept", "=-kept"))
flad.run(config, quiet=True)
"""
    )
    done = subprocess.run(
        [sys.executable, "session.py"], cwd="copy", capture_output=True, text=True
    )
    assert "StaleRunError" in done.stderr and "models/icarl.py: restart Python" in done.stderr


def test_a_changed_default_is_stale():
    path = Path(train(small())["folder"], "config.json")
    write_config(json.loads(path.read_text()) | {"T": 3.0}, path)
    with pytest.raises(flad.StaleRunError, match="default of T"):
        train(small())


def test_redo_stale_repeats_the_stale_runs_and_no_others(monkeypatch):
    before = [train(small(name)) for name in ("wa", "replay")]
    edit_source(monkeypatch, "models/wa.py", "old_share * kept", "kept * old_share")
    after = [train(small(name), redo_stale=True) for name in ("wa", "replay")]
    assert after[1] == before[1] and states() == ["finished", "finished"]
    assert [path.parent.name[:2] for path in Path("runs").glob("*/*.superseded-1")] == ["wa"]


PLUGIN = """
import math
import torch
import flad

WEIGHTS = (1.0, 0.5)
UNUSED = 7


def scaled(x, by=1.0):
    return x * by


def spare():
    return 3


@flad.register_learner("mine")
class Mine(flad.ExemplarLearner):
    '''Mine.'''

    shape = (2, 3)

    class Options(flad.ExemplarLearner.Options):
        strength: float = 4.0

    @staticmethod
    def bonus():
        return 0.0

    @property
    def extra(self):
        return 0.25

    def loss(self, batch, *, scale=1.5):
        return scaled(super().loss(batch)) * WEIGHTS[0] * max((6, 8)) + self.bonus()


@flad.register_learner("other")
class Other(flad.ExemplarLearner):
    def loss(self, batch):
        return super().loss(batch) * 9
"""
EDITS = [
    ("(1.0, 0.5)", "(2.0, 0.5)", True),
    ("(6, 8)", "(6, 7)", True),
    ("(2, 3)", "(2, 4)", True),
    ("by=1.0", "by=2.0", True),
    ("scale=1.5", "scale=2.5", True),
    ("x * by", "x / by", True),
    ("return 0.0", "return 1.0", True),
    ("return 0.25", "return 0.75", True),
    ("= 4.0", "= 5.0", True),
    ("Mine(flad.ExemplarLearner)", "Mine(flad.ExpandingLearner)", True),
    ("Mine.", "Other words.", False),
    ("    return x * by", "    'Scale.'\n\n    # Why.\n    return (\n x * by\n)", False),
    ("import math\n", "", False),
    ("UNUSED = 7", "UNUSED = 8", False),
    ("return 3", "return 4", False),
    ("* 9", "* 10", False),
]


@pytest.mark.parametrize("home", ["plugin", "notebook"])
@pytest.mark.parametrize(("old", "new", "counts"), EDITS)
def test_which_edits_to_a_users_learner_count(home, old, new, counts):
    def code_version(source):
        if home == "notebook":
            exec(source, {"__name__": "__main__"})
        Path("mine.py").write_text(source)
        return running_code(load_config(small("mine", plugins=["mine.py"] * (home == "plugin"))))

    assert old in PLUGIN
    before, after = code_version(PLUGIN), code_version(PLUGIN.replace(old, new))
    assert bool(before.changed_in(after)) == counts
    assert bool(before.changed_on_disk()) == (counts and home == "plugin")


def test_status_follows_a_plugin_through_an_edit_its_undoing_and_a_move(forget):
    plugin = Path("mine.py")
    plugin.write_text(PLUGIN)
    train(small("mine", plugins=["mine.py"]))
    plugin.write_text(PLUGIN.replace("x * by", "x / by"))
    with pytest.raises(flad.StaleRunError, match=r"mine\.py"):
        train(small("mine", plugins=["mine.py"]))
    assert states() == ["stale"]
    plugin.write_text(PLUGIN)
    assert states() == ["finished"]
    forget(), plugin.rename("moved.py")
    assert train(small("mine", plugins=["moved.py"]))["stale"] == []
    Path("moved.py").write_text(PLUGIN.replace("x * by", "x / by"))
    assert states() == ["stale"]


def test_a_notebooks_learner_runs_and_redefining_it_is_noticed():
    exec(PLUGIN, {"__name__": "__main__"})
    first = flad.run(small("mine"), quiet=True)
    exec("\n\n" + PLUGIN, {"__name__": "__main__"})
    assert flad.run(small("mine"), quiet=True) == first
    exec(PLUGIN.replace("(6, 8)", "(6, 7)"), {"__name__": "__main__"})
    with pytest.raises(flad.StaleRunError, match="class Mine"):
        flad.run(small("mine"), quiet=True)
    assert states() == ["stale"]


def test_what_a_plugin_imports_counts_as_far_as_it_is_used(monkeypatch):
    helper = Path("my_tools.py")
    helper.write_text("def used(): return 1\ndef unused(): return 2\n")
    monkeypatch.syspath_prepend(Path.cwd())
    imports = "from my_tools import used as tool\nfrom flad.models.podnet import row_norms\n"
    uses = PLUGIN.replace("x * by", "x * tool() * (row_norms and flad.distillation and 1)")
    Path("mine.py").write_text(imports + uses)
    code_version = running_code(load_config(small("mine", plugins=["mine.py"])))
    sys.modules.pop("my_tools")
    with monkeypatch.context() as patch:
        edit_source(patch, "models/foster.py", "1 - beta", "1 + beta")
        edit_source(patch, "models/podnet.py", "1e-12", "1e-6")
        assert code_version.changed_on_disk() == ["models/podnet.py"]
    helper.write_text("def used(): return 1\ndef unused(): return 3\n")
    assert code_version.changed_on_disk() == []
    helper.write_text("def used(): return 4\n")
    assert code_version.changed_on_disk() == ["file my_tools.py"]


def test_a_subclass_relies_on_its_parents_revision_and_file(monkeypatch):
    exec(
        "import flad\nflad.register_learner('mine')(type('Mine', (ICaRL,), {}))",
        {"__name__": "__main__", "ICaRL": ICaRL},
    )
    train(small("mine"))
    edit_source(monkeypatch, "models/wa.py", "1 - old_share", "1 + old_share")
    assert states() == ["finished"]
    with monkeypatch.context() as patch:
        patch.setitem(REVISIONS, "icarl", 2)
        assert states() == ["stale"]
    edit_source(monkeypatch, "models/icarl.py", "=kept", "=-kept")
    assert states() == ["stale"]


def test_a_library_outside_site_packages_is_not_the_users_code(tmp_path):
    for name in ("tool/__init__.py", "mine.py", "tool-1.0.dist-info/RECORD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("tool/__init__.py,sha256=x,1\n")
    assert is_library(str(tmp_path / "tool/__init__.py"))
    assert not is_library(str(tmp_path / "mine.py"))


def test_a_part_counts_for_the_learners_that_are_built_from_it(monkeypatch):
    code_version = running_code(load_config(tiny("l2p")))
    edit_source(monkeypatch, "models/parts/prompts.py", "-weight", "weight")
    assert code_version.changed_on_disk() == ["models/parts/prompts.py"]


def doubled(self, batch):
    return 2 * flad.Learner.loss(self, batch)


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("flad.models.icarl.ICaRL.loss", doubled),
        ("flad.models.icarl.ICaRL.loss", flad.Learner.loss),
        ("flad.models.icarl.ICaRL.cflat_phases", ("initial",)),
        ("flad.models.icarl.distillation", lambda logits, *_: 0 * logits.sum()),
        ("flad.models.core.pretrained.COSINE_SCALE", 5.0),
        ("flad.models.core.network.Network.classify", lambda self, f: 2 * self.head(f)),
    ],
)
def test_an_assignment_to_the_toolboxs_code_counts_as_an_edit(target, value, monkeypatch):
    plain = train(small("icarl"))
    with monkeypatch.context() as patch:
        patch.setattr(target, value)
        with pytest.raises(flad.StaleRunError, match=target.rpartition(".")[2]):
            train(small("icarl"))
        patched = train(small("icarl"), "other")
        assert train(small("icarl"), "other")["stale"] == []
    assert train(small("icarl")) == plain
    assert len({run.code for run in find_runs(["runs", "other"])}) == 2
    with pytest.raises(flad.StaleRunError):
        flad.load(patched["folder"])


LOGGING = """
import flad, torch, types
LOG, STATE, PRIOR, steps = [], {"calls": 0, "weight": 1.0}, torch.ones(1), 0
NOTES = types.SimpleNamespace(last=None, scale=3.0)

@flad.register_learner("mine")
class Mine(flad.ExemplarLearner):
    history = []

    def loss(self, batch):
        return STATE["weight"] * NOTES.scale * super().loss(batch) + PRIOR.add(1).sum()

    def after_task(self, data):
        global steps
        steps += 1
        STATE["calls"] += 1
        NOTES.last = self.task.index, steps
        LOG.append(len(LOG))
        self.history.append(steps)
"""


def test_what_a_notebooks_learner_logs_to_is_no_part_of_its_code():
    exec(LOGGING, {"__name__": "__main__"})
    flad.run(small("mine", seed=[1, 2]), quiet=True)
    flad.run(small("mine", seed=[1, 2]), quiet=True)
    assert [cell["n"] for cell in flad.report("runs", formats="none").table] == [2, 2]
    for old, new in (('"weight": 1.0', '"weight": 2.0'), ("=3.0", "=4.0"), ("ones(1)", "ones(2)")):
        exec(LOGGING.replace(old, new), {"__name__": "__main__"})
        with pytest.raises(flad.StaleRunError):
            flad.run(small("mine", seed=1), quiet=True)


@pytest.mark.parametrize("verb", ["predict", "evaluate", "export", "analyze", "extend"])
def test_no_command_uses_a_stale_run_unasked(verb, monkeypatch, capsys):
    folder = train(small())["folder"]
    write_images("more", ["x"], 5, size=8)
    rest = {"predict": ["more"], "extend": ["--data-path", "more"], "analyze": ["--samples", 8]}
    edit_source(monkeypatch, "models/wa.py", "1 - old_share", "1 + old_share")
    code, _, error = cli(capsys, verb, folder, *rest.get(verb, []))
    assert code == 3 and "models/wa.py" in error and "--allow-stale" in error
    assert flad.load(folder, allow_stale=True).task == 1
    if verb in ("predict", "evaluate"):
        assert cli(capsys, verb, folder, *rest.get(verb, []), "--allow-stale")[0] == 0
