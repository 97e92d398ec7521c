"""The learners on a pretrained transformer, and PILOT's files."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    AtPhases,
    assert_same_run,
    learner_of,
    tiny,
    train,
    with_stops,
)
from sklearn.linear_model import Ridge
from torch.nn import functional as F

import flad
from flad.convs.vit import TokenViT
from flad.models import features_of, infer
from flad.models.coda_prompt import CodaSchedule, orthogonal_rows
from flad.models.parts.prompts import prefix_inserts
from flad.models.parts.ridge import CANDIDATES, Rows, best_ridge
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import plan_run
from flad.utils.data.samples import Batch
from flad.utils.data.task_samples import union
from flad.utils.errors import InputError

#: The eight learners, and how PILOT's names of their backbones end.
SUFFIXES = {"simplecil": "", "slca": "", "aper_adapter": "_adapter", "ranpac": "_adapter"} | {
    name: f"_{name}" for name in ("l2p", "dualprompt", "coda_prompt", "ease")
}


def opened(learner, **changes):
    """Train, and return the results, the learner and the run's images."""
    results = train(tiny(learner, **changes))
    run = flad.load(results["folder"])
    return results, run.learner, run.scenario()


def class_means(backbone, samples):
    features = features_of(backbone, samples)
    return torch.stack([features[samples.labels == c].mean(0) for c in samples.labels.unique()])


def like_pilots(learner, **changes):
    backbone = f"vit_base_patch16_224{SUFFIXES[learner]}"
    return {"model_name": learner, "dataset": "cifar224", "backbone_type": backbone} | changes


@pytest.mark.parametrize("learner", SUFFIXES)
def test_pilots_files_get_its_weights_and_quirks_and_ours_do_not(learner):
    config = load_config(like_pilots(learner, prefix=" ", weight_decay=None))
    values = config.values()
    assert values["convnet_type"] == "timm:vit_base_patch16_224.augreg_in21k_ft_in1k"
    assert (values["timm_normalize"], values["prefix"], values.get("init_epoch", 0)) == (
        False,
        "",
        0,
    )
    assert values["preprocessing"] == ("coda_prompt" if learner == "coda_prompt" else "pilot")
    assert load_config(values).identity() == config.identity()
    ours = load_config(ROOT / f"exps/pretrained/{learner}.json").values()
    for key in {"batchwise_test", "scrambled_prefixes"} & values.keys():
        assert values[key] and not ours[key]


def test_the_file_decides_what_pilots_names_mean():
    def values(learner, **changes):
        return load_config(like_pilots(learner, **changes)).values()

    assert values("ranpac", optimizer="adam")["optimizer"]["base"] == "adamw"
    assert values("ease", optimizer="adam")["optimizer"]["base"] == "adam"
    assert values("l2p", optimizer="flad")["optimizer"]["base"] == "adam"
    assert values("slca", bcb_lrscale=0.5, optimizer="sam")["optimizer"]["backbone_lr_scale"] == 0.5
    assert values("slca", bcb_lrscale=0)["freeze_backbone"]
    assert not values("l2p", batchwise_test=False)["batchwise_test"]
    in21k = values("aper_adapter", backbone_type="pretrained_vit_b16_224_in21k_adapter")
    assert in21k["convnet_type"] == "timm:vit_base_patch16_224.augreg_in21k"
    later = [
        values("ease", later_epochs=3, init_cls=n, increment=5)["later_epochs"] for n in (5, 9)
    ]
    assert later == [0, 3]
    assert load_config({"model_name": "simplecil", "dataset": "digits"}).options.init_epoch == 200


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (like_pilots("ranpac", backbone_type="pretrained_vit_b16_224_ssf"), "ranpac takes"),
        (like_pilots("dualprompt", same_key_value=True), "implemented for false only"),
        (tiny("dualprompt", e_prompt_layer_idx=[1, 5]), "blocks from 0 to 4, each once"),
        (tiny("l2p", top_k=4), "only 3 entries"),
        (tiny("coda_prompt", prompt_param=[2, 2, 0]), "too few for 3 tasks"),
        (tiny("coda_prompt", prompt_param=[6, 3, 0]), "even number"),
    ],
)
def test_what_cannot_work_is_refused(config, words):
    with pytest.raises(InputError, match=words):
        plan_run(load_config(config), Path("data"))


