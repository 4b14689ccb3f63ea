"""Confidence: the Dice that the network's own probabilities predict for its mask."""

from loss import REGIONS, compute_dice, get_region_masks
from unet_kit.inference.predictor import Segmentation

LOW_CONFIDENCE = 0.8  # chosen by cross-validation; weights/README.md says what it misses


def estimate_confidence(segmentation: Segmentation) -> dict[str, float]:
    """Return a value from 0 to 1 by region. It ranks results, and overestimates their Dice."""
    masks = get_region_masks(segmentation.label[segmentation.box])
    confidence = {}
    for index, region in enumerate(REGIONS):
        probabilities = segmentation.probabilities[:, index]
        candidates = probabilities[probabilities > 0.05].astype(float)
        predicted = candidates[candidates > 0.5]
        if masks[region].any():
            # The expected overlap is the predicted voxels' probability mass, and the expected
            # reference volume is the mass of all candidates.
            value = compute_dice(predicted.sum(), len(predicted) + candidates.sum())
        elif region == "WT":  # a glioma patient has a tumour, so an empty mask has missed it
            value = 0
        else:  # an empty mask scores 1 only if even the most likely voxel is negative
            value = 1 - candidates.max(initial=0)
        confidence[region] = round(float(value), 3)
    return confidence
