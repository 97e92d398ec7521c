"""Learning to prompt."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from ..convs.vit import TokenViT
from . import register_learner
from .parts.prompts import PoolLearner, PoolOptions, PromptPool

#: The final tokens whose mean is the feature. The class token is the first.
_POOLED = {"prompt": slice(1, None), "token": slice(1), "token+prompt": slice(None)}


class InputPrompts(PromptPool):
    """The chosen prompts join the image's tokens at the ViT's input."""

    def __init__(self, vit: TokenViT, options: "L2P.Options") -> None:
        super().__init__(vit, options, options.length)
        self.pooled = _POOLED[options.head_type]

    def prompted(self, images: Tensor, chosen: Tensor) -> Tensor:
        rows = self.prompts_of(chosen).flatten(1, 2) + self.vit.class_position

        def with_prompts(_: Tensor, tokens: Tensor) -> Tensor:
            prompts = rows.expand(tokens.shape[0], -1, -1)
            return torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], 1)

        tokens = self.vit.tokens(images, {"tokens": with_prompts}, count=1 + rows.shape[1])
        return tokens[:, self.pooled].mean(1)


@register_learner("l2p")
class L2P(PoolLearner):
    """One pool of prompts for all tasks, from which each image picks (Wang et al., CVPR 2022).

    With q the image's feature without prompts, it takes the `top_k` entries whose keys k have the
    largest cos(q, k). L = CE(z[K:], y − K) − λ·Σ cos(q, k) over those entries.
    """

    class Options(PoolOptions):
        defaults = {"batch_size": 16, "init_lr": 0.001875}

        head_type: Literal["prompt", "token", "token+prompt"] = Field(
            "prompt", description="The final tokens whose mean is the feature."
        )

    trial_keys = PoolLearner.trial_keys | {"size": 3, "top_k": 2, "length": 1, "head_type": "token"}

    def new_pool(self, vit: TokenViT) -> PromptPool:
        return InputPrompts(vit, self.options)
