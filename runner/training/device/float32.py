"""Setting how exact float32 products are, whichever of torch's two interfaces the caller used."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def float32_products(device: torch.device, tf32: bool) -> Iterator[None]:
    """Allow TF32 on a GPU or not. A CPU always computes in full float32."""
    backends: Any = torch.backends
    cudnn, matmul, mkldnn = backends.cudnn, backends.cuda.matmul, backends.mkldnn
    # A switch at "none" reads as its parent does, so parents are cleared first.
    owners = [backends, mkldnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    owners += [cudnn, cudnn.conv, cudnn.rnn, matmul] if device.type == "cuda" else []
    with ExitStack() as stack:
        for owner in owners:
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            owner.fp32_precision = "none"
        if device.type == "cuda":
            # The older switches set the newer ones too, and torch.compile still reads them.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            stack.callback(setattr, cudnn, "allow_tf32", _older_cudnn_switch())
            cudnn.allow_tf32 = matmul.allow_tf32 = tf32
        yield


def _older_cudnn_switch() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the newer switches, which were just cleared.
        return True
