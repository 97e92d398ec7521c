"""What makes each learner that method. Expected losses are written out from the formulas."""

import ast
import copy
import math
from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import FIVE, MINI, ROOT, SIX, AtPhases, learner_of, tiny, train
from torch import nn
from torch.nn import functional as F

import flad
from flad.models import LEARNERS, Phase, podnet
from flad.models.core import exemplars
from flad.runner.config.plugins import load_learners
from flad.runner.config.resolution import load_config
from flad.runner.training.observers import Observer
from flad.runner.training.plan import dry_run_phases, plan_run, plan_tasks
from flad.utils.data import DATASETS
from flad.utils.data.samples import Batch

K, C = 4, 6  # known and total classes in the last task
KINDS = ("forward_passes", "backward_passes", "hessian_products")
PASSES = {
    "sgd": (1, 1, 0),
    "sam": (2, 2, 0),
    "gam": (2, 2, 2),
    "cflat": (4, 4, 0),
    "flad": (3, 3, 2),
}


class Watch(Observer):
    """Notes each phase's losses, and its calls of the loss and of autograd."""

    def __init__(self, monkeypatch):
        self.phases, self.current = [], defaultdict(int)
        evaluate, grad, backward = Phase.evaluate, torch.autograd.grad, torch.autograd.backward

        def counted(function, kind):
            def call(*arguments, **options):
                # A Hessian product differentiates several tensors, along given directions.
                product = kind == "backward_passes" and len(arguments) > 2
                self.current["hessian_products" if product else kind] += 1
                return function(*arguments, **options)

            return call

        monkeypatch.setattr(Phase, "evaluate", counted(evaluate, "forward_passes"))
        monkeypatch.setattr(torch.autograd, "grad", counted(grad, "backward_passes"))
        monkeypatch.setattr(torch.autograd, "backward", counted(backward, "backward_passes"))

    def phase_started(self, view, phase, plan):
        self.current = defaultdict(int, losses=[])
        self.phases.append(self.current)

    def epoch_finished(self, view, phase, epoch, loss):
        self.current["losses"].append(loss)


def two_stages(spec):
    """It has maps and a last stage, as PODNet and MEMO need, and learns digits in ten steps."""
    first = nn.Sequential(nn.Conv2d(1, 48, 7), nn.ReLU())
    return flad.StagedBackbone(nn.Identity(), [first, nn.Conv2d(48, 32, 2)], 32)


def two_tasks(learner, section, observers=()):
    flad.register_backbone("two_stages")(two_stages)
    config = tiny(learner, convnet_type="two_stages", optimizer=section, max_classes=4)
    longer = {"epoch_scale": 0.05, "lambda_c_base": 0.5} if learner == "podnet" else {}
    return train(config | {"batch_size": 12, "epoch_scale": 0.03} | longer, observers=observers)


@pytest.mark.parametrize("optimizer", FIVE)
@pytest.mark.parametrize("learner", SIX)
@pytest.mark.usefixtures("no_count_of_operations")
def test_every_pair_learns_both_tasks(learner, optimizer, monkeypatch):
    section = {"name": optimizer, "lr": 0.1} | ({} if optimizer == "sgd" else {"rho": 0.05})
    results = two_tasks(learner, section, [watch := Watch(monkeypatch)])
    assert min(results["accuracy_matrix"][-1]) >= 70  # chance is 25
    assert len(watch.phases) == len(results["phases"])
    for phase, seen in zip(results["phases"], watch.phases, strict=True):
        assert phase["optimizer"] == optimizer
        assert phase["steps"] == phase["epochs"] * math.ceil(phase["images"] / 12)
        for kind, per_step in zip(KINDS, PASSES[optimizer], strict=True):
            assert phase[kind] == seen[kind] == per_step * phase["steps"]
        assert phase["epochs"] == 1 or seen["losses"][-1] < 0.95 * seen["losses"][0]


