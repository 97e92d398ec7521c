"""What a method costs: its sizes after each task, and a memory budget in bytes."""

from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import learner_of, tiny, train, write_config

import flad
from flad import InputError
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import new_learner, plan_tasks

MLP = {"convnet_type": "mlp", "hidden_sizes": [8]}
BACKBONE = 64 * 8 + 8


def options_under(budget, learner, **keys):
    config = load_config(
        {"model_name": learner, "dataset": "cifar100", "memory_bytes": budget} | keys
    )
    task_plan = plan_tasks(config, Path("data"))
    return new_learner(config, task_plan.input_format, tasks=task_plan.tasks).options


def test_sizes_are_those_of_the_network_as_worked_out_by_hand():
    results = train(tiny("der", **MLP))
    heads, auxiliary = 6 * 24 + 6, 3 * 8 + 3
    assert [size["parameters"] for size in results["sizes"]][::2] == [
        BACKBONE + 2 * 8 + 2,
        3 * BACKBONE + heads + auxiliary,
    ]
    assert results["sizes"][2] == {
        "parameters": 3 * BACKBONE + heads + auxiliary,
        "trainable_parameters": BACKBONE + heads + auxiliary,
        "exemplar_bytes": 24 * 64,
        "state_bytes": 6 * 24 * 4 + 24 * 8,  # the class means, and the exemplars' rows
        "prediction_flops": 2 * (3 * 64 * 8 + 6 * 24),
    }
    log = Path(results["folder"], "train.log").read_text()
    assert f"Sizes after task 2: parameters {3 * BACKBONE + heads + auxiliary:,}" in log


def test_a_network_that_cannot_be_counted_trains_but_gets_no_estimate(monkeypatch):
    monkeypatch.setattr("flad.analysis.sizes.sdpa_kernel", Mock(side_effect=TypeError("unknown")))
    config = tiny("simplecil", **MLP, init_epoch=0)
    assert train(config)["sizes"][-1]["prediction_flops"] is None
    with pytest.raises(TypeError, match="unknown"):
        flad.sweep(write_config({"base": config, "axes": {"seed": [0]}}), dry_run=True)


def test_stored_state_counts_statistics_but_no_teacher():
    assert train(tiny("lwf", **MLP))["sizes"][-1]["state_bytes"] == 0
    ewc = train(tiny("ewc", **MLP))["sizes"][-1]
    assert ewc["state_bytes"] == 2 * 4 * ewc["parameters"]


def test_a_frozen_transformer_counts_once_with_its_attention_and_trains_nothing():
    results = train(tiny("aper_adapter"))
    network, (first, _, last) = learner_of(results).network, results["sizes"]
    assert last["parameters"] == sum(p.numel() for p in network.parameters())
    assert (
        0 == last["trainable_parameters"] < first["trainable_parameters"] < first["parameters"] / 4
    )


@pytest.mark.parametrize(
    ("learner", "images"),
    # FOSTER holds a second ResNet-32, whose 463,504 floats take the room of 603 images.
    [("replay", 7431), ("foster", 7431 - 603), ("memo", 3312), ("der", 2000)],
)
def test_a_budget_in_bytes_gives_the_published_numbers_of_exemplars(learner, images):
    options = options_under(24_684_160, learner)
    assert (options.memory_size, options.fixed_memory) == (images, False)


def test_a_budget_in_bytes_is_what_a_run_keeps_and_what_its_report_names():
    config = tiny(**MLP, memory_bytes=4 * BACKBONE + 18 * 64 + 63)
    results = train(config)
    assert results["kept_images"][-1] == learner_of(results).options.memory_size == 18
    assert train(config | {"model_name": "er"})["kept_images"][-1] == 18
    train(tiny("finetune", **MLP))
    assert "MiB (18 kept)" in flad.report(formats=[]).files[0].read_text()
    with pytest.raises(InputError, match="memory_bytes: the backbones alone take 6,240"):
        train(config | {"model_name": "der"})


def test_a_budget_in_bytes_pays_for_both_backbones_that_foster_is_scored_with():
    budget = 2 * 4 * BACKBONE + 18 * 64
    results = train(tiny("foster", **MLP, memory_bytes=budget))
    backbones = sum(p.numel() for p in learner_of(results).network.backbone.parameters())
    assert 4 * backbones + results["sizes"][-1]["exemplar_bytes"] == budget
