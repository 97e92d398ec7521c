"""The learners that store no image: their keys, PyCIL's numbers, and what makes each itself."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from fixed_draws import FixedRun, images
from helpers import MINI, ROOT, AtPhases, tiny
from sklearn.svm import LinearSVC
from torch.nn import functional as F

from flad.convs import create_backbone
from flad.convs.rep_resnet import AdaptedConvNorm
from flad.models import Batch, InputError, Task, TaskData, features_of
from flad.models.core.state import begin_task
from flad.models.fetril import SupportVectorHead
from flad.models.il2a import pair_labels, with_mixtures
from flad.models.parts.class_statistics import ClassStatistics
from flad.models.parts.ridge import add_rows, ridge_weights
from flad.models.pass_ import with_turns
from flad.runner.check.trials import snapshot, trial
from flad.runner.config.resolution import load_config
from flad.runner.training.observers import Observer
from flad.runner.training.plan import CPU, new_learner, plan_run
from flad.utils.data.task_samples import union
from flad.utils.errors import FladError

close = torch.testing.assert_close
DATA = Path("data")
ADAM = {"convnet_type": "resnet8", "epochs": 2, "step_size": 1}
ANALYTIC = {"convnet_type": "resnet8", "init_epochs": 2, "init_milestones": [1]}
ANALYTIC |= {"buffer_size": 600, "IL_batch_size": 16}
PLAIN_SSRE = {"convnet_type": "resnet8_rep", "strongly_augmented_tasks": []}
PLAIN_FETRIL = {"convnet_type": "resnet8", "strong_augmentation": False}
#: The keys of a `FixedRun`, and what PyCIL's code (f3509b8) computed from the same images, weights
#: and draws: the loss of its first, middle and last step, and in the end three logits of an image.
PYCIL = {
    "pass": (
        ADAM,
        [19.66047969, 429.8786337, 272.4432321],
        [-0.3559015085, -0.2886064812, 0.1797630659],
    ),
    "il2a": (
        ADAM,
        [13.94277835, 401.2878105, 229.1556512],
        [0.08298175118, 0.3467791, 0.3326814046],
    ),
    "ssre": (
        ADAM | PLAIN_SSRE,
        [11.20314943, 100.0537903, 77.33350471],
        [-0.8950253508, 0.361026438, 0.000680899153],
    ),
    "fetril": (
        PLAIN_FETRIL | {"init_epochs": 2, "epochs": 2, "svm": True},
        [1.944071306, 1.196252222, 1.780023394],
        [1.082989161, 0.3010857993, -0.03735508829],
    ),
    "acil": (
        ANALYTIC,
        [1.730558625, 0.7739376379, 0.5581029147],
        [0.4313361701, -0.1984101608, -0.04088331763],
    ),
    "ds-al": (
        ANALYTIC,
        [1.730558625, 0.7739376379, 0.5581029147],
        [0.4224115304, -0.1964672609, -0.05511697969],
    ),
    "aper_finetune": (
        {"convnet_type": "cosine_resnet14", "trained_epoch": 2, "tuned_epoch": 2},
        [1.625595954, 1.580569844, 1.080930295],
        [0.6774651698, 0.6524675015, 0.6425401887],
    ),
    "simplecil": (
        {"convnet_type": "cosine_resnet14", "init_epoch": 2},
        [1.625595954, 1.554643126, 1.580822913],
        [0.6809365701, 0.5789789293, 0.5609802376],
    ),
}
PYCIL_ACCURACIES = {
    "pass": ("nme_top1", [80.0, 68.75, 62.5]),
    "il2a": ("nme_top1", [80.0, 68.75, 67.5]),
    "ssre": ("nme_top1", [70.0, 50.0, 55.0]),
    "fetril": ("svm_top1", [100.0, 90.62, 95.0]),
}


@pytest.mark.parametrize("name", PYCIL)
def test_three_tasks_give_pycils_numbers(name):
    keys, losses, logits = PYCIL[name]
    run = FixedRun(name, **keys)
    assert [run.losses[i] for i in (0, len(run.losses) // 2, -1)] == pytest.approx(losses, 1e-8)
    scale = 10 if name in ("acil", "ds-al") else 1  # It makes their probabilities usable.
    assert (run.logits[-1][0, [0, 5, 9]] / scale).tolist() == pytest.approx(logits, 1e-7)
    if name in PYCIL_ACCURACIES:
        figure, expected = PYCIL_ACCURACIES[name]
        assert [record[figure] for record in run.records] == expected


def config(name, overrides=(), **keys):
    return load_config({"model_name": name, "dataset": "cifar100"} | keys, overrides)


STEPPED = ("steps", (45, 90))
SCHEDULES = {
    "pass": [(101, 1e-3, 2e-4, 64, *STEPPED)] * 2,
    "il2a": [(101, 1e-3, 2e-4, 64, *STEPPED)] * 2,
    "ssre": [(101, 1e-3, 5e-4, 64, *STEPPED), (101, 1e-3, 5e-4, 128, *STEPPED)],
    "fetril": [(200, 0.1, 5e-4, 128, "cosine", ()), (50, 0.05, 5e-4, 128, "cosine", ())],
    "acil": [(160, 0.1, 5e-4, 128, "steps", (120, 140))],
    "ds-al": [(160, 0.1, 5e-4, 128, "steps", (120, 140))],
    "aper_finetune": [(200, 0.01, 0.05, 128, "cosine", ()), (20, 0.005, 0.05, 128, "cosine", ())],
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_defaults_are_the_published_recipe(name):
    small = {"convnet_type": "resnet8_rep", "task_sizes": [2, 2], "max_classes": 4}
    shipped = load_config(ROOT / "exps" / f"{name}.json")
    assert shipped.options == config(name).options and not shipped.notes
    assert shipped.settings.convnet_type == shipped.learner.default_backbone
    base = "adam" if name in ("pass", "il2a", "ssre") else "sgd"
    assert shipped.optimizer.options.name == config(name).optimizer.options.name == base
    found = [phase.schedule for phase in plan_run(config(name, **small), DATA) if not phase.fit]
    assert SCHEDULES[name] == [
        (s.epochs, s.lr, s.weight_decay, s.batch_size, s.shape, s.milestones) for s in found
    ]


def analytic_keys(**more):
    def block(size, decay, epochs, drops):
        scheduler = {"type": "MultiStep", "init_lr": 0.1, "init_epochs": epochs, "warmup": 0}
        scheduler |= {"milestones": drops, "decay": 0.1}
        keys = {"buffer_size": size, "gamma": 0.1, "init_weight_decay": decay}
        return keys | {"scheduler": scheduler} | more

    blocks = {
        "cifar100": block(8192, 5e-4, 160, [120, 140]),
        "imagenet1000": block(16384, 5e-5, 90, [30, 60]),
    }
    return {"init_batch_size": 128, "IL_batch_size": 4096, "inplace_repeat": 1} | {
        "configurations": blocks
    }


REHEARSAL = {"lambda_fkd": 10, "lambda_proto": 10, "temp": 0.1, "epochs": 101, "lr": 0.001, "T": 2}
REHEARSAL |= {"batch_size": 64, "weight_decay": 2e-4, "step_size": 45, "gamma": 0.1}
THEIR_KEYS = {
    "pass": REHEARSAL | {"convnet_type": "resnet18_cbam"},
    "il2a": REHEARSAL | {"convnet_type": "resnet18_cbam", "ratio": 2.5},
    "ssre": REHEARSAL
    | {"lambda_fkd": 1, "batch_size": 128, "weight_decay": 5e-4}
    | {"mode": "parallel_adapters", "threshold": 0.8},
    "fetril": {"init_epochs": 200, "init_lr": 0.1, "init_weight_decay": 5e-4, "T": 2}
    | {"epochs": 50, "lr": 0.05, "weight_decay": 5e-4, "batch_size": 128},
    "acil": analytic_keys(),
    "ds-al": analytic_keys(gamma_comp=0.1, compensation_ratio=0.6),
    "aper_finetune": {"trained_epoch": 200, "tuned_epoch": 20, "finetune_lr": 0.005}
    | {"init_weight_decay": 0.05, "weight_decay": 0.05, "optimizer": "sgd", "fixed_memory": False},
}


@pytest.mark.parametrize("name", THEIR_KEYS)
def test_pycils_keys_load_as_the_defaults_and_survive_being_stored(name):
    loaded = config(name, memory_size=0, num_workers=8, device=["0"], **THEIR_KEYS[name])
    assert loaded.options == config(name).options
    assert load_config(json.loads(json.dumps(loaded.values()))).identity() == loaded.identity()


def test_the_data_sets_block_is_used_and_never_beats_a_key_of_the_users(caplog):
    keys = analytic_keys()
    large = config("acil", [("dataset", "imagenet1000")], **keys).options
    assert (large.buffer_size, large.init_epochs, large.init_milestones) == (16384, 90, [30, 60])
    for key, value, name in [
        ("configurations.cifar100.gamma", 2.0, "gamma"),
        ("init_batch_size", 5, "batch_size"),
        ("batch_size", 3, "batch_size"),
    ]:
        assert getattr(config("acil", [(key, value)], **keys).options, name) == value
    assert not caplog.text
    for key, name in [("gamma", "gamma"), ("scheduler.init_epochs", "init_epochs")]:
        assert getattr(config("acil", [(key, 3)], **keys).options, name) == 3
        assert f"{name} is set twice: 3 is used" in caplog.text
    config("acil", [("dataset", "cifar10")], **keys)
    assert "no block for cifar10" in caplog.text


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"configurations": []}, "configurations: must be an object"),
        ({"configurations": {"cifar100": {"gama": 1}}}, "gama: unknown key"),
        ({"configurations": {"cifar100": {"optimizer": "sam"}}}, "optimizer: unknown key"),
        ({"scheduler": {"epochs": 1}}, "scheduler.epochs: unknown key"),
        ({"base_weight": "base.pth"}, "set init_epochs to 0"),
    ],
)
def test_wrong_analytic_keys_are_named(keys, words):
    with pytest.raises(InputError, match=words):
        config("acil", **keys)


def test_a_warm_up_delays_acils_schedule():
    keys = {"init_epochs": 6, "init_warmup": 2, "init_milestones": [2]}
    schedule = config("acil", **keys).options.initial_schedule()
    assert [*map(schedule.factor, range(6))] == pytest.approx([0.001, 0.5005, 1, 1, 0.1, 0.1])
    assert [*map(schedule.scaled(0.5).factor, range(3))] == pytest.approx([0.001, 1, 0.1])


def test_adam_means_adamw_for_aper_only_in_the_references_own_file(caplog):
    for section in ({"base": "adam"}, {"name": "sam", "base": "adam"}):
        stored = config("aper_finetune", optimizer={"name": "adam"} | section).values()
        assert load_config(stored).optimizer.options.base == "adam" and not caplog.text
    assert config("aper_finetune", optimizer="adam").optimizer.options.base == "adam"
    pycils = {"prefix": "reproduce", "shuffle": True, "init_cls": 10, "increment": 10}
    pycils |= {"convnet_type": "cosine_resnet18", "device": ["0"], "optimizer": "adam"}
    with caplog.at_level("INFO", "flad"):
        chosen = config("aper_finetune", [("optimizer.lr", 0.5)], **pycils).optimizer.options
    assert (chosen.name, chosen.base, chosen.lr) == ("adamw", "adamw", 0.5)
    assert "means AdamW" in caplog.text


@pytest.mark.parametrize("full", [False, True])
def test_class_statistics_pool_as_if_all_features_had_come_together(full):
    features, labels = torch.randn(30, 4) + 5, torch.tensor([0, 1] * 14 + [1, 2])
    statistics = ClassStatistics(4, 2, full)
    statistics.add(features[:9], labels[:9])
    statistics = statistics.grown(3)
    statistics.add(features[9:], labels[9:])
    found = statistics.covariances(slice(3))
    for label in (0, 1):
        rows = features[labels == label]
        close(statistics.means[label], rows.mean(0))
        close(found[label], rows.T.cov() if full else rows.var(0))
    assert not found[2].any()


def in_second_task(name, known, new, **keys):
    """Return an untrained learner of digits that has made-up statistics of its old classes."""
    loaded = load_config(tiny(name, **{"convnet_type": "mlp", "hidden_sizes": [6]} | keys))
    learner = new_learner(loaded, loaded.dataset.input_format(DATA))
    begin_task(learner, Task(0, 0, known), CPU)
    width = learner.network.backbone.feature_size
    learner.statistics.add(3 * torch.randn(50 * known, width), torch.arange(known).repeat(50))
    begin_task(learner, Task(1, known, known + new), CPU)
    return learner


def test_pass_gives_each_turn_a_label_and_needs_square_images():
    turned = with_turns(Batch(torch.tensor([[[[1.0, 2], [3, 4]]]]), torch.tensor([5])))
    assert turned.labels.tolist() == [20, 21, 22, 23]
    assert turned.images[:, 0, 0].tolist() == [[1, 2], [2, 4], [4, 3], [3, 1]]
    with pytest.raises(InputError, match="must be square, not 3×2"):
        with_turns(Batch(torch.zeros(1, 1, 2, 3), torch.tensor([0])))


@pytest.mark.parametrize(("known", "new", "batches"), [(5, 2, 2), (2, 5, 1)])
def test_pass_scatters_old_prototypes_as_widely_as_their_features(known, new, batches):
    learner = in_second_task("pass", known, new, batch_size=500)
    drawn = learner.prototypes()
    assert len(drawn.labels) == 500 * batches
    assert drawn.labels.unique().tolist() == list(range(0, 4 * known, 4))
    noise = drawn.images - learner.statistics.means[drawn.labels // 4]
    assert float(noise.std()) == pytest.approx(3, 0.1)


def test_il2a_mixes_pairs_of_new_classes_and_numbers_them():
    task = Task(1, 50, 55)
    assert pair_labels(torch.tensor([53, 51]), torch.tensor([51, 53]), task).tolist() == [59, 59]
    labels = torch.tensor([7, 50, 51, 52, 53, 54]).repeat(10)
    mixed = with_mixtures(Batch(F.one_hot(labels).float()[..., None, None], labels), task)
    shares, sources = mixed.images[60:].flatten(1).topk(2)
    assert 0.4 <= shares.min() < shares.max() <= 0.6 and sources.min() == 50
    assert torch.equal(mixed.labels, torch.cat([labels, pair_labels(*sources.T, task)]))
    assert mixed.labels[60:].unique().tolist() == list(range(55, 65))


@torch.no_grad()
def test_il2as_loss_on_old_classes_is_the_log_of_a_mean_over_gaussian_features():
    learner = in_second_task("il2a", 3, 2, temp=1.0, ratio=0.03)
    old = torch.tensor([1])
    spread = 0.03 * learner.statistics.covariances(old)[0]
    law = torch.distributions.MultivariateNormal(learner.statistics.means[1], spread)
    logits = learner.network.classify(law.sample((200_000,)))
    losses = F.cross_entropy(logits, old.expand(200_000), reduction="none")
    assert float(learner.gaussian_loss(old)) == pytest.approx(
        float(losses.exp().mean().log()), 0.01
    )
    assert learner.gaussian_loss(old) > 1.03 * losses.mean()


def test_resnet18_rep_has_the_published_size():
    with torch.device("meta"):
        sizes = {n: p.numel() for n, p in create_backbone("resnet18_rep").named_parameters()}
    assert sum(sizes.values()) == 12_396_224
    assert sum(size for name, size in sizes.items() if "adapter" in name) == 1_224_448


@pytest.mark.parametrize("training", [True, False])
def test_an_adapter_is_a_parallel_convolution_to_second_order_and_merges_away(training):
    layer, x = AdaptedConvNorm(2, 4, 2).double().train(training), torch.randn(3, 2, 6, 6).double()
    conv, adapter, norm = layer.conv, layer.adapter, layer.norm
    weights = [conv.weight, adapter.weight, adapter.bias, norm.weight]

    def with_derivatives(y):
        slopes = torch.autograd.grad(y.pow(3).sum(), weights, create_graph=True)
        return y, slopes, torch.autograd.grad(sum(s.square().sum() for s in slopes), weights)

    y = F.conv2d(x, conv.weight, conv.bias, 2, 1) + F.conv2d(x, adapter.weight, adapter.bias, 2)
    running = norm.running_mean.clone(), norm.running_var.clone()
    y = F.batch_norm(y, *running, norm.weight, norm.bias, training).relu()
    close(with_derivatives(layer(x)), with_derivatives(y))
    layer.merge()
    assert not adapter.weight.any() and not adapter.bias.any()
    close(layer(x), y)


class AfterTasks(Observer):
    """Trains a tiny run, and keeps the learner's state after each task."""

    def __init__(self, name, **keys):
        self.states = []
        trial(load_config(tiny(name, **keys)), self)

    def task_finished(self, view, record):
        self.learner, self.train = view.learner, view.scenario.train
        self.states.append(snapshot(view.learner))

    def moved(self, prefix, first, second):
        before, after = self.states[first], self.states[second]
        names = [name for name in before if name.startswith(prefix)]
        assert names
        return {n: after[n] != before[n] for n in names if not torch.equal(before[n], after[n])}


