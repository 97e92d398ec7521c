"""Habits and layers that users bring to `create_optimizer` and the flatness measures."""

import threading

import pytest
import torch
from helpers import tiny, train
from torch import nn
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional as F

import flad
from flad.analysis import Objective, loss_landscape, sharpness
from flad.convs import create_backbone
from flad.convs.kernels import fuse
from flad.optimizers import NoSecondDerivative, create_optimizer
from flad.runner.training.device.float32 import float32_products

X = torch.linspace(-4, 4, 18, dtype=torch.float64).view(6, 3)


def setting(name="sam"):
    model = nn.Linear(3, 1).double()
    return model, create_optimizer(name, model, lr=0.01), lambda: model(X).square().mean()


def after_another_optimizer(model, optimizer, loss, name):
    create_optimizer(name, model, lr=0.0).step(loss)


def after_a_torch_optimizer(model, optimizer, loss, name):
    loss().backward()
    torch.optim.SGD(model.parameters(), lr=0.0).step()


def after_restoring(model, optimizer, loss, name):
    optimizer.load_state_dict(optimizer.state_dict())
    after_another_optimizer(model, optimizer, loss, name)


def after_a_pass_for_importances(model, optimizer, loss, name):
    model(X).sum().backward()


@pytest.mark.parametrize("name", ["sgd", "sam", "flad"])
@pytest.mark.parametrize(
    "between",
    [
        after_another_optimizer,
        after_a_torch_optimizer,
        after_restoring,
        after_a_pass_for_importances,
    ],
)
def test_gradients_that_other_code_left_behind_do_not_change_a_step(name, between):
    weights = []
    for disturbed in (False, True):
        torch.manual_seed(0)
        model, optimizer, loss = setting(name)
        for _ in range(3):
            if disturbed:
                between(model, optimizer, loss, name)
            optimizer.step(loss)
        weights.append(model.weight)
    assert torch.equal(*weights)


def test_a_loss_may_be_multiplied_by_any_number():
    model = nn.Linear(3, 1)
    start, size = model.weight.detach().clone(), torch.tensor(256.0)
    create_optimizer("sgd", model, lr=1 / 256).step(lambda: model(X.float()).sum() * size)
    torch.testing.assert_close(start - model.weight, X.float().sum(0, keepdim=True))


@pytest.mark.parametrize("name", ["sgd", "sam"])
def test_a_grad_scaler_is_refused_before_any_step(name):
    (model, optimizer, loss), scaler = setting(name), torch.amp.GradScaler("cpu")
    before = model.weight.detach().clone()
    scaler.scale(loss()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer, loss)
    assert torch.equal(model.weight, before)
    optimizer.step(loss)
    assert not torch.equal(model.weight, before)


@pytest.mark.parametrize("name", ["sgd", "sam"])
def test_clipping_shortens_the_step(name):
    model, _, loss = setting()
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    create_optimizer(name, model, lr=0.1, clip_norm=0.01).step(loss)
    after = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert float((after - before).norm()) == pytest.approx(0.1 * 0.01, rel=1e-4)


def test_a_radius_in_a_parameter_group_is_refused():
    model, optimizer, loss = setting()
    with pytest.raises(ValueError, match="rho cannot be set in a parameter group"):
        create_optimizer("sam", model, [{"params": model.parameters(), "rho": 1.0}], lr=0.1)
    optimizer.param_groups[0]["rho"] = 0.5
    with pytest.raises(ValueError, match="scale_rho"):
        optimizer.step(loss)


def test_the_model_inside_a_wrapper_for_several_processes_is_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda _: 2)
    model, optimizer, loss = setting()
    wrapper = object.__new__(nn.parallel.DistributedDataParallel)
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.process_group, wrapper.forward = model, None, model.forward
    wrapper.require_backward_grad_sync = True
    optimizer.step(loss)  # A step of this process alone, which does not pass through the wrapper.
    with wrapper.no_sync():
        optimizer.step(lambda: wrapper(X).square().mean())
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        optimizer.step(lambda: wrapper(X).square().mean())


