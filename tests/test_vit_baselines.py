"""Low-rank learners, and PILOT's methods beyond those of test_pretrained_learners.py."""

import json
from pathlib import Path

import pytest
import torch
from helpers import DATA, ROOT, cli, tiny, train, write_images
from torch.nn import functional as F

import flad
from flad.models.dgr import row_weights
from flad.models.fecam import metric
from flad.models.parts.low_rank import Factors
from flad.models.parts.subspace import extended
from flad.models.ssiat import drift
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import plan_run

#: The last loss of each phase, from the authors' own code, given our weights and draws in float64.
#: MOS's ran with its pulls at their limit, and DGR's with b = 0 in each task's first step.
REFERENCE = json.loads((DATA / "vit-losses.json").read_text())
NEW = [name for name in REFERENCE if name not in ("aper_finetune", "der", "memo")]
DIGITS = {"dataset": "digits", "convnet_type": "micro_vit", "max_classes": 9, "increment": 3}
DIGITS |= {"train_per_class": 10, "test_per_class": 6, "batch_size": 200, "seed": 1}
DIGITS |= {"crop_padding": 0, "flip": False, "brightness": 0, "device": "cpu"}


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("learner", REFERENCE)
def test_each_phases_last_loss_is_the_references(learner, float64, monkeypatch):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, inputs: inputs)
    keys, expected = REFERENCE[learner].values()
    phases = train(DIGITS | {"model_name": learner} | keys)["phases"]
    losses = [phase["final_loss"] for phase in phases if phase["steps"]]
    assert losses[: len(expected)] == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("learner", NEW)
def test_an_answer_depends_on_no_other_image_and_no_earlier_batch(learner):
    run = flad.load(train(tiny(learner, epoch_scale=0.01, train_per_class=8))["folder"])
    images = next(run.samples().batches()).images
    with torch.no_grad():
        together = run.network(images).logits
        alone = torch.cat([run.network(image[None]).logits for image in images[::7]])
    torch.testing.assert_close(alone, together[::7], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("learner", ["mos", "lae", "fecam", "sdlora", "aper_vpt"])
def test_an_export_answers_as_predict_does(learner):
    own = {"dataset": "folder", "data_path": write_images("own", "abcd", 8), "image_size": 8}
    folder = train(tiny(learner, **own, max_classes=4, train_per_class=None, test_per_class=None))[
        "folder"
    ]
    run, files = flad.load(folder), sorted(Path("own").glob("*/[01].png"))
    pixels = torch.stack(
        [torch.tensor(run.layout.input_format.read(str(file))[0]) for file in files]
    )
    with torch.no_grad():
        expected = run.network(run.preprocess(files)).logits.softmax(1)
        found = torch.export.load(flad.export(folder)).module()(pixels)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_inflora_leaves_the_answers_to_protected_inputs_alone_under_any_rule():
    config = tiny("inflora", optimizer="flad", weight_decay=0.1, lrate=0.05, max_classes=4)
    run = flad.load(train(config)["folder"])
    for site, factors in run.network.backbone.by_site().items():
        basis = run.after(0).learner.bases[int(site.split(".")[1])].float()
        update = factors.up @ factors.down
        assert update.norm() > 0 and (update @ basis).norm() < 1e-5 * update.norm()


def test_the_subspace_memory_takes_the_worked_directions():
    rows, axes = torch.diag(torch.tensor([4.0, 2, 1])).double(), torch.eye(3).double()
    basis = axes[:, :0]
    for count in (1, 2, 2):
        basis = extended(basis, rows, 0.95)
        torch.testing.assert_close(basis @ basis.T, axes[:, :count] @ axes[:count])
    assert [extended(axes[:, :1], r, 0.99).shape[1] for r in (rows, rows.square())] == [3, 2]


def test_worked_values():
    u = torch.tensor([1.0, 0, -1]).double()
    assert u @ metric(torch.tensor([[4, 1, 0], [1, 3, 1], [0, 1, 2]])) @ u == pytest.approx(
        1.038077
    )
    weights = row_weights(torch.tensor([4.0, 8, 1, 2]), 2, 1).tolist()
    assert weights == pytest.approx([0.25, 0.125, 0.151633, 0.075816], rel=1e-5)
    before = torch.tensor([[0, 0], [32**0.5, 0]])
    shares = drift(torch.zeros(1, 2), before, before + torch.eye(2))[0].tolist()
    assert shares == pytest.approx([0.731055, 0.268945], rel=1e-5)


def test_factors_add_what_their_merged_matrix_would():
    factors, inputs, merged = Factors(6), torch.randn(3, 6), torch.zeros(6, 6)
    with torch.no_grad():
        for _ in range(3):
            factors.add_task(2)
            merged += factors.up.normal_() @ factors.down
        torch.testing.assert_close(factors(inputs, inputs), inputs + F.linear(inputs, merged))


@pytest.mark.parametrize(
    ("learner", "switches"),
    [
        ("mos", {"pull_in_passes": True}),
        ("cofima", {"shrink_new_head": True}),
        ("aper_vpt", {"zero_prompts": True}),
        ("aper_finetune", {"start_pretrained": True}),
        ("der", {"weight_align": False}),
        ("memo", {"weight_align": False, "random_branch": True}),
    ],
)
def test_pilots_quirks_come_with_its_files_alone(learner, switches):
    ours = {"model_name": learner, "dataset": "cifar224"}
    theirs = load_config(ours | {"backbone_type": "vit_base_patch16_224"}).values()
    for key, value in switches.items():
        assert (theirs[key], load_config(ours).values()[key]) == (value, not value)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_name": "duct"}, "does not run in PILOT either"),
        ({"model_name": "lae", "pet_cls": "LoRA"}, 'implemented for "Prefix" only'),
        ({"model_name": "fecam", "backbone_type": "pretrained_vit_b16_224_vpt"}, "adapters only"),
        ({"model_name": "mos", "ca_storage_efficient_method": "multi-centroid"}, "is not one of"),
    ],
)
def test_what_is_not_implemented_is_refused(keys, words):
    with pytest.raises(flad.InputError, match=words):
        plan_run(load_config({"dataset": "digits"} | keys), Path("data"))


def test_a_new_pretrained_learner_is_the_manuals_and_keeps_its_function_when_it_merges(capsys):
    assert cli(capsys, "new", "learner", "lora", "--like", "pretrained")[0] == 0
    source = Path("lora.py").read_text()
    assert source[source.index("class LoRA") :] in (ROOT / "docs/extending.md").read_text()
    results = flad.run("lora.json", {"max_classes": 2, "eval_every": 5}, quiet=True)
    assert results["acc"] == results["epoch_accuracy"][-1]["top1"] > 90
    inserts = flad.load(results["folder"], plugin="lora.py").network.backbone.inserts.values()
    assert all(each.merged.any() and not each.up.weight.any() for each in inserts)
