"""Weights as other projects save them, and the size and filter at which a backbone sees images."""

import argparse
import json
import logging
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from helpers import cli, learner_of, tiny, train, write_config, write_images
from PIL import Image
from safetensors.torch import save_file
from vits import IMAGES, features, loaded, on_file, saved_by_transformers, saved_vit

from flad.convs import BackboneSpec, create_backbone, hub_vit, pretrained
from flad.runner.config.resolution import load_config
from flad.utils.errors import InputError


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def other(state):
    return {name: tensor + 1 for name, tensor in state.items()}


WRAPPED = {
    "teacher.backbone": lambda sd: {
        "student": under("module.backbone.", other(sd)),
        "teacher": under("backbone.", sd) | {"head.last_layer.weight": torch.ones(2)},
        "args": argparse.Namespace(arch="vit"),
    },
    "state_dict.module.base_encoder": lambda sd: {
        "state_dict": under("module.momentum_encoder.", other(sd))
        | under("module.base_encoder.", sd)
    },
    "state_dict.model": lambda sd: {"state_dict": under("model.", sd), "epoch": 3},
    "model_state_dict": lambda sd: {"model_state_dict": sd, "best": np.float64(0.5)},
    "model": lambda sd: {
        "model": sd | {"mask_token": torch.ones(1), "decoder_blocks.0.norm1.weight": torch.ones(2)}
    },
    "model_ema": lambda sd: {"model": other(sd), "model_ema": sd, "losses": np.ones(3)},
}


@pytest.mark.parametrize("entry", WRAPPED)
def test_a_backbone_is_found_inside_a_trainers_file_and_the_log_says_where(entry, caplog):
    model = saved_vit()
    torch.save(WRAPPED[entry](model.state_dict()), "trained.pth")
    with caplog.at_level(logging.INFO, "flad"):
        torch.testing.assert_close(loaded("trained.pth")(IMAGES), features(model, IMAGES))
    assert f"under {entry} in trained.pth" in caplog.text


def test_the_user_can_choose_among_several_backbones():
    state = saved_vit().state_dict()
    torch.save({"model": state, "model_ema": other(state)}, "both.pt")
    results = train(on_file("simplecil", pretrained="both.pt", pretrained_entry="model"))
    assert torch.equal(
        learner_of(results).network.backbone.inner.model.cls_token, state["cls_token"]
    )
    assert "under model in both.pt" in Path(results["folder"], "train.log").read_text()
    with pytest.raises(InputError, match="Choose from: model, model_ema"):
        train(on_file("simplecil", pretrained="both.pt", pretrained_entry="teacher"))
    torch.save({"left": state, "right": other(state)}, "twins.pt")
    with pytest.raises(InputError, match="pretrained_entry to one of: left, right"):
        loaded("twins.pt")


def test_other_patches_are_refused_and_other_positions_are_announced():
    for name, keys in (("patches", {"patch_size": 4}), ("positions", {"img_size": 24})):
        torch.save(timm.create_model("vit_for_tests", **keys).state_dict(), f"{name}.pt")
    with pytest.raises(InputError, match="patches of another size"):
        train(on_file("simplecil", pretrained="patches.pt"))
    log = Path(train(on_file("simplecil", pretrained="positions.pt"))["folder"], "train.log")
    assert "position embeddings from 10 tokens to 5" in log.read_text()


def test_timms_own_folder_and_safetensors_without_a_suffix_load():
    model = saved_vit()
    save_file(model.state_dict(), "blob")
    torch.testing.assert_close(loaded("blob")(IMAGES), features(model, IMAGES))
    model.pretrained_cfg |= {"architecture": "vit_for_tests", "mean": [0, 0, 0], "std": [1, 1, 1]}
    timm.models._hub.save_for_hf(model, "saved", safe_serialization=True)
    torch.testing.assert_close(loaded("saved")(IMAGES), model.forward_features(IMAGES)[:, 0])
    with pytest.raises(InputError, match="was saved from timm:vit_for_tests"):
        loaded("saved", "timm:test_resnet")


