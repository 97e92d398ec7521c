"""Task-aware accuracy, real domains and single passes."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import AtPhases, assert_same_run, coloured_images, learner_of, tiny, train, with_stops
from PIL import Image

import flad
from flad import InputError
from flad.analysis.metrics import forward_transfer
from flad.models import LEARNERS, infer
from flad.runner.config.plugins import load_learners
from flad.runner.config.resolution import load_config
from flad.runner.training import evaluation, phase_trainer
from flad.runner.training.observers import Observer
from flad.runner.training.plan import plan_run
from flad.runner.training.run_data import load_data
from flad.utils.data import Task
from flad.utils.data.task_samples import union

load_learners()
MLP = {"convnet_type": "mlp", "hidden_sizes": [16], "optimizer": {"lr": 0.05}}
CLASSES = ["ant", "bee", "cat"]
REFUSING = {"beefiso", "bic", "coil", "dgr", "ease", "il2a", "mos", "rmm-foster", "rmm-icarl"}
REFUSING |= {"lucir", "ssre", "teen", "wa"}


def write_domains(root="own", count=10, **domains):
    """A class has its colour in every domain, and each domain is a little brighter."""
    for number, (domain, names) in enumerate(domains.items()):
        for name in names:
            (folder := Path(root, domain, name)).mkdir(parents=True)
            for n, pixels in enumerate(coloured_images(CLASSES.index(name) + 1, count, 8, number)):
                Image.fromarray(pixels + 4 * number).save(folder / f"{n}.png")


def on_domains(learner="replay", **keys):
    own = {"dataset": "domains", "data_path": "own", "image_size": 8, "crop_padding": 0}
    whole = dict.fromkeys(["max_classes", "train_per_class", "test_per_class"])
    return tiny(learner, **own | whole | {"increment": 10} | keys)


def data_of(config):
    return load_data(load_config(config), Path("data"))


def cells(data, part):
    """Count the images of each task and class name."""
    names, found = data.layout.class_names, {}
    for task, label in zip(part.tasks.tolist(), part.labels, strict=True):
        found[task, names[label]] = found.get((task, names[label]), 0) + 1
    return found


def test_task_aware_accuracy_is_the_mean_over_tasks_of_the_answers_within_each():
    class Test(list):
        labels = property(torch.tensor)

    right_only_within, wrong = [2.0, 1, 3, 0, -1], [0.0, 1, 0, 0, 0]
    scores = torch.tensor([*[right_only_within] * 3, wrong, right_only_within, right_only_within])
    tasks, tests = [Task(0, 0, 2), Task(1, 2, 5)], [Test([0] * 4), Test([2, 3])]
    found = evaluation.task_aware(tasks, tests, {"": scores})
    assert found == {"task_aware_top1": 62.5, "task_aware_accuracy_matrix": [75.0, 50.0]}


def test_a_run_records_task_aware_accuracy_of_the_head_and_the_nearest_mean():
    results = train(tiny(**MLP, task_sizes=[3, 1, 2]))
    run = flad.load(results["folder"])
    expected = []
    for test, (first, stop) in zip(
        run.scenario("data").test, [(0, 3), (3, 4), (4, 6)], strict=True
    ):
        answers = infer(run.network, test)[0][:, first:stop].argmax(1) + first
        expected.append(100 * (answers == test.labels).double().mean().item())
    assert results["task_aware_top1"][-1] == pytest.approx(np.mean(expected), abs=0.01)
    assert results["task_aware_acc"] > results["acc"] and expected[1] == 100
    assert results["nme_task_aware_top1"][0] == results["nme_top1"][0]


def test_classes_are_matched_by_name_and_arrive_with_their_first_domain():
    write_domains(s10=["ant", "cat"], s2=["bee", "cat"], s3=CLASSES)
    data = data_of(on_domains())
    assert data.facts["domain_names"] == ["s2", "s3", "s10"]
    assert data.layout.class_names == ["bee", "cat", "ant"]
    assert [task.names for task in data.layout.tasks[::2]] == [("bee", "cat"), ("cat", "ant")]
    present = [(0, "bee"), (0, "cat"), *((1, name) for name in CLASSES), (2, "ant"), (2, "cat")]
    assert cells(data, data.train) == dict.fromkeys(present, 8)
    assert cells(data, data.test) == dict.fromkeys(present, 2)
    for pixels, label in zip(data.train.images, data.train.labels, strict=True):
        colour = (pixels.mean((0, 1)) > 128) @ [1, 2, 4]
        assert CLASSES[colour - 1] == data.layout.class_names[label]
    few = data_of(on_domains(train_per_class=3, domain_order=["s3", "S_2"]))
    assert sorted(cells(few, few.train).values()) == [3] * 5


def test_lists_and_split_folders_give_the_same_tasks_whatever_their_numbers():
    write_domains(art=CLASSES, photo=CLASSES)
    for domain, order in (("art", CLASSES), ("photo", CLASSES[::-1])):
        for part, numbers in (("train", range(7)), ("test", range(7, 10))):
            lacking = "bee" if (domain, part) == ("photo", "train") else ""
            files = [
                (name, f"{name}/{n}.png") for name in order if name != lacking for n in numbers
            ]
            lines = (f"{domain}/{file} {order.index(name)}" for name, file in files)
            Path("own", f"{domain}_{part}.txt").write_text("\r\n".join(lines), "utf-8-sig")
            for name, file in files:
                Path("split", domain, part, name).mkdir(parents=True, exist_ok=True)
                shutil.copy(Path("own", domain, file), Path("split", domain, part, file))
    listed, split = data_of(on_domains()), data_of(on_domains(data_path="split"))
    assert listed.fingerprint == split.fingerprint
    assert (1, "bee") not in cells(listed, listed.train) and cells(listed, listed.test)[
        1, "bee"
    ] == 3
    Path("own/photo_test.txt").unlink()
    with pytest.raises(InputError, match=r"has photo_train\.txt, but no photo_test"):
        data_of(on_domains())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"domain_order": ["art", "fotos"]}, "domain_order: .* no domain 'fotos'.*photos"),
        ({"domain_order": ["art"], "test_domains": ["art"]}, "'art' is named twice"),
        ({"test_domains": ["art", "photos"]}, "a folder of classes for each domain to learn"),
        ({"data_path": "own/art"}, "one folder of images per class"),
        ({"test_domains": ["photos"]}, "No domain has training images of .cat"),
        ({"increment": 2, "pooled": False}, "every task of domains has all the classes"),
        ({"class_order": ["cat"]}, "The domain art has none of the chosen classes"),
    ],
)
def test_domains_that_cannot_be_meant_are_refused(keys, message):
    write_domains(art=["ant", "bee"], photos=CLASSES)
    with pytest.raises(InputError, match=message):
        train(on_domains(**keys))


def test_domains_with_other_class_names_are_refused():
    write_domains(art=["ant"], photos=["bee", "cat"])
    with pytest.raises(InputError, match=r"photos in .* shares no class with art"):
        data_of(on_domains())
    Path("own/photos/bee").rename("own/photos/ant")
    Path("own/photos/cat").rename("own/photos/ ANT")
    with pytest.raises(InputError, match="look like one class"):
        data_of(on_domains())


def test_moving_an_image_to_another_domain_is_other_data():
    write_domains(a=["ant"], b=["ant"], c=["ant"])
    before = data_of(config := on_domains(test_domains=["c"])).fingerprint
    Path("own/a/ant/9.png").rename("own/b/ant/-.png")
    assert data_of(config).fingerprint != before


def test_forward_transfer_is_the_gain_over_the_untrained_network_before_each_domain():
    assert forward_transfer([30, 20], [12, 8]) == 15 and forward_transfer([], []) is None
    untrained = []

    def accuracy(network, test):
        return 100 * (infer(network, test)[0].argmax(1) == test.labels).double().mean().item()

    def look(view, phase):
        if not untrained:
            untrained.extend(accuracy(view.learner.network, test) for test in view.scenario.test)

    keys = {"dataset": "rotated_digits", "angles": [0.0, 20.0, 40.0], "increment": 10}
    config = tiny("finetune", **MLP | keys | {"epoch_scale": 0.05})
    results = train(config, observers=[AtPhases(look)])
    tests = flad.load(results["folder"]).scenario("data").test
    networks = [learner_of(results, task).network for task in range(3)]
    gains = [accuracy(networks[j - 1], tests[j]) - untrained[j] for j in (1, 2)]
    assert results["forward_transfer"] == pytest.approx(np.mean(gains), abs=0.01)
    everywhere = [accuracy(network, union(tests)) for network in networks]
    assert results["all_domains_top1"] == pytest.approx(everywhere, abs=0.01)
    assert min(gains) > 10 and "task_aware_top1" not in results
    assert (
        with_stops(config | {"prefix": "cut"}, 7)[0]["forward_transfer"]
        == results["forward_transfer"]
    )


def test_a_fixed_test_set_is_never_trained_on_and_gives_no_forgetting():
    write_domains(a=CLASSES, b=CLASSES, c=CLASSES)
    data = data_of(config := on_domains(**MLP, test_domains=["b"], step_eval={}))
    assert len(data.train.labels) == 60 and cells(data, data.test) == {(0, n): 10 for n in CLASSES}
    results = train(config)
    assert "final accuracy by task" in flad.report(formats="png").files[0].read_text()
    assert results["domain_names"] == ["a", "c"] and results["acc"] > 90
    assert {results[key] for key in ("forgetting", "backward_transfer", "forward_transfer")} == {
        None
    }


def test_published_domains_plan_without_their_images_and_say_where_to_put_them():
    for name, tasks, classes in (("domainnet", 6, 345), ("core50", 8, 50), ("officehome", 4, 65)):
        config = load_config({"model_name": "finetune", "dataset": name, "convnet_type": "resnet8"})
        assert len(plan_run(config, Path("data"))) == tasks
        assert config.dataset.shape(Path("data")).classes == classes
        with pytest.raises(InputError, match=f"Unpack its domains into data.{name}"):
            load_data(config, Path("data"))
    for number, domain in enumerate(["Art", "Clipart", "Product", "Real_World"]):
        for label in range(65):
            (folder := Path("data/officehome", domain, f"class {label}")).mkdir(parents=True)
            for n, pixels in enumerate(coloured_images(label, 3, 8, number)):
                Image.fromarray(pixels).save(folder / f"{n}.png")
    data = data_of({"model_name": "finetune", "dataset": "officehome", "image_size": 8})
    assert data.facts["domain_names"] == ["Product", "Clipart", "Real_World", "Art"]
    assert (len(data.train.labels), len(data.test.labels)) == (520, 260)


@pytest.mark.parametrize("learner", sorted(LEARNERS))
@pytest.mark.usefixtures("no_count_of_operations")
def test_every_learner_learns_domains_that_lack_classes_or_says_why_not(learner):
    write_domains(a=["bee", "cat"], b=CLASSES, c=["ant", "cat"])
    config = on_domains(learner)
    if learner in REFUSING:
        with pytest.raises(InputError, match="needs new classes in every task, because"):
            train(config)
        return
    results = train(config)
    assert results["classes_seen"] == [2, 3, 3] and results["forward_transfer"] is None
    assert flad.evaluate(results["folder"])["reproduced"]
    if exemplars := getattr(learner_of(results), "exemplars", None):
        source = flad.load(results["folder"]).scenario("data").train[0].source
        assert [source.labels[rows].unique().item() for rows in exemplars] == [0, 1, 0, 1, 2, 1, 2]


def test_ewc_keeps_an_earlier_domain_by_the_mean_of_the_domains_fishers():
    keys = MLP | {
        "dataset": "rotated_digits",
        "increment": 10,
        "epoch_scale": 0.1,
        "fishermax": 1.0,
    }
    free, held = (train(tiny("ewc", **keys, lamda=weight)) for weight in (0.0, 1000.0))
    assert held["accuracy_matrix"][1][0] > free["accuracy_matrix"][1][0] + 10
    assert [learner_of(held, task).task.old_share for task in range(3)] == [0, 1 / 2, 2 / 3]


def test_a_single_pass_shows_each_image_once_while_all_schedules_move_by_step(monkeypatch):
    steps, call = [], phase_trainer.Step.__call__

    def watched(step, raw):
        optimizer = step.optimizer
        state = optimizer.param_groups[0]["lr"], float(optimizer._rho_scale), optimizer.sharp
        steps.append((*state, raw.pixels))
        return call(step, raw)

    monkeypatch.setattr(phase_trainer.Step, "__call__", watched)
    rule = {
        "name": "sam",
        "transition": 0.2,
        "lr_schedule": "cosine",
        "rho_schedule": "fourth_root",
    }
    keys = {"optimizer": rule, "max_classes": 2, "train_per_class": 29, "batch_size": 3}
    results = train(tiny("finetune", **MLP | keys, single_pass=True))
    rates, radii, sharp, pixels = zip(*steps, strict=True)
    assert rates == pytest.approx([0.05 * (1 + math.cos(math.pi * n / 20)) for n in range(20)])
    assert radii == pytest.approx([(1 + 200 * n / 20) ** -0.25 for n in range(20)])
    assert sharp == (True,) * 4 + (False,) * 16
    assert len(torch.cat(pixels)) == len(torch.cat(pixels).unique(dim=0)) == 58
    assert (results["phases"][0]["epochs"], results["phases"][0]["rule_steps"]) == (1, 4)


def test_the_anytime_area_is_the_mean_of_the_tests_after_each_hundred_images(monkeypatch):
    answers, places = iter([100.0, 60.0, 50.0, 70.0]), []

    class Place(Observer):
        def task_started(self, view):
            places.append(view.progress)

    def accuracy(network, tests):
        places.append((places[0].run_steps, len(tests)))
        return next(answers)

    monkeypatch.setattr("flad.runner.training.observers.anytime.accuracy", accuracy)
    keys = {"train_per_class": 75, "batch_size": 25, "single_pass": True, "anytime_every": 100}
    results = train(tiny("er", **MLP | keys), observers=[Place()])
    assert [place for place in places if type(place) is tuple] == [
        (4, 20),
        (8, 40),
        (12, 40),
        (16, 60),
    ]
    assert results["anytime_auc"] == 70 and results["anytime_accuracy"][-1]["images"] == 400


def test_a_single_pass_resumes_exactly_and_its_tests_change_nothing():
    config = tiny("icarl", **MLP, single_pass=True, batch_size=6)
    whole, (resumed, stops) = train(config, "whole"), with_stops(config, 3)
    assert stops and whole["anytime_accuracy"] == resumed["anytime_accuracy"]
    assert len(whole["anytime_accuracy"]) == 72 // 2
    assert_same_run(whole, resumed)
    assert_same_run(whole, train(config | {"anytime_every": 1000}))


@pytest.mark.parametrize("learner", sorted(LEARNERS))
def test_every_learner_plans_one_pass_for_each_phase_on_images(learner):
    plan = plan_run(load_config(tiny(learner, single_pass=True, memory_size=60)), Path("data"))
    for phase in (phase for phase in plan if not phase.fit and not phase.redraws):
        assert phase.steps == math.ceil(phase.images / phase.schedule.batch_size)


@pytest.mark.parametrize("keys", [{"steps": 3}, {"sampler": "balanced"}, {"optimizer": "entropy"}])
def test_keys_that_would_repeat_images_are_refused_in_a_single_pass(keys):
    with pytest.raises(InputError, match="single_pass: each image comes once, but"):
        load_config(tiny(single_pass=True, **keys))
