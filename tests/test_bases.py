"""Any optimizer as the base, and rules whose state spans tasks."""

import copy
from pathlib import Path

import pytest
import torch
from fakes import fake, report
from helpers import ROOT, assert_same_run, tiny, train, with_stops
from torch import nn

import flad
from flad.optimizers import BASES, USUAL_BASES, RuleOptimizer, create_optimizer
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import plan_run
from flad.runner.training.sharing import phase_keys

MLP = {"convnet_type": "mlp", "hidden_sizes": [6]}
STEER = {"plugins": [str(ROOT / "docs/examples/steer.py")], "optimizer": "steer", **MLP}
COUNTING = """
import torch
from flad import register_base_optimizer

@register_base_optimizer("slowing")
class Slowing(torch.optim.Optimizer):
    def __init__(self, params, lr=0.02, power=1):
        super().__init__(params, {"lr": lr, "power": power, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                p -= group["lr"] * p.grad.sign() / group["count"] ** group["power"]
"""


@pytest.mark.parametrize("base", sorted(BASES.keys() - {*USUAL_BASES}))
def test_sam_over_any_base_is_that_base_on_the_perturbed_gradient(base):
    ours, x = nn.Linear(4, 3, bias=False).double(), torch.randn(5, 4, dtype=torch.float64)
    theirs = copy.deepcopy(ours)
    optimizer = create_optimizer("sam", ours, base=base, lr=0.01, rho=0.1)
    stock = BASES[base](theirs.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.step(lambda: ours(x).exp().mean())
        gradient = torch.func.grad(lambda w: (x @ w.T).exp().mean())
        here = gradient(theirs.weight.detach())
        theirs.weight.grad = gradient(theirs.weight.detach() + 0.1 * here / here.norm())
        stock.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("base", sorted(BASES.keys() - {*USUAL_BASES, "muon"}))
def test_a_run_over_any_base_resumes_exactly(base):
    config = tiny(max_classes=4, optimizer={"name": "sam", "base": base}, **MLP)
    assert_same_run(train(config, "whole"), with_stops(config, 3)[0])


def test_a_plugins_base_gets_its_options_and_rate_and_resumes_exactly(forget):
    Path("slowing.py").write_text(COUNTING)
    section = {"name": "sam", "base": "slowing", "base_options": {"power": 2}}
    config = tiny(plugins=["slowing.py"], optimizer=section, **MLP)
    assert load_config(config).options.lrate == 0.02
    whole = train(config, "whole")
    assert_same_run(whole, with_stops(config, 3)[0])
    other = train(config | {"optimizer.base_options.power": 0}, "whole")
    assert other["phases"][-1]["final_loss"] != whole["phases"][-1]["final_loss"]
    fake(config | {"optimizer": "slowing"}, 40, output="fake"), fake(config, 45, output="fake")
    Path("slowing.py").write_text(COUNTING.replace(".sign()", ""))
    with pytest.raises(flad.StaleRunError, match=r"slowing\.py"):
        train(config)
    forget()
    text, rows = report("fake")
    assert "no slowing step" not in text and {row["acc_gain"] for row in rows} == {"", "5.0"}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"base": "lbfgs"}, "unknown name 'lbfgs'"),
        ({"base": "rmsprop", "momentum": 0.5}, "Write optimizer.base_options.momentum"),
        ({"base": "rmsprop", "base_options": {"alpah": 0.5}}, "Did you mean 'alpha'"),
        ({"base": "rmsprop", "base_options": {"alpha": -1}}, "Invalid alpha"),
        ({"base": "rmsprop", "base_options": {"lr": 1}}, "write optimizer.lr"),
        ({"base": "rprop", "weight_decay": 0.1}, "has no weight decay"),
        ({"base": "adagrad", "name": "msam"}, "needs a momentum"),
        ({"base": "muon"}, "only supports 2D"),
    ],
)
def test_a_base_that_cannot_work_is_refused(section, message):
    with pytest.raises(flad.InputError, match=message):
        train(tiny(optimizer={"name": "sam"} | section, **MLP))


def test_a_users_rule_may_have_the_name_of_one_of_torchs_optimizers():
    @flad.register_optimizer("rmsprop")
    class Own(flad.Rule):
        pass

    chosen = load_config(tiny(optimizer="rmsprop")).optimizer
    assert isinstance(chosen.rule, Own) and chosen.options.base == "sgd" and not chosen.is_plain


def test_a_persistent_rule_steers_by_the_previous_tasks_mean_gradient(monkeypatch):
    seen, step = {}, RuleOptimizer.step

    def watched(optimizer, closure):
        parameters = optimizer.param_groups[0]["params"]
        gradient = torch.autograd.grad(closure(), parameters)
        loss = step(optimizer, closure)
        seen.setdefault(optimizer.task, []).append((gradient, [p.grad.clone() for p in parameters]))
        return loss

    monkeypatch.setattr(RuleOptimizer, "step", watched)
    train(tiny("finetune", **STEER))
    turned = 0
    for task in (1, 2):
        ages = enumerate(reversed(seen[task - 1]))
        terms = [[0.1 * 0.9**age * part for part in gradient] for age, (gradient, _) in ages]
        mean = [sum(parts) for parts in zip(*terms, strict=True)]
        mean[-2:] = [torch.cat([part, torch.zeros_like(part[:2])]) for part in mean[-2:]]
        along = nn.functional.normalize(nn.utils.parameters_to_vector(mean), dim=0)
        for gradient, direction in (map(nn.utils.parameters_to_vector, s) for s in seen[task]):
            against = min(0, along @ gradient)
            torch.testing.assert_close(direction, gradient - against * along)
            turned += against < 0
    assert turned


@pytest.mark.parametrize("learner", ["icarl", "bic", "foster"])
def test_its_state_survives_stops_and_is_shared_with_no_other_run(learner):
    config = tiny(learner, **STEER, **({"split_ratio": 0.34} if learner == "bic" else {}))
    assert_same_run(train(config, "whole"), with_stops(config, 3)[0])
    assert phase_keys(load_config(config), plan_run(load_config(config), Path("data"))) == []


def test_a_heads_fresh_rows_do_not_inherit_the_state_of_their_namesakes(monkeypatch):
    starts, load = [], RuleOptimizer.load_rule_state

    def watched(optimizer, *arguments):
        load(optimizer, *arguments)
        starts.append(optimizer.rule_state()["vectors"]["mean"])

    monkeypatch.setattr(RuleOptimizer, "load_rule_state", watched)
    train(tiny("lucir", **STEER))
    assert len(starts) == 2 and all(s["head.sigma"] and not s["head.new"].any() for s in starts)