def test_ssre_later_changes_only_centre_taps_and_their_biases():
    moved = AfterTasks("ssre", max_classes=4).moved("network.backbone", 0, 1)
    assert len(moved) == 12 and all(".conv." in name and "stem" not in name for name in moved)
    for taps in (mask.any(0).any(0) for mask in moved.values() if mask.dim() == 4):
        assert taps.nonzero().tolist() == [[1, 1]]


def test_ssre_starts_a_task_at_distance_zero_from_its_teacher():
    learner = in_second_task("ssre", 2, 2, convnet_type="resnet8_rep", hidden_sizes=[400, 400])
    (phase,) = learner.phases()
    phase.enter(learner)
    batch = Batch(torch.randn(4, 1, 8, 8), torch.tensor([2, 3, 2, 3]))
    with torch.no_grad():
        old_features, _ = phase.constants(batch)
    assert torch.equal(learner.network.backbone(batch.images), old_features)


def test_ssre_refuses_a_backbone_without_adapters():
    with pytest.raises(InputError, match="ssre with resnet8: it needs a backbone with adapters"):
        plan_run(config("ssre", convnet_type="resnet8"), DATA)


@pytest.mark.parametrize(("name", "strong"), [("ssre", 0), ("fetril", 0)])
def test_one_task_is_strongly_augmented(name, strong):
    loaded = config(name, convnet_type="resnet8_rep")
    learner = new_learner(loaded, loaded.dataset.input_format(DATA))
    for index in range(3):
        begin_task(learner, Task(index, index, index + 1), CPU)
        assert learner.phases()[0].augmentations == ("autoaugment", "cutout") * (index == strong)


