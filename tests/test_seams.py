"""What the author of a method can rely on, and the traps that stop a run."""

import inspect
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    MINI,
    assert_same_run,
    final_state,
    learner_of,
    tiny,
    train,
    with_stops,
    write_config,
    write_images,
)
from PIL import Image
from torch.nn import functional as F
from vits import on_file, saved_vit

import flad
from flad.convs import create_backbone
from flad.models import LEARNERS
from flad.models.core.pretrained import PretrainedLearner
from flad.models.core.smoothing import LabelSmoothing
from flad.runner.check import check
from flad.runner.commands import COMMANDS
from flad.runner.config.plugins import load_learners

load_learners()
SMALL = {"convnet_type": "mlp", "hidden_sizes": [8], "max_classes": 4}


def on_frozen_vit(name, **hooks):
    def before_task(self):
        if self.task.index == 0:
            frozen = self.frozen_backbone()
            self.network = flad.Network(frozen, self.new_head(frozen.feature_size))
            hooks.get("at_first", id)(frozen)
        else:
            self.grow()

    members = {"before_task": before_task, "after_task": hooks.get("after_task", lambda *_: None)}
    flad.register_learner(name)(type(name, (PretrainedLearner,), members))


def merge(learner, data):
    learner.network.backbone.inner.model.blocks[0].attn.qkv.weight.data += 0.5


def test_a_change_to_frozen_weights_stops_the_run_and_reaches_no_other():
    saved_vit(), on_frozen_vit("merging", after_task=merge), on_frozen_vit("plain")
    before = train(on_file("plain"), "before")
    with pytest.raises(
        flad.InputError, match=r"frozen weights.*blocks\.0\.attn\.qkv\.weight"
    ) as held:
        train(on_file("merging"))
    assert held.traceback and not list(Path("runs").rglob("*.pt"))
    assert_same_run(before, train(on_file("plain"), "after"))
    assert "frozen weights" in next(check("merging"))[1]


def test_parameters_put_inside_a_frozen_backbone_are_named():
    def wrap(frozen):
        attention = frozen.inner.model.blocks[1].attn
        attention.proj = torch.nn.Sequential(attention.proj, torch.nn.Linear(16, 16))

    saved_vit(), on_frozen_vit("wrapping", at_first=wrap)
    with pytest.raises(flad.InputError, match=r"blocks\.1\.attn\.proj\.1\.weight.*never learn"):
        train(on_file("wrapping"))


def protecting(hook, protect):
    class Protecting(flad.Learner):
        def phases(self):
            weight = next(
                p for p in self.network.parameters() if p.shape[1:2] > (1,) and p.dim() == 4
            )

            def without_first_input_channel(vector, batch):
                protect(vector, weight, list(self.network.parameters()))[:, 0] = 0
                return vector

            changes = {hook: without_first_input_channel} if self.task.index else {}
            return [replace(self.usual_phase(), **changes)]

    flad.register_learner("protecting")(Protecting)


def sliced(vector, weight, parameters):
    parts = vector.split([p.numel() for p in parameters])
    return next(
        part.view(p.shape) for p, part in zip(parameters, parts, strict=True) if p is weight
    )


@pytest.mark.parametrize(
    ("hook", "protect", "keys"),
    [
        ("direction", sliced, {"weight_decay": 0}),
        ("update", sliced, {"optimizer": {"name": "flad", "base": "adamw"}, "weight_decay": 0.1}),
        ("update", lambda vector, weight, _: flad.by_parameter(vector)[weight], {"accumulate": 2}),
    ],
)
def test_a_projection_holds_in_each_parameters_own_shape(hook, protect, keys):
    protecting(hook, protect)
    config = tiny("protecting", max_classes=4, **keys)
    results = train(config, "whole")
    old, new = (
        next(
            p
            for p in learner_of(results, task).network.parameters()
            if p.shape[1:2] > (1,) and p.dim() == 4
        )
        for task in (0, 1)
    )
    assert torch.equal(old[:, 0], new[:, 0]) and (old[:, 1:] != new[:, 1:]).float().mean() > 0.9
    assert_same_run(results, with_stops(config, 5)[0])


