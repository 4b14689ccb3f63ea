"""The fused network and its kernels match the plain network, to rounding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.plain_torch import PlainUNet
from tests.helpers import CPU
from unet_inception import MODELS, Inception
from unet_kit.fast import batch_norm, convolutions, fused_unet, optimize, pooling, winograd
from unet_kit.fast.fused_unet import FusedUNet


@pytest.mark.parametrize("name", ["unet", "inception"])
def test_outputs_gradients_and_statistics_match_independent_network(name, monkeypatch):
    torch.manual_seed(0)
    model, plain = MODELS[name](width=3).double(), PlainUNet(name, 3).double()
    types = nn.Conv2d, nn.BatchNorm2d
    layers = [[m for m in net.modules() if isinstance(m, types)] for net in (model, plain)]
    pairs = list(zip(*layers, strict=True))
    for actual, expected in pairs:
        actual.weight.data = expected.weight.data.clone()
        if actual.bias is not None:
            expected.bias.data = torch.randn_like(expected.bias) / 4
            actual.bias.data = expected.bias.data.clone()

    x, weights = torch.randn(2, 3, 4, 32, 48).double()
    outputs = FusedUNet(model.to(memory_format=torch.channels_last))(x), plain(x)
    torch.testing.assert_close(*outputs)
    (sum(outputs) * weights).sum().backward()
    for actual, expected in pairs:
        for key, parameter in actual.named_parameters():
            torch.testing.assert_close(parameter.grad, getattr(expected, key).grad)

    with torch.no_grad():
        expected = plain.eval()(x).float()  # with the running statistics of the step above
        torch.testing.assert_close(FusedUNet(model).eval()(x).float(), expected)
        actual = optimize.optimize_for_inference(copy.deepcopy(model.float()), CPU)(x)
        assert (actual - expected).norm() < 0.02 * expected.norm()  # possibly in bfloat16
        monkeypatch.setattr(optimize, "get_compute_dtype", lambda device: torch.float32)
        folded = optimize.optimize_for_inference(model, CPU)
        assert isinstance(folded.net, FusedUNet)
        torch.testing.assert_close(folded(x), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_packed_batch_norm_matches_torch(dtype, tolerance):
    torch.manual_seed(0)
    packed = nn.BatchNorm2d(12)
    packed.weight.data, packed.bias.data = torch.randn(2, 12)
    plain = copy.deepcopy(packed)
    x = torch.randn(2, 12, 4, 32) + torch.arange(32) / 8  # the columns differ in their means
    x = x.to(dtype).requires_grad_()
    gradient = x.detach() + torch.randn_like(x)
    results = []
    for y, norm in [(batch_norm.apply_batch_norms(x, [packed]), packed), (plain(x), plain)]:
        assert ("Packed" in y.grad_fn.name()) == (norm is packed)
        gradients = torch.autograd.grad(y, [x, norm.weight, norm.bias], gradient)
        results.append([y, *gradients, norm.running_mean, norm.running_var])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("non_negative", [False, True])
def test_pooling_without_gradient_equals_torch(dtype, non_negative):
    torch.manual_seed(0)
    x = torch.randn(2, 5, 6, 8).to(dtype, memory_format=torch.channels_last)
    assert torch.equal(pooling.downsample_by_max(x.relu()), F.max_pool2d(x.relu(), 2))
    x = x.relu() if non_negative else x
    for size in (2, 3):
        actual = pooling.apply_max_pool(x, size, non_negative)
        assert torch.equal(actual, F.max_pool2d(x, size, 1, 1))


@pytest.mark.parametrize("side", [8, 16, 32])
def test_winograd_output_and_gradients_match_torch(side, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(winograd, "IS_AVX2", True)
    x = torch.randn(1024 // side**2, 128, side, side, requires_grad=True)
    weight = torch.randn(136, 128, 3, 3, requires_grad=True)
    assert winograd.is_faster(x, weight) and not winograd.is_faster(x.bfloat16(), weight)

    outputs = convolutions.convolve_same(x, weight), F.conv2d(x, weight, padding=1)
    gradient = torch.randn_like(outputs[0])
    results = [[y, *torch.autograd.grad(y, [x, weight], gradient)] for y in outputs]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_compiled_block_keeps_gradients_and_statistics():
    """torch.compile functionalises the copies of BatchNorm's concatenated statistics."""
    torch.manual_seed(0)
    plain = Inception(4, 8).double()
    block = copy.deepcopy(plain)
    x = torch.randn(2, 4, 6, 6).double().requires_grad_()  # so that it pools as on a GPU
    weights = torch.randn(2, 32, 6, 6).double()
    compiled = torch.compile(fused_unet.apply_block, backend="aot_eager", fullgraph=True)
    ((compiled(block, x, False) + plain(x)) * weights).sum().backward()
    for actual, expected in zip(block.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)
    for name, statistic in block.named_buffers():
        if "running" in name:
            torch.testing.assert_close(statistic, plain.get_buffer(name))


def test_mps_gets_plain_network_in_contiguous_layout():
    model = MODELS["inception"](width=2)
    assert optimize.optimize_for_training(model, [torch.device("mps")]) is model
    assert all(parameter.is_contiguous() for parameter in model.parameters())
