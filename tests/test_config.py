import json
import random
import sys
from pathlib import Path
from unittest.mock import Mock

import jsonschema
import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, cli, tiny, write_config
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flad
from flad import InputError
from flad.runner.config.resolution import load_config
from flad.runner.store.folder import folder_name
from flad.runner.sweep.definition import load_sweep
from flad.runner.training.plan import plan_run
from flad.utils.config_files import parse_value, read_config
from flad.utils.errors import suggestion
from flad.utils.logs import log, to_console, to_file

BASE = {"model_name": "icarl", "dataset": "cifar100"}
PYCIL = {
    "prefix": "reproduce",
    "dataset": "cifar100",
    "memory_size": 2000,
    "memory_per_class": 20,
    "fixed_memory": False,
    "shuffle": True,
    "init_cls": 50,
    "increment": 50,
    "convnet_type": "resnet32",
    "device": ["0", "1", "2", "3"],
    "seed": [1993],
}


@pytest.mark.parametrize(
    ("learner", "keys"),
    [(name, {}) for name in ("iCaRL", "wa", "der", "bic", "ewc", "lwf", "finetune")]
    + [
        ("replay", {"T": 2, "epochs": 170, "init_lr_decay": 0.1}),
        ("podnet", {"convnet_type": "cosine_resnet32", "ft_epochs": 20, "nb_proxy": 10}),
        ("foster", {"num_workers": 8, "wa_value": 1, "oofc": "ft", "lr": 0.1}),
        ("memo", {"convnet_type": "memo_resnet32", "debug": False, "skip": False, "t_max": None}),
    ],
)
def test_files_in_the_references_style_are_accepted(learner, keys):
    config = load_config(PYCIL | {"model_name": learner} | keys)
    assert {phase.task for phase in plan_run(config, Path("absent"))} == {0, 1}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"memory_sise": 5}, ["memory_sise", "'memory_size'"]),
        ({"model_name": "icarll"}, ["model_name", "'icarl'"]),
        ({"dataset": "cifar1000"}, ["dataset", "'cifar100'"]),
        ({"convnet_type": "resnet33"}, ["convnet_type", "'resnet3"]),
        ({"optimizer": "flat"}, ["optimizer", "Did you mean"]),
        ({"optimizer": {"name": "flad", "gama": 1}}, ["optimizer.gama", "'gamma'"]),
        ({"optimizer": {"name": "sam", "gamma": 1}}, ["optimizer.gamma"]),
        ({"optimizer": {"name": "flad", "rho": -1}}, ["optimizer.rho"]),
        ({"optimizer": {"name": "flad", "transition": 1.5}}, ["optimizer.transition"]),
        ({"optimizer": {"name": "flad", "order": "base_first"}}, ["optimizer.transition"]),
        ({"optimizer": {"name": "flad", "direction": "nois"}}, ["'noise'"]),
        ({"optimizer": {"name": "flad", "apply_to": ["mian"]}}, ["apply_to", "'main'"]),
        ({"optimizer": {"name": "adam", "momentum": 0.5}}, ["optimizer.momentum"]),
        ({"transition": 0.2}, ["optimizer.transition"]),
        ({"ft_epochs": 3}, ["ft_epochs", "podnet"]),
        ({"step_eval": {"evry": 2}}, ["step_eval.evry", "'every'"]),
        ({"epochs": 0}, ["epochs"]),
        ({"epochs": "10"}, ["epochs"]),
        ({"epochs": True}, ["epochs"]),
        ({"epochs": 2.5}, ["epochs"]),
        ({"lrate": float("nan")}, ["lrate"]),
        ({"lrate": 1e308}, ["lrate", "too large"]),
        ({"optimizer": {"name": "sam", "rho": 10**400}}, ["optimizer.rho", "too large"]),
        ({"batch_size": 10**20}, ["batch_size", "too large"]),
        ({"step_eval": {"samples": 1e30}}, ["step_eval.samples", "too large"]),
        ({"hidden_sizes": [10**9]}, ["hidden_sizes"]),
        ({"steps": 10**12}, ["steps"]),
        ({"prefix": 2026}, ["prefix", "in quotes"]),
        ({"init_cls": 101}, ["init_cls"]),
        ({"max_classes": 101}, ["max_classes"]),
        ({"task_sizes": [50, 49]}, ["task_sizes"]),
        ({"class_order": [1, 1]}, ["class_order"]),
        ({"memory_size": 99}, ["memory_size"]),
        ({"mean": [0.1, 0.2]}, ["mean"]),
        ({"seed": [1, 1]}, ["seed"]),
        ({"seed": -1}, ["seed"]),
        ({"device": "tpu"}, ["device"]),
        ({"prefix": "../up"}, ["prefix"]),
        ({"model_name": "memo", "convnet_type": "mlp"}, ["memo with mlp"]),
        ({"model_name": "podnet", "convnet_type": "mlp"}, ["podnet with mlp"]),
        ({"model_name": "der", "freeze_backbone": True}, ["freeze_backbone"]),
        (
            {"model_name": "wa", "dataset": "rotated_mnist"},
            ["needs new classes", "because it scales", "replay"],
        ),
        ({"track_flatness": {"parameters": ["haed.*"]}}, ["matches nothing"]),
    ],
)
def test_mistakes_stop_before_any_data_is_touched(changes, words, capsys):
    code, _, error = cli(
        capsys, "--config", write_config(BASE | {"convnet_type": "resnet8"} | changes)
    )
    assert code == 2 and all(word in error for word in words), error
    assert [path.name for path in Path().iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"pin_memory": True}, "config-reference.md"),
        ({"dataset": "cifar64"}, "--data-dir"),
        ({"dataset": "emnist"}, '"folder"'),
        ({"data_root": "/data"}, "--data-dir"),
        ({"convnet_type": "resnet101"}, "timm:NAME"),
        ({"convnet_type": "resnet152"}, "timm:NAME"),
        ({"model_name": "gdumb"}, "--plugin"),
        ({"model_name": "x-der"}, "Choose from"),
        ({"optimizer": {"name": "sam", "adaptive": True}}, "Choose from"),
    ],
)
def test_another_thing_is_not_taken_for_a_misspelling(changes, advice):
    with pytest.raises(InputError) as caught:
        load_config(BASE | changes)
    assert advice in str(caught.value) and "Did you mean" not in str(caught.value)


