import json
from pathlib import Path

import pytest
import torch
from helpers import MINI, assert_same_run, cli, learner_of, tiny, train, write_config
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

import flad
from flad.models import Schedule
from flad.optimizers import RuleOptimizer
from flad.runner.config.resolution import load_config
from flad.runner.training.observers import Observer
from flad.runner.training.plan import plan_run


@pytest.fixture
def steps():
    """Records (sharp, rate, radius factor, has momentum) at every step."""
    seen = []

    def record(optimizer, *_):
        if isinstance(optimizer, RuleOptimizer):
            scale = optimizer.state_dict()["rule"]["rho_scale"].item()
            seen.append(
                (optimizer.sharp, optimizer.param_groups[0]["lr"], scale, bool(optimizer.state))
            )

    handle = register_optimizer_step_pre_hook(record)
    yield seen
    handle.remove()


def one_step_an_epoch(**optimizer):
    return tiny(
        max_classes=2,
        batch_size=24,
        epoch_scale=1,
        init_epoch=4,
        init_milestones=[1, 3],
        optimizer=optimizer,
    )


@pytest.mark.parametrize(
    ("order", "sharp"), [("sharp_first", [1, 0, 0, 0]), ("base_first", [0, 1, 1, 1])]
)
def test_rate_and_momentum_run_through_the_transition(order, sharp, steps):
    results = train(one_step_an_epoch(name="flad", transition=0.25, order=order))
    switched, rates, _, momentum = zip(*steps, strict=True)
    assert list(switched) == sharp and results["phases"][0]["sharp_epochs"] == sum(sharp)
    assert rates == pytest.approx([0.1, 0.01, 0.01, 0.001]) and momentum == (
        False,
        True,
        True,
        True,
    )


def test_the_theorems_schedules(steps):
    train(one_step_an_epoch(name="sam", lr_schedule="inverse_sqrt", rho_schedule="fourth_root"))
    assert [s[1] for s in steps] == pytest.approx([0.1 / i**0.5 for i in range(1, 5)])
    assert [s[2] for s in steps] == pytest.approx([i**-0.25 for i in range(1, 5)])


def test_cosine_schedule_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7)
    for epoch in range(7):
        assert Schedule(7, 1, 0, 1, "cosine").factor(epoch) == pytest.approx(
            scheduler.get_last_lr()[0]
        )
        optimizer.step(), scheduler.step()


def test_halves_round_up_in_decimal():
    config = tiny("icarl", epoch_scale=1, optimizer={"name": "flad", "transition": 0.35})
    assert len(plan_run(load_config(config), Path())[1].sharp_epochs) == 60
    scaled = Schedule(170, 1, 0, 1, milestones=(10, 1)).scaled(0.35)
    assert (scaled.epochs, scaled.milestones) == (60, (4, 1))


@pytest.mark.parametrize(
    ("apply_to", "sharp"),
    [("all", "11111"), ("incremental", "01111"), (["compression", "initial"], "10101")],
)
def test_apply_to(apply_to, sharp):
    plan = plan_run(
        load_config(tiny("foster", optimizer={"name": "sam", "apply_to": apply_to})), Path()
    )
    assert "".join(str(int(bool(phase.sharp_epochs))) for phase in plan) == sharp


def test_transition_zero_is_sgd():
    assert_same_run(train(tiny(optimizer={"name": "flad", "transition": 0})), train(tiny()))


def test_the_loop_equals_a_plain_pytorch_loop():
    results = train(one_step_an_epoch(name="sgd"))
    run = flad.load(results["folder"])
    batch = next(run.scenario().train[0].batches())
    start = train(one_step_an_epoch(name="sgd", lr=1e-30))
    network = learner_of(start).network.train().requires_grad_()
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    for _ in range(4):
        optimizer.zero_grad()
        loss = F.cross_entropy(network(batch.images).logits, batch.labels)
        loss.backward(), optimizer.step(), scheduler.step()
    assert results["phases"][0]["final_loss"] == pytest.approx(loss.item(), rel=1e-3)
    torch.testing.assert_close(
        list(run.learner.network.parameters()), list(network.parameters()), atol=1e-3, rtol=0
    )


