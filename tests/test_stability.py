from pathlib import Path

import pytest
from helpers import cli, learner_of, tiny, train

from flad.analysis.stability import Point, read_curves, switches, worst_case


def curve(tested, *tasks, first_task=0):
    """One point before each step; a task's last value is its final one."""
    points, step = [], first_task * 4
    for task, values in enumerate(tasks, first_task):
        points += [
            Point(step + i, task, tested, v, i == len(values) - 1) for i, v in enumerate(values)
        ]
        step += len(values) - 1
    return points


def test_metrics_on_a_worked_example():
    first = curve(0, [10, 50, 80, 90, 90], [90, 70, 95, 70, 92], [92, 60, 80, 91, 91])
    one, two = switches(first)
    assert one == {
        "task": 1,
        "step": 4,
        "before": 90,
        "max_drop": 20,
        "recovery_steps": 4,  # after the last of the two minima
        "recovery_from_minimum": 1,
        "area": 40,
        "max_drop_until_end": 30,
    }
    assert (two["max_drop"], two["recovery_steps"], two["recovery_from_minimum"]) == (
        32,
        None,
        None,
    )
    second = curve(1, [0, 9, 9, 9, 88], [88, 50, 70, 80, 85], first_task=1)
    third = curve(2, [0, 9, 9, 9, 94], first_task=2)
    points = sorted(first + second + third, key=lambda p: (p.task, p.step, p.tested))
    assert worst_case(points) == pytest.approx((55, 94 / 3 + 2 / 3 * 55), abs=1e-4)
    assert worst_case(first) == (None, None)


def test_area_weighs_sparse_points_by_their_spacing():
    points = [
        Point(9, 0, 0, 80, True),
        Point(9, 1, 0, 70, False),
        Point(10, 1, 0, 75, False),
        Point(20, 1, 0, 60, True),
    ]
    assert switches(points)[0]["area"] == 10 * 1 + 5 * 10


def rotated(learner, **changes):
    settings = {
        "model_name": learner,
        "dataset": "rotated_digits",
        "convnet_type": "mlp",
        "steps": 40,
    }
    return settings | {"hidden_sizes": [64], "batch_size": 32, "epoch_scale": 1} | changes


def test_joint_training_shows_a_gap_and_fine_tuning_forgets(capsys):
    joint = train(rotated("joint", grow_batch=True, step_eval={"samples": None}))
    points = read_curves(Path(joint["folder"], "curves.csv"))
    assert [p.step for p in points if p.tested == 0 and not p.final] == list(range(120))
    assert [p.accuracy for p in points if p.final and p.task == 2] == joint["accuracy_matrix"][2]
    gap = joint["stability"][0]
    assert gap["before"] == joint["top1"][0] and gap["max_drop"] > 3
    assert joint["min_acc"] < min(joint["accuracy_matrix"][2][:2]) + 5
    assert train(rotated("finetune"))["accuracy_matrix"][2][0] < joint["accuracy_matrix"][2][0] - 20
    cli(capsys, "report", "runs")
    report = Path("runs/report.md").read_text()
    assert (
        f"{gap['max_drop']:.2f}" in report
        and "Published" not in report.split("stability gap")[1].splitlines()[2]
    )


def test_replay_keeps_exemplars_of_every_domain():
    results = train(rotated("replay", memory_size=300))
    learner = learner_of(results)
    assert [len(rows) for rows in learner.exemplars] == [10] * 30 and len(learner.class_means) == 10
    assert (
        results["accuracy_matrix"][2][0] > train(rotated("finetune"))["accuracy_matrix"][2][0] + 10
    )


def test_dense_then_sparse_evaluation_in_a_class_incremental_run():
    options = {"dense_steps": 3, "every": 5, "tasks": "first"}
    results = train(tiny("wa", steps=1000, max_classes=4, step_eval=options))
    points = read_curves(Path(results["folder"], "curves.csv"))
    assert [p.step for p in points if p.task == 1] == [12, 13, 14, 17, 22, 24]
    assert points[-1].accuracy == results["accuracy_matrix"][1][0]  # after weight alignment
    assert results["min_acc"] is None and Path(results["folder"], "stability.png").exists()
