"""timm's Vision Transformer, opened to parts that are inserted at named sites."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.errors import InputError, suggestion
from ..utils.extras import import_extra
from .backbone import Backbone, BackboneSpec, FrozenBackbone, register_backbone
from .pretrained import TimmBackbone

#: From what a site reads and what it gives, to what it is to give instead.
Insert = Callable[[Tensor, Tensor], Tensor]
#: The sites of a block that are no layer of timm's, or whose layer is not called as a whole.
_STAGES = ("", ".attn", ".attn.queries", ".attn.keys", ".attn.values", ".attn.mix", ".feed_forward")
_LAYERS = (".norm1", ".attn.qkv", ".attn.proj", ".norm2", ".mlp", ".mlp.fc1", ".mlp.fc2")


def is_vit(frozen: FrozenBackbone) -> bool:
    """Say whether it is a ViT of plain blocks, whose feature is its class token."""
    return _is_plain_vit(getattr(frozen, "outline", None) or frozen.inner)


def _is_plain_vit(backbone: Backbone) -> bool:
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
    """A frozen ViT with inserted parts. Gradients reach them, and none of its own weights."""

    def __init__(self, frozen: FrozenBackbone, inserts: Mapping[str, nn.Module] = {}) -> None:
        super().__init__()
        if not is_vit(frozen):
            raise InputError(
                "it needs a plain ViT with a class token, such as "
                "timm:vit_base_patch16_224.augreg_in21k_ft_in1k."
            )
        self.frozen, self.feature_size = frozen, frozen.feature_size
        backbone: Any = getattr(frozen, "outline", None) or frozen.inner
        self.depth, self.heads = len(backbone.model.blocks), backbone.model.blocks[0].attn.num_heads
        blocks = [f"blocks.{number}" for number in range(self.depth)]
        self._layers = {"patch_embed", "norm", *(b + layer for b in blocks for layer in _LAYERS)}
        self.sites = {"tokens", *self._layers, *(b + stage for b in blocks for stage in _STAGES)}
        self.mlp_size: int = backbone.model.blocks[0].mlp.fc1.out_features
        self.inserted = nn.ModuleDict()
        for site, module in inserts.items():
            self.insert(site, module)

    def insert(self, site: str, module: nn.Module) -> None:
        """Let the module, an `Insert`, act at this site in every pass, in place of any before."""
        self._require_sites([site])
        self.inserted[site.replace(".", "/")] = module

    @property
    def inserts(self) -> dict[str, nn.Module]:
        return {key.replace("/", "."): module for key, module in self.inserted.items()}

    @property
    def class_position(self) -> Tensor | float:
        """The position embedding of the class token, which prompts share."""
        backbone: Any = self.frozen.inner
        vit = backbone.model
        return 0.0 if vit.pos_embed is None or vit.no_embed_class else vit.pos_embed[:, :1]

    def require_blocks(self, key: str, blocks: Sequence[int]) -> None:
        if len(set(blocks)) < len(blocks) or any(block >= self.depth for block in blocks):
            raise InputError(f"{key}: must name blocks from 0 to {self.depth - 1}, each once.")

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images)[:, 0]

    def tokens(
        self, images: Tensor, inserts: Mapping[str, Insert] = {}, count: int | None = 1
    ) -> Tensor:
        """Return the first `count` final tokens, or all. `inserts` act in this pass, after its own.

        The last block computes no other token, which spares most of its work.
        """
        self._require_sites(inserts)
        return self.frozen.computed(partial(self._tokens, [self.inserts, inserts], count), images)

    def site_inputs(self, images: Tensor, sites: Iterable[str]) -> dict[str, Tensor]:
        """Return what each of these sites reads, as (images, tokens, width)."""
        found: dict[str, Tensor] = {}

        def read(site: str, inputs: Tensor, outputs: Tensor) -> Tensor:
            found[site] = inputs.to(images.dtype)
            return outputs

        self.tokens(images, {site: partial(read, site) for site in sites}, count=None)
        return found

    def _require_sites(self, sites: Iterable[str]) -> None:
        for site in (site for site in sites if site not in self.sites):
            hint = suggestion(site, self.sites) or "An example is 'blocks.0.attn.qkv'."
            raise InputError(f"This ViT of {self.depth} blocks has no site {site!r}. {hint}")

    def _tokens(
        self, tables: list[Mapping[str, Insert]], count: int | None, images: Tensor
    ) -> Tensor:
        def at(site: str, inputs: Tensor, outputs: Tensor) -> Tensor:
            for table in tables:
                outputs = table[site](inputs, outputs) if site in table else outputs
            return outputs

        def hook(site: str, _: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
            return at(site, inputs[0], outputs)

        backbone: Any = self.frozen.inner
        vit = backbone.model
        with ExitStack() as hooks:
            for site in self._layers & {site for table in tables for site in table}:
                layer = vit.get_submodule(site)
                hooks.enter_context(layer.register_forward_hook(partial(hook, site)))
            x = vit._pos_embed(vit.patch_embed(backbone.fitted(images)))
            x = vit.norm_pre(at("tokens", x, x))
            for number, block in enumerate(vit.blocks):
                wanted = count if number == self.depth - 1 else None
                x = _block(block, f"blocks.{number}", at, x, wanted)
            return vit.fc_norm(vit.norm(x))


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Return softmax(Q·Kᵀ/√d)·V in each head. All are (images, rows, width)."""
    parts = (rows.unflatten(2, (heads, -1)).transpose(1, 2) for rows in (queries, keys, values))
    return F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)


