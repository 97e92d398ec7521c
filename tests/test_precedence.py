"""Later layers beat earlier ones however keys are spelt, and labels say what ran."""

import random
from pathlib import Path

import pytest
from helpers import ROOT, write_config

import flad
from flad import InputError
from flad.runner.config.labels import flatten
from flad.runner.config.resolution import load_config
from flad.runner.sweep.cell import ABSENT
from flad.runner.sweep.definition import load_sweep
from flad.utils.errors import located

BASE = {"model_name": "icarl", "dataset": "digits", "convnet_type": "mlp"}
VALUES = {
    "optimizer.name": ["sam", "cflat", "flad"],
    "optimizer.rho": [0.01, 0.05, 0.3],
    "optimizer.momentum": [0.0, 0.5],
    "optimizer.lr": [0.02, 0.2],
    "optimizer.transition": [0.2, 0.5],
    "optimizer.backbone_lr_scale": [0.3, 1.0],
    "model_name": ["replay", "icarl", "wa"],
    "lrate": [0.001, 0.03],
    "epochs": [5, 9],
    "batch_size": [8, 32],
    "memory_size": [50, 100],
}
NAMES = {"cflat": "C-Flat", "flad": "FLAD", "sam": "SAM", "icarl": "iCaRL", "wa": "WA"}
PYCILS = {"prefix": "reproduce", "dataset": "cifar100", "shuffle": True, "init_cls": 10}
PYCILS |= {"increment": 10, "convnet_type": "resnet32", "device": ["0"], "seed": [1993]}
CFLATS = PYCILS | {"init_epoch": 200, "init_lr": 0.1, "init_milestones": [60, 120, 170]}
CFLATS |= {"epochs": 170, "lrate": 0.1, "milestones": [60, 100, 140]}


def spelt(key, value, rng):
    """Return one of the ways to write this setting."""
    value = rng.choice([value, NAMES.get(value, value)])
    group, _, inner = key.rpartition(".")
    ways = [(key, value), *([(group, {inner: value})] if group else [])]
    ways += [("optimizer", value)] if inner == "name" else []
    ways += [("cflat", True)] if value == "cflat" else []
    ways += [("rho", value)] if inner == "rho" else []
    return rng.choice(ways)


def drawn(rng, count, keys=tuple(VALUES)):
    return [(key, rng.choice(VALUES[key])) for key in rng.choices(keys, k=count)]


def flat(config):
    return flatten(config.values())


@pytest.mark.parametrize("seed", range(40))
def test_the_last_layer_wins_however_each_is_spelt(seed):
    rng = random.Random(seed)
    settings = [("optimizer.name", "sam"), *drawn(rng, 8)]
    files, flags, sets = settings[:4], dict(settings[4:6]), settings[6:]
    write_config(BASE, "0.json")
    for number, setting in enumerate(files, 1):
        own = dict([spelt(*setting, rng)])
        write_config({"extends": f"{number - 1}.json"} | own, f"{number}.json")
    given = {"rho": flags["optimizer.rho"]} if "optimizer.rho" in flags else {}
    given |= {"cflat": True} if flags.get("optimizer.name") == "cflat" else {}
    flagged = [("optimizer.rho", given["rho"])] if "rho" in given else []
    flagged += [("optimizer.name", "cflat")] if "cflat" in given else []
    overrides = [spelt(*setting, rng) for setting in sets]
    ran = flad.run(f"{len(files)}.json", overrides, dry_run=True, quiet=True, **given)["config"]
    assert flatten(ran) == flat(load_config(BASE | dict([*files, *flagged, *sets])))
    assert dict([*files, *flagged, *sets]).items() <= flatten(ran).items()


@pytest.mark.parametrize("backbone", ["mlp", "timm:resnet18"])
@pytest.mark.parametrize("seed", range(20))
def test_setting_one_key_changes_no_other(seed, backbone):
    rng = random.Random(seed)
    start = BASE | {"convnet_type": backbone, "optimizer.name": "flad"} | dict(drawn(rng, 3))
    before = flat(load_config(start))
    for key, value in drawn(rng, 4, [key for key in VALUES if not key.endswith("name")]):
        after, expected = flat(load_config(start, [spelt(key, value, rng)])), before | {key: value}
        if key == "optimizer.lr":  # It replaces the learner's rates, which then have no effect.
            for rate in {"init_lr", "lrate"} - start.keys():
                del after[rate], expected[rate]
        assert after == expected


