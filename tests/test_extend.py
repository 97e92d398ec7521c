"""extend: new classes, more images of known ones, and what a learner carries over."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    BASIC,
    assert_same_run,
    cli,
    learner_of,
    tiny,
    train,
    with_stops,
)
from PIL import Image
from torch.nn import functional as F

import flad
from flad.models import LEARNERS
from flad.runner.config import without
from flad.runner.config.plugins import load_learners
from flad.utils.data.task_samples import union

load_learners()
SMALL = {
    "dataset": "folder",
    "data_path": "own",
    "image_size": 8,
    "crop_padding": 0,
    "flip": False,
    "shuffle": False,
    "max_classes": None,
    "convnet_type": "mlp",
    "hidden_sizes": [32],
    "batch_size": 16,
    "epoch_scale": 0.04,
    "optimizer": {"lr": 0.02},
}
OPTIONS = {
    "bic": {"split_ratio": 0.34},
    "foster": {"beta1": 0.5},
    "lwf": {"lamda": 0.3},
    "memo": {"convnet_type": "resnet8"},
    "podnet": {"lambda_c_base": 0, "optimizer": {"lr": 0.15}},
    "teen": {"init_epoch": 0},  # Trained on four patterns, its features hardly show others.
    "slca": {"epochs": 200},
    "cofima": {"epochs": 200},
}
KEEPER = """
import flad, torch

@flad.register_learner("keeper")
class Keeper(flad.ExemplarLearner):
    def after_task(self, data):
        if self.task.index == 0:
            self.kept = {"tensor": data.new.rows[-3:], "list": data.new.rows[5:7].tolist()}
            self.sizes = torch.tensor([10**6, 2])

    def kept_rows(self):
        own = [self.kept["tensor"].cpu(), torch.tensor(self.kept["list"])]
        return torch.cat([super().kept_rows(), *own])

    def training_samples(self, data):
        if self.task.index == 0:
            return data.new
        kept = data.select(self.kept["tensor"]) + data.select(torch.tensor(self.kept["list"]))
        return kept + self.memory(data) + data.new