def test_fetril_moves_the_most_similar_new_class_to_each_old_prototype():
    checked = []

    def check(view, phase):
        if view.learner.task.index == 1:
            first, second = view.scenario.train
            vectors, labels = phase.features(TaskData(second, first + second))
            every = first + second
            features = features_of(view.learner.network.backbone, every)
            real = [features[every.labels == label] for label in range(6)]
            means = [rows.mean(0) for rows in real]
            for c in range(6):
                n = max(range(3, 6), key=lambda n: F.cosine_similarity(means[c], means[n], 0))
                close(vectors[labels == c], real[n] - means[n] + means[c])
                checked.append(n)

    trial(load_config(tiny("fetril", **MINI, increment=3)), AtPhases(check))
    assert len(checked) == 6


@pytest.mark.parametrize("name", ["fetril", "acil", "ds-al"])
def test_a_frozen_backbone_stays_and_reads_each_training_image_once(name):
    module = "fetril" if name == "fetril" else "acil"
    with patch(f"flad.models.{module}.features_of", wraps=features_of) as read:
        run = AfterTasks(name, **MINI)
    assert [len(call.args[1]) for call in read.call_args_list] == [24] * 3
    assert not run.moved("network.backbone", 0, 2)


@pytest.mark.parametrize("classes", [[1], [0, 2], [0, 1, 2]])
def test_the_svm_head_answers_as_scikit_learn_does(classes):
    labels = torch.tensor(classes).repeat(20)
    features, head = torch.randn(len(labels), 3) + F.one_hot(labels, 3), SupportVectorHead(3, 3)
    with torch.no_grad():
        head.fit(features, labels)
    unit, expected = F.normalize(features).numpy(), labels
    if len(classes) > 1:
        expected = LinearSVC(dual="auto").fit(unit, labels).predict(unit)
    assert head(features).argmax(1).tolist() == expected.tolist()