@pytest.mark.parametrize("seed", range(30))
def test_labels_say_what_ran_in_any_order_of_the_axes(seed):
    rng = random.Random(seed)
    keys = rng.sample(list(VALUES), 3)
    keys = [key for key in keys if key != "optimizer.lr"]  # It would leave lrate idle.
    names = {key: rng.choice([key, {"optimizer.name": "optimizer"}.get(key, key)]) for key in keys}
    axes = {names[key]: VALUES[key][:2] for key in keys}
    others = [key for key in VALUES if key != "optimizer.lr"]
    when = {names[keys[0]]: rng.choice([VALUES[keys[0]][0], NAMES.get(VALUES[keys[0]][0])])}
    when = {axis: value or VALUES[keys[0]][0] for axis, value in when.items() if value != 0}
    overrides = [{"when": when, "set": dict([spelt(*drawn(rng, 1, others)[0], rng)])}]
    sets = drawn(rng, rng.randrange(2), others)
    given = [spelt(*setting, rng) for setting in sets]

    def runs(axes):
        file = {"base": BASE | {"optimizer": "flad"}, "axes": axes, "overrides": overrides}
        return load_sweep(write_config(file), given).cells

    cells = runs(axes)
    for cell in cells:
        assert cell.labels == {names[key]: flat(cell.config)[key] for key in keys}
        assert dict(sets).items() <= flat(cell.config).items()
    reordered = runs(dict(reversed(axes.items())))
    assert {c.folder: c.labels for c in reordered} == {c.folder: c.labels for c in cells}


def sweep_of(axes, given=(), base=BASE, **sections):
    return load_sweep(write_config({"base": base, "axes": axes, **sections}), given).cells


def test_table_1_under_one_optimizer_is_labelled_with_it():
    only = [("optimizer.name", "flad"), ("seed", 1993), ("model_name", ["wa", "foster"])]
    cells = load_sweep(ROOT / "exps/flad/table1.json", only).cells
    assert len(cells) == 8 and {cell.labels["optimizer"] for cell in cells} == {"flad"}
    radii = {cell.labels["model_name"]: cell.config.optimizer.rule.rho for cell in cells}
    assert radii == {"wa": 0.2, "foster": 0.02}


def test_a_group_whose_keys_are_beaten_loses_its_name():
    axes = {"method": {"SGD": {}, "SAM": {"optimizer": "sam", "lrate": 0.3}}}
    labels = [cell.labels["method"] for cell in sweep_of(axes, [("lrate", 0.2)])]
    assert labels == ["SGD", "SAM (lrate=0.2)"]
    labels = [cell.labels["method"] for cell in sweep_of(axes, [("optimizer", "flad")])]
    assert labels == ["optimizer.name=flad", "optimizer.name=flad lrate=0.3"]


def test_a_key_that_a_run_does_not_have_drops_out_for_it():
    axes = {"optimizer.rho": [0.1, 0.3], "optimizer.gamma": [0.01, 0.1]}
    cells = sweep_of(axes | {"optimizer.name": ["sgd", "sam", "flad"]})
    assert sorted(cell.labels["optimizer.name"] for cell in cells) == sorted(
        ["sgd", "sam", "sam", *["flad"] * 4]
    )
    cells = sweep_of({"model_name": ["er", "replay"], "memory_size": [20, 40]})
    assert [cell.labels["memory_size"] for cell in cells] == [ABSENT, 20, 40]


@pytest.mark.parametrize(
    ("axes", "sections", "message"),
    [
        ({"model_name": ["er"], "memory_size": [20, 40]}, {}, "er has no use for it"),
        ({"optimizer": ["sgd", "sam"], "optimizer.gamma": [0.1]}, {}, "optimizer.gamma: unknown"),
        ({"lrat": [0.1, 0.2]}, {}, "Did you mean 'lrate'"),
        ({"lrate": [0.1], "m": {"a": {"lrate": 0.3}}}, {}, "lrate and m both set lrate"),
        (
            {"optimizer": ["sgd", "flad"]},
            {"overrides": [{"when": {"optimizer": "fald"}, "set": {"lrate": 0.3}}]},
            "no run has optimizer=fald. Did you mean 'flad'",
        ),
        ({"lrate": [0.1] * 11}, {"base": BASE | {"seed": [*range(10_000)]}}, "at most 100,000"),
    ],
)
def test_what_fits_no_run_is_refused(axes, sections, message):
    with pytest.raises(InputError, match=message):
        sweep_of(axes, **sections)


def test_conditions_match_names_in_any_spelling():
    overrides = [{"when": {"optimizer": "C-Flat", "model_name": "derpp"}, "set": {"lrate": 0.3}}]
    axes = {"optimizer": ["sgd", "cflat"], "model_name": ["DER++", "er"]}
    cells = sweep_of(axes, overrides=overrides)
    assert [cell.config.options.lrate == 0.3 for cell in cells] == [False, False, True, False]


