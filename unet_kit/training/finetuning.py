"""Fine-tuning with --init: learn from a few patients without catastrophic forgetting."""

import torch
from torch import Tensor, nn

from unet_kit.dataset.subjects import has_same_subject
from unet_kit.inference.checkpoint import Checkpoint


def freeze_batch_norm(model: nn.Module) -> None:
    """Keep the running statistics of the initial weights."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()


def get_keep_fraction(initial: Checkpoint, run: Checkpoint) -> float:
    """Return the weight of `initial` in the average. By default, all patients count equally."""
    if run.settings.keep is not None:
        return run.settings.keep
    if (initial.view, initial.source) != (run.view, run.source):  # trained on other inputs
        return 0.0
    current = [run.get_identity(name) for name in run.train_patients]
    earlier = {scan.name for scan in run.ancestors if not has_same_subject(scan, current)}
    return len(earlier) / (len(earlier) + len(current))


def interpolate_weights(initial: Checkpoint, run: Checkpoint) -> dict[str, Tensor]:
    """Return the weighted average of a finished run's weights and its initial ones."""
    fraction = get_keep_fraction(initial, run)
    weights = dict(run.weights)
    for name, initial_tensor in zip(run.weights, initial.weights.values(), strict=True):
        if initial_tensor.is_floating_point():
            weights[name] = torch.lerp(weights[name], initial_tensor.float(), fraction)
    return weights
