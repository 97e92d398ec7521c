"""Every numeric option of every learner and rule changes the run, or is reported as idle."""

from pathlib import Path

import pytest
from helpers import MAIN_RULES, MINI, final_state, tiny, train

from flad import InputError
from flad.models import LEARNERS
from flad.optimizers import RULES
from flad.runner.config.plugins import load_learners
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import plan_run, plan_warnings
from flad.utils.hashing import checksum

pytestmark = pytest.mark.usefixtures("no_count_of_operations")
load_learners()
#: What an option needs before it can show in so small a run.
NEEDS = {
    "optimizer.feedback": {
        "optimizer.midpoint": 0.0,
        "optimizer.slope": 10.0,
        "optimizer.level": 0,
    },
}


def other_values(value):
    """Yield values far from this one. A key's limits may refuse some."""
    if type(value) is int:
        yield from dict.fromkeys([value // 2, 2 * value + 1, 1, 0])
    else:
        yield from dict.fromkeys([value / 3, 1 - (1 - value) * 50, 30 * value, 0.5, 0.0])


def schedules(plan):
    """Return all of the plan that reaches a step."""

    def rates(schedule):
        epochs = schedule.epochs
        points = [n / 200 for n in range(200)] if schedule.by_step else range(epochs)
        return [round(schedule.lr * schedule.warmed_factor(epoch), 12) for epoch in points]

    return [
        (p.name, p.steps, p.schedule.batch_size, p.schedule.weight_decay, rates(p.schedule))
        for p in plan
    ]


def outcome(keys):
    results = train(keys)
    figures = {key: value for key, value in results.items() if key.endswith("top1")}
    return checksum([final_state(results["folder"])]), figures


def dead_options(keys, prefix):
    config = load_config(keys)
    options = config.optimizer.rule if prefix else config.options
    outcomes = {}

    def usual_outcome(start):
        if (name := str(start)) not in outcomes:
            outcomes[name] = outcome(start)
        return outcomes[name]

    def has_effect(key, value):
        start = keys | NEEDS.get(key, {})
        whole = start | {"epoch_scale": 1}  # A plan can afford the whole schedule.
        usual = schedules(plan_run(load_config(whole), Path()))
        for other in (other for other in other_values(value) if other != value):
            try:
                changed = load_config(whole | {key: other})
                plan = plan_run(changed, Path())
                reported = any(text.startswith(f"{key} ") for text in plan_warnings(changed, plan))
                if reported or schedules(plan) != usual:
                    return True
                if outcome(start | {key: other}) != usual_outcome(start):
                    return True
            except InputError:
                continue
        return False

    numeric = {prefix + key: value for key, value in options if type(value) in (int, float)}
    return [
        key
        for key, value in numeric.items()
        if key not in config.idle and not has_effect(key, value)
    ]


@pytest.mark.parametrize("single_pass", [False, True], ids=["epochs", "single pass"])
@pytest.mark.parametrize("learner", sorted(LEARNERS))
def test_a_learners_options(learner, single_pass):
    keys = tiny(learner, max_classes=4, test_per_class=4, single_pass=single_pass, batch_size=6)
    keys |= MINI if keys["convnet_type"] == "resnet8" else {}
    assert dead_options(keys, "") == []


@pytest.mark.parametrize("single_pass", [False, True], ids=["epochs", "single pass"])
@pytest.mark.parametrize("rule", MAIN_RULES)
def test_a_rules_options(rule, single_pass):
    if single_pass and RULES[rule].fresh_batches:
        pytest.skip("It reads further batches, which a single pass refuses.")
    keys = tiny(convnet_type="mlp", hidden_sizes=[8], max_classes=2, batch_size=3, optimizer=rule)
    assert dead_options(keys | {"single_pass": single_pass}, "optimizer.") == []