"""


def write_patterns(folder, numbers=range(15), **pattern_of):
    """Write noisy copies of a random pattern for each class."""
    for name, pattern in pattern_of.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        base = np.random.default_rng(pattern).integers(0, 2, (8, 8, 3)) * 200
        for number in numbers:
            noise = np.random.default_rng([pattern, 1 + number]).integers(0, 50, base.shape)
            Image.fromarray(np.uint8(base + noise)).save(Path(folder, name, f"{number}.png"))
    return folder


def first_run(learner="replay", **changes):
    """Train on 12 images each of a to d, and test on 3."""
    write_patterns("own", a=0, b=1, c=2, d=3)
    own = LEARNERS[learner].trial_keys if learner in LEARNERS else {}
    small = without(SMALL, "hidden_sizes") if "convnet_type" in own else SMALL
    return train(tiny(learner, **small | own | OPTIONS.get(learner, {}) | changes))


def extend(parent, folder, overrides=None, **pattern_of):
    return flad.extend(
        parent["folder"], write_patterns(folder, **pattern_of), overrides, quiet=True
    )


def scenario_of(results):
    return flad.load(results["folder"]).scenario()


def pixels(samples):
    return torch.cat([batch.images for batch in samples.batches()])


def copies(samples, among):
    return int(
        (torch.cdist(pixels(samples).flatten(1), pixels(among).flatten(1)) < 0.1).any(1).sum()
    )


@pytest.mark.parametrize("learner", sorted(LEARNERS))
@pytest.mark.usefixtures("no_count_of_operations")
def test_every_learner_takes_known_classes_alone_or_with_new_ones(learner):
    """The known classes come in patterns that they never had, which the head must learn."""
    parent = first_run(learner, increment=4)
    if learner not in ("joint", "coil"):  # These read the earlier images again.
        shutil.rmtree("own")
    known = extend(parent, "known", b=4, d=5)
    both = extend(known, "both", a=6, e=7)
    assert both["class_names"] == list("abcde") and both["classes_seen"] == [4, 4, 5]
    assert both["top1"][:2] == [*parent["top1"], known["acc"]]
    # A class of two patterns is too much for one prototype, or for a few steps of the others.
    assert min(both["new_top1"][1:]) >= (100 if learner in BASIC else 66)
    if (both["nme_top1"] and LEARNERS[learner].listed_under == "exemplars") or learner == "joint":
        assert both["old_top1"][2] > 80


@pytest.mark.parametrize("learner", ["podnet", "foster", "wa"])
def test_new_classes_are_learned_without_the_old_images(learner):
    parent = first_run(learner)
    shutil.rmtree("own")
    child = extend(parent, "new", e=4, f=5)
    assert child["class_names"] == list("abcdef") and child["top1"][:2] == parent["top1"]
    assert min(child["accuracy_matrix"][2]) > 80
    stored = 16 if learner == "foster" else 24
    assert child["phases"][len(parent["phases"])]["images"] == 24 + stored


def test_a_known_class_is_herded_anew_and_the_others_are_left_alone():
    parent = first_run("wa")
    child = extend(parent, "more", {"increment": 1}, b=4, e=5, f=6)
    assert child["classes_seen"] == [2, 4, 5, 6]
    before, now = learner_of(parent), learner_of(child, 2)
    old, new = scenario_of(parent).train, scenario_of(child).train
    assert new[2].labels.tolist() == [1] * 12 + [4] * 12
    lists = [new[0].source.select(rows) for rows in now.exemplars]
    assert [part.labels.tolist() for part in lists] == [[label] * 4 for label in range(5)]
    for label in (0, 2, 3):
        assert torch.equal(
            pixels(lists[label]), pixels(old[0].source.select(before.exemplars[label][:4]))
        )
    assert 0 < copies(lists[1], new[2]) < 4  # Both of b's patterns are kept.
    mean = F.normalize(now.network(pixels(lists[1])).features).mean(0)
    torch.testing.assert_close(now.class_means[1], mean / mean.norm())
    norms = now.network.head.weight.norm(dim=1)
    torch.testing.assert_close(norms[[1, 4]].mean(), norms[[0, 2, 3]].mean())


@pytest.mark.parametrize("stream", [False, True])
def test_a_grown_folder_never_mixes_training_and_test_images(stream, capsys):
    parent = first_run(stream=stream, num_workers=0)
    before = scenario_of(parent)
    assert "already knows" in cli(capsys, "extend", parent["folder"], "--data-path", "own")[2]
    write_patterns("own", range(15, 40), a=0, b=1)
    after = scenario_of(flad.extend(parent["folder"], "own"))
    assert "Leaving out" in capsys.readouterr().err
    tests = union(after.test)
    assert len(after.test[2]) > 5 and copies(after.test[2], union(before.test)) == 0
    assert copies(tests, union(before.train)) == copies(tests, union(after.train)) == 0


def test_more_training_images_beside_the_old_test_images(capsys):
    write_patterns("split/train", range(10), a=0, b=1), write_patterns("split/test", [50], a=0, b=1)
    parent = first_run(data_path="split")
    write_patterns("split/train", range(10, 20), a=0)
    code, out, error = cli(capsys, "extend", parent["folder"], "--data-path", "split")
    assert code == 0 and "known classes: 'a', 'b'" in out and "already tests on" in error


def test_a_name_in_another_case_is_refused_and_an_idle_key_pointed_out(capsys):
    parent = first_run(epoch_scale=0.001)
    with pytest.raises(flad.InputError, match="'a' and 'A' look like one class"):
        extend(parent, "alike", A=0)
    extend(parent, "more", {"image_size": 16}, e=4)
    assert "image_size has no effect" in capsys.readouterr().err


def test_an_extension_with_known_classes_resumes_exactly():
    parent = first_run("podnet", epoch_scale=0.012)
    unbroken = extend(parent, "more", b=4, e=5)
    resumed, stops = with_stops(
        json.loads(Path(unbroken["folder"], "config.json").read_text()) | {"prefix": "again"}, 4
    )
    assert stops > 1
    assert_same_run(unbroken, resumed)
    assert (
        flad.predict(resumed["folder"], "more/e")
        and scenario_of(resumed).layout.tasks[2].revisited == 1
    )


@pytest.mark.parametrize("stream", [False, True])
def test_rows_in_a_learners_own_attributes_keep_their_images(stream):
    Path("keeper.py").write_text(KEEPER)
    parent = first_run(
        "keeper", plugins=["keeper.py"], stream=stream, num_workers=0, epoch_scale=0.001
    )
    learner, source = learner_of(parent), scenario_of(parent).train[0].source
    rows = torch.cat([learner.kept["tensor"], torch.tensor(learner.kept["list"])])
    expected = [pixels(source.select(part)) for part in (rows, learner.exemplars[3][:3])]
    grandchild = extend(extend(parent, "new", e=4), "newer", f=5, g=6)
    learner, train_sets = learner_of(grandchild), scenario_of(grandchild).train
    data = flad.TaskData(train_sets[-1], union(train_sets))
    found = [learner.training_samples(data)[:5], data.select(learner.exemplars[3])]
    torch.testing.assert_close(list(map(pixels, found)), expected, rtol=0, atol=0)
    with pytest.raises(flad.InputError, match="did not store"):
        data.select(torch.arange(48))


def test_rows_that_a_learner_does_not_declare_are_not_stored_and_never_mistaken():
    Path("keeper.py").write_text(KEEPER.replace("def kept_rows", "def unused"))
    parent = first_run("keeper", plugins=["keeper.py"], epoch_scale=0.001, memory_size=5)
    with pytest.raises(flad.InputError, match="kept_rows"):
        extend(parent, "new", e=4)


def test_an_extension_of_a_built_in_set_can_be_extended_again():
    parent = train(tiny("der", convnet_type="mlp", hidden_sizes=[8]))
    grandchild = extend(
        extend(parent, "new", e=4, f=5), "newer", g=6, **{parent["class_names"][0]: 7}
    )
    assert grandchild["classes_seen"] == [2, 4, 6, 8, 9]
    first, last = (learner_of(run).network.backbone.branches[2] for run in (parent, grandchild))
    torch.testing.assert_close(first.state_dict(), last.state_dict(), rtol=0, atol=0)


def test_a_streamed_run_carries_its_exemplars_files():
    write_patterns("split/train", range(12), a=0, b=1), write_patterns("split/test", [50], a=0, b=1)
    parent = first_run(data_path="split", stream=True, num_workers=0)
    shutil.rmtree("split/train")
    assert extend(parent, "new", e=4, f=5)["accuracy_matrix"][1] == [100, 100]


def test_joint_training_says_that_it_needs_the_old_images():
    parent = first_run("joint", epoch_scale=0.001)
    shutil.rmtree("own")
    with pytest.raises(flad.InputError, match="must be where they were"):
        extend(parent, "new", e=4)


def test_like_extensions_of_two_siblings_get_a_folder_each():
    parent = first_run("replay")
    siblings = extend(parent, "one", e=4), extend(parent, "other", e=5)
    write_patterns("last", f=6)
    ends = [flad.extend(sibling["folder"], "last", quiet=True) for sibling in siblings]
    assert ends[0]["folder"] != ends[1]["folder"]
    assert flad.extend(siblings[1]["folder"], "last", quiet=True) == ends[1]
