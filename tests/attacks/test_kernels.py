import itertools

import pytest
import torch
from torch import nn

from flashover.models import kernels
from flashover.models.precision import mixed
from flashover.models.subpixel import SubpixelConv
from flashover.models.winograd import WinogradConv

needs_onednn = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs oneDNN")


def assert_stands_in(kernel, layer, x, tolerance):
    """With an in-place ReLU behind it, as many networks have."""
    x.requires_grad_()
    assert kernel.pays_for(x)
    ours, theirs = kernel(x), layer(x)
    assert torch.allclose(ours, theirs, atol=tolerance)
    upstream = torch.randn_like(theirs) * (theirs.abs() > tolerance)
    ours, theirs = (torch.autograd.grad(y.relu_(), x, upstream)[0] for y in (ours, theirs))
    assert torch.allclose(ours, theirs, atol=tolerance)


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding"),
    [c for c in itertools.product([1, 3, 8], [1, 3, 4, 7], [1, 2, 3], [0, 1, 3]) if c[3] < c[1]],
)
def test_a_convolutions_gradient_is_autograds(channels, kernel, stride, padding, monkeypatch):
    monkeypatch.setattr("flashover.models.kernels._FEW_VALUES", 0)
    conv = nn.Conv2d(channels, 5, kernel, stride, padding).double().requires_grad_(False)
    for kind in (SubpixelConv, kernels.ThinConv) if stride == 1 else (SubpixelConv,):
        assert_stands_in(kind(conv), conv, torch.rand(2, channels, 13, 10, dtype=torch.float64), 1e-9)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(24, 4, 4), (3, 14, 11), (37, 7, 8), (2, 40, 55)])
def test_winograd_is_the_convolution(shape, bias):
    conv = nn.Conv2d(6, 5, 3, padding=1, bias=bias).double().requires_grad_(False)
    assert_stands_in(WinogradConv(conv), conv, torch.randn(shape[0], 6, *shape[1:], dtype=torch.float64), 1e-9)


def test_winograd_rounds_well_within_the_referees_margin():
    conv, x = nn.Conv2d(128, 96, 3, padding=1).requires_grad_(False), torch.randn(8, 128, 8, 8)
    ours, exact = WinogradConv(conv)(x), conv.double()(x.double())
    assert (ours - exact).std() < 5e-6 * exact.std()


@needs_onednn
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(64, 300), (4, 17, 300)])
def test_dense_is_the_linear_layer(shape, bias):
    layer = nn.Linear(300, 100, bias).requires_grad_(False)
    strided = torch.randn(*shape[:-1], 600)[..., ::2]
    assert_stands_in(kernels.Dense(layer), layer, strided, 1e-4)


def test_a_missing_private_operator_or_check_is_harmless(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert not kernels.native_bfloat16(torch.device("cpu"))
    monkeypatch.setattr(kernels, "native_bfloat16", lambda _: True)
    monkeypatch.setattr(kernels, "has_amx", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not kernels.Dense.suits(nn.Linear(300, 100))


def test_mixed_precision_puts_the_attention_flags_back():
    def flags():
        return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()

    before, x = flags(), torch.randn(2, 3, 9, 8)
    with mixed("cpu", torch.bfloat16):
        attended = nn.functional.scaled_dot_product_attention(x, x, x)
    assert attended.dtype == torch.bfloat16
    assert torch.allclose(attended.float(), nn.functional.scaled_dot_product_attention(x, x, x), atol=0.05)
    with pytest.raises(ZeroDivisionError), mixed("cpu", torch.bfloat16):
        1 / 0  # noqa: B018
    assert flags() == before