@pytest.mark.parametrize("inplace", [False, True])
def test_hardsigmoid_has_the_hessian_of_its_formula(inplace):
    first, last = nn.Linear(3, 5).double(), nn.Linear(5, 1).double()
    products = []
    for gate in (lambda z: F.hardsigmoid(z.clone(), inplace), lambda z: (z + 3).clamp(0, 6) / 6):
        objective = Objective(
            nn.ModuleList([first, last]),
            lambda gate=gate: last(first(X) * gate(2 * first(X))).square().mean(),
        )
        products.append(objective.hessian_product(objective.gradient()))
    torch.testing.assert_close(*products)


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def test_a_missing_second_derivative_is_never_taken_for_zero():
    model, optimizer, _ = setting("flad")

    def loss():
        return Cube.apply(model(X)).square().mean()

    with pytest.raises(NoSecondDerivative, match="once_differentiable"):
        optimizer.step(loss)
    with pytest.raises(NoSecondDerivative):
        Objective(model, loss).hessian_product(torch.ones(4, dtype=torch.float64))


@pytest.mark.parametrize("layer", [Cube.apply, lambda x: x * F.multi_margin_loss(x, x.argmin(1))])
def test_such_a_backbone_is_refused_before_any_step(layer, tmp_path):
    @flad.register_backbone("odd")
    class Odd(flad.Backbone):
        feature_size = 4

        def __init__(self, spec):
            super().__init__()
            self.linear = nn.Linear(spec.channels * spec.height * spec.width, 4)

        def forward(self, images):
            return layer(self.linear(images.flatten(1)))

    section = {"name": "gam", "apply_to": "incremental"}
    with pytest.raises(flad.InputError, match="gam takes Hessian products, which odd does not"):
        train(tiny(convnet_type="odd", optimizer=section))
    assert not list(tmp_path.rglob("*.pt"))


def test_a_loss_with_an_inner_gradient_has_a_value():
    model = nn.Linear(3, 1).double()

    def penalty():
        x = X.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    objective, size = (
        Objective(model, penalty, parameters=[model.weight]),
        model.weight.norm().item(),
    )
    assert objective.value() == pytest.approx(6 * size**2)
    line = loss_landscape(objective, [model.weight.detach().flatten()], [[-1.0, 1.0]])
    assert line.tolist() == pytest.approx([0, 24 * size**2])
    assert sharpness(objective, 0.1)[0] == pytest.approx(6 * ((size + 0.1) ** 2 - size**2))


def test_the_built_in_layers_have_the_third_derivative_that_such_a_loss_needs():
    model, images = create_backbone("resnet8").double(), torch.randn(3, 3, 4, 4).double()

    def penalty():
        x = images.clone().requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum()

    objective = Objective(model, penalty, train_mode=True)
    v = objective.random_vector(torch.Generator().manual_seed(0))
    difference = (objective.gradient(1e-8 * v) - objective.gradient(-1e-8 * v)) / 2e-8
    assert (objective.hessian_product(v) - difference).norm() < 1e-5 * difference.norm()


def test_a_kernel_compiles_for_many_shapes_on_another_thread():
    kernel, sums = fuse(lambda x: x.sum(), backend="eager"), []
    kernel(torch.ones(0))  # As in a run, whose forward pass comes first and on this thread.
    thread = threading.Thread(target=lambda: sums.extend(kernel(torch.ones(n)) for n in range(12)))
    thread.start(), thread.join()
    assert sums == list(range(12))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("tf32", [False, True])
def test_precision_is_set_and_restored_whatever_the_caller_chose(device, tf32):
    b = torch.backends
    owners = [b, b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv]
    original = [owner.fp32_precision for owner in owners]
    with b.flags(fp32_precision="tf32"):
        chosen = [owner.fp32_precision for owner in owners]
        with float32_products(torch.device(device), tf32):
            assert b.mkldnn.matmul.fp32_precision in ("none", "ieee")
            if device == "cuda":
                assert b.cudnn.allow_tf32 == b.cuda.matmul.allow_tf32 == tf32
        assert [owner.fp32_precision for owner in owners] == chosen
    assert [owner.fp32_precision for owner in owners] == original
    assert torch.get_float32_matmul_precision() == "highest" and b.cudnn.allow_tf32
