import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import cli, learner_of, tiny, train, write_config

import flad
from flad.convs import BACKBONES

HEAD = "import random, torch\nimport flad\n\n\n"
HEAD += "@flad.register_learner('mine')\nclass Mine(flad.ExemplarLearner):\n"
PLAIN = HEAD + "    def loss(self, batch):\n        return super().loss(batch) * 1\n"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = 1\ndef broken(:\n", ["line 2", "SyntaxError"]),
        ("import flad\n\n1 / 0\n", ["line 3", "ZeroDivisionError"]),
        ("\nfrom models.base import BaseLearner\n", ["line 2", "from flad import"]),
        (PLAIN.replace("'mine'", "'my name'"), ["line 5", "must consist of letters"]),
    ],
)
def test_broken_plugins_are_located(source, words, capsys):
    Path("mine.py").write_text(source)
    code, _, error = cli(capsys, "--config", write_config(tiny()), "--plugin", "mine.py")
    assert code == 2 and all(word in error for word in ["mine.py", *words]), error


def test_a_run_folders_code_runs_only_when_trusted(capsys, forget):
    Path("mine.py").write_text(PLAIN + "\nopen('ran', 'w').close()\n")
    folder = train(tiny("mine", plugins=["mine.py"]))["folder"]
    forget(), Path("ran").unlink()
    for arguments in (
        ["evaluate", folder],
        ["export", folder],
        ["analyze", folder],
        ["predict", folder, "."],
        ["extend", folder, "--data-path", "."],
        ["--config", f"{folder}/config.json"],
    ):
        code, _, error = cli(capsys, *arguments)
        assert code == 2 and "--trust-plugins" in error
    assert (
        cli(capsys, "report", "runs", "--formats", "none")[0]
        == cli(capsys, "status", "runs")[0]
        == 0
    )
    assert not Path("ran").exists()
    Path("mine.py").unlink()
    assert cli(capsys, "evaluate", folder, "--trust-plugins")[0] == 0 and Path("ran").exists()


def test_optimizers_backbones_and_data_sets_extend_the_same_way():
    Path("parts.py").write_text(
        """
import numpy as np, torch, flad

@flad.register_optimizer("still")
class Still(flad.Rule):
    factor: float = 1.0
    passes = property(lambda self: flad.Passes())
    def search(self, probe): return probe.gradient() * self.factor

@flad.register_backbone("pixels")
class Pixels(flad.Backbone):
    def __init__(self, spec):
        super().__init__()
        self.feature_size = spec.channels * spec.height * spec.width
    def forward(self, images): return images.flatten(1)

@flad.register_dataset("dots")
class Dots(flad.Dataset):
    copies: int = 3
    def shape(self, root): return flad.Shape(4, 1, 2, 2, 4 * self.copies)
    def load(self, root, part):
        labels = np.arange(4).repeat(self.copies)
        return flad.Split(255 * np.eye(4, dtype=np.uint8)[labels].reshape(-1, 2, 2, 1), labels)
""".replace(
            "    passes = property(lambda self: flad.Passes())",
            "    @property\n    def passes(self): return flad.Passes()",
        )
    )
    config = tiny(
        plugins=["parts.py"],
        dataset="dots",
        copies=5,
        convnet_type="pixels",
        max_classes=4,
        epoch_scale=0.3,
    )
    assert train(config | {"optimizer": "still"})["acc"] == 100
    idle = train(config | {"optimizer": {"name": "still", "factor": 0}})
    assert not learner_of(idle).network.head.bias.any()


def test_new_refuses_to_overwrite_or_clash(capsys):
    assert cli(capsys, "new", "learner", "keeper")[0] == 0
    assert json.loads(Path("keeper.json").read_text())["plugins"] == ["keeper.py"]
    for name in ("keeper", "icarl", "../up", "json", "flad"):
        assert cli(capsys, "new", "learner", name)[0] == 2


