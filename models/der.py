"""DER."""

from typing import Any

from pydantic import Field

from . import ExpandingLearner, TaskData, register_learner
from .parts.reference_keys import as_in_pilot


@register_learner("der")
class DER(ExpandingLearner):
    """A whole new backbone for each task, beside the frozen old ones (Yan et al., CVPR 2021).

    L = CE(z, y) + CE(z_aux, y_aux), followed by weight alignment.
    """

    class Options(ExpandingLearner.Options):
        weight_align: bool = Field(True, description="Align the head's rows. PILOT does not.")

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return as_in_pilot(values, weight_align=False)

    def after_task(self, data: TaskData) -> None:
        if self.options.weight_align:
            super().after_task(data)
