"""Faster max-pooling on a CPU, for tensors that need no gradient.

Torch's max-pool spends most of its time on the argmax indices, which only the backward pass uses.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def view_as_integers(x: Tensor) -> Tensor:
    """Non-negative bfloat16 values order like their bits, and a CPU compares integers faster."""
    return x.view(torch.int16) if x.dtype == torch.bfloat16 else x


def pool_along_axis(x: Tensor, axis: int, size: int) -> Tensor:
    """Max-pool with a kernel of 2 or 3 along one axis, with stride 1 and padding 1."""
    pair_count = x.shape[axis] - 1
    previous = x.narrow(axis, 0, pair_count)
    following = x.narrow(axis, 1, pair_count)

    shape = list(x.shape)
    shape[axis] += 3 - size
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)

    # y[0] = x[0], and y[i] = max(x[i - 1], x[i]).
    y.select(axis, 0).copy_(x.select(axis, 0))
    torch.maximum(previous, following, out=y.narrow(axis, 1, pair_count))
    if size == 2:
        y.select(axis, -1).copy_(x.select(axis, -1))
    else:  # include x[i + 1]
        partial_maximum = y.narrow(axis, 0, pair_count)
        torch.maximum(partial_maximum, following, out=partial_maximum)
    return y


def apply_max_pool(x: Tensor, size: int, non_negative: bool) -> Tensor:
    """Max-pool with stride 1 and padding 1. `non_negative` states that x >= 0."""
    if x.requires_grad or not x.is_cpu:
        return F.max_pool2d(x, size, stride=1, padding=1)
    y = view_as_integers(x) if non_negative else x
    y = pool_along_axis(y, 2, size)
    y = pool_along_axis(y, 3, size)
    return y.view(x.dtype)


def downsample_by_max(x: Tensor) -> Tensor:
    """Apply the encoder's 2x2 max-pool to x >= 0."""
    if x.requires_grad or not x.is_cpu:
        return F.max_pool2d(x, 2)
    y = view_as_integers(x)
    y = torch.maximum(y[:, :, ::2], y[:, :, 1::2])
    y = torch.maximum(y[..., ::2], y[..., 1::2])
    return y.view(x.dtype)
