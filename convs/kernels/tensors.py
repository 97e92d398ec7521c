"""Small steps that the convolution and BatchNorm kernels share."""

import torch
from torch import Tensor


def dense(tensor: Tensor) -> Tensor:
    """Lay a tensor out as the kernels read it: without gaps, and with the channels last."""
    layout = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
    return tensor.contiguous(memory_format=layout)


def finish(y: Tensor, addend: Tensor | None, relu: bool) -> Tensor:
    """Add a shortcut and apply a ReLU, each if asked for, in place."""
    if addend is not None:
        y = y.add_(addend)
    return y.relu_() if relu else y
