"""Defaults that follow other keys, and keys that would not do what they say."""

import json
import signal
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from fakes import fake, report, section
from helpers import MINI, assert_same_run, cli, learner_of, tiny, train, write_images
from sklearn.linear_model import Ridge
from torch.nn import functional as F
from vits import on_file, saved_vit

import flad
from flad.models import features_of
from flad.runner.config.resolution import load_config
from flad.runner.store.checkpoints import Checkpoints
from flad.runner.store.files import load_file
from flad.runner.store.folder import folder_name
from flad.runner.store.runs import find_runs
from flad.runner.training import resumable_inference
from flad.runner.training.plan import plan_run
from flad.runner.training.signals import Interrupted
from flad.utils.data.task_samples import union
from flad.utils.errors import InputError

CIFAR = {"model_name": "replay", "dataset": "cifar100"}
TIMM = {"convnet_type": "timm:resnet18"}


@pytest.mark.parametrize(
    ("keys", "rates", "backbone"),
    [
        ({}, [0.1, 0.1], 1),
        ({"optimizer": "adam"}, [0.001, 0.001], 1),
        ({"optimizer": {"name": "flad", "base": "adamw"}, "lrate": 0.05}, [0.001, 0.05], 1),
        ({"optimizer": {"name": "adam", "lr": 0.1}}, [0.1, 0.1], 1),
        ({"optimizer": "adam", "model_name": "podnet"}, [0.001, 0.001, 0.00005], 1),
        ({"optimizer": "sgd", "model_name": "pass"}, [0.01, 0.01], 1),
        ({"optimizer": "plain", "model_name": "pass"}, [0.001, 0.001], 1),
        (TIMM | {"pretrained": False}, [0.1, 0.1], 1),
        (TIMM | {"init_lr": 0.02}, [0.02, 0.01], 0.01),
        (TIMM | {"optimizer.lr": 0.02}, [0.02, 0.02], 0.01),
        (TIMM | {"optimizer.backbone_lr_scale": 0.5}, [0.01, 0.01], 0.5),
        (TIMM, [0.01, 0.01], 0.01),
        (TIMM | {"optimizer": "adam"}, [0.001, 0.001], 0.01),
    ],
)
def test_rates_suit_the_base_and_the_backbone_unless_they_are_given(keys, rates, backbone):
    config = load_config(CIFAR | {"increment": 50} | keys)
    assert [phase.schedule.lr for phase in plan_run(config, Path("absent"))] == rates
    assert config.optimizer.options.backbone_lr_scale == backbone and not config.notes
    assert load_config(config.values()).identity() == config.identity()


@pytest.mark.parametrize("learner", ["icarl", "foster", "beefiso"])
def test_the_budget_that_is_given_counts(learner):
    def quota(**keys):
        return load_config(CIFAR | {"model_name": learner} | keys).options.quota(10)

    assert quota(memory_size=50) == quota(memory_size=50, memory_per_class=7) == 5
    assert (
        quota(memory_per_class=7)
        == quota(memory_size=50, memory_per_class=7, fixed_memory=True)
        == 7
    )


def test_a_table_shows_memories_that_differ():
    keys = {"convnet_type": "mlp", "max_classes": 4, "memory_size": 8, "fixed_memory": False}
    for learner in ("icarl", "foster"):
        train(tiny(learner, **keys))
    assert "Memory" not in section(report()[0], "Accuracy")[0]
    kept = train(tiny("rmm-icarl", **keys))["kept_images"][-1]
    rows = section(report()[0], "Accuracy")
    assert kept > 8
    assert {row.split("|")[-2].strip() for row in rows} == {"Memory", "8", f"8 ({kept} kept)"}


def test_the_random_crop_follows_the_image_size():
    def padding(**keys):
        return load_config(CIFAR | keys).dataset.crop_padding

    assert (padding(), padding(image_size=16), padding(image_size=16, crop_padding=3)) == (
        4,
        None,
        3,
    )