def test_slips_of_spelling_get_a_suggestion():
    names = ["batch_size", "memory_size", "resnet32", "resnet20", "cifar10", "replay", "icarl"]
    slips = ["batchSize", "memroy_size", "resnet23", "resnt20", "cfiar10", "reply", "ciarl"]
    assert [suggestion(slip, names) for slip in slips] == [f"Did you mean {n!r}?" for n in names]
    with pytest.raises(InputError, match=r"Did you mean .*icarl\.json"):
        load_config("exps/icarl.yaml")


def test_whole_numbers_may_be_written_with_a_point():
    def keys(one):
        return {
            "increment": 2 * one,
            "seed": [one],
            "milestones": [3 * one],
            "steps": {"main": 1000 * one},
            "step_eval": {"every": 5 * one},
            "optimizer": {"name": "entropy", "inner_steps": 2 * one},
        }

    written, plain = (load_config(BASE | keys(one)) for one in (1.0, 1))
    assert json.dumps(written.values()) == json.dumps(plain.values())


@pytest.mark.parametrize(
    ("changes", "idle"),
    [
        ({"model_name": "foster", "memory_size": 12, "fixed_memory": True}, "memory_size"),
        ({"model_name": "foster", "memory_size": 120, "fixed_memory": False}, ""),
        ({"memory_per_class": 5, "memory_size": 9}, "memory_per_class"),
        ({"memory_per_class": 5, "fixed_memory": True}, ""),
        (PYCIL, ""),
        ({"task_sizes": [60, 40], "init_cls": 50, "increment": 5}, "init_cls increment"),
        ({"hidden_sizes": [8], "stem": "7x7"}, "hidden_sizes"),
        ({"hidden_sizes": [8], "stem": "7x7", "convnet_type": "mlp"}, "stem"),
        ({"lrate": 0.5, "weight_decay": 0, "optimizer": {"lr": 0.01}}, "lrate"),
        ({"lrate": 0.5, "weight_decay": 0, "optimizer": {"weight_decay": 0}}, "weight_decay"),
        ({"milestones": [5], "optimizer": {"lr_schedule": "inverse_sqrt"}}, "milestones"),
        ({"milestones": [], "lrate_decay": 0.5, "init_lr_decay": 0.5}, "lrate_decay"),
        ({"step_eval": {"samples": None, "resample": True}}, "step_eval.resample"),
    ],
)
def test_a_changed_key_that_another_switches_off_gets_a_warning(changes, idle):
    notes = load_config(BASE | changes).notes
    assert [note.partition(" has no effect, because ")[0] for note in notes] == idle.split()


