"""The training images that a learner may use."""

from dataclasses import dataclass

from torch import Tensor

from ...utils.data.samples import Samples
from ...utils.errors import InputError


@dataclass(frozen=True)
class TaskData:
    """Those of one task, and of all tasks so far."""

    new: Samples
    #: Everything so far. Only an upper bound such as joint training should read it.
    seen: Samples

    def select(self, rows: Tensor) -> Samples:
        """Return the samples whose `rows` a learner kept."""
        samples = self.new.source.select(rows)
        if samples.source.has_gaps and (samples.labels < 0).any():
            raise InputError(
                "The learner asks for training images that the earlier run did not store. "
                "Return their rows from its kept_rows()."
            )
        return samples
