"""GEM, COIL, BEEF, TagFex and RMM: PyCIL's numbers, and what makes each that method."""

import copy
from pathlib import Path

import pytest
import torch
from helpers import ROOT, AtPhases, assert_same_run, learner_of, tiny, train, with_stops
from scipy.optimize import linear_sum_assignment
from torch.nn import functional as F

import flad
from flad.models import LEARNERS, InputError, TaskData, coil, gem, infer, tagfex
from flad.models.beef import FusedHead
from flad.optimizers import Derivatives, ParameterSpace, twice_differentiable
from flad.runner.config.plugins import load_learners
from flad.runner.config.resolution import load_config
from flad.runner.training.loader import PhaseLoader, begin
from flad.runner.training.plan import dry_run_phases, plan_run, plan_tasks
from flad.utils.data.task_samples import union

load_learners()
COMMON = {
    "dataset": "digits",
    "convnet_type": "resnet8",
    "crop_padding": 1,
    "train_per_class": 8,
    "test_per_class": 4,
    "batch_size": 12,
    "memory_size": 16,
    "init_cls": 3,
    "increment": 2,
    "max_classes": 7,
    "device": "cpu",
}
STEPPED = {"init_epoch": 2, "epochs": 2, "init_milestones": [1], "milestones": [1]}
RATES = {"memory_size": 8, "m_rate_list": [0.4, 0.0, 0.6], "c_rate_list": [0.0, 0.4, 0.3]}
CASES = {
    "gem": STEPPED | {"init_cls": 2, "max_classes": 6},
    # A large γ, or the transport to the old classes would hardly show.
    "coil": {"convnet_type": "cosine_resnet14", "init_cls": 2, "max_classes": 8, "reg_term": 10.0}
    | {"epochs": 2, "milestones": [1]},
    "beefiso": {"init_epochs": 2, "expansion_epochs": 1, "fusion_epochs": 2, "fixed_memory": False},
    # z_m learns slowly here, so that its transfer is switched off in some steps.
    "tagfex": STEPPED
    | {"increment": 3, "max_classes": 9, "epochs": 3, "milestones": [2], "trans_cls_factor": 0.01}
    | {"proj_hidden_dim": 32, "proj_output_dim": 8},
    "rmm-icarl": STEPPED | RATES,
    "rmm-foster": RATES | {"init_epochs": 2, "boosting_epochs": 1, "compression_epochs": 1},
}
#: Each phase's mean loss in its last epoch, and then the norm of the final test logits. They come
#: from PyCIL's learners (commit f3509b8, POT 0.9.7) in float64, which were given the newly drawn
#: weights, the batches and the noise of the runs above.
PYCIL = {
    "gem": [0.788513028, 0.439862834, 1.520326689, 11.011678287],
    "coil": [0.653839496, 2.757472125, 4.982525505, 6.332947972, 1.303616912],
    "beefiso": [0.992857716, 1.076217787, 1.316421141, 1.458052722, 1.90137947, 19.709130057],
    "tagfex": [4.095189024, 8.439728966, 10.140299604, 39.713067835],
    "rmm-icarl": [1.021912637, 2.704904423, 3.202997767, 14.73203144],
    "rmm-foster": [0.971458574, 4.260689038, 1.66095194, 6.316543254, 1.983113319, 16.063175765],
}
MLP = {"convnet_type": "mlp", "hidden_sizes": [8]}


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns a case's results, and a function for a task's learner, with other keys, and data."""
    runs = {}

    def case(name):
        if name not in runs:
            as_in_pycil = LEARNERS[name].translate_reference(COMMON | CASES[name])
            results = train({"model_name": name} | as_in_pycil, folder)
            run = flad.load(results["folder"])
            runs[name] = results, run, run.scenario()
        results, run, scenario = runs[name]

        def after(task, **keys):
            learner = run.after(task).learner
            learner.options = learner.options.model_copy(update=keys)
            return learner, TaskData(scenario.train[task], union(scenario.train[: task + 1]))

        return results, after, scenario

    folder = tmp_path_factory.mktemp("runs")
    return case


def step_of(learner, data, index=0, last=False):
    """Enter a phase, and return it, its parameters and its first or last prepared batch."""
    phase = learner.phases()[index]
    parameters = [p for group in phase.enter(learner) for p in group["params"]]
    loader = PhaseLoader(phase, learner.training_samples(data), data, ("test",))
    with torch.no_grad():
        raw = next(loader.steps(loader.starts[-2] if last else 0))
        return phase, parameters, phase.prepare(begin(phase, loader.transform, raw))


def rehearsed(keys):
    config = load_config(keys)
    return dry_run_phases(config, plan_tasks(config, Path("data")))


@pytest.mark.parametrize("name", CASES)
def test_a_whole_run_gives_pycils_numbers(name, trained):
    results, _, scenario = trained(name)
    logits, _ = infer(learner_of(results).network, union(scenario.test))
    found = [phase["final_loss"] for phase in results["phases"] if phase["steps"]]
    # FOSTER's class weights are float32.
    tolerance = 1e-5 if name == "rmm-foster" else 1e-8
    assert [*found, float(logits.norm())] == pytest.approx(PYCIL[name], tolerance)


STANDARD = ("initial", 200, 0.1, 5e-4, (60, 120, 170))
COSINE = ("initial", 200, 0.1, 5e-4, "cosine")
FIXED = {"memory_per_class": 20, "fixed_memory": False}
SHIPPED = {
    "gem": ([STANDARD, ("main", 100, 0.1, 2e-4, (30, 60, 80))], FIXED),
    "coil": (
        [("initial", 160, 0.1, 5e-4, (80, 120)), ("main", 160, 0.1, 5e-4, (80, 120))],
        FIXED | {"sinkhorn": 0.464, "norm_term": 3.0, "reg_term": 1e-3, "calibration_term": 1.5},
    ),
    "beefiso": (
        [COSINE, ("expansion", 170, 0.1, 5e-4, "cosine"), ("fusion", 60, 0.05, 5e-4, "cosine")],
        {"fixed_memory": True, "logits_alignment": 1.7, "energy_weight": 0.01, "T": 2, "lr": 0.1}
        | {"is_compress": False, "reduce_batch_size": False, "num_workers": 8, "init_epochs": 200},
    ),
    "tagfex": (
        [STANDARD, ("main", 170, 0.1, 2e-4, (80, 120, 150))],
        {"aug": 2, "init_interpolation_factor": 0.95, "infonce_temp": 0.2, "infonce_kd_temp": 0.2}
        | {"kd_temp": 2, "proj_hidden_dim": 2048, "proj_output_dim": 1024, "attn_num_heads": 8}
        | {"contrast_factor": 1, "contrast_kd_factor": 2, "aux_factor": 2, "trans_cls_factor": 1}
        | {"transfer_factor": 1, "ta_convnet_type": "resnet18"},
    ),
    "rmm-icarl": (
        [STANDARD, ("main", 170, 0.1, 2e-4, (80, 120))],
        {"m_rate_list": [0.8, 0.8, 0.6, 0.6, 0.6, 0.6], "c_rate_list": [0, 0, 0.1, 0.1, 0.1, 0]},
    ),
    "rmm-foster": (
        [COSINE, ("boosting", 170, 0.1, 5e-4, "cosine"), ("compression", 130, 0.1, 0, "cosine")],
        {"m_rate_list": [0.3, 0.3, 0.3, 0.4, 0.4, 0.4], "beta1": 0.97, "beta2": 0.97, "oofc": "ft"},
    ),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_the_defaults_are_pycils_and_its_keys_load(name):
    schedules, keys = SHIPPED[name]
    ours = load_config(ROOT / "exps" / f"{name}.json")
    bare = {"model_name": name, "dataset": "cifar100"}
    theirs = load_config(bare | keys | {"memory_size": 2000, "device": ["0"], "prefix": "theirs"})
    assert ours.options == theirs.options == load_config(bare).options
    assert ours.settings.convnet_type == theirs.settings.convnet_type
    plan = plan_run(load_config(bare | MLP | {"max_classes": 20}), Path("data"))
    found = [(phase.name, phase.schedule) for phase in plan if not phase.fit]
    assert {s.batch_size for _, s in found} == {128}
    assert schedules == [
        (phase, s.epochs, s.lr, s.weight_decay, s.milestones or s.shape) for phase, s in found
    ]


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("rmm-icarl", {"prefix": "pretrain-rmm"}, "search for RMM's rates"),
        ("rmm-icarl", {"m_rate_list": [1.0]}, "m_rate_list: must be less than 1"),
        ("rmm-foster", {"fixed_memory": True}, "fixed_memory: .*rates"),
        ("beefiso", {"is_compress": True}, "is_compress: .* for false only"),
        ("tagfex", {"aug": 1}, "aug: .* for 2 only"),
        ("tagfex", {"attn_num_heads": 3}, "must divide the backbone's 8 features"),
    ],
)
def test_what_cannot_work_is_refused_before_training(name, keys, words):
    with pytest.raises(InputError, match=words):
        list(rehearsed({"model_name": name, "dataset": "cifar100"} | MLP | keys))


@pytest.mark.parametrize(
    ("name", "index", "last"),
    [("coil", 1, False), ("coil", 1, True), ("beefiso", 0, False), ("tagfex", 0, False)],
)
def test_a_hessian_product_is_the_slope_of_the_steps_gradient(name, index, last, trained):
    phase, parameters, batch = step_of(*trained(name)[1](1), index, last)
    space = ParameterSpace(parameters)
    weights, vector = space.read(), F.normalize(torch.randn(space.size), dim=0)
    with twice_differentiable():
        product = Derivatives(phase.evaluate(batch), space, True).hessian_product(vector)

    def gradient(offset):
        space.write(weights + offset * vector)
        return Derivatives(phase.evaluate(batch), space).gradient

    slope = (gradient(1e-6) - gradient(-1e-6)) / 2e-6
    assert (product - slope).norm() < 1e-6 * slope.norm()


@pytest.mark.parametrize(
    ("direction", "constraints", "expected"),
    [
        ([1, -1], [[0, 2]], [1, 0]),
        ([1, 1], [[0, 2]], [1, 1]),
        ([1, -1], [[0, 2], [0, 1], [0, 0]], [1, 0]),  # G need not have full rank.
        ([1, -1, 3], [[0, 1, 0], [-1, -1, 0]], [0, 0, 3]),  # Obeying one would break the other.
    ],
)
def test_gem_follows_the_nearest_direction_that_opposes_no_task(direction, constraints, expected):
    found = gem.project(*(torch.tensor(x).double() for x in (direction, constraints)))
    assert found.tolist() == pytest.approx(expected)


def test_gem_has_a_constraint_for_each_true_task_and_trains_on_new_images():
    def look(view, phase):
        learner, train_sets = view.learner, view.scenario.train
        if learner.task.index == 2:
            _, _, batch = step_of(learner, TaskData(train_sets[2], union(train_sets)))
            bias = batch.constants[:, -6:]  # The head's bias comes last.
            assert (bias != 0).tolist() == [
                [c < 3 for c in range(6)],
                [c in (3, 4) for c in range(6)],
            ]
            seen.append(batch.labels.unique().tolist())

    seen = []
    results = train(tiny("gem", **MLP, task_sizes=[3, 2, 1]), observers=[AtPhases(look)])
    assert seen == [[5]] and [phase["images"] for phase in results["phases"]] == [36, 24, 12]


def test_coils_plan_has_uniform_marginals_and_tends_to_the_cheapest_matching():
    plan = coil.transport_plan(torch.rand(6, 2), 0.464)
    torch.testing.assert_close(plan.sum(0), torch.full((2,), 1 / 2))
    torch.testing.assert_close(plan.sum(1), torch.full((6,), 1 / 6))
    cost = 10 + torch.rand(5, 5)  # exp(−cost/0.01) is zero in float64.
    matching = linear_sum_assignment(cost.numpy())[1].tolist()
    assert coil.transport_plan(cost, 0.01).argmax(1).tolist() == matching


def test_coils_options_mend_what_pycil_does(trained):
    after = trained("coil")[1]
    assert after(2)[0].old_rows.any() and not after(3)[0].old_rows.any()
    learner, data = after(3, always_transport_back=True, centres_from_exemplars=True)
    step_of(learner, data, 1, last=True)
    assert learner.old_rows.norm(dim=1).min() > 0
    with torch.no_grad():
        learner.transport_forward(TaskData(data.new, None))
    lengths = learner.network.head.weight.norm(dim=1)
    torch.testing.assert_close(lengths[6:].mean(), lengths[:6].mean())


def test_coil_resumes_between_two_transports():
    config = tiny("coil", **MLP, max_classes=4, batch_size=16, reg_term=10.0)
    unbroken, (resumed, stops) = train(config, "unbroken"), with_stops(config, 4)
    assert stops > 1 and learner_of(resumed).old_rows.any()
    assert_same_run(unbroken, resumed)


@pytest.mark.parametrize("keep_bias", [False, True])
@torch.no_grad()
def test_beefs_head_shifts_an_old_tasks_logits_together(keep_bias):
    earlier = FusedHead(4, [], 2).grown([2], 3, keep_bias)
    for parameter in earlier.parameters():
        parameter.normal_()
    head, old, newest = earlier.grown([2, 3], 1, keep_bias), torch.randn(5, 8), torch.randn(5, 4)
    head.alpha.normal_(), head.beta.normal_()
    before = earlier(old) - (0 if keep_bias else earlier(0 * old))
    u = head.linear(newest)
    shift = ((1 + head.alpha) * u[:, :2] + head.beta)[:, [0, 0, 1, 1, 1]]
    expected = torch.cat([before + shift, u[:, 2:3]], 1)
    torch.testing.assert_close(head(torch.cat([old, newest], 1)), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_beefs_frozen_backbones_drift_unless_told_not_to(frozen, trained):
    learner, data = trained("beefiso")[1](2, freeze_statistics=frozen)
    for index, drifting in enumerate([[False, True, False], [False, True, True]]):
        before = copy.deepcopy(learner.feature_parts())
        step_of(learner, data, index)
        moved = [
            not torch.equal(old.stem.norm.running_mean, new.stem.norm.running_mean)
            for old, new in zip(before, learner.feature_parts(), strict=True)
        ]
        assert moved == [drifts and not frozen for drifts in drifting]


def test_beef_can_hide_only_each_images_own_entry(trained):
    learner, data = trained("beefiso")[1](2, mask_own_entry=True, energy_weight=1.0)
    phase, _, batch = step_of(learner, data)
    entries = torch.tensor([0, 0, 0, 1, 1, 2, 3])[batch.labels]
    real = learner.outputs(batch.images)[0] / torch.tensor([1.7, 1.7, 1, 1])
    made_up = torch.cat(learner.outputs(batch.constants), 1).exp()
    rows = torch.arange(len(entries))
    chances = made_up[rows, 4 + batch.labels] / (made_up.sum(1) - made_up[rows, entries])
    expected = F.cross_entropy(real, entries) - chances.log().mean()
    torch.testing.assert_close(phase.evaluate(batch), expected)


def test_beef_can_shrink_its_batches():
    keys = {"model_name": "beefiso", "dataset": "digits", "increment": 2, "reduce_batch_size": True}
    sizes = [p.schedule.batch_size for _, p, _ in rehearsed(keys | MLP) if p.name != "fusion"]
    assert sizes == [128, 128, 85, 63, 50]


def test_tagfexs_contrast_pairs_each_image_with_its_other_view():
    rows = torch.tensor([[1.0, 0], [0, 1], [1, 1], [-1, 1]])
    assert float(tagfex.info_nce(rows, rows, 0.2)) == pytest.approx(0.368583, abs=1e-6)


def test_tagfex_decides_once_a_step_whether_to_transfer(trained):
    learner, data = trained("tagfex")[1](1, trans_cls_factor=0.0)
    phase, _, batch = step_of(learner, data)
    fresh = dict(batch.constants)
    with torch.no_grad():
        learner.network.head.bias[0] += 9  # Now z_m is the better classifier,
        transferring = phase.evaluate(batch)
        learner.merged_head.weight *= -99  # and now the worse.
        assert phase.evaluate(batch) == transferring
        assert phase.evaluate(batch._replace(constants=fresh)) < transferring


def test_tagfex_takes_a_batch_without_new_images(trained):
    phase, parameters, batch = step_of(*trained("tagfex")[1](1))
    loss = phase.evaluate(batch._replace(labels=batch.labels % 3))
    assert (
        loss.isfinite() and Derivatives(loss, ParameterSpace(parameters)).gradient.isfinite().all()
    )


def test_rmm_trades_new_images_for_exemplars_and_favours_easy_classes(trained):
    results, after, _ = trained("rmm-icarl")
    # The budgets are 8 + ⌊0.4·2·8⌋ = 14, the same again, and 8 + ⌊0.6·2·8⌋ = 17.
    lengths = [[len(rows) for rows in after(task)[0].exemplars] for task in range(2)]
    assert lengths[0] == [4, 4, 4] and lengths[1][:3] == [2, 2, 2]
    learner, data = after(1)
    losses = F.cross_entropy(infer(learner.network, data.new)[0], data.new.labels, reduction="none")
    harder = int(losses[data.new.labels == 4].mean() > losses[data.new.labels == 3].mean())
    assert (lengths[1][3 + harder], lengths[1][4 - harder]) == (1, 2)  # ⌊2·0.6⌋ and ⌊2·1.4⌋
    assert [phase["images"] for phase in results["phases"]] == [24, 16 + 12, 2 * 3 + 9]


def test_rmms_shipped_rates_triple_the_memory():
    keys = {"model_name": "rmm-icarl", "dataset": "cifar100", "init_cls": 50} | MLP
    assert [images for _, _, images in rehearsed(keys)][:3] == [25000, 1000 + 6000, 2000 + 6000]


@pytest.mark.parametrize("eval_mode", [False, True])
@torch.no_grad()
def test_rmms_first_ranking_moves_the_statistics_unless_told_not_to(eval_mode, trained):
    learner, data = trained("rmm-icarl")[1](0, rank_in_eval_mode=eval_mode, images_per_class=5)
    before, learner.exemplars = infer(learner.network, data.new)[0], []
    learner.remember(data)
    assert torch.equal(infer(learner.network, data.new)[0], before) == eval_mode
    assert learner.budget == 8 + 4


def test_the_log_says_what_rmm_and_coil_really_keep(trained):
    rmm, transported = (
        Path(trained(name)[0]["folder"], "train.log").read_text() for name in ("rmm-icarl", "coil")
    )
    assert "Memory: 8 images (memory_size), and as many more" in rmm
    assert "Memory after task 0: 12 images, up to 4 a class\n" in rmm
    assert "Memory: 16 images" in transported and "one look at all earlier images" in transported