def test_a_sweep_over_a_key_that_is_switched_off_is_refused():
    base = {"model_name": "foster", "dataset": "digits", "fixed_memory": True}
    with pytest.raises(InputError, match="memory_size has no effect, because fixed_memory is true"):
        load_sweep(write_config({"base": base, "axes": {"memory_size": [20, 40, 80]}}))


def test_a_learners_own_image_size_does_not_resize_the_data():
    @flad.register_learner("sized")
    class Sized(flad.Learner):
        class Options(flad.StandardOptions):
            image_size: int = 0

    config = load_config({"model_name": "sized", "dataset": "digits", "image_size": 16})
    assert (config.options.image_size, config.dataset.input_format(Path()).width) == (16, 8)


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda *_: torch.empty(10**18, dtype=torch.uint8), f"memory when asking for {10**18}"),
        (lambda *_: torch.empty(10**18, 64), "Out of memory"),
        (lambda *_: np.empty(10**18, np.uint8), "Out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "2.00 GiB"),
        (lambda *_: torch.ones(1).add_(torch.ones(1), alpha=1e90), "too large"),
    ],
)
def test_running_out_of_memory_or_range_is_one_line(fail, words, capsys, monkeypatch):
    monkeypatch.setattr("flad.runner.run.run_seeds", Mock(side_effect=fail))
    code, _, error = cli(capsys, "--config", write_config(BASE))
    assert code == 1 and words in error and error.count("\n") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a device that is always full")
def test_a_log_that_cannot_grow_is_one_warning(capsys):
    with to_console(), to_file(Path("/dev/full")):
        log.info("first"), log.info("second")
    out, error = capsys.readouterr()
    assert out == "first\nsecond\n" and error.count("\n") == 1 and "No space left" in error


def dry_run(capsys, *arguments):
    code, out, _ = cli(capsys, *arguments, "--dry-run")
    assert code == 0
    return json.JSONDecoder().raw_decode(out)[0]


def test_set_beats_the_file_and_reaches_inside(capsys):
    file = write_config(tiny(optimizer="flad", lrate=0.3))
    shown = dry_run(
        capsys,
        "--config",
        file,
        "--set",
        "lrate=5e-2",
        "--set",
        "optimizer.rho=0.1",
        "--set",
        "seed=[1,2]",
    )
    assert (shown["lrate"], shown["seed"]) == (0.05, [1, 2])
    assert (shown["optimizer"]["name"], shown["optimizer"]["rho"]) == ("flad", 0.1)


def test_the_cflat_flags_choose_the_optimizer_alone(capsys):
    file = write_config(tiny("wa"))
    plain = dry_run(capsys, "--config", file)
    shown = dry_run(capsys, "--config", file, "--cflat", "--rho", "0.1", "--lamb", "0.3")
    chosen = {"name": "cflat", "rho": 0.1, "lamb": 0.3}
    assert shown == plain | {"optimizer": plain["optimizer"] | chosen}


