"""Convolutions with less work: several in one call, and before the upsampling."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from unet_kit.fast import winograd
from unet_kit.fast.batch_norm import concat_attribute


class LazyConcat(NamedTuple):
    """Represents cat([upsample(low_resolution), skip]), which is never materialised."""

    low_resolution: Tensor
    skip: Tensor


def convolve_same(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve with "same" padding."""
    if bias is None and winograd.is_faster(x, weight):
        return winograd.convolve_3x3(x, weight)
    return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)


def convolve_upsampled_3x3(low_resolution: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 3x3 kernel on the upsampled image covers only 2x2 low-resolution pixels.

    Summing the weights that multiply the same pixel leaves four products instead of nine.
    """
    summed = F.pad(weight, [1, 1, 1, 1])
    summed = summed[..., 1:, :] + summed[..., :-1, :]
    summed = summed[..., 1:] + summed[..., :-1]  # (filters, channels, 4, 4)
    transposed = summed.flip(2, 3).transpose(0, 1)
    return F.conv_transpose2d(low_resolution, transposed, bias, stride=2, padding=1)


def apply_convs(x: Tensor | LazyConcat, convs: list[Any]) -> Tensor:
    """Apply several convolutions to `x` in one call. Their outputs are concatenated."""
    weight = concat_attribute(convs, "weight")
    bias = concat_attribute(convs, "bias")
    if isinstance(x, Tensor):
        return convolve_same(x, weight, bias)

    low_resolution, skip = x
    low_weight, skip_weight = weight.split([low_resolution.shape[1], skip.shape[1]], dim=1)
    if weight.shape[-1] > 1:
        upsampled = convolve_upsampled_3x3(low_resolution, low_weight, bias)
    else:  # a 1x1 convolution commutes with nearest-neighbour upsampling
        upsampled = F.interpolate(convolve_same(low_resolution, low_weight, bias), scale_factor=2)
    if upsampled.shape[-1] > skip.shape[-1]:  # a max-pooled input has an extra pixel on each side
        upsampled = upsampled[..., 1:-1, 1:-1]
    return convolve_same(skip, skip_weight).add_(upsampled)
