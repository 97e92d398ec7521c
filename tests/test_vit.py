"""The token-level ViT, and weights from files, folders and the hub."""

import copy
import hashlib
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import assert_same_run, final_state, interrupted, learner_of, tiny, train, write_images
from safetensors.torch import save_file
from vits import IMAGES, features, loaded, on_file, saved_by_transformers, saved_vit

import flad
from flad.convs import BackboneSpec, FrozenBackbone, create_backbone, pretrained
from flad.convs.shared import SharedBackbone
from flad.convs.vit import TokenViT
from flad.convs.weights import Weights
from flad.models.l2p import L2P, InputPrompts
from flad.models.parts.adapters import AdaptedViT
from flad.models.parts.prompts import prefix_inserts
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import plan_run
from flad.utils.data.image_files import ImageFiles, InputFormat
from flad.utils.errors import InputError


@pytest.fixture
def vit():
    saved_vit()
    return TokenViT(FrozenBackbone(loaded("vit.pt")))


def test_prompts_are_more_input_tokens_at_the_class_tokens_position(vit):
    options = L2P.Options(size=1, top_k=1, length=2, head_type="prompt")
    model, pool = vit.frozen.inner.model, InputPrompts(vit, options)
    torch.testing.assert_close(vit(IMAGES), features(model, IMAGES))
    x = model._pos_embed(model.patch_embed(2 * IMAGES - 1))
    x = torch.cat([x[:, :1], (pool.prompts + model.pos_embed[:, :1]).expand(3, 2, 16), x[:, 1:]], 1)
    torch.testing.assert_close(pool(IMAGES), model.norm(model.blocks(x))[:, 1:3].mean(1))


