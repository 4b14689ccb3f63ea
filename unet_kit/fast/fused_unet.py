"""The two networks of unet_inception.py, computed from the same weights with less work.

This file assumes their architecture, which fusion_check.py verifies.
A `unit` is the nn.Sequential of a convolution, BatchNorm and ReLU.
"""

from typing import Any

import torch
from torch import Tensor, nn

from unet_kit.fast.batch_norm import apply_batch_norms
from unet_kit.fast.convolutions import LazyConcat, apply_convs
from unet_kit.fast.pooling import apply_max_pool, downsample_by_max


def is_folded(unit: Any) -> bool:
    """Return whether optimize_for_inference has folded the BatchNorm into the convolution."""
    return isinstance(unit[1], nn.Identity)


def convolve_units(x: Tensor | LazyConcat, *units: Any) -> Tensor:
    """Apply the units' convolutions to the same input, and concatenate the outputs."""
    return apply_convs(x, [unit[0] for unit in units])


def activate_units(y: Tensor, *units: Any) -> Tensor:
    """Apply each unit's BatchNorm and ReLU to its share of the channels of `y`."""
    if not is_folded(units[0]):
        y = apply_batch_norms(y, [unit[1] for unit in units])
    return y.relu_()


def apply_units(x: Any, *units: Any) -> Tensor:
    """Apply whole units in sequence."""
    for unit in units:
        x = activate_units(convolve_units(x, unit), unit)
    return x


def pool_branch_input(x: Tensor | LazyConcat, non_negative: bool) -> Tensor | LazyConcat:
    """Apply the 3x3 max-pool. On an upsampled image, it covers 2x2 low-resolution pixels."""
    if isinstance(x, Tensor):
        return apply_max_pool(x, 3, non_negative)
    low_resolution = apply_max_pool(x.low_resolution, 2, non_negative)
    return LazyConcat(low_resolution, apply_max_pool(x.skip, 3, non_negative))


def apply_block(block: Any, x: Tensor | LazyConcat, non_negative: bool = True) -> Tensor:
    """Apply either type of block. `non_negative` states that x comes from a ReLU."""
    if isinstance(block, nn.Sequential):
        return apply_units(x, block)

    if is_folded(block.one):
        one = apply_units(x, block.one)
        three = apply_units(x, *block.three)
        five = apply_units(x, *block.five)
        pooled = apply_units(pool_branch_input(x, non_negative), block.pooled[1])
        return torch.cat([one, three, five, pooled], dim=1)

    # One wide call is faster than several narrow ones, so three branches share a convolution.
    one, three, five = convolve_units(x, block.one, block.three[0], block.five[0]).chunk(3, dim=1)

    three = activate_units(three, block.three[0])
    three = convolve_units(three, block.three[1])

    five = activate_units(five, block.five[0])
    five = apply_units(five, block.five[1])
    five = convolve_units(five, block.five[2])

    pooled = convolve_units(pool_branch_input(x, non_negative), block.pooled[1])

    # All four branches share their last BatchNorm, after the concatenation.
    y = torch.cat([one, three, five, pooled], dim=1)
    return activate_units(y, block.one, block.three[1], block.five[2], block.pooled[1])


class FusedUNet(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.model.down):
            x = apply_block(block, x, non_negative=level > 0)  # the input image is signed
            skips.append(x)
            x = downsample_by_max(x)

        features: Tensor | LazyConcat = apply_block(self.model.bottom, x)
        for block in self.model.up:
            features = LazyConcat(apply_block(block, features), skips.pop())
        return apply_convs(features, [self.model.head])
