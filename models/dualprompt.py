"""General and expert prompts."""

from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from ..convs.vit import TokenViT
from . import register_learner
from .parts.prompts import PoolLearner, PoolOptions, Prefix, PromptPool, prefix_inserts
from .parts.reference_keys import as_in_pilot, without_keys


class Prefixes(PromptPool):
    """Key and value prefixes: general ones in some blocks, and the chosen entries' in others."""

    def __init__(self, vit: TokenViT, options: "DualPrompt.Options") -> None:
        general, expert = options.g_prompt_layer_idx, options.e_prompt_layer_idx
        vit.require_blocks("g_prompt_layer_idx and e_prompt_layer_idx", general + expert)
        super().__init__(vit, options, 2 * len(expert) * options.length)
        self.general_blocks, self.expert_blocks = general, expert
        self.scrambled = options.scrambled_prefixes
        shape = 2 * len(general), options.g_prompt_length, vit.feature_size
        self.general = options.new_parameter(*shape)

    def prompted(self, images: Tensor, chosen: Tensor) -> Tensor:
        return self._features(images, self._experts(chosen))

    def prompted_together(self, images: Tensor, chosen: Tensor) -> Tensor:
        """PILOT lists the images' key prefixes, then their value prefixes, and deals out pairs."""
        if not self.scrambled:
            return self.prompted(images, chosen)
        listed = (torch.cat(pair) for pair in self._experts(chosen.expand(len(images), -1)))
        return self._features(images, [(rows[0::2], rows[1::2]) for rows in listed])

    def _experts(self, chosen: Tensor) -> list[Prefix]:
        rows = self.prompts_of(chosen).chunk(2 * len(self.expert_blocks), 2)
        joined = [part.flatten(1, 2) for part in rows]
        return list(zip(joined[0::2], joined[1::2], strict=True))

    def _features(self, images: Tensor, experts: list[Prefix]) -> Tensor:
        general = zip(self.general[0::2, None], self.general[1::2, None], strict=True)
        blocks = self.general_blocks + self.expert_blocks
        prefixes = dict(zip(blocks, [*general, *experts], strict=True))
        return self.vit.tokens(images, prefix_inserts(prefixes))[:, 0]


@register_learner("dualprompt")
class DualPrompt(PoolLearner):
    """Prefixes that all tasks share, and an expert's for each task (Wang et al., ECCV 2022).

    Task t trains the general prefixes and expert t: L = CE(z[K:], y − K) − λ·cos(q, k_t), with q
    the feature without prefixes. A test image takes the expert whose key k is nearest its q.
    """

    class Options(PoolOptions):
        defaults = {"batch_size": 24, "top_k": 1}
        defaults |= {"use_prompt_mask": True, "shared_prompt_pool": True}

        g_prompt_length: PositiveInt = Field(5, description="Rows of a general prefix.")
        g_prompt_layer_idx: list[NonNegativeInt] = Field(
            [0, 1], min_length=1, description="The blocks with general prefixes."
        )
        e_prompt_layer_idx: list[NonNegativeInt] = Field(
            [2, 3, 4], min_length=1, description="The blocks with an expert's prefixes."
        )
        scrambled_prefixes: bool = Field(
            False, description="As in PILOT, half a batch gets key prefixes only, and half values."
        )

        def batch_dependent(self) -> list[str]:
            return super().batch_dependent() + (
                ["scrambled_prefixes"] if self.scrambled_prefixes else []
            )

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        switches = ("g_prompt", "e_prompt", "prefix_tune_for_g_prompt", "prefix_tune_for_e_prompt")
        fixed: dict[str, Any] = {f"use_{switch}": True for switch in switches}
        fixed |= {"same_key_value": False, "head_type": "token"}
        values = without_keys(super().translate_keys(values), fixed=fixed)
        return as_in_pilot(values, scrambled_prefixes=True)

    def new_pool(self, vit: TokenViT) -> PromptPool:
        return Prefixes(vit, self.options)