@pytest.mark.parametrize("learner", SIX)
def test_a_network_that_stays_untrained_fails_that_test(learner):
    assert min(two_tasks(learner, {"lr": 1e-9})["accuracy_matrix"][-1]) < 70


def last_task(learner, **changes):
    """Train, then return the last task's learner, the one before, and a batch of new classes."""
    results = train(tiny(learner, **changes))
    run = flad.load(results["folder"])
    batch = next(run.scenario().train[2].batches())
    return run.after(2).learner, run.after(1).learner, batch, results


def loss_of(learner, batch, phase=0):
    phase = learner.phases()[phase]
    return phase.evaluate(phase.prepare(batch)).item()


def mixed(batch):
    return Batch(batch.images, torch.arange(len(batch.labels)) % C)


def kd(student, teacher):
    return -((teacher / 2).softmax(1) * (student[:, :K] / 2).log_softmax(1)).sum(1).mean()


def logits(learner, batch):
    return learner.network(batch.images).logits


def equal_state(a, b):
    return all(
        torch.equal(x, y)
        for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    )


def norm_ratio(head):
    norms = head.weight.norm(dim=1)
    return (norms[K:].mean() / norms[:K].mean()).item()


def test_replay_shares_its_budget_and_never_herds_old_classes_again():
    now, before, _, results = last_task("replay")
    assert [len(rows) for rows in before.exemplars] == [6] * 4
    assert [rows.tolist() for rows in now.exemplars[:K]] == [
        r[:4].tolist() for r in before.exemplars
    ]
    assert [phase["images"] for phase in results["phases"]] == [24, 24 + 24, 24 + 24]
    source = flad.load(results["folder"]).scenario().train[0].source
    for label, rows in enumerate(now.exemplars):
        batch = next(source.select(rows).batches())
        mean = F.normalize(now.network(batch.images).features).mean(0)
        assert batch.labels.tolist() == [label] * 4
        torch.testing.assert_close(now.class_means[label], mean / mean.norm())


def test_fixed_memory_keeps_its_quota_and_small_classes_keep_everything():
    assert {len(r) for r in learner_of(train(tiny(fixed_memory=True))).exemplars} == {4}
    assert {len(r) for r in learner_of(train(tiny(memory_size=2000))).exemplars} == {12}


def test_herding_very_unequal_classes_pads_little_and_chooses_the_same(monkeypatch):
    """In a class of two, rounding alone decides which image comes first."""
    classes = [torch.randn(size, 37).relu() for size in [2] * 60 + [1, 5, 20, 64, 70, 2500]]
    expected = exemplars._herd_together(classes, 20, 2500)
    monkeypatch.setattr(exemplars, "_herd_together", spy := Mock(wraps=exemplars._herd_together))
    torch.testing.assert_close(exemplars.herd(classes, 20), expected, rtol=0, atol=0)
    padded = sum(len(group) * length for (group, _, length), _ in spy.call_args_list)
    assert padded < 3 * sum(map(len, classes))


@pytest.mark.parametrize(
    ("learner", "key", "switch"),
    [
        ("memo", "t_max", {"scheduler": "cosine"}),
        ("foster", "wa_value", {"is_student_wa": True}),
        ("podnet", "ft_lrate", {"ft_epochs": 3}),
    ],
)
def test_a_key_that_another_switches_off_is_pointed_out(learner, key, switch):
    off = tiny(learner, **{key: 2}, **({"ft_epochs": 0} if learner == "podnet" else {}))
    assert key in str(load_config(off).notes) and key not in str(load_config(off | switch).notes)


def test_icarl_distils_from_the_previous_network():
    now, before, batch, _ = last_task("icarl")
    z, batch = logits(now, batch), mixed(batch)
    assert loss_of(now, batch) == pytest.approx(
        F.cross_entropy(z, batch.labels) + kd(z, logits(before, batch))
    )