def test_a_later_optimizer_keeps_the_options_that_it_has():
    file = BASE | {"optimizer": {"name": "flad", "gamma": 0.1, "rho": 0.1, "momentum": 0.5}}
    assert load_config(file, [("optimizer", "sam")]).identity()["optimizer"] == {
        "name": "sam",
        "rho": 0.1,
        "momentum": 0.5,
    }
    stored = load_config(file).values()
    assert load_config(stored, [("optimizer", "adam")]).optimizer.options.base == "adam"
    afresh = load_config(file, [("optimizer", None), ("optimizer", "sam")])
    assert afresh.identity()["optimizer"] == {"name": "sam"}
    assert load_config(BASE | {"cflat": True}, [("cflat", False)]).optimizer.is_plain


def test_another_toolboxs_name_for_a_key_has_its_place_in_the_order():
    slca = {"model_name": "slca", "dataset": "digits", "optimizer.backbone_lr_scale": 0.5}
    assert load_config(slca, [("bcb_lrscale", 0.2)]).optimizer.options.backbone_lr_scale == 0.2


def test_the_budget_that_is_given_last_counts():
    assert load_config("exps/replay.json", [("memory_per_class", 5)]).options.quota(50) == 5
    file = BASE | {"memory_per_class": 5}
    assert load_config(file, [("memory_size", 100)]).options.quota(50) == 2


@pytest.mark.parametrize("flag", [False, True])
def test_the_cflat_repositorys_files_train_as_they_do_there(flag):
    def planned(file, learner):
        values = file | {"model_name": learner}
        return load_config(values, [("cflat", True)] if flag else [])

    assert planned(CFLATS, "wa").options.kd_weighting == "equal"
    assert planned(PYCILS, "wa").options.kd_weighting == "class_share"
    assert planned(PYCILS, "replay").options.epochs == 70
    if flag:
        foster = planned(PYCILS, "foster").optimizer
        assert (foster.options.apply_to, foster.rule.rho) == (["boosting"], 0.2)


@pytest.mark.parametrize("learner", ["aper_adapter", "fecam", "ranpac", "ssiat"])
def test_adam_is_adamw_in_a_references_own_file_only(learner):
    own = {"model_name": learner, "dataset": "cifar224", "optimizer": "adam"}
    pilots = own | {"backbone_type": "vit_base_patch16_224_adapter"}
    assert load_config(own).optimizer.options.name == "adam"
    assert load_config(pilots).optimizer.options.name == "adamw"
    assert load_config(pilots, [("optimizer", "adam")]).optimizer.options.name == "adam"


@pytest.mark.parametrize(
    ("learner", "key", "slip"),
    [
        ("coil", "centres_from_exemplars", False),
        ("coil", "always_transport_back", False),
        ("beefiso", "keep_old_biases", False),
        ("rmm-foster", "rank_in_eval_mode", False),
        ("bic", "double_softmax", True),
        ("ssre", "strongly_augmented_tasks", [1]),
    ],
)
def test_a_slip_is_mended_except_in_the_references_own_file(learner, key, slip):
    ours = load_config({"model_name": learner, "dataset": "cifar100"})
    theirs = load_config(PYCILS | {"model_name": learner})
    assert theirs.values()[key] == slip != ours.values()[key]
    assert key in ours.identity() and key not in theirs.identity()  # Stored runs keep their names.


def test_radii_suit_the_learner_and_the_weights():
    def rule(**keys):
        found = load_config({"dataset": "cifar100", "optimizer": "flad"} | keys).optimizer.rule
        return found.rho, found.gamma

    assert rule(model_name="replay") == (0.2, 0.04)
    assert rule(model_name="foster") == rule(model_name="rmm-foster") == (0.02, 0.04)
    assert rule(model_name="sdlora") == (0.02, 0.004)
    assert rule(model_name="sdlora", pretrained=False) == (0.2, 0.04)
    assert rule(model_name="sdlora", rho=0.2) == (0.2, 0.004)


def test_a_rules_former_default_keeps_its_runs_names(monkeypatch):
    @flad.register_optimizer("mine")
    class Mine(flad.Rule):
        former_defaults = {"strength": 1.0}
        strength: float = 2.0

    def identity(**options):
        return load_config(BASE | {"optimizer": {"name": "mine"} | options}).identity()["optimizer"]

    assert identity(strength=1.0) == {"name": "mine"} != identity()
    shared = "flad.runner.config.optimizer_choice.OptimizerOptions.former_defaults"
    monkeypatch.setattr(shared, {"momentum": 0.5}, raising=False)
    assert identity(strength=1.0, momentum=0.5) == {"name": "mine"}


def test_an_error_names_its_line_whatever_the_folders_are_called():
    path = Path("runner/core/optimizers/torch/mine.py").absolute()
    with pytest.raises(ZeroDivisionError) as caught:
        exec(compile("\n1 / 0", path, "exec"))
    assert f"({path}, line 2)" in located(caught.value)


def test_vtab_keeps_its_domains_together():
    config = {"model_name": "simplecil", "dataset": "vtab"}
    assert load_config(config).split.order(list(map(str, range(50))), 1993) == list(range(50))
    assert load_config(config, [("shuffle", True)]).split.shuffle
