"""timm's Vision Transformer, opened to prompts, prefixes and adapters."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.errors import InputError
from ..utils.extras import import_extra
from .backbone import Backbone, BackboneSpec, FrozenBackbone, register_backbone
from .pretrained import TimmBackbone

#: Rows to put before a block's keys, and before its values: each (images or 1, rows, width).
Prefix = tuple[Tensor, Tensor]


def is_vit(frozen: FrozenBackbone) -> bool:
    """Say whether it is a ViT of plain blocks, whose feature is its class token."""
    backbone = getattr(frozen, "outline", None) or frozen.inner
    if not isinstance(backbone, TimmBackbone):
        return False
    model, timm = backbone.model, import_extra("timm.models.vision_transformer", "timm")
    return (
        type(model) is timm.VisionTransformer
        and model.global_pool == "token"
        and all(type(block) is timm.Block for block in model.blocks)
        and all(type(block.attn) is timm.Attention for block in model.blocks)
        and not any(getattr(block.attn, "gate", None) for block in model.blocks)
    )


class TokenViT(Backbone):
    """A frozen ViT that takes inserted parts. Gradients reach them, and none of its own weights."""

    def __init__(self, frozen: FrozenBackbone) -> None:
        super().__init__()
        if not is_vit(frozen):
            raise InputError(
                "it needs a plain ViT with a class token, such as "
                "timm:vit_base_patch16_224.augreg_in21k_ft_in1k."
            )
        self.frozen, self.feature_size = frozen, frozen.feature_size
        backbone: Any = getattr(frozen, "outline", None) or frozen.inner
        self.depth = len(backbone.model.blocks)

    def require_blocks(self, key: str, blocks: Sequence[int]) -> None:
        if len(set(blocks)) < len(blocks) or any(block >= self.depth for block in blocks):
            raise InputError(f"{key}: must name blocks from 0 to {self.depth - 1}, each once.")

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images)[:, 0]

    def tokens(
        self,
        images: Tensor,
        prompts: Tensor | None = None,
        prefixes: Mapping[int, Prefix] | None = None,
        adapters: nn.ModuleList | None = None,
    ) -> Tensor:
        """Return the final class token and then the prompts' tokens: (images, 1 + rows, width).

        `prompts` (images or 1, rows, width) join the input at the class token's position.
        `prefixes` are listed by block. Each block's adapter reads what its MLP reads, before the
        LayerNorm, and its output is added to the MLP's.
        """
        inserted = partial(self._tokens, prompts=prompts, prefixes=prefixes, adapters=adapters)
        return self.frozen.computed(inserted, images)

    def _tokens(
        self,
        images: Tensor,
        prompts: Tensor | None,
        prefixes: Mapping[int, Prefix] | None,
        adapters: nn.ModuleList | None,
    ) -> Tensor:
        backbone: Any = self.frozen.inner
        vit, wanted = backbone.model, 1
        x = vit._pos_embed(vit.patch_embed(backbone.fitted(images)))
        if prompts is not None:
            if vit.pos_embed is not None and not vit.no_embed_class:
                prompts = prompts + vit.pos_embed[:, :1]
            x = torch.cat([x[:, :1], prompts.expand(x.shape[0], -1, -1), x[:, 1:]], 1)
            wanted += prompts.shape[1]
        x = vit.norm_pre(x)
        for number, block in enumerate(vit.blocks):
            # Nothing reads the last block's other tokens, which are most of its work.
            count = wanted if number == self.depth - 1 else None
            attended = _attend(block.attn, block.norm1(x), (prefixes or {}).get(number), count)
            h = x[:, :count] + block.ls1(attended)
            x = h + block.ls2(block.mlp(block.norm2(h)))
            if adapters is not None:
                x = x + adapters[number](h)
        return vit.fc_norm(vit.norm(x))


def _attend(attention: Any, x: Tensor, prefix: Prefix | None, count: int | None) -> Tensor:
    """Attend from the first `count` tokens to the prefix and to all tokens."""

    def heads(rows: Tensor) -> Tensor:
        return rows.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)

    queries, keys, values = map(heads, attention.qkv(x).chunk(3, 2))
    queries, keys = attention.q_norm(queries[:, :, :count]), attention.k_norm(keys)
    if prefix is not None:
        keys, values = (
            torch.cat([heads(rows).expand(x.shape[0], -1, -1, -1).to(own.dtype), own], 2)
            for rows, own in zip(prefix, (keys, values), strict=True)
        )
    mixed = F.scaled_dot_product_attention(queries, keys, values)
    return attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2)))


class Adapter(nn.Module):
    """0.1·(U·dropout(ReLU(D·h + b)) + b′), which starts at zero (Chen et al., NeurIPS 2022)."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank), nn.Linear(rank, width)
        self.dropout = nn.Dropout(0.1)
        for zero in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(zero)

    def forward(self, tokens: Tensor) -> Tensor:
        return 0.1 * self.up(self.dropout(F.relu(self.down(tokens))))


class AdaptedViT(Backbone):
    """A frozen ViT with a new adapter beside each block's MLP."""

    def __init__(self, vit: TokenViT, rank: int) -> None:
        super().__init__()
        self.vit, self.feature_size = vit, vit.feature_size
        self.adapters = nn.ModuleList(Adapter(vit.feature_size, rank) for _ in range(vit.depth))

    def forward(self, images: Tensor) -> Tensor:
        return self.vit.tokens(images, adapters=self.adapters)[:, 0]


@register_backbone("micro_vit")
def micro_vit(spec: BackboneSpec) -> Backbone:
    """An untrained ViT of five narrow blocks on four patches, to try a method in seconds."""
    with torch.random.fork_rng([]):
        model = import_extra("timm", "timm").create_model(
            "vit_tiny_patch16_224",
            pretrained_cfg_overlay={"input_size": (3, 16, 16)},
            num_classes=0,
            patch_size=8,
            embed_dim=48,
            depth=5,
            num_heads=2,
            mlp_ratio=1,
        )
    # Drawn here, since timm's own draws differ between its versions and torch's.
    for name, parameter in sorted(model.named_parameters()):
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif name in ("cls_token", "pos_embed"):
            nn.init.uniform_(parameter, -0.03, 0.03)
        elif parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter.view(len(parameter), -1))
    return TimmBackbone("micro_vit", spec, model)