def test_running_sums_give_the_ridge_regression_in_about_half_the_storage():
    inputs, targets, sums = torch.randn(40, 1100).double(), torch.randn(40, 3).double(), {}
    targets[:15, 2] = 0
    add_rows(sums, inputs[:15], targets[:15, :2])
    add_rows(sums, inputs[15:], targets[15:])
    dual = inputs.T @ torch.linalg.solve(inputs @ inputs.T + 2 * torch.eye(40), targets)
    close(ridge_weights(sums, 2.0), dual)
    assert sum(strip.numel() for strip in sums["gram"]) < 0.75 * 1100**2
    with pytest.raises(FladError, match="too small"):
        ridge_weights(sums, 1e-30)


def test_acil_learns_task_by_task_what_it_would_learn_at_once():
    run = AfterTasks("acil", **MINI, inplace_repeat=2, IL_batch_size=7)
    network, seen = run.learner.network, union(run.train)
    hidden = (features_of(network.backbone, seen).double() @ network.head.projection.T).relu()
    gram = hidden.T @ hidden + 0.1 / 2 * torch.eye(64)
    expected = torch.linalg.solve(gram, hidden.T @ F.one_hot(seen.labels).double())
    close(network.head.weight, expected, rtol=0, atol=1e-4)
    assert not run.states[0]["network.auxiliary.weight"].any()