def test_extends_merges_objects_and_finds_its_parent_beside_it():
    Path("sub").mkdir()
    write_config(BASE | {"optimizer": {"name": "flad", "rho": 0.1}}, "sub/parent.json")
    Path("sub/child.yaml").write_text(
        "extends: parent.json\noptimizer: {gamma: 0}\nweight_decay: 5e-4\n"
    )
    config = load_config("sub/child.yaml")
    assert (
        config.optimizer.rule.rho,
        config.optimizer.rule.gamma,
        config.options.weight_decay,
    ) == (0.1, 0, 5e-4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_files_as_people_save_them(encoding, suffix):
    values = {"model_name": "iCaRL", "dataset": "CIFAR100", "optimizer": "C-Flat", "prefix": "é"}
    text = (
        json.dumps(values, indent=1, ensure_ascii=False) if suffix == "json" else yaml.dump(values)
    )
    Path(f"c.{suffix}").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert (
        load_config(f"c.{suffix}").values()
        == load_config(BASE | {"optimizer": "cflat", "prefix": "é"}).values()
    )


def test_yaml_is_read_as_written():
    expected = {
        "4:00:00": "4:00:00",
        "1:30.5": "1:30.5",
        "2026-01-31": "2026-01-31",
        "=": "=",
        "010": 10,
        "-09": -9,
        "'010'": "010",
        "1_000": 1000,
        "0x1F": 31,
        "5e-4": 0.0005,
        "-.5": -0.5,
        "1.": 1.0,
        "1.2.3": "1.2.3",
        "no": False,
        "~": None,
    }
    Path("a.yaml").write_text("values:\n" + "".join(f"- {text}\n" for text in expected))
    assert repr(read_config(Path("a.yaml"))["values"]) == repr([*expected.values()])
    assert parse_value("{time: 4:00:00, seed: 010}") == {"time": "4:00:00", "seed": 10}
    assert yaml.safe_load("010") == 8  # The user's own PyYAML is left alone.


def test_home_and_backslashes_in_paths(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path)), monkeypatch.setenv("USERPROFILE", str(tmp_path))
    config = load_config(BASE | {"dataset": "folder", "data_path": "~\\my\\images"})
    assert config.dataset.data_path == str(tmp_path / "my" / "images")


ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"seed": 1,\n\n}', "line 2.*trailing comma"),
        ("a.json", '{\n// why\n"seed": 1}', "line 2.*comments"),
        ("a.json", '{"seed": 1, "seed": 2}', "'seed' appears twice"),
        ("a.yaml", "optimizer:\n  rho: 1\n  rho: 2", "'rho' appears twice"),
        ("a.json", '{"extends": "a.json"}', "cycle"),
        ("a.json", '{"data_path": "C:\\temp\\new"}', "control character"),
        ("a.json", "[1]", "one object"),
        ("a.json", " \n", "is empty"),
        ("a.json", '```json\n{"seed": 1}\n```', "line 1.*Remove the lines"),
        ("a.json", "{“seed”: 1}", "curly quotes"),
        ("a.json", '{"flip": True}', "not Python"),
        ("a.yaml", "optimizer:\n\trho: 1", "^a.yaml: line 2.*not tabs.$"),
        ("a.yaml", "seed:\xa01\nflip: true", "non-breaking space"),
        ("a.yaml", "", "one object"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "constructor"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.yaml", "a: &a [*a]", "nested"),
        ("a.yaml", ALIASES, "aliases"),
        ("a.json", " " * 2_000_000, "1 MiB"),
    ],
    ids=range(19),
)
def test_bad_files_are_refused_with_the_cause(name, text, message):
    Path(name).write_text(text, "utf-8")
    with pytest.raises(InputError, match=message):
        read_config(Path(name))


def test_what_does_and_does_not_make_another_run():
    name = folder_name(load_config(BASE))
    for same in (
        {"device": "cpu", "threads": 3, "checkpoint_seconds": 1},
        {"T": 2, "init_cls": 10},
        {"train_seed": 1993},
        {"optimizer": {"name": "sgd", "momentum": 0.9}},
    ):
        assert folder_name(load_config(BASE | same)) == name
    others = [
        {"T": 3},
        {"flip": False},
        {"recipe": "cflat"},
        {"optimizer": {"momentum": 0}},
        {"train_seed": 1},
        {"step_eval": {}},
    ]
    assert len({name, *(folder_name(load_config(BASE | other)) for other in others)}) == 7