@pytest.mark.parametrize("learner", [name for name in SUFFIXES if name != "simplecil"])
def test_a_run_that_is_stopped_within_its_phases_ends_as_an_unbroken_one(learner):
    config = tiny(learner, max_classes=4, batch_size=12, optimizer="sam")
    resumed, stops = with_stops(config, 3 if "tuned_epoch" in config else 2)
    assert stops
    assert_same_run(resumed, train(config, "unbroken"))


def test_aper_joins_the_prototypes_from_before_and_after_adapting():
    results, learner, data = opened("aper_adapter", init_lr=5.0)
    assert [phase["task"] for phase in results["phases"] if phase["steps"]] == [0]
    adapted = learner.tuning.backbone
    halves = [class_means(part, union(data.train)) for part in (adapted.vit.frozen, adapted)]
    assert not torch.allclose(*halves, atol=1e-3)
    torch.testing.assert_close(learner.network.head.weight, torch.cat(halves, 1))


@pytest.mark.parametrize("width", [10, 100])
def test_ranpac_chooses_the_ridge_that_a_direct_search_does(width, monkeypatch):
    rows, targets = torch.randn(50, width).double() + 1, F.one_hot(torch.arange(50) % 3).double()
    rows[:, :3] += 3 * targets
    rows *= torch.linspace(1, 3, width)

    def error(ridge):
        fit = Ridge(ridge, fit_intercept=False, solver="svd").fit(rows[:40], targets[:40])
        return np.square(fit.predict(rows[40:]) - targets[40:].numpy()).mean()

    monkeypatch.setattr("flad.models.parts.ridge._BATCH", 7)
    found = best_ridge(Rows(lambda part: (rows[part], targets[part]), 50))
    assert error(found) == pytest.approx(min(map(error, CANDIDATES)))


@pytest.mark.parametrize("cosine", [False, True])
def test_ranpac_on_any_backbone_is_one_regression_on_all_images(cosine, caplog):
    results, learner, data = opened("ranpac", convnet_type="mlp", M=600, cosine=cosine)
    assert "Only a ViT takes adapters" in caplog.text
    samples, head = union(data.train), learner.network.head
    logits, features = infer(learner.network, samples)
    rows = (features @ head.projection).relu().double()
    fit = Ridge(results["ridge"][-1], fit_intercept=False, solver="svd")
    weights = torch.tensor(fit.fit(rows, F.one_hot(samples.labels)).coef_)
    expected = rows @ (F.normalize(weights) if cosine else weights).T
    torch.testing.assert_close(
        F.normalize(logits), F.normalize(expected).float(), atol=1e-3, rtol=0
    )


def test_ranpac_keeps_its_ridge_through_tasks_of_one_class():
    results = train(tiny("ranpac", tuned_epoch=0, M=20, ridge=None, task_sizes=[4, 1, 1]))
    assert results["ridge"][0] in CANDIDATES and len(set(results["ridge"])) == 1


def test_slca_aligns_on_the_classes_gaussians_and_goes_on_from_the_unaligned_heads():
    starts = {}

    def note(view, phase):
        starts[view.learner.task.index, phase.name] = view.learner.network.head[0].weight.clone()

    results = train(tiny("slca", convnet_type="mlp", hidden_sizes=[6]), observers=[AtPhases(note)])
    assert [phase["steps"] for phase in results["phases"] if phase["name"] == "alignment"] == [4, 6]
    assert all(torch.equal(starts[1, "main"], starts[2, name]) for name in ("main", "alignment"))
    assert not torch.equal(starts[2, "main"], learner_of(results, 1).network.head[0].weight)
    run = flad.load(results["folder"])
    learner, first = run.learner, run.scenario().train[0]
    features = features_of(run.after(0).learner.network.backbone, first[first.labels == 0])
    draws = [learner.draw(None) for _ in range(40)]
    drawn = torch.cat([vectors[labels == 0] for vectors, labels in draws])
    spread = features.T.cov() + 1e-4 * torch.eye(6)
    assert (drawn.T.cov() - spread).norm() < 0.05 * spread.norm()
    assert (
        drawn.mean(0) - (0.9 + 0.1 / 3) * features.mean(0)
    ).norm() < 0.04 * spread.trace().sqrt()
    vectors, labels = draws[0]
    logits = learner.network.head(vectors)
    lengths = logits.view(-1, 3, 2).norm(dim=2).mean(1, keepdim=True)
    loss = learner.alignment_loss(Batch(vectors, labels))
    torch.testing.assert_close(loss, F.cross_entropy(logits / lengths / 0.1, labels))