def _block(
    block: Any, name: str, at: Callable[..., Tensor], x: Tensor, count: int | None
) -> Tensor:
    """Run one block for the first `count` tokens, which attend to all."""
    attention, normed = block.attn, block.norm1(x)

    def heads(rows: Tensor) -> Tensor:
        return rows.unflatten(2, (attention.num_heads, -1))

    queries, keys, values = attention.qkv(normed).chunk(3, 2)
    queries = attention.q_norm(heads(queries[:, :count])).flatten(2)
    queries = at(f"{name}.attn.queries", normed[:, :count], queries)
    keys = at(f"{name}.attn.keys", normed, attention.k_norm(heads(keys)).flatten(2))
    values = at(f"{name}.attn.values", normed, values)
    mix = at(f"{name}.attn.mix", queries, attend(queries, keys, values, attention.num_heads))
    attended = attention.proj(attention.norm(mix))
    h = x[:, :count] + block.ls1(at(f"{name}.attn", normed[:, :count], attended))
    fed = at(f"{name}.feed_forward", h, h + block.ls2(block.mlp(block.norm2(h))))
    return at(name, x[:, :count], fed)


class _AllButLastBlock(nn.Module):
    def __init__(self, backbone: TimmBackbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.model.forward_features(self.backbone.fitted(images))


class LastBlock(Backbone):
    """From all tokens to the class token: a ViT's last block and its final norm."""

    def __init__(self, block: nn.Module, norm: nn.Module, width: int) -> None:
        super().__init__()
        self.block, self.norm, self.feature_size = block, norm, width

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(_block(self.block, "", lambda *site: site[-1], tokens, 1))[:, 0]


def split_last_block(backbone: Backbone) -> tuple[nn.Module, Backbone]:
    """Return a plain ViT's trunk and its last block, or else the backbone's own `split`."""
    if not isinstance(backbone, TimmBackbone) or not _is_plain_vit(backbone):
        return backbone.split()
    vit = backbone.model
    last = LastBlock(vit.blocks[-1], nn.Sequential(vit.norm, vit.fc_norm), backbone.feature_size)
    vit.blocks, vit.norm, vit.fc_norm = vit.blocks[:-1], nn.Identity(), nn.Identity()
    return _AllButLastBlock(backbone), last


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
