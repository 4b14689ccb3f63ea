"""Wrap a model for speed: channels-last memory, autocast, fusion and compilation."""

import os
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor, nn

from unet_kit.fast.fused_unet import FusedUNet
from unet_kit.fast.fusion_check import is_fusable
from unet_kit.utils import logger
from unet_kit.utils.devices import get_compute_dtype

MIN_SLICES_TO_COMPILE = 1_000_000  # compilation takes a minute or two, which short runs lose


class AutocastWrapper(nn.Module):
    """Runs `net` under autocast, which is thread-local and so must start inside DataParallel."""

    def __init__(self, net: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = net
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype, memory_format=torch.channels_last)
        is_float32 = self.dtype == torch.float32
        with nullcontext() if is_float32 else torch.autocast(x.device.type, self.dtype):
            return self.net(x)


@cache
def log_unfused_once() -> None:
    logger.info("This network is edited or has hooks, so it runs as written, without fusion.")


def wrap_model(model: nn.Module, device: torch.device, fuse: bool) -> nn.Module:
    if device.type == "mps":
        # Torch on MPS misreads non-contiguous weights, and computes a wrong BatchNorm gradient in
        # channels-last (PyTorch issues 192212 and 175189).
        return model
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return AutocastWrapper(FusedUNet(model) if fuse else model, get_compute_dtype(device))


def optimize_for_training(
    model: nn.Module, devices: list[torch.device], fuse: bool = True
) -> nn.Module:
    """Return a faster module that shares its weights with `model`, which is on devices[0]."""
    if fuse and not is_fusable(model):
        log_unfused_once()
        fuse = False
    return wrap_model(model, devices[0], fuse and len(devices) == 1)


def optimize_for_inference(model: nn.Module, device: torch.device) -> nn.Module:
    """Fold BatchNorm into the convolutions and cast to the compute dtype. Modifies `model`."""
    model.eval().requires_grad_(False)
    if not is_fusable(model):
        return wrap_model(model.to(device), device, fuse=False)

    # In eval mode BatchNorm only scales and shifts, which the preceding convolution can absorb.
    for module in list(model.modules()):
        if isinstance(module, nn.Sequential):
            match list(module):
                case [nn.Conv2d() as conv, nn.BatchNorm2d() as norm, _]:
                    module[0] = nn.utils.fuse_conv_bn_eval(conv, norm)
                    module[1] = nn.Identity()
    return wrap_model(model, device, fuse=True).to(device, get_compute_dtype(device))


def can_compile(device: torch.device) -> bool:
    """torch.compile needs Triton, a C compiler and Python's headers, so try a tiny function."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # as in Triton
    try:
        if not compiler:  # a cached kernel would hide this
            raise RuntimeError("no C compiler is installed")
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(4, device=device))
    except Exception as error:  # its failures have no common type
        reason = str(error).strip().partition("\n")[0]
        logger.warning(f"Training without torch.compile, which is slower: {reason}")
        return False
    return True


def compile_for_gpu(
    net: nn.Module, devices: list[torch.device], slice_count: int
) -> Callable[..., Tensor]:
    """Apply torch.compile on a single bfloat16 GPU, if the run trains on enough slices."""
    if len(devices) > 1 or devices[0].type != "cuda" or slice_count < MIN_SLICES_TO_COMPILE:
        return net
    if get_compute_dtype(devices[0]) != torch.bfloat16 or not can_compile(devices[0]):
        return net
    torch.compiler.reset()  # torch stops recompiling a function after eight variants
    return torch.compile(net, dynamic=False)