class LowRank(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.product = torch.nn.Parameter(torch.randn_like(weight))

    def forward(self, inputs, outputs):
        return outputs + inputs @ self.product.T


@pytest.mark.parametrize("site", ["blocks.0.attn.qkv", "blocks.1.attn.proj", "blocks.1.mlp.fc2"])
def test_a_module_at_a_site_acts_as_a_change_of_that_layers_weights(vit, site):
    merged, plain = copy.deepcopy(vit.frozen.inner.model), vit(IMAGES)
    layer, read = merged.get_submodule(site), []
    inserted = TokenViT(vit.frozen, {site: (update := LowRank(layer.weight))})
    layer.weight.data += update.product
    layer.register_forward_hook(lambda _, inputs, __: read.append(inputs[0]))
    torch.testing.assert_close(inserted(IMAGES), features(merged, IMAGES))
    torch.testing.assert_close(inserted.site_inputs(IMAGES, [site])[site], read[0])
    assert torch.equal(vit(IMAGES), plain)
    with pytest.raises(InputError, match=r"no site 'blocks\.2\.attn'"):
        inserted.insert("blocks.2.attn", update)


def test_a_prefix_acts_as_the_keys_and_values_of_more_tokens(vit):
    model, extra = vit.frozen.inner.model, torch.randn(3, 2, 16)
    first, second = model.blocks
    _, *prefix = first.attn.qkv(first.norm1(extra)).chunk(3, 2)
    x = first(torch.cat([extra, model._pos_embed(model.patch_embed(2 * IMAGES - 1))], 1))[:, 2:]
    found = vit.tokens(IMAGES, prefix_inserts({0: tuple(prefix)}))
    torch.testing.assert_close(found, model.norm(second(x))[:, :1])


def test_an_adapter_starts_idle_and_reads_its_block_before_the_second_norm(vit):
    adapted, model = AdaptedViT(vit, 4).eval(), vit.frozen.inner.model
    assert torch.equal(adapted(IMAGES), vit(IMAGES))
    x = model._pos_embed(model.patch_embed(2 * IMAGES - 1))
    for block, adapter in zip(model.blocks, adapted.adapters, strict=True):
        adapter.up.weight.data.normal_()
        h = x + block.attn(block.norm1(x))
        x = block(x) + 0.1 * adapter.up(adapter.down(h).relu())
    torch.testing.assert_close(adapted(IMAGES), model.norm(x)[:, 0])


def test_pixels_can_enter_unnormalised_whatever_the_data_set_does():
    spec = BackboneSpec(3, 16, 16, (0.3,), (0.2,), timm_normalize=False)
    fitted = create_backbone("micro_vit", spec).fitted((IMAGES - 0.3) / 0.2)
    torch.testing.assert_close(fitted, IMAGES)


def test_files_load_as_trainers_save_them():
    model = saved_vit()
    state = model.state_dict()
    save_file(state, "vit.safetensors")
    torch.save({"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}}, "wrapped.pth")
    for file in ("vit.pt", "vit.safetensors", "wrapped.pth"):
        torch.testing.assert_close(loaded(file)(IMAGES), features(model, IMAGES))
    assert (
        Weights.named("vit.pt").hash == hashlib.sha256(Path("vit.pt").read_bytes()).hexdigest()[:16]
    )


def test_a_runs_checkpoint_is_a_backbone_for_another_run():
    first = train(tiny("finetune", convnet_type="mlp", max_classes=2))
    file = f"{first['folder']}/checkpoints/task-0.pt"
    second = train(tiny("simplecil", convnet_type="mlp", pretrained=file))
    assert [phase["steps"] for phase in second["phases"]] == [0, 0, 0]
    theirs, ours = (learner_of(run).network.backbone.parameters() for run in (first, second))
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


def test_a_vit_of_the_transformers_library_brings_its_own_settings(monkeypatch):
    saved_by_transformers(model := saved_vit())
    download = Mock(side_effect=lambda repository, file: str(Path("hub", file).absolute()))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for module in model.modules():
        module.eps = 0.01
    expected = features(model, IMAGES + 0.5 - torch.tensor([0.25, 0.5, 0.75]).view(3, 1, 1))
    for source in ("hub", "someone/vit"):
        torch.testing.assert_close(loaded(source)(IMAGES), expected)
    assert {call.args[0] for call in download.call_args_list} == {"someone/vit"}
    tagged = load_config({"model_name": "l2p", "dataset": "digits", "pretrained": "someone/vit"})
    assert tagged.identity()["convnet_type"] == "timm:vit_base_patch16_224"


class Mischief:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pretrained": "absent.pt"}, "absent.pt does not exist"),
        ({"pretrained": "weights/absent.pth"}, "does not exist"),
        ({"pretrained": True}, "could not load.*set pretrained to a file"),
        ({"pretrained": "cut.pt"}, "damaged"),
        ({"pretrained": "code.pt"}, "more than tensors"),
        ({"pretrained": "part.pt"}, "does not fit.*norm.bias"),
        ({"pretrained": "heads"}, "4 heads"),
        ({"pretrained": "bert"}, "no plain ViT"),
        ({"pretrained": "bert/model.safetensors"}, "Name its folder"),
        ({"pretrained_hash": "0" * 16}, "other weights"),
        ({"pretrained": False, "pretrained_hash": "0" * 16}, "needs a file"),
        ({"convnet_type": "timm:hf-hub:someone/vit"}, "timm has no model"),
        ({"convnet_type": "mlp", "pretrained": True}, "needs a plain ViT"),
    ],
)
def test_unusable_weights_are_named_before_any_work(changes, words):
    model = saved_vit()
    Path("cut.pt").write_bytes(Path("vit.pt").read_bytes()[:999])
    torch.save({"weight": Mischief()}, "code.pt")
    torch.save({k: v for k, v in model.state_dict().items() if k != "norm.bias"}, "part.pt")
    saved_by_transformers(model, "heads", num_attention_heads=4)
    saved_by_transformers(model, "bert", model_type="bert")
    with pytest.raises(InputError, match=words):
        train(on_file(**changes))
    assert not Path("runs").exists() and not Path("ran").exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"\[timm\]"):
        train({"model_name": "ease", "dataset": "digits", "increment": 5})
    assert not Path("runs").exists()


def test_planning_needs_no_weights():
    config = load_config(on_file(pretrained=True))
    assert [phase.name for phase in plan_run(config, Path("data"))] == ["initial", "main"]