@pytest.mark.parametrize("name", ["resnet8", "resnet8_rep"])
def test_a_hook_on_a_convolution_fires_in_eval_mode(name):
    backbone, images, fired = create_backbone(name).eval(), torch.randn(2, 3, 32, 32), []
    expected = backbone(images)
    layers = [m for m in backbone.modules() if isinstance(m, torch.nn.Conv2d)]
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: fired.append(module))
    torch.testing.assert_close(backbone(images), expected, atol=1e-5, rtol=1e-4)
    assert {*fired} == {*layers}


def test_a_failure_without_data_is_said_to_be_the_rehearsals():
    @flad.register_learner("eager")
    class Eager(flad.Learner):
        def grow(self):
            self.basis.clone()

    with pytest.raises(flad.InputError, match=r"dry run of task 1.*basis.*test_seams.*without any"):
        train(tiny("eager"))


@pytest.mark.parametrize("learner", ["ranpac", "ease", "aper_adapter"])
@pytest.mark.parametrize("keys", [{"eval_every": 1}, {"step_eval": {}}])
def test_no_curve_is_drawn_from_a_head_that_is_not_fitted_yet(learner, keys):
    with pytest.raises(flad.InputError, match="no accuracy until the task ends"):
        train(tiny(learner, **keys))


@pytest.mark.parametrize(
    ("learner", "keys"),
    [("ease", {"use_old_data": True}), ("coil", {"centres_from_exemplars": False})],
)
def test_a_learner_that_reads_old_images_declares_them_and_gets_them_in_an_extension(
    learner, keys, monkeypatch
):
    own = {"dataset": "folder", "data_path": write_images("old", "abcd", 5), "max_classes": None}
    first, seen = train(tiny(learner, **own, image_size=8, **keys)), []
    assert "all earlier images" in Path(first["folder"], "train.log").read_text()
    monkeypatch.setattr(LEARNERS[learner], "after_task", lambda _, data: seen.append(data.seen))
    flad.extend(first["folder"], write_images("new", "ef", 5, 4), quiet=True, allow_stale=True)
    assert seen[0].labels.bincount().tolist() == [4] * 6


def test_a_task_lists_the_classes_that_it_teaches():
    own = {"dataset": "folder", "data_path": write_images("old", "abcd", 5), "shuffle": False}
    first = train(tiny(**own, **SMALL, image_size=8))
    write_images("more", "c", 5, 2, seed=1), write_images("more", "z", 5, 4)
    tasks = flad.load(flad.extend(first["folder"], "more", quiet=True)["folder"]).layout.tasks
    assert [(task.labels, task.names) for task in tasks[1:]] == [
        ((2, 3), ("c", "d")),
        ((2, 4), ("c", "z")),
    ]
    assert (tasks[2].new, tasks[2].revisited) == (1, 1)


@pytest.mark.parametrize(
    ("keys", "ruled"),
    [
        ({"steps": 2, "init_epoch": 5, "optimizer.transition": 0.25}, 1),
        ({"steps": 8, "init_epoch": 1, "optimizer.transition": 0.25}, 2),
        ({"steps": 8, "init_epoch": 4, "optimizer.transition": 0.4}, 4),
        (
            {
                "steps": 8,
                "init_epoch": 1,
                "optimizer.transition": 0.75,
                "optimizer.order": "base_first",
            },
            2,
        ),
    ],
)
def test_the_transition_divides_the_steps_that_are_taken(keys, ruled):
    config = tiny(**SMALL, optimizer="sam", increment=4, epoch_scale=1) | keys
    (phase,) = train(config)["phases"]
    assert phase["rule_steps"] == ruled == phase["backward_passes"] - phase["steps"]


