import ast
import copy
import gc
import io
import json

import pytest
import torch
from helpers import DATA, ROOT
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from flad.optimizers import create_optimizer

REFERENCE = json.loads((DATA / "optimizer-steps.json").read_text())
SHARP = ["sam", "gam", "gam_accelerated", "cflat", "flad", "entropy"]
SHARP += ["asam", "gsam", "fsam", "looksam", "cflat_plus"]
EVERY = ["sgd", "adam", "adamw", *SHARP]
#: C-Flat++ would begin with a plain step on these small gradients.
EAGER = {"cflat_plus": {"level": 0.0}}
BATCHES = [
    (torch.tensor(batch["x"], dtype=torch.float64), torch.tensor(batch["y"]))
    for batch in REFERENCE["batches"]
]


def reference_model():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    vector_to_parameters(
        torch.tensor(REFERENCE["initial"], dtype=torch.float64), model.parameters()
    )
    return model


def weights(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def take_steps(model, optimizer, batches=BATCHES):
    for x, y in batches:
        optimizer.step(lambda x=x, y=y: F.cross_entropy(model(x), y))
    return weights(model)


def trained(name, **options):
    model = reference_model()
    return take_steps(model, create_optimizer(name, model, **{"lr": 0.1} | options))


def normalised_model():
    layers = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.4), nn.Linear(6, 3)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])
def test_reference_steps(case):
    expected = torch.tensor(case["final"], dtype=torch.float64)
    torch.testing.assert_close(
        trained(case["name"], **case["options"]), expected, rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_plain_optimizers_are_torchs(name):
    model = reference_model()
    stock = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    optimizer = stock(model.parameters(), lr=0.1)
    for x, y in BATCHES:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert torch.equal(trained(name), weights(model))


def derivatives(w, x, y):
    """The reference model's g and H·unit(g), from a dense Hessian."""

    def loss(w):
        hidden = torch.tanh(x @ w[:12].view(4, 3).T + w[12:16])
        return F.cross_entropy(hidden @ w[16:28].view(3, 4).T + w[28:], y)

    g = torch.func.grad(loss)(w)
    return g, torch.autograd.functional.hessian(loss, w) @ (g / g.norm())


@pytest.mark.parametrize("direction", ["noise", "batch", "full", "previous"])
def test_flad_directions_against_a_dense_hessian(direction):
    w, averages, last = weights(reference_model()), [0, 0], None
    for x, y in BATCHES:
        now = derivatives(w, x, y)
        averages = [0.9 * a + 0.1 * v for a, v in zip(averages, now, strict=True)]
        noise = [v - a for v, a in zip(now, averages, strict=True)]
        d0, d1 = {"noise": noise, "batch": now, "full": averages, "previous": last or now}[
            direction
        ]
        g = derivatives(w + 0.2 * d0 / d0.norm(), x, y)[0]
        h = derivatives(w + 0.2 * d1 / d1.norm(), x, y)[1]
        w, last = w - 0.1 * (g + 0.04 * h), now
    torch.testing.assert_close(trained("flad", direction=direction), w, rtol=0, atol=1e-9)


def test_random_directions_have_length_rho_and_never_repeat():
    model, visited = reference_model(), []
    optimizer = create_optimizer("flad", model, lr=0, direction="random")

    def closure():
        visited.append(weights(model))
        return F.cross_entropy(model(BATCHES[0][0]), BATCHES[0][1])

    optimizer.step(closure), optimizer.step(closure)
    offsets = torch.stack([visited[i] - visited[0] for i in (1, 2, 4, 5)])
    torch.testing.assert_close(offsets.norm(dim=1), torch.full((4,), 0.2, dtype=torch.float64))
    assert torch.pdist(offsets).min() > 0.1


def test_flad_without_decomposition_is_sam_or_gam():
    torch.testing.assert_close(trained("flad", sigma=0, gamma=0), trained("sam"))
    torch.testing.assert_close(trained("flad", sigma=0, zeroth_order=False), trained("gam"))


@pytest.mark.parametrize("name", ["sam", "cflat"])
def test_radius_zero_is_sgd(name):
    torch.testing.assert_close(trained(name, rho=0), trained("sgd"))


def test_radius_schedule_scales_rho():
    model = reference_model()
    optimizer = create_optimizer("cflat", model, lr=0.1)
    optimizer.scale_rho(0.5)
    torch.testing.assert_close(take_steps(model, optimizer), trained("cflat", rho=0.1))


def test_entropy_noise_has_the_stated_scale():
    model = nn.Linear(20000, 1, bias=False)
    before = weights(model)
    optimizer = create_optimizer("entropy", model, lr=1, inner_steps=1, inner_lr=0.08, noise=1.0)
    optimizer.step(lambda: model.weight.sum() * 0)
    assert (weights(model) - before).std() == pytest.approx(0.25 * 0.08 / 0.04**0.5, rel=0.03)


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in EVERY if name not in ("looksam", "cflat_plus")]
    + [("flad", {"gamma": 0}), ("flad", {"zeroth_order": False}), ("msam", {"momentum": 0.9})]
    + [(name, {"period": 3}) for name in ("flad", "gam", "looksam")],
)
def test_expected_and_counted_passes_are_the_passes_taken(name, options):
    model, calls = reference_model(), {"forward": 0, "backward": 0}
    optimizer = create_optimizer(name, model, lr=0.1, **options)
    model[0].weight.register_hook(lambda _: calls.update(backward=calls["backward"] + 1))
    model.register_forward_hook(lambda *_: calls.update(forward=calls["forward"] + 1))
    take_steps(model, optimizer, BATCHES)
    for passes in (optimizer.tally[1:3], [3 * mean for mean in optimizer.rule.passes]):
        assert calls == pytest.approx({"forward": passes[0], "backward": sum(passes)})


