import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from flad.analysis.metrics import Spread, backward_transfer, forgetting, hits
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


def test_interval_is_students():
    values = [1.0, 2.5, 0.5]
    assert Spread.of(values).interval() == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
    assert Spread.of([1.0]).interval() is None