def test_a_changed_default_makes_another_run_and_its_old_value_the_stored_one():
    def name(**keys):
        return folder_name(load_config(CIFAR | keys)).parent.name

    # Release 0.2 gave this folder to "optimizer": "msam".
    assert (
        name(optimizer={"name": "msam", "rho": 3})
        == "replay-cifar100-msam-d5abc6b21f"
        != name(optimizer="msam")
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_name": "adam_adapter"}, "called 'aper_adapter'"),
        ({"model_name": "slca_cifar"}, "called 'slca'"),
        ({"convnet_type": "pretrained_vit_b16_224_in21k"}, "augreg_in21k'.*backbone_type"),
    ],
)
def test_other_toolboxes_names_lead_to_ours(keys, words):
    with pytest.raises(InputError, match=words):
        load_config(CIFAR | keys)
    assert "no use for: print_forget" in load_config(CIFAR | {"print_forget": True}).notes[0]


@pytest.mark.parametrize(
    "learner", ["l2p", "dualprompt", "coda_prompt", "ease", "aper_adapter", "ranpac"]
)
def test_freeze_backbone_is_refused_where_it_would_change_nothing(learner):
    with pytest.raises(InputError, match="freeze_backbone"):
        train(tiny(learner, freeze_backbone=True))


def test_a_vote_under_the_prompt_mask_is_reported_as_idle():
    notes = load_config(tiny("l2p", use_prompt_mask=True, batchwise_prompt=False)).notes
    assert any(note.startswith("batchwise_prompt has no effect") for note in notes)


@pytest.mark.parametrize(("learner", "key"), [("ranpac", "M"), ("acil", "buffer_size")])
def test_a_regression_that_cannot_fit_is_refused_when_planning(learner, key, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 << 30))
    with pytest.raises(InputError, match=f"{key}: .* 160 GB"):
        plan_run(load_config(tiny(learner, **{key: 100_000})), Path())


RANPAC = {"model_name": "ranpac", "dataset": "digits", "convnet_type": "mlp", "hidden_sizes": [64]}
RANPAC |= {"pretrained": False, "tuned_epoch": 0, "seed": 2}


def test_ranpacs_ridge_is_sound_when_the_images_are_as_many_as_its_features():
    keys = RANPAC | {"M": 200, "train_per_class": 20, "init_cls": 2, "increment": 1}
    fixed = [train(keys | {"ridge": ridge})["acc"] for ridge in (0.01, 10, 1000)]
    assert train(keys)["acc"] > max(fixed) - 3 > fixed[0] + 15


def test_a_few_new_images_do_not_choose_ranpacs_ridge():
    assert train(RANPAC | {"M": 1000, "init_cls": 6, "increment": 2, "shots": 5})["acc"] > 87


def test_a_large_task_keeps_the_ridge_of_the_search():
    keys = RANPAC | {"M": 500, "increment": 10}
    assert train(keys)["ridge"] == train(keys | {"ridge": None})["ridge"]