def test_ease_trains_later_tasks_by_their_own_keys():
    config = load_config(tiny("ease", epoch_scale=1, later_epochs=3, later_lr=0.5))
    schedules = [phase.schedule for phase in plan_run(config, Path()) if not phase.fit]
    assert [(s.epochs, s.lr) for s in schedules] == [(20, 0.025), (3, 0.5), (3, 0.5)]


def test_ease_can_measure_old_classes_on_their_images_or_keep_their_own_subspace_alone():
    _, learner, data = opened("ease", init_lr=5.0, use_old_data=True)
    p = torch.stack([class_means(part, union(data.train)) for part in learner.feature_parts()], 1)
    torch.testing.assert_close(learner.network.head.prototypes, p)
    found = opened("ease", init_lr=5.0, use_diagonal=True)[1].network.head.prototypes
    own = F.one_hot(torch.arange(6) // 2)[:, :, None]
    torch.testing.assert_close(found, p * own)


@pytest.mark.parametrize("reweight", [True, False])
def test_ease_can_add_the_plain_vit_and_take_one_cosine(reweight):
    keys = {"use_init_ptm": True, "use_reweight": reweight} | ({"beta": 0.3} if reweight else {})
    _, learner, data = opened("ease", init_lr=5.0, max_classes=4, **keys)
    p, (logits, features) = learner.network.head.prototypes, infer(learner.network, data.test[0])
    torch.testing.assert_close(p[:, 0], class_means(learner.vit, union(data.train)))
    weights = torch.tensor([[0.3, 1, 0.1]] * 2 + [[0.3, 0.1, 1]] * 2)
    apart = (F.cosine_similarity(features.view(-1, 1, 3, 48), p, dim=3) * weights).sum(2)
    together = F.cosine_similarity(features[:, None], p.flatten(1), dim=2)
    torch.testing.assert_close(logits / 20, apart if reweight else together)


@pytest.mark.parametrize("anew", [True, False])
def test_ease_mixes_missing_prototypes_and_weights_the_subspaces(anew):
    _, learner, data = opened("ease", init_lr=5.0, recalc_sim=anew)
    parts = learner.feature_parts()
    p = torch.stack([class_means(part, union(data.train)) for part in parts], 1)
    for c, j in [(0, 1), (1, 1), (0, 2), (1, 2), (2, 2), (3, 2)]:
        others = slice(2 * j, 6 if anew else 2 * j + 2)
        shares = F.cosine_similarity(p[c, c // 2][None], p[others, c // 2]).softmax(0)
        p[c, j] = shares @ p[others, j]
    torch.testing.assert_close(learner.network.head.prototypes, p)
    logits, features = infer(learner.network, data.test[0])
    similar = F.cosine_similarity(features.view(-1, 1, 3, 48), p, dim=3)
    weights = torch.tensor([[1 if j == c // 2 else 0.05 for j in range(3)] for c in range(6)])
    torch.testing.assert_close(logits / 20, (similar * weights).sum(2))


def test_l2p_follows_the_whole_batchs_vote_in_shares_too_and_queries_once():
    keys = {"max_classes": 2, "size": 12, "optimizer": {"name": "cflat", "base": "sgd"}}
    whole = train(tiny("l2p", **keys))
    queries = []

    def count(module, inputs, _):
        if isinstance(module, TokenViT):
            queries.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_hook(count):
        shared = train(tiny("l2p", accumulate=4, **keys))
    # Two epochs of two steps and the test, before a prediction's operations are counted.
    assert queries[-7:-2] == [20, 4, 20, 4, 20]
    torch.testing.assert_close(*(learner_of(run).state_dict() for run in (whole, shared)))
    pool = learner_of(whole).pool
    pool.keys.data = torch.eye(12, 48)
    picks = torch.eye(48)[[7, 7, 3, 5]] + 0.5 * torch.eye(48)[[9, 2, 5, 3]]
    assert pool.vote(picks).tolist() == [[3, 5]]
    assert pool.similarity(picks, pool.vote(picks)).item() == pytest.approx(3 / 4)


def test_dualprompt_trains_one_expert_a_task_and_scrambles_as_pilot_does():
    starts = []
    observer = AtPhases(lambda view, _: starts.append(view.learner.pool.prompts.clone()))
    results = train(tiny("dualprompt", scrambled_prefixes=True), observers=[observer])
    first, second = (learner_of(results, task).pool for task in (0, 1))
    assert torch.equal(starts[1][1], first.prompts[0])
    assert (first.keys != second.keys).any(1).nonzero().tolist() == [[1]]
    images, chosen = torch.randn(5, 1, 8, 8), torch.tensor([[1]])
    found, rows = second.prompted_together(images, chosen), second.prompts[1].view(3, 2, 5, 48)
    original = rows.clone()
    for image, pair in enumerate([[0, 0], [0, 0], [0, 1], [1, 1], [1, 1]]):
        rows.copy_(original[:, pair])
        torch.testing.assert_close(found[image], second.prompted(images, chosen)[image])


def test_coda_prompt_mixes_all_components_and_trains_the_tasks_own():
    results, learner, _ = opened("coda_prompt")
    assert [phase["steps"] for phase in results["phases"]] == [2, 2, 2]  # No short last batch.
    components, images = learner.components, torch.randn(4, 1, 8, 8)
    earlier = learner_of(results, 0).components.tasks[0]
    torch.testing.assert_close(list(components.tasks[0]), list(earlier), rtol=0, atol=0)
    queries, prefixes, penalty = components.vit(images), {}, 0
    for block, (k, a, p) in enumerate(zip(*components.stacked(), strict=True)):
        mixed = F.cosine_similarity(queries[:, None] * a, k, dim=2) @ p
        prefixes[block] = mixed.view(4, 2, 48).chunk(2, 1)
        penalty += sum((x @ x.T - torch.eye(6)).square().mean() for x in (k, a, p))
    expected = components.vit.tokens(images, prefix_inserts(prefixes))[:, 0]
    torch.testing.assert_close((components(images), components.overlap()), (expected, penalty))
    old = 3 * torch.eye(2, 9)[None]
    rows = torch.cat([old / 3, orthogonal_rows(old, 4)], 1)[0]
    torch.testing.assert_close(rows @ rows.T, torch.eye(6))
    factors = [CodaSchedule(20, 1, 0, 1, "cosine").factor(epoch) for epoch in (0, 1, 2, 19)]
    assert factors == pytest.approx([1, 1, 0.996652, 0.0974], abs=1e-6)
    assert CodaSchedule(1, 1, 0, 1, "cosine").factor(0) == 1


def test_pilots_test_batches_give_a_figure_of_their_own():
    keys = {"size": 12, "head_type": "prompt", "batch_size": 5, "max_classes": 4}
    by_image = train(tiny("l2p", **keys))
    results, learner, data = opened("l2p", batchwise_test=True, **keys)
    assert results["top1"] == by_image["top1"] and "batchwise_top1" not in by_image
    assert flad.evaluate(results["folder"])["reproduced"]

    samples, pool = union(data.test), learner.pool
    images = next(samples.batches()).images
    alone = torch.cat([learner.network(image[None]).logits for image in images[:6]])
    torch.testing.assert_close(learner.network(images).logits[:6], alone)
    rows, logits = (
        (samples.labels == 1).nonzero()[:5, 0],
        learner.other_logits(samples)["batchwise"],
    )
    voted = pool.prompted(images[rows], pool.vote(pool.query(images[rows])))
    torch.testing.assert_close(logits[rows], learner.network.head(voted))
    assert not torch.allclose(logits, learner.network(images).logits)
    hits = logits.argmax(1) == samples.labels
    assert results["batchwise_acc"] == pytest.approx(100 * hits.double().mean().item(), abs=0.01)
