"""The C++ kernels on awkward inputs, against stock PyTorch in float64."""

import platform

import pytest
import torch
from torch.nn import functional as F

from flad.convs import create_backbone
from flad.convs.kernels import CPU_KERNELS, conv_kernels, norm_kernels, use_kernels
from flad.convs.kernels.cpu import conv, library, norm
from flad.convs.kernels.cpu.check import check_cpu_kernels
from flad.convs.layers import ConvNorm
from flad.optimizers import Derivatives, ParameterSpace

pytestmark = pytest.mark.usefixtures("compiler")
SAME, BOTH = ((1, 1), (1, 1)), (True, True)


@pytest.fixture
def no_fallback(winograd_at_any_size, monkeypatch):
    for module, name in [
        (conv, "native_forward"),
        (conv, "native_backward"),
        (norm_kernels, "native_forward"),
        (norm_kernels, "native_backward"),
        (norm_kernels, "second_order"),
    ]:
        monkeypatch.delattr(module, name)


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


def stock_convolution(x, weight, grad):
    x, weight = (tensor.double().requires_grad_() for tensor in (x.detach(), weight.detach()))
    y = F.conv2d(x, weight, padding=1)
    return y.detach(), *torch.autograd.grad(y, (x, weight), grad.double())


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-14), (torch.float32, 2e-6)])
@pytest.mark.parametrize(
    ("images", "inputs", "outputs", "height", "width"),
    [
        (1, 16, 16, 1, 1),
        (3, 16, 48, 5, 11),
        (7, 48, 32, 14, 3),
        (9, 64, 64, 8, 8),
        (5, 16, 16, 32, 32),
    ],
)
def test_convolution(images, inputs, outputs, height, width, dtype, bound, no_fallback, threads):
    x = torch.randn(images, inputs, height, width, dtype=dtype)
    weight = torch.randn(outputs, inputs, 3, 3, dtype=dtype)
    grad = torch.randn(images, outputs, height, width, dtype=dtype)
    found = conv.forward(x, weight, SAME), *conv.backward(grad, x, weight, SAME, BOTH)
    for ours, stock in zip(found, stock_convolution(x, weight, grad), strict=True):
        assert error(ours, stock) < bound


def test_strided_and_broadcast_inputs_are_read_by_value(no_fallback):
    x = torch.randn(4, 32, 12, 12, dtype=torch.float64)[::2, 3:19, 1:, ::2]
    weight = torch.randn(16, 16, 3, 3, dtype=torch.float64).transpose(0, 1)
    grad = torch.randn(1, 16, 1, 1, dtype=torch.float64).expand(x.shape)
    bias = torch.randn(32, dtype=torch.float64)[::2]
    y, *gradients = stock_convolution(x, weight, grad)
    torch.testing.assert_close(list(conv.backward(grad, x, weight, SAME, BOTH)), gradients)
    torch.testing.assert_close(
        conv.forward(x, weight, SAME, bias, grad, True), (y + bias.view(-1, 1, 1) + grad).relu()
    )


@pytest.mark.parametrize("training", [True, False])
def test_a_whole_stage_needs_no_fallback(training, no_fallback, threads):
    stage = create_backbone("resnet14").stages[0].train(training)
    x, space = torch.randn(9, 16, 7, 9), ParameterSpace(stage.parameters())

    def product():
        with use_kernels(CPU_KERNELS):
            found = Derivatives(stage(x).square().mean(), space, second_order=True)
        return found.hessian_product(found.gradient)

    first = product()
    assert first.abs().sum() > 0 and torch.equal(first, product())


@pytest.mark.parametrize("training", [True, False])
def test_relu_lets_nan_through(training, no_fallback):
    """Or a diverged run would go on with a finite loss."""
    x = torch.randn(2, 16, 4, 4)
    x[0, 0, 0, 0] = torch.nan
    with torch.no_grad(), use_kernels(CPU_KERNELS):
        assert ConvNorm(16, 16, 3).train(training)(x)[0, :, 0, 0].isnan().all()


def test_statistics_of_a_full_batch_keep_float32_accuracy(no_fallback, threads):
    x, running = torch.randn(128, 16, 32, 32) * 3 + 5, (torch.zeros(16), torch.ones(16), 1, 0)
    norm.forward(x, torch.ones(16), torch.zeros(16), None, running, False)
    assert error(running[0], x.double().mean((0, 2, 3))) < 2e-7
    assert error(running[1], x.double().var((0, 2, 3))) < 2e-7


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.ones(2, 8, 8, 8), "weight": torch.ones(16, 8, 3, 3)},
        {"weight": torch.ones(16, 16, 1, 1)},
        {"geometry": ((2, 2), (1, 1))},
        {"addend": torch.ones(1, 16, 1, 1)},
        {"addend": torch.ones(2, 16, 8, 8, dtype=torch.float64)},
        {"x": torch.ones(16, 8, 8)},
        {"x": torch.ones(2, 16, 8, 8).bfloat16(), "weight": torch.ones(16, 16, 3, 3).bfloat16()},
    ],
)
def test_other_convolutions_go_to_pytorch(change, winograd_at_any_size, monkeypatch):
    monkeypatch.delattr(conv, "call")
    given = {"x": torch.randn(2, 16, 8, 8), "weight": torch.randn(16, 16, 3, 3), "geometry": SAME}
    given |= change
    assert torch.equal(conv.forward(**given), conv_kernels.native_forward(**given))


def test_wrong_shapes_raise_instead_of_reading_past_the_end(winograd_at_any_size):
    x = torch.randn(2, 32, 8, 8)
    with use_kernels(CPU_KERNELS):
        with pytest.raises(RuntimeError, match="channels"):
            ConvNorm(16, 16, 3)(x)
        with pytest.raises(RuntimeError, match="size"):
            ConvNorm(32, 32, 3)(x, shortcut=x[:, :, :4])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86 vector widths")
@pytest.mark.parametrize("width", [16, 64])
def test_the_vector_widths_of_other_processors(width, monkeypatch):
    monkeypatch.setenv("CXX", f"g++ -DVECTOR_BYTES={width}")
    built = library.build.__wrapped__(torch.float32)
    monkeypatch.setattr(library, "build", lambda dtype: built)
    check_cpu_kernels()
    x, weight = torch.randn(8, 16, 8, 8), torch.randn(16, 16, 3, 3)
    assert error(conv.forward(x, weight, SAME), stock_convolution(x, weight, x)[0]) < 2e-6
