"""Products that TF32 must not round."""

from torch import Tensor


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right in full precision, which a GPU's float32 products may not have."""
    return (left.double() @ right.double()).to(left.dtype) if left.is_cuda else left @ right
