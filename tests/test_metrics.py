import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, recall_score

from flad.analysis.metrics import (
    Spread,
    backward_transfer,
    balanced_accuracy,
    class_accuracy,
    classifier_note,
    forgetting,
    hits,
    percent,
)
from flad.utils.data import TaskOptions

SEEDED = settings(derandomize=True, deadline=None, database=None)


def test_class_orders_are_pycils():
    firsts = {10: [4, 2, 7, 6, 0], 100: [68, 56, 78, 8, 23], 200: [168, 136, 51, 9, 183]}
    assert {n: TaskOptions().order(["x"] * n, 1993)[:5] for n in firsts} == firsts


@SEEDED
@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 200))
def test_tasks_cover_every_class_once(first, increment, more):
    tasks = TaskOptions(init_cls=first, increment=increment).tasks(first + more)
    assert [c for task in tasks for c in range(task.known, task.total)] == list(range(first + more))
    assert tasks[0].new == first and all(task.new == increment for task in tasks[1:-1])
    assert not more or 0 < tasks[-1].new <= increment
    assert TaskOptions(task_sizes=[task.new for task in tasks]).tasks(first + more) == tasks


@SEEDED
@given(st.integers(2, 15), st.integers(0, 1000))
def test_forgetting_and_transfer_against_the_padded_table(tasks, seed):
    table = np.tril(np.random.default_rng(seed).uniform(0, 100, (tasks, tasks)))
    matrix = [row[: t + 1].tolist() for t, row in enumerate(table)]
    assert forgetting(matrix) == pytest.approx((table.max(0) - table[-1])[:-1].mean())
    assert backward_transfer(matrix) == pytest.approx((table[-1] - table.diagonal())[:-1].mean())


def test_one_task_has_no_forgetting():
    assert forgetting([[90.0]]) is None and backward_transfer([[90.0]]) is None


@SEEDED
@given(st.integers(1, 12), st.sampled_from([1, 5]))
def test_top_k_counts_better_scores(classes, k):
    scores, labels = torch.randn(50, classes), torch.randint(classes, (50,))
    assert torch.equal(
        hits(scores, labels, k), (scores > scores.gather(1, labels[:, None])).sum(1) < k
    )


def test_class_and_balanced_accuracy_are_scikit_learns():
    labels = torch.tensor([0] * 90 + [2] * 7 + [3] * 3)
    answers = torch.where(torch.rand(100) < 0.6, labels, 0)
    first, absent, *rest, last = class_accuracy(answers == labels, labels, 5)
    recalls = 100 * recall_score(labels, answers, average=None)
    assert [first, *rest] == pytest.approx(recalls, abs=0.005) and absent is last is None
    assert balanced_accuracy(answers == labels, labels) == pytest.approx(
        100 * balanced_accuracy_score(labels, answers), abs=0.005
    )


def test_classes_of_equal_size_give_the_plain_accuracy():
    labels = torch.arange(10).repeat(80)
    for correct in torch.rand(40, 800) < 0.7:
        assert balanced_accuracy(correct, labels) == percent(correct)


def test_a_note_is_given_only_where_the_classifiers_differ_much():
    assert "--classifier nearest-mean" in classifier_note({"acc": 41.0, "nme_acc": 74.0})
    assert "use the head by default" in classifier_note({"acc": 74.0, "nme_acc": 41.0})
    uneven = {"acc": 70.0, "nme_acc": 68.0, "balanced_acc": 40.0, "nme_balanced_acc": 65.0}
    assert "65.0% in class-balanced" in classifier_note(uneven)
    assert classifier_note({"acc": 70.0, "nme_acc": 74.0}) == classifier_note({"acc": 41.0}) == ""


def test_interval_is_students():
    values = [1.0, 2.5, 0.5]
    assert Spread.of(values).interval() == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
    assert Spread.of([1.0]).interval() is None
