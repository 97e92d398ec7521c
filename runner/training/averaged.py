"""Weight averaging in a run: a twin of the learner, whose weights follow the trained ones."""

from ...models import ExemplarLearner, Learner, TaskData, infer
from ...models.core.exemplars import class_means


def share_memory(twin: Learner, learner: Learner, data: TaskData) -> None:
    """Give the twin the learner's exemplars, so that averaging stores no further image."""
    if isinstance(twin, ExemplarLearner) and isinstance(learner, ExemplarLearner):
        twin.exemplars = list(learner.exemplars)
        if twin.class_means is not None and (memory := twin.memory(data)):
            twin.class_means = class_means(memory, infer(twin.network, memory)[1])
