"""Winograd's 3x3 convolution, F(4x4, 3x3) of Lavin and Gray (2016): 36 products instead of 144.

Along one axis, a tile of four outputs is OUTPUT ((FILTER weights) * (INPUT inputs)), with six
inputs and six products. The transforms are matrix products, so autograd derives the backward pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

INPUT_TRANSFORM = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
FILTER_TRANSFORM = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # / 24
OUTPUT_TRANSFORM = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
]

# With AVX-512, torch's direct convolution is faster.
IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """The transforms cost O(channels) and the saving is O(channels²), so wide layers gain."""
    filters, channels, kernel_size, _ = weight.shape
    batch_size, _, height, width = x.shape
    # 16-bit dtypes would lose too much precision in the transforms.
    is_supported = x.dtype == torch.float32 and kernel_size == 3 and height == width
    is_wide = min(filters, channels) >= 128 and height in (8, 16, 32)
    amortises_filters = batch_size * height * width >= 1024
    return IS_AVX2 and x.is_cpu and is_supported and is_wide and amortises_filters


def get_tiled_transforms(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input and output transforms of all T tiles of a side: (6 T, side), (side, 6 T)."""
    # Tiling the identity gives matrices that tile an image.
    identity = torch.eye(x.shape[-1], dtype=x.dtype)
    input_tiles = F.pad(identity, [1, 1]).unfold(1, size=6, step=4)  # (side, T, 6), overlapping
    output_tiles = identity.unfold(1, size=4, step=4)  # (side, T, 4)

    input_transform = input_tiles @ x.new_tensor(INPUT_TRANSFORM).T  # (side, T, 6)
    output_transform = output_tiles @ x.new_tensor(OUTPUT_TRANSFORM)  # (side, T, 6)
    return input_transform.mT.flatten(1).T, output_transform.mT.flatten(1)


def transform_both_axes(matrix: Tensor, grid: Tensor) -> Tensor:
    """Apply a matrix (new, old) along both axes of a grid: (old, old, rest) -> (new, new, rest)."""
    new_size, old_size = matrix.shape
    rows = matrix @ grid.reshape(old_size, -1)
    rows = rows.view(new_size, old_size, -1)
    return torch.bmm(matrix.expand(new_size, new_size, old_size), rows)


def transform_filters(weight: Tensor) -> Tensor:
    """(F, C, 3, 3) -> (36, F, C)"""
    one_axis = weight.new_tensor(FILTER_TRANSFORM) / 24  # (6, 3)
    both_axes = torch.kron(one_axis, one_axis)  # (36, 9)
    kernels = weight.permute(2, 3, 0, 1).reshape(9, -1)  # (9, F C)
    return (both_axes @ kernels).view(36, *weight.shape[:2])


def convolve_3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Compute F.conv2d(x, weight, padding=1) for square images whose side is a multiple of 4."""
    batch_size, channels, side, _ = x.shape
    tile_count = side // 4
    input_transform, output_transform = get_tiled_transforms(x)

    # Transform every tile, and group the values by their position in the tile.
    y = x.permute(2, 3, 0, 1)  # (side, side, N, C)
    y = transform_both_axes(input_transform, y)  # (6 T, 6 T, N C)
    y = y.view(6, tile_count, 6, -1).transpose(1, 2)  # (6, 6, T, T N C)

    # Each of the 36 positions has its own matrix product, from channels to filters.
    y = y.reshape(36, -1, channels)
    y = y @ transform_filters(weight).mT  # (36, T T N, F)

    # Transform back to pixels.
    y = y.view(6, 6, tile_count, -1).transpose(1, 2)  # (6, T, 6, T N F)
    y = transform_both_axes(output_transform, y)  # (side, side, N F)
    y = y.view(side, side, batch_size, -1).permute(2, 3, 0, 1)  # (N, F, side, side)
    return y.contiguous(memory_format=torch.channels_last)
