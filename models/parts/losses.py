"""Loss terms that several learners share."""

from torch import Tensor
from torch.nn import functional as F

from ...utils.data import Task


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Batch mean of −Σ softmax(teacher/τ)·log softmax(student/τ) (Hinton et al., 2015).

    The student's extra classes are left out. As in PyCIL there is no factor τ².
    """
    target = (teacher / temperature).softmax(1)
    return F.cross_entropy(student[:, : teacher.shape[1]] / temperature, target)


def new_class_cross_entropy(logits: Tensor, labels: Tensor, task: Task) -> Tensor:
    """CE(z[K:], y − K): a softmax over the new classes, or over all if the task has known ones."""
    return F.cross_entropy(logits[:, task.first_taught :], labels - task.first_taught)


def row_norms(rows: Tensor) -> Tensor:
    """Euclidean norms whose derivatives at zero are zero; the stock second one is NaN there."""
    squares = rows.square().sum(1)
    positive = squares > 0
    return squares.where(positive, 1).sqrt() * positive
