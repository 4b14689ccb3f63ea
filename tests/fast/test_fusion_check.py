"""The fused network replaces only the unedited networks."""

import copy
import logging

import pytest
import torch
from torch import nn

from tests.helpers import CPU, ROOT
from unet_inception import MODELS
from unet_kit.fast import optimize
from unet_kit.fast.fusion_check import is_fusable

SOURCE = (ROOT / "unet_inception.py").read_text("utf-8")
EDITS = {
    "detach": ("skips.append(x)", "skips.append(x.detach())"),
    "input clamp": ("        skips = []", "        x = x.clamp(-9, 9)\n        skips = []"),
    "rare dropout": ("self.bottom(x)", "self.bottom(F.dropout(x) if torch.rand(1) < 0.1 else x)"),
    "activation": ("nn.ReLU(inplace=True)", "nn.LeakyReLU()"),
    "upsampling": ('mode="nearest"', 'mode="bilinear"'),
    "downsampling": ("nn.MaxPool2d(2)", "nn.AvgPool2d(2)"),
    "branch pooling": ("nn.MaxPool2d(3, stride=1, padding=1)", "nn.MaxPool2d(5, 1, 2)"),
    "branch order": ("self.one(x), self.three(x)", "self.three(x), self.one(x)"),
    "padding mode": ("bias=False)", "bias=False, padding_mode='reflect')"),
    "momentum": ("nn.BatchNorm2d(filters)", "nn.BatchNorm2d(filters, momentum=None)"),
    "extra layer": ("nn.ReLU(inplace=True),", "nn.ReLU(), nn.Dropout2d(0.1),"),
    "head": ("nn.Conv2d(channels, classes, 1)", "nn.Conv2d(channels, classes, 3, padding=1)"),
}


def build_edited_model(old, new):
    assert old in SOURCE
    namespace = {"__name__": "edited"}
    exec(SOURCE.replace(old, new), namespace)
    return namespace["InceptionUNet"](width=2)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("width", [1, 12, 32])
def test_unedited_networks_are_fusable(name, width):
    with torch.device("meta"):
        assert is_fusable(MODELS[name](width=width))


@pytest.mark.parametrize(
    "old, new",
    [
        ("        skips = []", "        # A comment.\n\n        skips = [\n        ]"),
        ("        skips = []", '        """A docstring."""\n        skips = []'),
        ("skips", "features"),
    ],
)
def test_comments_and_renamed_variables_are_not_edits(old, new):
    assert is_fusable(build_edited_model(old, new))


@pytest.mark.parametrize("edit", EDITS)
def test_edited_network_runs_as_written_and_logs_one_line(edit, caplog):
    caplog.set_level(logging.INFO, "unet_kit")
    optimize.log_unfused_once.cache_clear()
    model = build_edited_model(*EDITS[edit])
    assert optimize.optimize_for_training(model, [CPU]).net is model
    assert optimize.optimize_for_inference(model, CPU).net is model
    assert len(caplog.records) == 1


@pytest.mark.parametrize("hook_type", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_local_and_global_hooks_disable_fusion(hook_type):
    model = MODELS["inception"](width=2)
    with getattr(model.bottom.one[0], f"register_{hook_type}")(lambda *args: None):
        assert not is_fusable(model)
    with getattr(nn.modules.module, f"register_module_{hook_type}")(lambda *args: None):
        assert not is_fusable(model)
    assert is_fusable(model)


def test_inference_applies_hook_before_batch_norm():
    torch.manual_seed(0)
    model = MODELS["unet"](width=2)
    x = torch.randn(2, 4, 32, 32)
    model.down[0][1].running_mean += 1
    model.down[0][0].register_forward_hook(lambda module, inputs, output: output.abs())
    expected = copy.deepcopy(model).eval()(x)
    actual = optimize.optimize_for_inference(model, CPU)(x)
    assert (actual - expected).norm() < 0.03 * expected.norm()  # possibly in bfloat16
