"""Time a frozen ViT-B/16's pass over images on a CPU, in float32 and in bf16 by turns."""

import statistics
import time

import torch

from flad.convs import BackboneSpec, FrozenBackbone, create_backbone

BATCH, ROUNDS = 32, 5


def milliseconds(backbone: FrozenBackbone, bf16: bool) -> float:
    """Return the time for one image."""
    backbone.bf16, images = bf16, torch.randn(BATCH, 3, 224, 224)
    start = time.perf_counter()
    with torch.no_grad():
        backbone(images)
    return 1000 * (time.perf_counter() - start) / BATCH


if __name__ == "__main__":
    torch.set_num_threads(1)
    spec = BackboneSpec(height=224, width=224, pretrained=False)
    vit = FrozenBackbone(create_backbone("timm:vit_base_patch16_224", spec)).eval()
    rounds = [(milliseconds(vit, False), milliseconds(vit, True)) for _ in range(ROUNDS)]
    for name, times in zip(("float32", "bf16"), zip(*rounds, strict=True), strict=True):
        print(f"An image in {name}: {statistics.median(times):.0f} ms")
