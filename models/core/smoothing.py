"""Label smoothing for any learner, without a line in the learner."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

#: A logit below this was set there to hide its class.
_MASKED = -1e4


class LabelSmoothing(TorchFunctionMode):
    """Smooths every cross-entropy against class numbers (Szegedy et al., CVPR 2016).

    Soft targets, as in distillation, stay as they are, and so does a loss's own smoothing. A class
    whose logit is masked gets no share.
    """

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share, self.applied = share, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.cross_entropy or args[1].is_floating_point():
            return func(*args, **kwargs)
        self.applied, (logits, labels) = True, args
        share = kwargs.get("label_smoothing") or self._share
        if logits.dim() != 2 or kwargs.get("weight") is not None:
            return func(*args, **kwargs | {"label_smoothing": share})
        scores, open_ = logits.log_softmax(1), logits > _MASKED
        counted, ignored = labels != kwargs["ignore_index"], kwargs["ignore_index"]
        spread = -scores.where(open_, 0).sum(1) / open_.sum(1) * counted
        plain = F.nll_loss(scores, labels, ignore_index=ignored, reduction="none")
        losses = plain.lerp(spread, share)
        if kwargs["reduction"] == "none":
            return losses
        return losses.sum() / (counted.sum() if kwargs["reduction"] == "mean" else 1)
