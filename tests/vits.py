"""A small ViT under a name of timm's, and files of its weights."""

import json
import re
from pathlib import Path

import timm
import torch
from helpers import tiny
from safetensors.torch import save_file

from flad.convs import BackboneSpec, create_backbone
from flad.convs.weights import Weights

SHAPE = {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "mlp_ratio": 1}


@timm.models.register_model
def vit_for_tests(pretrained=False, **options):
    """A model of timm's that is quick, and has no published weights."""
    overlay = {"input_size": (3, 16, 16)} | (options.pop("pretrained_cfg_overlay", None) or {})
    options = SHAPE | options | {"pretrained_cfg_overlay": overlay, "pretrained_cfg": None}
    if pretrained and not {"state_dict", "file"} & overlay.keys():
        raise OSError("no network")
    return timm.models.vit_tiny_patch16_224(pretrained, **options)


def saved_vit(path="vit.pt"):
    model = timm.create_model("vit_for_tests", num_classes=7).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    torch.save(model.state_dict(), path)
    return model


def on_file(learner="l2p", **changes):
    keys = {"convnet_type": "timm:vit_for_tests", "pretrained": "vit.pt", "max_classes": 4}
    return tiny(learner, **keys | changes)


def features(model, images):
    """timm's own features of images from 0 to 1."""
    return model.forward_features(2 * images - 1)[:, 0]


def loaded(source, name="timm:vit_for_tests"):
    return create_backbone(name, BackboneSpec(weights=Weights.named(str(source)))).eval()


IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def saved_by_transformers(model, folder="hub", **changes):
    names = {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "blocks": "encoder.layer",
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "attn.proj": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
        "^norm": "layernorm",
    }
    state = {}
    for name, tensor in model.state_dict().items():
        for ours, theirs in names.items():
            name = re.sub(ours, theirs, name)
        if "qkv" in name:
            for kind, part in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                state["vit." + name.replace("attn.qkv", f"attention.attention.{kind}")] = (
                    part.clone()
                )
        else:
            state[name.replace("head", "classifier") if "head" in name else f"vit.{name}"] = tensor
    config = {"model_type": "vit", "hidden_size": 16, "num_hidden_layers": 2, "patch_size": 8}
    config |= {"num_attention_heads": 2, "image_size": 16, "layer_norm_eps": 0.01} | changes
    Path(folder).mkdir()
    save_file(state, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "preprocessor_config.json").write_text('{"image_mean": [0.25, 0.5, 0.75]}')