def test_a_run_holds_the_hash_of_its_frozen_weights_and_opens_only_with_them(monkeypatch):
    model = saved_vit()
    results = train(config := on_file("ease"))
    folder = Path(results["folder"])
    state = final_state(folder)["modules"]
    assert not [name for name in state if "blocks" in name or "patch_embed" in name]
    assert bytes(state["vit.frozen.weights_hash"].tolist()).hex() == results["frozen_weights"]
    torch.testing.assert_close(
        learner_of(results).vit.frozen.inner.model.norm.bias, model.norm.bias
    )
    assert flad.run(folder / "config.json", quiet=True)["folder"] == str(folder)

    Path("vit.pt").rename("moved.pt")
    again = train(config | {"pretrained": "moved.pt"})
    assert (again["folder"], again["stale"]) == (str(folder), [])
    pretrained._loaded.cache_clear()
    with pytest.raises(InputError, match="If a run's weights have moved"):
        learner_of(results)
    shutil.copy("moved.pt", folder / "vit.pt")
    assert flad.evaluate(folder)["reproduced"]

    saved_vit()
    assert load_config(config).identity() != load_config(folder / "config.json").identity()
    with pytest.raises(InputError, match="other weights"):
        learner_of(results)
    # As when a repository's weights change under its name:
    monkeypatch.setattr("flad.convs.shared.pretrained_model", Mock(return_value=saved_vit()))
    with pytest.raises(
        InputError, match=f"needs the frozen weights .* {results['frozen_weights']}"
    ):
        learner_of(results)


def test_one_frozen_model_serves_the_plan_the_twin_and_a_resumed_run(monkeypatch):
    saved_vit()
    config = on_file(optimizer={"name": "flad", "average_decay": 0.5})
    monkeypatch.setattr(
        pretrained, "backbone_tensors", reads := Mock(wraps=pretrained.backbone_tensors)
    )
    interrupted(config, 3)
    resumed = train(config)
    assert_same_run(resumed, train(config, "unbroken"))
    assert resumed["phases"][0]["hessian_products"] and reads.call_count == 1
    one, other = (learner_of(resumed).pool.vit.frozen for _ in range(2))
    assert isinstance(one, SharedBackbone) and one.inner is other.inner
    assert all(p.grad is None and not p.requires_grad for p in one.inner.parameters())


def test_an_export_carries_the_frozen_weights_and_answers_as_predict_does():
    saved_vit()
    own = {"dataset": "folder", "data_path": write_images("own", "abcd", 5), "image_size": 12}
    folder = train(on_file(**own, batchwise_test=True))["folder"]
    answers = flad.predict(folder, "own", top=None)
    path = flad.export(folder)
    Path("vit.pt").unlink()
    pixels = ImageFiles([a["image"] for a in answers], InputFormat(12, 12)).decode(range(20))
    found = torch.export.load(path).module()(torch.from_numpy(pixels[-3:]))
    expected = [list(answer["probabilities"].values()) for answer in answers[-3:]]
    torch.testing.assert_close(found.sort(descending=True).values, torch.tensor(expected))


def test_googles_npz_files_load():
    model, arrays = saved_vit(), {}
    arrays |= {"cls": model.cls_token, "Transformer/posembed_input/pos_embedding": model.pos_embed}
    layers = {"embedding": model.patch_embed.proj, "Transformer/encoder_norm": model.norm}
    for number, block in enumerate(model.blocks):
        start = f"Transformer/encoderblock_{number}"
        layers |= {f"{start}/LayerNorm_0": block.norm1, f"{start}/LayerNorm_2": block.norm2}
        layers |= {
            f"{start}/MlpBlock_3/Dense_{n}": block.mlp.get_submodule(f"fc{n + 1}") for n in (0, 1)
        }
        start, qkv, out = f"{start}/MultiHeadDotProductAttention_1", block.attn.qkv, block.attn.proj
        for n, kind in enumerate(("query", "key", "value")):
            arrays[f"{start}/{kind}/kernel"] = qkv.weight.chunk(3)[n].T.reshape(16, 2, 8)
            arrays[f"{start}/{kind}/bias"] = qkv.bias.chunk(3)[n].view(2, 8)
        arrays |= {
            f"{start}/out/kernel": out.weight.T.reshape(2, 8, 16),
            f"{start}/out/bias": out.bias,
        }
    for name, layer in layers.items():
        order = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}[layer.weight.dim()]
        arrays[f"{name}/{'kernel' if order[1:] else 'scale'}"] = layer.weight.permute(order)
        arrays[f"{name}/bias"] = layer.bias
    np.savez("vit.npz", **{name: array.detach().numpy() for name, array in arrays.items()})
    torch.testing.assert_close(loaded("vit.npz")(IMAGES), features(model, IMAGES))
