"""Joint training: the upper bound."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from . import Learner, Phase, Samples, StandardOptions, TaskData, register_learner


@register_learner("joint")
class Joint(Learner):
    """L = CE(z, y) on all data so far, starting from the last task's weights."""

    class Options(StandardOptions):
        grow_batch: bool = Field(False, description="The k-th task has k times `batch_size`.")

    upper_bound = True
    listed_under = "all earlier images"

    @property
    def reads_old_data(self) -> bool:
        return True

    def phases(self) -> list[Phase]:
        phase = self.usual_phase()
        size = self.options.batch_size * (self.task.index + 1 if self.options.grow_batch else 1)
        return [replace(phase, schedule=replace(phase.schedule, batch_size=size))]

    def training_samples(self, data: TaskData) -> Samples:
        return data.seen

    def expected_images(self, task_sizes: Sequence[int]) -> int:
        return sum(task_sizes)
