"""Label smoothing for any learner, without a line in the learner."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class LabelSmoothing(TorchFunctionMode):
    """Smooths every cross-entropy against class numbers (Szegedy et al., CVPR 2016).

    Soft targets, as in distillation, stay as they are, and so does a loss's own smoothing.
    """

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share, self.applied = share, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy and not args[1].is_floating_point():
            self.applied = True
            kwargs = kwargs | {"label_smoothing": kwargs.get("label_smoothing") or self._share}
        return func(*args, **kwargs)