@pytest.mark.parametrize("name", [*SHARP, "msam"])
def test_not_sharp_is_plain_with_unbroken_momentum(name):
    model = reference_model()
    optimizer = create_optimizer(name, model, lr=0.1, momentum=0.9)
    optimizer.sharp = False
    assert torch.equal(take_steps(model, optimizer), trained("sgd", momentum=0.9))


@pytest.mark.parametrize("name", EVERY)
def test_loss_and_buffers_are_those_of_one_pass_at_w(name):
    model, (x, y) = normalised_model(), BATCHES[0]
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    loss = create_optimizer(name, model, lr=0.1).step(lambda: F.cross_entropy(model(x), y))
    torch.manual_seed(1)
    assert loss == F.cross_entropy(twin(x), y) and loss.grad_fn is None
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("name", SHARP)
def test_dropout_masks_repeat_within_a_step_except_on_fresh_batches(name):
    model, masks = normalised_model(), []
    model[3].register_forward_hook(
        lambda _, __, out: masks.append(tuple((out == 0).flatten().tolist()))
    )
    optimizer = create_optimizer(name, model, lr=0.1)
    take_steps(model, optimizer, BATCHES[:2])
    assert len(set(masks)) == (len(masks) if name == "entropy" else 2)


@pytest.mark.parametrize("name", SHARP)
def test_a_failed_step_leaves_no_trace(name):
    model, (x, y) = normalised_model().eval(), BATCHES[0]
    model[1].train()
    twin, before, calls = copy.deepcopy(model), copy.deepcopy(model.state_dict()), []
    options = {"lr": 0.1} | ({"noise": 0} if name == "entropy" else EAGER.get(name, {}))
    optimizer = create_optimizer(name, model, **options)

    def failing():
        calls.append(model(x))
        if len(calls) == 2:
            raise KeyError("lost")
        return F.cross_entropy(calls[-1], y)

    with pytest.raises(KeyError):
        optimizer.step(failing)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(
        take_steps(model, optimizer), take_steps(twin, create_optimizer(name, twin, **options))
    )


@pytest.mark.parametrize("name", EVERY)
def test_groups_schedulers_frozen_and_unreached_parameters(name):
    model = reference_model()
    model[0].bias.requires_grad_(False)
    unreached, before = nn.Parameter(torch.ones(2, dtype=torch.float64)), copy.deepcopy(model)
    groups = [
        {"params": [*model[0].parameters(), unreached]},
        {"params": [model[2].weight], "lr": 0},
    ]
    optimizer = create_optimizer(name, model, groups, lr=0.1, weight_decay=0.1)
    optimizer.add_param_group({"params": [model[2].bias]})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0)
    moved = take_steps(model, optimizer)
    same = [torch.equal(a, b) for a, b in zip(model.parameters(), before.parameters(), strict=True)]
    assert same == [False, True, True, False]
    assert unreached.grad is None and unreached.tolist() == [1, 1]
    scheduler.step()
    assert torch.equal(take_steps(model, optimizer), moved)