@pytest.mark.plots
def test_results_agree_with_an_independent_evaluation():
    results = train(tiny("icarl", init_cls=3, test_per_class=None, val_fraction=0.25))
    run = flad.load(results["folder"])
    learner, tests, correct, nearest = run.learner, run.scenario().test, [], []
    for batch in (next(samples.batches(999)) for samples in tests):
        output = learner.network(batch.images)
        correct.append(output.logits.argmax(1) == batch.labels)
        nearest.append(
            torch.cdist(F.normalize(output.features), learner.class_means).argmin(1) == batch.labels
        )

    def percent(parts):
        return round(100 * torch.cat(parts).double().mean().item(), 2)

    assert results["accuracy_matrix"][-1] == [percent([part]) for part in correct]
    assert (results["acc"], results["nme_top1"][-1]) == (percent(correct), percent(nearest))
    assert results["aaa"] == pytest.approx(sum(results["top1"]) / 3, abs=1e-4)
    assert results["classes_seen"] == [3, 5, 6] and results["top5"][:2] == [100, 100]
    assert results["class_order"] == [4, 2, 7, 6, 0, 3] and len(results["val_top1"]) == 3
    assert results["phases"][0]["images"] == 27
    stored = json.loads(Path(results["folder"], "results.json").read_text())
    assert stored | {"folder": results["folder"]} == results
    assert "recipe pycil" in Path(results["folder"], "train.log").read_text()
    assert Path(results["folder"], "accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_seeds(capsys):
    code, out, _ = cli(capsys, "--config", write_config(tiny(seed=[1, 2], max_classes=2)))
    runs = flad.run("config.json", quiet=True)
    assert code == 0 and f"{(runs[0]['acc'] + runs[1]['acc']) / 2:.2f} ±" in out and "n=2" in out
    assert runs[0]["class_order"] != runs[1]["class_order"]
    assert_same_run(runs[0], train(tiny(seed=1, train_seed=1, max_classes=2), "again"))
    other = train(tiny(seed=1, train_seed=5, max_classes=2))
    assert other["class_order"] == runs[0]["class_order"]
    assert other["phases"][0]["final_loss"] != runs[0]["phases"][0]["final_loss"]


def test_a_run_leaves_the_callers_random_stream_and_threads_alone():
    state = torch.get_rng_state()
    train(tiny(max_classes=2, threads=2))
    assert torch.equal(state, torch.get_rng_state()) and torch.get_num_threads() == 1


def test_a_non_finite_loss_stops_the_run(capsys):
    code, _, error = cli(capsys, "--config", write_config(tiny(lrate=1e20, epochs=300)))
    assert code == 1 and "not finite in task 1, phase main, epoch" in error
    assert not list(Path("runs").rglob("results.json"))


class Meddler(Observer):
    def wants_step(self, view):
        return True

    def before_step(self, view):
        torch.rand(3), view.learner.train().requires_grad_(False)


@pytest.mark.parametrize("learner", ["foster", "memo", "bic"])
def test_observers_cannot_change_the_result(learner):
    config = tiny(learner, optimizer={"name": "flad", "direction": "random"}, max_classes=4, **MINI)
    config |= {"split_ratio": 0.2} if learner == "bic" else {}
    tracking = {
        "every": 2,
        "measures": ["trace", "sharpness"],
        "probes": 2,
        "ascent_steps": 1,
        "batchnorm": "train",
        "loss": "learner",
    }
    watching = {"step_eval": {"resample": True, "samples": 5}, "eval_every": 1, "snapshot_every": 1}
    watched = train(config | watching | {"track_flatness": tracking}, observers=[Meddler()])
    assert_same_run(train(config), watched)
    assert [entry["task"] for entry in watched["flatness"] if entry["epoch"] is None] == [0, 1]
    assert len(watched["epoch_accuracy"]) == sum(phase["epochs"] for phase in watched["phases"])


@pytest.mark.parametrize(
    ("rule", "batches"), [("cflat", 1), ({"name": "entropy", "inner_steps": 4}, 4)]
)
def test_constants_run_once_per_batch(rule, batches, monkeypatch):
    from flad.models.icarl import ICaRL

    seen, original = [], ICaRL.constants
    monkeypatch.setattr(
        ICaRL, "constants", lambda self, b: seen.append(b.images.sum().item()) or original(self, b)
    )
    results = train(tiny("icarl", optimizer=rule, max_classes=4, steps=3, epoch_scale=1))
    assert len(seen) == len(set(seen)) == 3 * batches
    assert results["phases"][1]["forward_passes"] == 12


def test_bf16_keeps_weights_and_averages_in_float32():
    results = train(
        tiny(
            optimizer="flad", precision="bf16", max_classes=2, steps=2, epoch_scale=1, batch_size=4
        )
    )
    exact = train(tiny(optimizer="flad", max_classes=2, steps=2, epoch_scale=1, batch_size=4))
    low, full = (run["phases"][0]["final_loss"] for run in (results, exact))
    assert low != full and low == pytest.approx(full, rel=0.05)
    assert {p.dtype for p in learner_of(results).parameters()} == {torch.float32}
    assert (results["precision"], exact["precision"]) == ("bf16", "fp32")
