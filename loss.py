"""The network's targets (§2.1), and the Dice score and loss (§2.3).

A tumour can be described in two ways, and either can be recovered from the other:

    structures, which never overlap           regions, each inside the one before
    1  necrotic and non-enhancing core        WT  whole tumour      1, 2, 4
    2  oedema, the swelling around it         TC  tumour core       1, 4
    4  enhancing tumour                       ET  enhancing tumour  4

Masks store structures, and scores are for regions. The paper asks which is better to train on.
Labels are (N, H, W), with 0 for background. Everything else is (N, K, H, W), with K classes.
"""

from typing import Any

lazy import torch  # imported on first use, so that convert.py starts without it
lazy from torch import Tensor

NECROTIC = 1
OEDEMA = 2
ENHANCING = 4
LABELS = (NECROTIC, OEDEMA, ENHANCING)
REGIONS = ("WT", "TC", "ET")

# The network's output channels for each target. The paper gives three for both. But a softmax over
# three structures could never predict "no tumour", so we add a background channel in front.
CLASSES = {"structures": 4, "regions": 3}


def get_region_masks(labels: Any) -> dict[str, Any]:
    """Labels, as a tensor or a NumPy array -> a boolean mask of the same shape for each region."""
    enhancing = labels == ENHANCING
    return {"WT": labels > 0, "TC": enhancing | (labels == NECROTIC), "ET": enhancing}


def to_regions(labels: Tensor) -> Tensor:
    """Labels -> masks of WT, TC and ET, (N, 3, H, W) bool."""
    return torch.stack(list(get_region_masks(labels).values()), dim=1)


def to_structures(labels: Tensor) -> Tensor:
    """Labels -> masks of necrotic core, oedema and enhancing tumour, (N, 3, H, W) bool."""
    return torch.stack([labels == label for label in LABELS], dim=1)


def to_probabilities(logits: Tensor) -> Tensor:
    """Softmax for structures, which are exclusive, and sigmoid for regions. In float32."""
    logits = logits.float()
    return logits.softmax(dim=1) if logits.shape[1] == CLASSES["structures"] else logits.sigmoid()


def to_region_probabilities(probabilities: Tensor) -> Tensor:
    """Either target's probabilities -> those of WT, TC and ET, as sums over their structures."""
    if probabilities.shape[1] == CLASSES["regions"]:
        return probabilities
    _, necrotic, oedema, enhancing = probabilities.unbind(dim=1)
    return torch.stack([necrotic + oedema + enhancing, necrotic + enhancing, enhancing], dim=1)


def to_labels(probabilities: Tensor) -> Tensor:
    """Either target's probabilities -> labels, uint8."""
    if probabilities.shape[1] == CLASSES["structures"]:
        channel = probabilities.max(dim=1).indices.byte()
        return channel.masked_fill(channel == 3, ENHANCING)  # the other channels equal their labels
    # Three sigmoids can disagree, so a region counts only inside the one that contains it.
    whole, core, enhancing = (probabilities > 0.5).unbind(dim=1)
    labels = OEDEMA * whole.byte()
    labels.masked_fill_(whole & core, NECROTIC)
    labels.masked_fill_(whole & core & enhancing, ENHANCING)
    return labels


def compute_dice(overlap: Any, total: Any) -> Any:
    """Equation 1, from the size of two masks' intersection and the sum of their sizes."""
    both_empty = total == 0  # which scores 1, as in BraTS
    return (2 * overlap + both_empty) / (total + both_empty)


def slice_dice(prediction: Tensor, reference: Tensor, dim: tuple[int, ...] = (2, 3)) -> Tensor:
    """Dice for each slice and region: labels (N, H, W) -> (N, 3). Pixels are summed over `dim`."""
    p, g = to_regions(prediction), to_regions(reference)
    return compute_dice((p & g).sum(dim), p.sum(dim) + g.sum(dim))


def log_dice_loss(probabilities: Tensor, targets: Tensor, gamma: float = 100) -> Tensor:
    """Equations 1 to 3, on two (N, K, H, W) tensors P and G.

        (1)  DSC  = 2 sum(P G) / (sum(P) + sum(G))       the overlap: 1 is perfect, 0 is none
        (2)  DSCg = (2 sum(P G) + gamma) / (sum(P) + sum(G) + gamma)     and the loss is -log DSCg
        (3)  loss = -log(the mean of DSCg over the K classes)

    Most pixels are healthy, so predicting no tumour has a high pixel accuracy. Dice gives no credit
    for background. The logarithm makes the gradient steep while the overlap is poor. The smoothing
    term gamma acts like 50 pixels that are always right, so missing a tiny tumour costs little.
    """
    # The sums run over the whole batch, as in the first author's code. They reach a million,
    # which overflows float16 and has three digits in bfloat16, so they are computed in float32.
    p, g = probabilities.float(), targets.float()
    overlap = (p * g).sum(dim=(0, 2, 3))  # (K,)
    total = (p + g).sum(dim=(0, 2, 3))  # (K,)
    return -((2 * overlap + gamma) / (total + gamma)).mean().log()


def paper_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Equation 3 for either target. It covers the K = 3 tumour channels, never the background."""
    probabilities = to_probabilities(logits)
    if logits.shape[1] == CLASSES["structures"]:
        return log_dice_loss(probabilities[:, 1:], to_structures(labels))
    return log_dice_loss(probabilities, to_regions(labels))