def test_no_table_lists_a_run_without_a_step_of_its_rule_under_the_bare_name(capsys):
    idle = {"name": "cflat_plus", "level": 1e6, "midpoint": 0.0}
    for optimizer in ("sgd", "sam", idle):
        train(tiny(**SMALL, optimizer=optimizer))
    assert "No step of this run followed cflat_plus" in capsys.readouterr().err
    lines = flad.report("runs", formats=[]).files[0].read_text().splitlines()
    rows = [line for line in lines if line.startswith("| Replay")]
    assert rows and all(("no C-Flat++ step" in row) == ("C-Flat++" in row) for row in rows)
    pycils = {"prefix": "reproduce", "shuffle": True, "init_cls": 2, "device": ["-1"]}
    beef = flad.run(tiny("beefiso", **MINI, **pycils, max_classes=4), cflat=True, quiet=True)
    assert [bool(phase["rule_steps"]) for phase in beef["phases"]] == [False, True, False]


def test_a_schedule_can_move_with_every_step():
    rates = []

    @flad.register_learner("smooth")
    class Smooth(flad.Learner):
        def phases(self):
            schedule = flad.Schedule(1, 0.5, 0.0, 6, "cosine", by_step=True)

            def ones(direction, batch):
                return torch.ones_like(direction)

            def note(change, batch):
                rates.append(-change.mean().item())
                return change

            return [flad.Phase("main", schedule, self.network, direction=ones, update=note)]

    section = {"name": "sam", "transition": 0.75, "momentum": 0.0}
    (phase,) = train(
        tiny("smooth", **SMALL | {"max_classes": 2}, epoch_scale=1, optimizer=section)
    )["phases"]
    assert (
        rates == pytest.approx([0.5, 0.4268, 0.25, 0.0732], abs=1e-4) and phase["rule_steps"] == 3
    )


@pytest.mark.parametrize("mask", [-torch.inf, -1e9])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_label_smoothing_gives_masked_classes_no_share(mask, reduction):
    logits, labels = torch.randn(4, 5, requires_grad=True), torch.tensor([2, 4, -100, 3])
    with LabelSmoothing(0.2):
        found = F.cross_entropy(
            logits.masked_fill(torch.arange(5) < 2, mask), labels, reduction=reduction
        )
    shifted = labels.where(labels < 0, labels - 2)
    expected = F.cross_entropy(logits[:, 2:], shifted, reduction=reduction, label_smoothing=0.2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), logits) for loss in (found, expected))
    )


OWN_LOSS = {"loss": "learner", "measures": ["trace"], "probes": 2, "data": "new"}


