"""`check`, on learners and rules that keep their contracts and on some that do not."""

from pathlib import Path

import pytest
from helpers import MAIN_RULES, MINI, SIX, AtPhases, cli
from test_plugins import HEAD

from flad.models import LEARNERS
from flad.runner.check import CheckFailed, Contract, RuleContract
from flad.runner.check.learner import observed_loader
from flad.runner.check.trials import tiny_config, trial
from flad.runner.config import plugins
from flad.runner.training.distributed.micro_batch_check import micro_batches_add_up

plugins.load_learners()
BUILT_IN = sorted(LEARNERS)
MINE = [("plugins+", "mine.py")]


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.usefixtures("no_count_of_operations")
def test_built_in_learners_keep_the_contract(name, monkeypatch):
    # These three call a loss in ways of their own. The others take turns with the learners.
    rules = ["flad", "entropy", "msam", *MAIN_RULES[BUILT_IN.index(name) :: len(BUILT_IN)]]
    monkeypatch.setattr("flad.runner.check.learner.RULES", dict.fromkeys(rules))
    small = [("plugins+", *MINI["plugins"]), ("convnet_type", "mini"), ("max_classes", 4)]
    if "convnet_type" in LEARNERS[name].trial_keys:
        small = small[2:]
    checks = Contract(name, small).checks()
    # test_resume.py and test_pretrained_learners.py stop and resume these.
    if name in SIX or LEARNERS[name].listed_under == "a pretrained transformer":
        del checks["resume is exact"]
    for check in checks.values():
        check()

    def adds_up_unless_it_says_so(view, phase):
        assert phase.whole_batch or micro_batches_add_up(view.learner, observed_loader(view, phase))

    trial(tiny_config(name, "sgd", small), AtPhases(adds_up_unless_it_says_so))


@pytest.mark.parametrize(
    ("body", "check", "words"),
    [
        ("def loss(self, b): return super().loss(b) * (1 + random.random())", 0, "two calls"),
        (
            "def loss(self, b): self.n = getattr(self, 'n', 0) + 1; return super().loss(b)",
            0,
            "changes n",
        ),
        ("def loss(self, b): x = super().loss(b); x.backward(); return x", 0, "called backward"),
        (
            "def loss(self, b): w = self.network.head.bias; "
            "return super().loss(b) + (w - w.detach()).square().sum().sqrt()",
            1,
            "not finite",
        ),
        (
            "distils = True\n"
            "    def loss(self, b): self.teacher.train()(b.images); return super().loss(b)",
            2,
            "frozen but changed",
        ),
        ("def loss(self, b): return super().loss(b).detach()", 4, "Under sgd"),
        (
            "def after_task(self, d): self.network.head.bias += random.random()",
            5,
            "differs after resuming",
        ),
        (
            "def after_task(self, d): self.network.class_outputs = slice(self.task.total - 1)",
            6,
            "1 logits for 2",
        ),
        (
            "def feature_parts(self): return [self.other]\n"
            "    def before_task(self): super().before_task(); self.other = self.new_backbone()",
            6,
            "are not its features",
        ),
        (
            "def after_task(self, d): self.old = flad.frozen_copy(self.network)",
            5,
            "outside before_task",
        ),
        ("def after_task(self, d): self.seen = {1, 2}", 5, "Mine.seen holds a set"),
    ],
)
def test_faulty_learners_fail_the_check_that_concerns_them(body, check, words):
    Path("mine.py").write_text(f"{HEAD}    {body}\n")
    plugins.load_plugin("mine.py")
    with pytest.raises(Exception, match=words):
        list(Contract("mine", []).checks().values())[check]()


def test_check_reports_a_crash_with_its_line(capsys):
    Path("mine.py").write_text(HEAD + "    def loss(self, batch):\n        return batch.imgs\n")
    code, out, _ = cli(capsys, "check", "mine")
    assert code == 1 and "FAIL" in out and "mine.py, line 8" in out


def test_state_in_a_global_fails_the_resume_check():
    body = """    def training_samples(self, data):
        global weight
        weight = 1
        return super().training_samples(data)
    def loss(self, batch): return super().loss(batch) * weight
"""
    Path("mine.py").write_text(HEAD + body)
    plugins.load_plugin("mine.py")
    with pytest.raises(CheckFailed, match=r"After resuming: NameError.*mine\.py, line 11"):
        Contract("mine", MINE).checks()["resume is exact"]()


@pytest.mark.parametrize("name", sorted(set(MAIN_RULES) - {"adam", "adamw"}))
@pytest.mark.usefixtures("no_count_of_operations")
def test_built_in_rules_keep_the_contract(name):
    # Learners and resume are tried under each rule elsewhere.
    for check in list(RuleContract(name, []).checks().values())[:4]:
        check()


def test_a_new_optimizer_passes_its_check(capsys, monkeypatch):
    monkeypatch.setattr("flad.runner.check.rule.LEARNERS", ["bic"])
    assert cli(capsys, "new", "optimizer", "lazy")[0] == 0
    code, out, _ = cli(capsys, "check", "lazy", "--set", "convnet_type=mlp")
    assert code == 0 and out.count("ok  ") == 6, out
    for name in ("lazy", "sam", "icarl"):
        assert cli(capsys, "new", "optimizer", name)[0] == 2


@pytest.mark.parametrize(
    ("direction", "check", "words"),
    [
        ("-g", 0, "loss went from"),
        ("g / g.norm()", 1, "no longer finite"),
        ("probe.gradient(g)", 2, "takes 2 gradients"),
        ("g * 2 if probe.step % 4 else g", 3, "marked replayable"),
        ("g / (1 + probe.step)", 3, "marked replayable"),
        ("g * min(1, 1 / float(g.norm()))", 3, "reads a value"),
        ("g / next(counter)", 5, "differs after resuming"),
    ],
)
def test_faulty_rules_fail_the_check_that_concerns_them(direction, check, words):
    Path("mine.py").write_text(f"""import itertools, flad
counter = itertools.count(1)
@flad.register_optimizer("mine")
class Mine(flad.Rule):
    replayable = True
    def search(self, probe):
        g = probe.gradient()
        return {direction}
""")
    plugins.load_plugin("mine.py")
    with pytest.raises(CheckFailed, match=words):
        list(RuleContract("mine", MINE).checks().values())[check]()