CHOICES = {
    "epochs": st.integers(1, 500),
    "lrate": st.floats(1e-9, 10),
    "milestones": st.lists(st.integers(1, 500), max_size=3),
    "recipe": st.sampled_from(["pycil", "cflat"]),
    "prefix": st.text("aé_ 1", max_size=5),
    "optimizer": st.fixed_dictionaries(
        {"name": st.sampled_from(["sam", "flad"])},
        optional={"rho": st.floats(0, 1), "base": st.just("adam")},
    ),
    "step_eval": st.fixed_dictionaries({}, optional={"every": st.integers(1, 9)}),
    "track_flatness": st.fixed_dictionaries({}, optional={"top_k": st.integers(1, 9)}),
}
PROPERTY = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@PROPERTY
@given(st.fixed_dictionaries({}, optional=CHOICES), st.sampled_from(["json", "yaml"]))
def test_a_resolved_config_is_the_same_run_in_any_order_and_format(changes, suffix):
    config = load_config(BASE | changes)
    items = list(config.values().items())
    random.Random(0).shuffle(items)
    Path(f"c.{suffix}").write_text(
        json.dumps(dict(items)) if suffix == "json" else yaml.dump(dict(items), sort_keys=False)
    )
    again = load_config(f"c.{suffix}")
    assert again.values() == config.values() and folder_name(again) == folder_name(config)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "base", "x"]), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(PROPERTY, max_examples=600)
@given(st.sampled_from([*load_config(BASE).values(), "extends", "rho", "cflat"]), JSON)
def test_any_value_is_accepted_or_refused_cleanly(key, value):
    try:
        values = load_config(BASE | {key: value}).values()
    except InputError as error:
        assert str(error)
    else:
        assert load_config(values).values() == values


def test_generated_files_are_current(capsys):
    # The schema is compared as data, since versions of pydantic write 0 or 0.0.
    schema, page = (cli(capsys, "schema", *flags)[1] for flags in ([], ["--markdown"]))
    stored = (ROOT / "exps/schema.json").read_bytes()

    def without_the_usual(part):  # Only later versions spell this default out.
        return {k: v for k, v in part.items() if (k, v) != ("additionalProperties", True)}

    made, stored = (json.loads(text, object_hook=without_the_usual) for text in (schema, stored))
    assert made == stored, "make reference"
    assert page == (ROOT / "docs/config-reference.md").read_text("utf-8"), "make reference"


def test_the_schema_accepts_the_presets_and_spots_mistakes():
    schema = json.loads((ROOT / "exps/schema.json").read_text())
    for name in ("quickstart", "foster", "memo", "stability/rotated_mnist"):
        jsonschema.validate(load_config(f"exps/{name}.json").values(), schema)
    for wrong in ({"epochs": 0}, {"optimizer": {"rho": "big"}}, {"step_eval": {"evry": 1}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


def test_list_and_a_missing_gpu(capsys, monkeypatch):
    assert all(
        name in cli(capsys, "list")[1]
        for name in ("foster", "gam_accelerated", "tinyimagenet", "preact_resnet18")
    )
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    config = tiny(device=["0", "1"], max_classes=2, convnet_type="mlp")
    code, out, err = cli(capsys, "--config", write_config(config))
    assert code == 0 and "No GPU is available" in err and "\r" not in out


@pytest.mark.parametrize(
    ("learner", "keys", "message"),
    [
        ("replay", {"task_sizes": [6, 0, 0]}, "^task_sizes: must be greater than 0, not 0$"),
        ("coda_prompt", {"prompt_param": [1e9, 2, 0]}, "at most 10,000 components"),
        ("coda_prompt", {"prompt_param": [6, 1e30, 0]}, "1,000 rows"),
        ("slca", {"ca_epochs": 1e12}, "ca_epochs: too large"),
    ],
)
def test_an_absurd_size_is_refused_at_once_and_once(learner, keys, message):
    with pytest.raises(InputError, match=message):
        load_config(tiny(learner, **keys))


def test_top_k_counts_for_the_noise_measure(caplog):
    load_config(tiny(track_flatness={"measures": ["noise"], "top_k": 5}))
    assert "top_k" not in caplog.text