def test_the_own_loss_is_measured_as_it_was_smoothed():
    results = train(tiny(**SMALL, label_smoothing=0.3, track_flatness=OWN_LOSS))
    run = flad.load(results["folder"], 0)
    logits, labels = flad.infer(run.network, samples := run.samples("train"))[0], samples.labels
    expected = F.cross_entropy(logits, labels, label_smoothing=0.3).item()
    assert results["flatness"][0]["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("learner", sorted(LEARNERS))
@pytest.mark.usefixtures("no_count_of_operations")
def test_every_learners_own_loss_can_be_measured_without_changing_the_run(learner):
    keys = tiny(learner, **({} if "convnet_type" in LEARNERS[learner].trial_keys else MINI))
    keys |= {"max_classes": 4, "train_per_class": 8} | (
        {"split_ratio": 0.3} if learner == "bic" else {}
    )
    tracked = train(keys | {"track_flatness": OWN_LOSS | {"data": "seen"}})
    trained = sorted({phase["task"] for phase in tracked["phases"] if phase["steps"]})
    assert [entry["task"] for entry in tracked["flatness"]] == trained
    assert_same_run(tracked, train(keys))


def test_a_learner_without_parameters_runs():
    class Pixels(flad.Backbone):
        feature_size = 64

        def forward(self, images):
            return images.flatten(1)

    class Means(torch.nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.register_buffer("means", torch.zeros(classes, 64))

        def forward(self, features):
            return -torch.cdist(features, self.means)

    @flad.register_learner("means")
    class NearestMean(flad.Learner):
        def before_task(self):
            if self.task.index == 0:
                self.network = flad.Network(Pixels(), Means(self.task.planned_classes))
            self.network.class_outputs = slice(self.task.total)

        def phases(self):
            return [flad.Phase.fit("means", self.fit)]

        def fit(self, data):
            features = flad.features_of(self.network.backbone, data.new)
            for label, rows in flad.by_class(features, data.new.labels).items():
                self.network.head.means[label] = rows.mean(0)

    results = train(tiny("means"))
    assert results["acc"] > 80 and flad.evaluate(results["folder"])["reproduced"]


def test_fits_are_shared_as_the_estimate_says(capsys):
    base = tiny("acil", **SMALL, init_epochs=0)
    file = write_config({"base": base, "axes": {"optimizer": ["sgd", "sam", "adam"]}})
    costs = flad.sweep(file, dry_run=True, quiet=True)
    assert costs.shared == pytest.approx(sum(costs.runs) / 3) and not Path("runs").exists()
    runs = flad.sweep(file, quiet=True).runs
    assert sorted(sum(p["shared"] for p in run.results["phases"]) for run in runs) == [0, 2, 2]
    assert_same_run(runs[-1].path, train(base))


@pytest.mark.parametrize(
    ("learner", "key"), [("ease", "later_lr"), ("aper_finetune", "finetune_lr")]
)
def test_a_rate_that_the_optimizer_replaces_is_reported(learner, key, caplog):
    flad.run(tiny(learner, **{key: 0.3, "optimizer.lr": 0.01}), dry_run=True)
    assert f"{key} has no effect" in caplog.text


def test_the_averaged_twin_runs_every_hook():
    @flad.register_learner("counting")
    class Counting(flad.Learner):
        def before_task(self):
            super().before_task()
            self.calls = {"after": 0, "after_step": 0}

        def phases(self):
            def count(name):
                return lambda *_: self.calls.update({name: self.calls[name] + 1})

            return [replace(self.usual_phase(), **{name: count(name) for name in self.calls})]

    results = train(tiny("counting", **SMALL, optimizer={"average_decay": 0.5}))
    state, expected = (
        final_state(results["folder"]),
        {"after": 1, "after_step": results["phases"][-1]["steps"]},
    )
    assert state["attributes"]["calls"] == state["average"]["attributes"]["calls"] == expected


def test_load_gives_any_saved_task_with_its_preprocessing():
    own = {"dataset": "folder", "data_path": write_images("own", "abcd", 5), "image_size": 8}
    results = train(tiny(**own, **SMALL))
    state, run = torch.get_rng_state(), flad.load(results["folder"], task=0)
    assert run.class_names == results["class_names"][:2] and run.results["top1"] == results["top1"]
    (answer,) = flad.predict(results["folder"], "own/a/0.png", task=0)
    for image in ("own/a/0.png", [Image.open("own/a/0.png")]):
        found = run.network(run.preprocess(image)).logits.softmax(1)[0].tolist()
        assert dict(zip(run.class_names, found, strict=True)) == pytest.approx(
            answer["probabilities"]
        )
    assert torch.equal(state, torch.get_rng_state())
    last = run.after(1)
    logits, _ = flad.infer(last.network, samples := last.samples())
    assert 100 * (logits.argmax(1) == samples.labels).float().mean() == results["acc"]


def test_every_flag_is_a_keyword_of_its_commands_function():
    for name in COMMANDS.keys() & flad.__all__:
        keys = {flag.strip("-").replace("-", "_") for flag in COMMANDS[name].flags}
        inspect.signature(getattr(flad, name)).bind(**dict.fromkeys(keys - {"set", "json"}))
    folder = train(tiny(**SMALL))["folder"]
    (entry,) = flad.analyze(folder, task=0, measures=["trace"], landscape="none")
    assert entry["task"] == 0 and "eigenvalues" not in entry


def test_a_sweep_that_is_given_as_a_dict_is_told_to_use_a_file():
    with pytest.raises(flad.InputError, match="save the dict as JSON"):
        flad.sweep({"base": tiny(), "axes": {"seed": [1, 2]}})