def test_files_that_cannot_serve_are_named_for_what_they_are():
    state = saved_vit().state_dict()
    torch.save({k.replace("norm.", "fc_norm.", k[0] == "n"): v for k, v in state.items()}, "mae.pt")
    Path("pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    np.savez("google.npz", x=np.ones(2))
    torch.save({"model": state, "callback": Path("code")}, "objects.pt")
    for file, name, words in (
        ("mae.pt", "vit_for_tests", "mean of the patch tokens"),
        ("pointer.pt", "vit_for_tests", "Git LFS pointer"),
        ("google.npz", "test_resnet", "Google's format"),
        ("objects.pt", "vit_for_tests", "holds a pathlib"),
    ):
        with pytest.raises(InputError, match=words):
            loaded(file, f"timm:{name}")


@pytest.mark.parametrize("lacking", ["model.safetensors", "preprocessor_config.json"])
def test_a_cached_repository_loads_offline_without_the_files_that_it_never_had(
    lacking, monkeypatch
):
    model, home = saved_vit(), Path("cache/models--someone--vit")
    saved_by_transformers(model, "hub")
    snapshot = Path(shutil.copytree("hub", home / "snapshots" / ("0" * 40)))
    torch.save(hub_vit.read_file(snapshot / "model.safetensors"), snapshot / "pytorch_model.bin")
    (snapshot / lacking).unlink(missing_ok=True)
    for file, text in (("refs/main", "0" * 40), (f".no_exist/{'0' * 40}/{lacking}", "")):
        (home / file).parent.mkdir(parents=True), (home / file).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").resolve()))
    hub_vit._settings.cache_clear(), pretrained._loaded.cache_clear()
    assert torch.equal(loaded("someone/vit").model.pos_embed, model.pos_embed)


@pytest.mark.parametrize(
    ("crop_pct", "mode"), [(0.875, "center"), (1.15, "center"), (0.9, "border"), (1.2, "squash")]
)
def test_images_reach_a_backbone_as_timms_own_transform_makes_them(crop_pct, mode):
    model = timm.create_model("vit_for_tests", num_classes=0)
    model.pretrained_cfg |= {"crop_pct": crop_pct, "crop_mode": mode, "mean": (0.4, 0.5, 0.6)}
    pixels = np.random.default_rng(0).integers(40, 216, (40, 62, 3), np.uint8)
    card = timm.data.resolve_data_config(model.pretrained_cfg)
    expected = timm.data.create_transform(**card)(Image.fromarray(pixels))
    spec = BackboneSpec(3, 40, 62, timm_resize="auto")
    images = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    found = pretrained.TimmBackbone("", spec, model).fitted(images)[0]
    torch.testing.assert_close(found, expected, atol=0.012, rtol=0)


def test_by_default_nothing_is_cropped_twice():
    def fitted(images, **keys):
        spec = BackboneSpec(3, *images.shape[2:], timm_resize="auto", timm_normalize=False, **keys)
        return create_backbone("micro_vit", spec).fitted(images)

    assert torch.equal(fitted(IMAGES), IMAGES)
    larger = torch.rand(1, 3, 32, 32) / 2 + 0.25
    whole = torch.nn.functional.interpolate(larger, 16, mode="bicubic", antialias=True)
    torch.testing.assert_close(fitted(larger, cropped=True), whole)


def test_own_images_take_the_backbones_size_and_a_key_changes_that(capsys):
    own = {"model_name": "simplecil", "dataset": "folder", "data_path": "photos", "increment": 2}
    write_images("photos", "ab", 5, size=40)
    for keys, size in (
        ({"convnet_type": "timm:resnet18"}, 224),
        ({"convnet_type": "timm:vit_small_patch14_dinov2.lvd142m"}, 518),
        ({"convnet_type": "timm:resnet18", "image_size": 48}, 48),
        ({"convnet_type": "resnet18"}, 32),
    ):
        assert load_config(own | keys).dataset.image_size == size
    saved_vit()
    keys = {"convnet_type": "timm:vit_for_tests", "pretrained": "vit.pt", "timm_input_size": 24}
    code, out, _ = cli(capsys, "--config", write_config(own | keys))
    assert code == 0 and "24×24 pixels, which the backbone takes at 24×24" in out
    (folder,) = Path("runs").glob("*/seed-*")
    assert learner_of({"folder": folder}).network.backbone.inner.model.pos_embed.shape[1] == 10
    assert json.loads((folder / "config.json").read_text())["timm_resize"] == "auto"


def test_asking_for_weights_that_do_not_exist_is_refused():
    with pytest.raises(InputError, match="timm:resnet18"):
        train(tiny(convnet_type="resnet18", pretrained=True))
    assert not Path("runs").exists()