def test_ranpac_can_give_every_class_the_same_weight():
    keys = {"M": 50, "increment": 5, "imbalance_factor": 0.1, "balance_classes": True}
    results = train(RANPAC | keys)
    learner, run = learner_of(results), flad.load(results["folder"])
    samples, head = union(run.scenario().train), learner.network.head
    rows, sizes = (
        head.project(features_of(learner.network.backbone, samples)),
        samples.labels.bincount(),
    )
    fit = Ridge(results["ridge"][-1], fit_intercept=False, solver="svd")
    fit.fit(
        rows.double(), F.one_hot(samples.labels), sizes[:5].double().mean() / sizes[samples.labels]
    )
    torch.testing.assert_close(
        F.normalize(head.weight), F.normalize(torch.tensor(fit.coef_)).float(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("learner", ["simplecil", "aper_adapter"])
def test_precision_covers_a_frozen_backbones_passes(learner):
    saved_vit()
    kinds = []
    for keys in ({}, {"precision": "bf16"}, {"precision": "bf16", "bf16_inference": False}):
        network = learner_of(train(on_file(learner, **keys))).network
        frozen = next(m for m in network.modules() if isinstance(m, flad.convs.FrozenBackbone))
        layer = frozen.inner.model.blocks[0].mlp.fc1
        with layer.register_forward_hook(lambda _, __, output: kinds.append(output.dtype)):
            assert network(torch.zeros(1, 1, 8, 8)).features.dtype == torch.float32
    assert kinds[:: len(kinds) // 3] == [torch.float32, torch.bfloat16, torch.float32]


def test_a_saved_pass_holds_a_transformers_features_and_not_all_its_tokens(monkeypatch):
    saved_vit()
    monkeypatch.setattr(resumable_inference, "time", Mock(monotonic=count(step=20).__next__))
    monkeypatch.setattr(resumable_inference, "save_file", save := Mock())
    train(on_file("simplecil"))
    saved = [t for call in save.call_args_list for pair in call.args[2]["outputs"] for t in pair]
    assert saved and all(t.untyped_storage().nbytes() == t.nbytes for t in saved)


def test_a_finished_task_leaves_only_the_passes_over_its_test_images(monkeypatch):
    saved_vit()
    monkeypatch.setattr(resumable_inference, "time", Mock(monotonic=count(step=20).__next__))
    monkeypatch.setattr(Checkpoints, "drop_recent", Mock())
    folder = train(on_file("simplecil"))["folder"]
    saved = [load_file(p, "pass")["outputs"] for p in Path(folder).glob("*/passes/**/*.pt")]
    images = [sum(len(features) for _, features in outputs) for outputs in saved]
    assert sorted(images) == sorted(map(len, flad.load(folder).scenario().test))


def test_a_long_pass_shows_progress_and_loses_nothing_at_a_stop(monkeypatch, caplog):
    keys = tiny("simplecil", **MINI, init_epoch=0, train_per_class=None, test_per_class=None)
    whole, real, taken = train(keys, "whole"), resumable_inference.batch_outputs, []

    def slowly(network, samples, size):
        for output in real(network, samples, size):
            taken.append(len(output[0]))
            signal.raise_signal(signal.SIGTERM)
            yield output

    monkeypatch.setattr(resumable_inference, "batch_outputs", slowly)
    monkeypatch.setattr(resumable_inference, "time", Mock(monotonic=count(step=20).__next__))
    for _ in range(30):
        try:
            resumed = train(keys, allow_stale=True)
            break
        except Interrupted:
            continue
    assert_same_run(whole, resumed)
    run = flad.load(resumed["folder"]).scenario()
    assert sum(taken) == sum(map(len, run.train + run.test)) and len(taken) > 6
    assert not Path(resumed["folder"], "checkpoints/passes").exists()
    monkeypatch.setattr(resumable_inference, "batch_outputs", real)
    assert "128 of 287, 00:24 left" in Path(train(keys, "calm")["folder"], "train.log").read_text()


NOISE = {"measures": ["noise"], "top_k": 1, "probes": 10, "batch_size": 16}


def test_flatness_is_measured_on_random_batches_even_of_all_images():
    keys = {"convnet_type": "mlp", "hidden_sizes": [8], "train_per_class": 32, "max_classes": 4}
    folder = train(tiny(**keys, increment=4, epoch_scale=0.05, init_lr=0.02))["folder"]
    options = NOISE | {"landscape": "none"}
    all_, most = (flad.analyze(folder, options | {"samples": n})[0] for n in (2048, 127))
    assert all_["noise"]["value"] < 2 * most["noise"]["value"]


def test_flatness_that_was_measured_in_class_order_is_stale(capsys):
    fake(tiny(track_flatness=NOISE), 50, 60)
    for seed, images in ((0, 72), (1, 512)):
        (path,) = Path("runs").glob(f"*/seed-{seed}/results.json")
        entries = [{"task": 2, "epoch": None, "images": images}]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"flatness": entries}))
    options = NOISE | {"samples": 2048, "batchnorm": "eval", "loss": "cross_entropy"}
    analysis = {"format_version": 2, "options": options, "tasks": entries}
    path.with_name("analysis.json").write_text(json.dumps(analysis))
    assert [run.state for run in find_runs(Path("runs"))] == ["stale", "finished"]
    assert "analysis.json is stale" in cli(capsys, "status")[1]


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"val_fraction": 0.5}, "val_fraction: an extension"), ({"M": 30, "ridge": 2}, "^M: an ext")],
)
def test_an_extension_refuses_keys_that_it_cannot_follow(keys, words):
    folder = train(RANPAC | {"M": 20, "max_classes": 2, "increment": 2})["folder"]
    with pytest.raises(InputError, match=words):
        flad.extend(folder, write_images("new", "xy", 5), keys)


def test_an_extension_keeps_its_runs_plugin(forget):
    extension = flad.extend(train(tiny(**MINI))["folder"], write_images("new", "xy", 5))
    forget()
    assert len(flad.predict(extension["folder"], "new", trust_plugins=True)) == 10