def test_freezing_part_way_keeps_the_other_averages():
    model = reference_model()
    optimizer = create_optimizer("flad", model, lr=0.1, lambda0=0.5)
    take_steps(model, optimizer, BATCHES[:1])
    before = optimizer.state_dict()["rule"]["memory"]["m"]
    model[0].requires_grad_(False)
    (gradient,) = torch.autograd.grad(
        F.cross_entropy(model(BATCHES[1][0]), BATCHES[1][1]), model[2].bias
    )
    take_steps(model, optimizer, BATCHES[1:2])
    torch.testing.assert_close(
        optimizer.state_dict()["rule"]["memory"]["m"][3], (before[3] + gradient) / 2
    )


@pytest.mark.parametrize("base", ["sgd", "adam"])
@pytest.mark.parametrize("name", [*SHARP, "msam"])
def test_state_round_trips_as_plain_data(name, base):
    options = {"base": base, "lr": 0.05} | ({"momentum": 0.9} if base == "sgd" else {})
    model, buffer = reference_model(), io.BytesIO()
    optimizer = create_optimizer(name, model, **options)
    take_steps(model, optimizer)
    torch.save(optimizer.state_dict(), buffer)
    twin = copy.deepcopy(model)
    restored = create_optimizer(name, twin, **options | {"lr": 123.0})
    restored.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    ends = []
    for pair in ((model, optimizer), (twin, restored)):
        torch.manual_seed(2)
        pair[1].param_groups[0]["lr"] /= 2
        ends.append(take_steps(*pair))
    assert torch.equal(*ends)


@pytest.mark.parametrize("name", EVERY)
def test_zero_gradient_gives_no_nan_and_no_graph_is_left(name):
    model = nn.Linear(2, 2)
    optimizer = create_optimizer(name, model, lr=0.1)
    optimizer.step(lambda: model(torch.ones(2)).square().sum() * 0)
    optimizer.step(lambda: model.weight.sum())
    assert weights(model).isfinite().all()
    held = [
        *optimizer.state_tensors(),
        model.weight.grad,
        *gc.get_referents(*vars(optimizer).values()),
    ]
    assert all(t.grad_fn is None for t in held if isinstance(t, torch.Tensor))


@pytest.mark.parametrize("name", ["sgd", "sam"])
def test_autocast_sees_the_current_weights(name):
    model, seen = nn.Linear(4, 1), []

    def closure():
        seen.append(model(torch.ones(1, 4)).sum())
        return seen[-1]

    optimizer = create_optimizer(name, model, lr=1)
    with torch.autocast("cpu", torch.bfloat16):
        optimizer.step(closure), optimizer.step(closure)
    assert len({value.item() for value in seen}) == len(seen)


@pytest.mark.parametrize("name", ["gam", "flad"])
def test_attention_has_hessian_products(name):
    layer, x = (
        nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True),
        torch.randn(2, 3, 8),
    )
    optimizer = create_optimizer(name, layer, lr=0.05, rho=0.01)
    losses = [optimizer.step(lambda: (layer(x) - 1).square().mean()) for _ in range(5)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", ["sgd", "flad"])
def test_misuse_is_explained(name):
    model = nn.Linear(2, 1)
    optimizer = create_optimizer(name, model, lr=0.1)
    with pytest.raises(RuntimeError, match="called backward"):
        optimizer.step(lambda: model(torch.ones(2)).sum().backward())
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="scalar tensor"):
        optimizer.step(lambda: model(torch.ones(2)).item())
    with pytest.raises(TypeError, match="closure"):
        optimizer.step()
    with pytest.raises(ValueError, match="Did you mean 'momentum'"):
        create_optimizer(name, model, momentun=0.9)


def test_the_package_imports_nothing_from_the_rest():
    for path in (ROOT / "optimizers").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 1 or (not node.level and not node.module.startswith("flad"))
