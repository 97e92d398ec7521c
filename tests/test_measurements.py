"""Peak memory, and accuracy on parts of the classes, in new runs and in stored ones."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny, train, with_stops
from processes import POSIX

import flad
from flad.analysis.class_groups import base_and_novel
from flad.analysis.health import dead_tasks
from flad.runner.store.runs import find_runs

MLP = {"convnet_type": "mlp", "hidden_sizes": [8]}


def correct_and_labels(results):
    run = flad.load(results["folder"])
    samples = run.samples("test")
    logits, _ = flad.infer(run.network, samples)
    return (logits.argmax(1) == samples.labels).numpy(), samples.labels.numpy()


def as_stored_earlier(results):
    """Take from a run's results what an earlier release did not store, and read it again."""
    path = Path(results["folder"], "results.json")
    later = re.compile("base_|novel_|harmonic_|.*_shot_|shots|peak_")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({key: v for key, v in stored.items() if not later.match(key)}))
    return find_runs(path.parent)[0].results


def test_base_and_novel_accuracy_pool_their_images_also_in_an_uneven_test_set():
    results = train(tiny(**MLP, test_per_class=None, max_classes=8))
    correct, labels = correct_and_labels(results)
    assert len(set(np.bincount(labels))) > 1
    base, novel = 100 * correct[labels < 2].mean(), 100 * correct[labels >= 2].mean()
    found = [results[f"{kind}_acc"] for kind in ("base", "novel", "harmonic")]
    assert found == pytest.approx([base, novel, 2 * base * novel / (base + novel)], abs=0.02)
    assert results["novel_top1"][0] is None and results["novel_top1"][1] == results["new_top1"][1]


def test_a_stored_run_gives_novel_accuracy_only_where_its_figures_settle_it():
    results = train(tiny(**MLP))
    assert as_stored_earlier(results)["harmonic_top1"] == results["harmonic_top1"]
    matrix = [[90], [80, 60], [70, 50, 20]]
    assert base_and_novel(matrix, [90, 70, 46.67], [1, 1, 1])["novel_top1"] == [None, 60, 35]
    assert base_and_novel(matrix, [90, 70, 40], [1, 1, 1])["novel_top1"] == [None, 60, None]


def test_a_long_tail_is_scored_by_how_many_images_its_classes_had():
    results = train(tiny(**MLP, train_per_class=120, imbalance_factor=0.05))
    correct, labels = correct_and_labels(results)
    # The six classes keep 120, 65, 36, 19, 10 and 6 images.
    for kind, classes in (("many", [0]), ("medium", [1, 2]), ("few", [3, 4, 5])):
        expected = 100 * correct[np.isin(labels, classes)].mean()
        assert results[f"{kind}_shot_acc"] == pytest.approx(expected, abs=0.01)
    assert results["few_shot_top1"][0] is None
    assert as_stored_earlier(results)["few_shot_top1"] == results["few_shot_top1"]
    assert "few_shot_acc" not in train(tiny(**MLP))


def test_failing_to_learn_from_a_few_shots_is_no_dead_run():
    results = train(tiny(**MLP, shots=1, init_epoch=2000, lrate=1e-9, memory_size=12))
    assert dead_tasks(results | {"shots": None}) and results["dead"] is None
    assert not dead_tasks(as_stored_earlier(results))


@pytest.mark.skipif(not POSIX, reason="torch for Windows gives no freed memory back")
def test_peak_memory_is_each_runs_own_and_outlasts_a_stop():
    @flad.register_learner("hungry")
    class Hungry(flad.Learner):
        def loss(self, batch):
            if self.task.index == 1:
                held = torch.ones(50_000_000)
                time.sleep(0.03)
                del held
            return super().loss(batch)

    keys = MLP | {"init_epoch": 80}
    hungry, stops = with_stops(tiny("hungry", **keys), 2)
    modest = train(tiny("finetune", **keys))
    assert stops and hungry["peak_memory_bytes"] - modest["peak_memory_bytes"] == pytest.approx(
        2e8, rel=0.25
    )