def test_planning_allocates_no_square_matrix(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1 << 60))
    keys = {"convnet_type": "mlp", "hidden_sizes": [1], "buffer_size": 400_000}  # 1.3 TB
    assert len(plan_run(load_config(tiny("ds-al", **keys)), DATA)) == 4


def test_ds_als_second_stream_shrinks_the_residual_and_the_papers_form_ignores_batching():
    keys = {"convnet_type": "mlp", "hidden_sizes": [8], "buffer_size": 12, "init_epochs": 0}
    arrays = images()
    nearly = arrays["x_train"].copy()  # Exact copies would be left out.
    nearly[:, 0, 0] ^= 1
    arrays |= {"x_test": nearly, "y_test": arrays["y_train"]}

    def first_logits(name, **more):
        return FixedRun(name, arrays, **keys | more).logits[0] / 10

    single, wanted = first_logits("acil"), torch.eye(5).repeat_interleave(8, 0)
    dual = first_logits("ds-al")
    assert (wanted - dual).norm() < 0.99 * (wanted - single).norm()
    close(first_logits("ds-al", compensation_ratio=0), single)
    close(first_logits("ds-al", IL_batch_size=7, batchwise_residuals=False), dual)
    assert not first_logits("ds-al", IL_batch_size=7).allclose(dual, atol=1e-3)


def test_aper_tunes_a_copy_once_and_keeps_prototypes_of_both_backbones():
    run = AfterTasks("aper_finetune", **MINI)
    network, first = run.learner.network, run.states[0]
    kept, tuned = (branch.state_dict() for branch in network.backbone.branches)
    for name, tensor in kept.items():
        assert torch.equal(tensor, first[f"network.backbone.{name}"])
        assert not torch.equal(tensor, tuned[name])
    assert not run.moved("network.backbone", 1, 2)
    close(network.head.weight[:2], first["network.head.weight"].repeat(1, 2))
    later = union(run.train[1:])
    features = features_of(network.backbone, later)
    means = [features[later.labels == label].mean(0) for label in range(2, 6)]
    close(network.head.weight[2:], torch.stack(means))
