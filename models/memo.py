"""MEMO."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field
from torch import nn

from ..convs import Backbone
from ..convs.vit import LastBlock, split_last_block
from . import (
    Epochs,
    Schedule,
    Weight,
    register_learner,
)
from .der import DER
from .parts.reference_keys import as_in_pilot, without_keys


@register_learner("memo")
class MEMO(DER):
    """One shared trunk, and a copy of the last stage for each task (Zhou et al., ICLR 2023).

    L = CE(z, y) + α·CE(z_aux, y_aux), followed by weight alignment.
    """

    class Options(DER.Options):
        train_base: bool = Field(True, description="Keep training the trunk after the first task.")
        train_adaptive: bool = Field(False, description="Keep training the old branches.")
        alpha_aux: Weight = Field(1.0, description="Weight α of the auxiliary loss.")
        scheduler: Literal["steplr", "cosine"] = Field("steplr", description="All tasks' schedule.")
        t_max: Epochs | None = Field(None, description="Later cosines' length; null is `epochs`.")
        random_branch: bool = Field(
            False, description="Draw a ViT's first branch anew, as PILOT does."
        )

        def switched_off(self) -> dict[str, str]:
            stepped = ("milestones", "lrate_decay", "init_milestones", "init_lr_decay")
            idle = ("t_max",) if self.scheduler == "steplr" else stepped
            return dict.fromkeys(idle, f"scheduler is {self.scheduler}")

        def initial_schedule(self) -> Schedule:
            return self._shaped(super().initial_schedule(), None)

        def main_schedule(self) -> Schedule:
            return self._shaped(super().main_schedule(), self.t_max)

        def _shaped(self, schedule: Schedule, length: int | None) -> Schedule:
            if self.scheduler == "steplr":
                return schedule
            return replace(schedule, shape="cosine", milestones=(), cosine_epochs=length)

    default_backbone = "memo_resnet32"

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return as_in_pilot(without_keys(super().translate_keys(values), "skip"), random_branch=True)

    def divide(self, backbone: Backbone) -> tuple[nn.Module, Backbone]:
        trunk, branch = split_last_block(backbone)
        if self.options.random_branch and isinstance(branch, LastBlock):
            for layer in branch.block.modules():
                if isinstance(layer, nn.Linear | nn.LayerNorm):
                    layer.reset_parameters()
        return trunk, branch

    def policy(self) -> tuple[bool, bool, float]:
        return self.options.train_base, self.options.train_adaptive, self.options.alpha_aux