@pytest.mark.parametrize(("recipe", "weights"), [("pycil", (1 - K / C, K / C)), ("cflat", (1, 1))])
def test_wa_weighs_by_recipe_and_aligns_before_the_teacher_is_taken(recipe, weights):
    now, before, batch, _ = last_task("wa", recipe=recipe)
    z = logits(now, batch)
    expected = weights[0] * F.cross_entropy(z, batch.labels) + weights[1] * kd(
        z, logits(before, batch)
    )
    assert loss_of(now, batch) == pytest.approx(expected)
    assert norm_ratio(now.network.head) == pytest.approx(1)


def test_podnet_keeps_old_proxies_and_fine_tunes_on_a_balanced_set():
    now, before, batch, results = last_task("podnet", optimizer="sam")
    head = before.network.head
    assert torch.equal(now.network.head.old, torch.cat([head.old, head.new]))
    assert now.network.head.sigma != head.sigma
    assert [(p["name"], p["images"]) for p in results["phases"][-2:]] == [
        ("main", 48),
        ("finetune", 24 // K * C),
    ]
    new, old = now.network(batch.images), before.network(batch.images)
    flat = (1 - F.cosine_similarity(new.features, old.features)).mean()
    spatial = podnet.spatial_loss(new.maps, [podnet.pooled(m) for m in old.maps])
    expected = podnet.classification_loss(new.logits, batch.labels) + math.sqrt(C / 2) * (
        5 * spatial + flat
    )
    assert loss_of(now, batch) == pytest.approx(expected.item(), rel=1e-5)
    now.phases()[0].enter(now)
    assert now.network.head.old.requires_grad  # at rate 0, but part of the perturbation


def test_foster_boosts_beside_the_frozen_student_and_compresses():
    now, before, batch, results = last_task("foster")
    old, new = now.network.backbone.branches
    assert equal_state(old, before.student.backbone) and not equal_state(new, old)
    assert len(results["student_top1"]) == 3 and now.class_means.shape == (C, 128)

    def weights(beta):
        raw = torch.tensor([(1 - beta) / (1 - beta**n) for n in [4] * K + [12] * 2])
        return raw / raw.mean()

    z, batch = logits(now, batch), mixed(batch)
    boosting = F.cross_entropy(z / weights(0.96), batch.labels) + kd(
        z, before.student(batch.images).logits
    )
    boosting += F.cross_entropy(now.network.auxiliary(new(batch.images)), batch.labels)
    assert loss_of(now, batch) == pytest.approx(boosting.item(), rel=1e-5)
    target = F.normalize(weights(0.97) * (z / 2).softmax(1), p=1)
    compression = -(target * (now.student(batch.images).logits / 2).log_softmax(1)).sum(1).mean()
    assert loss_of(now, batch, phase=1) == pytest.approx(compression.item(), rel=1e-5)


def test_foster_mask_and_alignment():
    now, *_ = last_task(
        "foster", optimizer="sam", oofc="az", is_teacher_wa=True, is_student_wa=True, wa_value=0.9
    )
    assert not now.network.head.weight[K:, :64].any() and now.network.head.weight[:K].all()
    assert [norm_ratio(n.head) for n in (now.network, now.student)] == pytest.approx([0.81] * 2)


@pytest.mark.parametrize(
    ("learner", "options", "trunk_moves", "old_moves"),
    [
        ("memo", {"alpha_aux": 0.5}, True, False),
        ("memo", {"train_base": False}, False, False),
        ("memo", {"train_adaptive": True}, True, True),
        ("der", {}, False, False),
    ],
)
def test_expanding_learners_add_a_branch_and_freeze_the_rest(
    learner, options, trunk_moves, old_moves
):
    now, before, batch, _ = last_task(learner, optimizer="sam", **options)
    new, old = now.network.backbone, before.network.backbone
    assert len(new.branches) == 3 and not equal_state(new.branches[2], old.branches[1])
    assert equal_state(new.trunk, old.trunk) != trunk_moves
    assert equal_state(new.branches[:2], old.branches) != old_moves
    assert norm_ratio(now.network.head) == pytest.approx(1)
    output, batch = now.network(batch.images), mixed(batch)
    target = torch.tensor([0, 0, 0, 0, 1, 2])[batch.labels]
    auxiliary = F.cross_entropy(now.network.auxiliary(output.features[:, -64:]), target)
    expected = (
        F.cross_entropy(output.logits, batch.labels) + options.get("alpha_aux", 1) * auxiliary
    )
    assert loss_of(now, batch) == pytest.approx(expected)


def test_finetune_leaves_old_rows_to_weight_decay():
    now, before, _, results = last_task("finetune", weight_decay=0)
    assert torch.equal(now.network.head.weight[:K], before.network.head.weight)
    assert results["nme_top1"] is None and results["phases"][-1]["images"] == 24


def test_lwf_distils_on_new_images_alone():
    now, before, batch, _ = last_task("lwf")
    z = logits(now, batch)
    expected = F.cross_entropy(z[:, K:], batch.labels - K) + 3 * kd(z, logits(before, batch))
    assert loss_of(now, batch) == pytest.approx(expected)


def test_ewc_blends_a_capped_fisher_and_pulls_towards_the_old_weights():
    now, before, batch, _ = last_task("ewc", batch_size=24, fishermax=1e-3)
    network = copy.deepcopy(now.network).train().requires_grad_()
    F.cross_entropy(network(batch.images).logits, batch.labels).backward()
    rows = torch.cat([network.head.weight.grad, network.head.bias.grad[:, None]], 1)
    fresh = rows.square().clamp_max(1e-3)
    blended = torch.cat(
        [K / C * before.fisher[-K * 65 :].view(K, 65) + (1 - K / C) * fresh[:K], fresh[K:]]
    )
    torch.testing.assert_close(now.fisher[-C * 65 :].view(C, 65), blended, rtol=1e-3, atol=1e-8)
    at_anchor = loss_of(now, batch)
    now.network.head.bias[0] += 2  # an old logit, which only the penalty sees
    assert loss_of(now, batch) - at_anchor == pytest.approx(
        1000 / 2 * blended[0, 64].item() * 4, rel=1e-2, abs=1e-5
    )


def test_bic_fits_only_the_newest_pair_on_images_it_held_out():
    starts = {}

    def remember(view, phase):
        starts[phase.name] = (
            set(view.progress.current.rows.tolist()),
            copy.deepcopy(view.learner.network),
        )

    results = train(tiny("bic", split_ratio=0.34), observers=[AtPhases(remember)])
    (trained_on, _), (held, corrected) = starts["main"], starts["correction"]
    assert len(held) == 2 * C and not held & trained_on and len(held | trained_on) == 48
    now = learner_of(results).network
    changed = [
        n
        for (n, a), b in zip(now.named_parameters(), corrected.parameters(), strict=True)
        if not torch.equal(a, b)
    ]
    assert changed == ["head.pairs.2"] and corrected.head.pairs[2].tolist() == [1, 0]
    features, (alpha, beta) = torch.randn(3, 64), now.head.pairs[2]
    torch.testing.assert_close(
        now.head(features)[:, K:], alpha * now.head.linear(features)[:, K:] + beta
    )


def test_joint_trains_on_everything_with_a_growing_batch():
    phases = train(tiny("joint", grow_batch=True, batch_size=12))["phases"]
    assert [(p["images"], p["steps"] // p["epochs"]) for p in phases] == [(24, 2), (48, 2), (72, 2)]


@pytest.mark.parametrize(
    ("learner", "total"),
    [("replay", 470_004), ("podnet", 530_257), ("memo", 3_691_711), ("der", 4_699_855)],
)
def test_final_parameter_counts_are_pycils(learner, total):
    config = load_config(ROOT / "exps" / f"{learner}.json")
    *_, (final, _, _) = dry_run_phases(config, plan_tasks(config, Path("data")))
    assert sum(p.numel() for p in final.network.parameters()) == total


@pytest.mark.parametrize(
    ("learner", "backbone"), [("podnet", "resnet18"), ("memo", "preact_resnet18")]
)
def test_learners_that_look_inside_a_backbone_take_the_wide_ones(learner, backbone):
    results = train(tiny(learner, convnet_type=backbone, max_classes=4, steps=1, batch_size=4))
    assert learner_of(results).class_means.shape[1] % 512 == 0


@pytest.mark.parametrize(
    ("learner", "recipe", "expected"),
    [
        ("replay", "pycil", [("main", 70, (30, 50), 2e-4, True)]),
        ("replay", "cflat", [("main", 170, (80, 120, 150), 2e-4, True)]),
        ("icarl", "pycil", [("main", 170, (80, 120), 2e-4, True)]),
        ("icarl", "cflat", [("main", 170, (80, 120, 150), 2e-4, True)]),
        ("wa", "cflat", [("main", 170, (60, 100, 140), 2e-4, True)]),
        ("memo", "cflat", [("main", 170, (80, 120, 150), 2e-4, True)]),
        ("podnet", "cflat", [("main", 160, (), 5e-4, False), ("finetune", 20, (), 5e-4, True)]),
        (
            "foster",
            "cflat",
            [("boosting", 170, (), 5e-4, True), ("compression", 130, (), 0, False)],
        ),
    ],
)
def test_recipes_give_the_reference_schedules(learner, recipe, expected):
    config = load_config(
        tiny(learner, recipe=recipe, optimizer="cflat", epoch_scale=1, max_classes=4)
    )
    first, *later = plan_run(config, Path("data"))
    assert (first.name, first.schedule.weight_decay, bool(first.sharp_epochs)) == (
        "initial",
        5e-4,
        recipe == "pycil",
    )
    assert [
        (
            p.name,
            p.schedule.epochs,
            p.schedule.milestones,
            p.schedule.weight_decay,
            bool(p.sharp_epochs),
        )
        for p in later
    ] == expected


@pytest.mark.parametrize("file", sorted(path.name for path in ROOT.glob("models/[!_]*.py")))
def test_every_learner_uses_public_names_parts_and_other_learners_alone(file):
    siblings = {path.stem for path in ROOT.glob("models/*.py")}
    for node in ast.walk(ast.parse((ROOT / "models" / file).read_text())):
        if isinstance(node, ast.ImportFrom) and node.level and node.module is None:
            assert {alias.name for alias in node.names} <= set(flad.__all__)
        elif isinstance(node, ast.ImportFrom) and node.level:
            assert node.module.partition(".")[0] in {"parts", "core", "convs", "utils", *siblings}
            assert not any(alias.name.startswith("_") for alias in node.names)


load_learners()


@pytest.mark.parametrize("learner", sorted(LEARNERS))
@pytest.mark.usefixtures("no_count_of_operations")
def test_a_learner_that_is_taught_swapped_labels_gives_swapped_answers(learner):
    """So its accuracy comes from its training labels, and from nothing else."""

    @flad.register_dataset("swapped")
    class Swapped(DATASETS["digits"]):
        def load(self, root, part):
            images, labels = super().load(root, part)
            return flad.Split(images, labels ^ (part == "train"))

    keys = {"max_classes": 2, "shuffle": False, "epoch_scale": 0.06, "batch_size": 8}
    if learner in ("derpp", "er", "er_ace", "agem", "il2a", "pass", "ssiat"):  # These start slowly.
        keys["epoch_scale"] = 0.25
        keys |= {"lr": 0.01} if learner in ("il2a", "pass") else {}
    own = LEARNERS[learner].trial_keys
    backbone = {} if "convnet_type" in own else MINI
    right, wrong = (
        train(tiny(learner, dataset=name, **keys | backbone))["acc"]
        for name in ("digits", "swapped")
    )
    assert right >= 75 and wrong <= 25
