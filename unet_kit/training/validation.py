"""Validation after each epoch. It is only logged, and never affects training."""

import numpy as np
import torch
from torch import Tensor, nn

import data
from loss import slice_dice, to_labels, to_probabilities
from unet_kit.dataset.slices import SliceDataset
from unet_kit.training.recipe import Recipe

MAX_SLICE_COUNT = 256


def select_validation_rows(slices: SliceDataset, rows: np.ndarray, fraction: float) -> np.ndarray:
    """Select evenly spaced tumour slices outside the training `rows`: `fraction` as many."""
    held_out_rows = np.setdiff1d(np.flatnonzero(data.has_tumour(slices.labels)), rows)
    count = min(max(1, int(fraction * len(rows))), MAX_SLICE_COUNT, len(held_out_rows))
    indices = (np.arange(count) + 0.5) * len(held_out_rows) / max(count, 1)
    return held_out_rows[indices.astype(int)]


@torch.no_grad()
def validate_model(
    net: nn.Module, x: Tensor, y: Tensor, recipe: Recipe, batch_size: int
) -> dict[str, float]:
    """Return the mean loss per batch, and each region's Dice pooled over all the slices of `x`."""
    if not len(x):
        return {}
    modes = {module: module.training for module in net.modules()}  # --init freezes BatchNorm
    net.eval()
    logits = [net(batch) for batch in x.split(batch_size)]
    for module, is_training in modes.items():
        module.training = is_training

    losses = list(map(recipe.compute_loss, logits, y.split(batch_size), strict=True))
    loss = torch.stack(losses).mean().item()
    prediction = to_labels(to_probabilities(torch.cat(logits)))
    wt, tc, et = slice_dice(prediction, y, dim=(0, 2, 3)).tolist()
    return {"held_out_wt": wt, "held_out_tc": tc, "held_out_et": et, "held_out_loss": loss}
