"""BatchNorm for several layers in one call, and for channel counts that are slow on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Torch is up to five times slower unless this divides the channel count. 16 values fill a SIMD
# vector, and 16 float32 sums fill a cache line, which avoids false sharing between threads.
PACK_SIZE = 16


def concat_attribute(layers: list[Any], name: str) -> Any:
    """Concatenate the tensor `name` of each layer."""
    tensors = [getattr(layer, name) for layer in layers]
    if len(tensors) == 1 or tensors[0] is None:
        return tensors[0]
    return torch.cat(tensors)


class PackedBatchNorm(torch.autograd.Function):
    """Training BatchNorm on rows of PACK_SIZE pixels: (pixels / PACK_SIZE, PACK_SIZE * C).

    Each channel then has PACK_SIZE columns, whose statistics are pooled.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        pixels = x.movedim(1, 3)  # (N, H, W, C)
        rows = pixels.reshape(-1, PACK_SIZE * len(bias))

        unused = bias.new_zeros(rows.shape[1])  # running statistics, which set the result's dtype
        means, variances = torch.batch_norm_update_stats(rows, unused, unused, 0)
        # The law of total variance: within the columns of a channel, plus between them.
        within = variances.view(PACK_SIZE, -1).mean(dim=0)
        between, mean = torch.var_mean(means.view(PACK_SIZE, -1), dim=0, correction=0)
        var = within + between

        by_column = torch.stack([mean, var, weight, bias]).repeat(1, PACK_SIZE)
        means, variances, weights, biases = by_column
        y = F.batch_norm(rows, means, variances, weights, biases, eps=eps)
        y = y.view(pixels.shape).movedim(3, 1)

        ctx.save_for_backward(rows, means, variances, weights)
        ctx.constants = pixels.shape, eps
        ctx.mark_non_differentiable(mean, var)
        return y.detach(), mean, var  # autograd would reject an in-place ReLU on a view

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        rows, mean, var, weight = ctx.saved_tensors
        shape, eps = ctx.constants
        gradient = gradients[0].movedim(1, 3).reshape(rows.shape)

        # First differentiate with the mean and the variance held constant.
        output_mask = [True, True, True]  # the gradients of rows, weight and bias
        d_rows, *by_column = torch.ops.aten.native_batch_norm_backward(
            gradient, rows, weight, mean, var, None, None, False, eps, output_mask
        )
        by_channel = torch.stack(by_column).view(2, PACK_SIZE, -1).sum(dim=1)
        d_weight, d_bias = by_channel

        # Then subtract each pixel's effect through the mean and the variance.
        scale = weight / (var + eps).sqrt() / (PACK_SIZE * len(rows))
        slope, offset = by_channel.repeat(1, PACK_SIZE) * scale
        d_rows -= F.batch_norm(rows, mean, var, slope, offset, eps=eps)
        return d_rows.view(shape).movedim(3, 1), d_weight, d_bias, None


def apply_batch_norms(x: Tensor, norms: list[Any]) -> Tensor:
    """Apply BatchNorm layers with equal settings to consecutive shares of the channels of `x`."""
    first = norms[0]
    weight = concat_attribute(norms, "weight")
    bias = concat_attribute(norms, "bias")
    running_mean = concat_attribute(norms, "running_mean")
    running_var = concat_attribute(norms, "running_var")

    x = x.contiguous(memory_format=torch.channels_last)  # torch is slow on a slice of the channels
    _, channels, _, width = x.shape
    needs_packing = x.is_cpu and first.training and channels % PACK_SIZE > 0

    if needs_packing and width % PACK_SIZE == 0:
        y, mean, var = PackedBatchNorm.apply(x, weight, bias, first.eps)
        pixel_count = x.numel() // channels
        running_mean.lerp_(mean, first.momentum)
        running_var.lerp_(var * pixel_count / (pixel_count - 1), first.momentum)
    else:
        y = F.batch_norm(
            x, running_mean, running_var, weight, bias, first.training, first.momentum, first.eps
        )

    if len(norms) > 1 and first.training:  # the updated statistics are concatenated copies
        means = running_mean.chunk(len(norms))
        variances = running_var.chunk(len(norms))
        for norm, mean, var in zip(norms, means, variances, strict=True):
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(var)
    return y