def test_a_tiny_vision_transformer_trains_under_flad_frozen_or_not(capsys):
    config = tiny(
        "icarl",
        convnet_type="timm:test_vit",
        pretrained=False,
        max_classes=4,
        steps=1,
        batch_size=4,
        train_per_class=3,
        test_per_class=2,
        optimizer={"name": "flad", "lr": 0.01},
    )
    for frozen in (False, True):
        results = train(config | {"freeze_backbone": frozen})
        before, after = (learner_of(results, task).network.backbone.state_dict() for task in (0, 1))
        assert all(torch.equal(before[name], after[name]) for name in before) == frozen
    for change, message in (
        ({"model_name": "memo", "convnet_type": "mlp"}, "cannot be split"),
        ({"convnet_type": "timm:resnot"}, "no model"),
    ):
        assert message in cli(capsys, "--config", write_config(config | change))[2]


def test_mobilenets_hardsigmoid_has_hessian_products():
    from flad.convs import BackboneSpec, create_backbone

    spec = BackboneSpec(pretrained=False)
    model = create_backbone("timm:mobilenetv3_small_050", spec).model.blocks[0].double().eval()
    images = torch.randn(2, 16, 4, 4).double()
    objective = flad.analysis.Objective(model, lambda: model(images).square().sum())
    v = objective.random_vector(torch.Generator().manual_seed(0))
    difference = (objective.gradient(1e-7 * v) - objective.gradient(-1e-7 * v)) / 2e-7
    torch.testing.assert_close(objective.hessian_product(v), difference, rtol=1e-4, atol=1e-4)


def test_a_timm_backbone_gets_its_own_size_and_normalisation():
    from flad.convs import BackboneSpec, create_backbone

    backbone = create_backbone(
        "timm:resnet18", BackboneSpec(1, 8, 8, (0.3,), (0.2,), pretrained=False)
    )
    backbone.model = torch.nn.Identity()
    seen = backbone(torch.full((1, 1, 8, 8), (0.8 - 0.3) / 0.2))
    expected = (0.8 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(seen, expected.view(1, 3, 1, 1).expand(1, 3, 224, 224))


def test_a_frozen_backbone_runs_once_a_step():
    backbone, calls, images = (
        flad.convs.FrozenBackbone(BACKBONES["resnet8"](flad.BackboneSpec())).train(),
        [],
        torch.randn(2, 3, 8, 8),
    )
    backbone.inner.register_forward_hook(lambda *_: calls.append(1))
    backbone(images), backbone(images), backbone(images.clone())
    assert len(calls) == 2 and not backbone.inner.training


def test_tensorboard_holds_the_results():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = train(tiny("icarl", loggers=["tensorboard"]))
    events = EventAccumulator(f"{results['folder']}/tensorboard").Reload()
    assert [e.value for e in events.Scalars("test/top1")] == pytest.approx(results["top1"])
    assert events.Scalars("train/loss")[-1].value == pytest.approx(
        results["phases"][-1]["final_loss"]
    )
    assert events.Scalars("terms/distillation")[-1].value == pytest.approx(
        results["phases"][-1]["final_terms"]["distillation"]
    )


def test_wandb_offline_holds_the_results(monkeypatch, tmp_path):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    results = train(tiny(loggers=["wandb"]))
    wandb.teardown()
    (stored,) = Path(results["folder"]).glob("wandb/offline-run-*/*.wandb")
    assert b"test/nme_top1" in stored.read_bytes() and b"train/loss" in stored.read_bytes()


@pytest.mark.parametrize(
    ("module", "change"),
    [("wandb", {"loggers": ["wandb"]}), ("timm", {"convnet_type": "timm:resnet18"})],
)
def test_a_missing_extra_gives_the_install_command(module, change, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    code, _, error = cli(capsys, "--config", write_config(tiny(**change)))
    assert code == 2 and f'pip install ".[{module}]"' in error and not Path("runs").exists()
