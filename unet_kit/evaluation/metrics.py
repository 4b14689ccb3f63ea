"""Metrics for whole scans: Dice, lesion-wise Dice, HD95, sensitivity and precision."""

from typing import TypedDict

import numpy as np
from scipy import ndimage
lazy from scipy.spatial import KDTree

from data import bounding_box
from loss import REGIONS, compute_dice, get_region_masks
from unet_kit.inference.postprocessing import label_components

MAX_IGNORED_LESION = 50  # mm³: reference lesions up to this volume are not scored


class Metrics(TypedDict):
    dice: float
    lesion_dice: float
    hd95: float
    sensitivity: float
    precision: float


def get_surface_voxels(mask: np.ndarray) -> np.ndarray:
    """Return the indices (n, 3) of the voxels with one of their six neighbours outside the mask."""
    return np.argwhere(mask & ~ndimage.binary_erosion(mask))


def compute_hd95(prediction: np.ndarray, reference: np.ndarray, spacing: np.ndarray) -> float:
    """Return the 95th percentile in mm of the surface distances, pooled over both directions."""
    prediction_points = get_surface_voxels(prediction) * spacing
    reference_points = get_surface_voxels(reference) * spacing
    prediction_to_reference, _ = KDTree(reference_points).query(prediction_points)
    reference_to_prediction, _ = KDTree(prediction_points).query(reference_points)
    distances = np.concatenate([prediction_to_reference, reference_to_prediction])
    return float(np.percentile(distances, 95))


def compute_lesion_dice(
    prediction: np.ndarray, reference: np.ndarray, voxel_volume: float
) -> float:
    """Average Dice over lesions, as BraTS has since 2023. Each false positive scores 0."""
    # Reference components that merge after a dilation with 18-connectivity are one lesion.
    dilated = ndimage.binary_dilation(reference, ndimage.generate_binary_structure(3, 2), 3)
    zones, _ = label_components(dilated, connectivity=26)
    components, voxel_counts = label_components(prediction, connectivity=26)

    scores = []
    unmatched = set(range(1, len(voxel_counts)))
    for number, box in enumerate(ndimage.find_objects(zones), start=1):
        zone = zones[box] == number
        lesion = reference[box] & zone
        matched = np.unique(components[box][zone & prediction[box]])  # each counts in full
        unmatched.difference_update(matched)
        if lesion.sum() * voxel_volume > MAX_IGNORED_LESION:
            overlap = (lesion & prediction[box]).sum()
            scores.append(compute_dice(overlap, lesion.sum() + voxel_counts[matched].sum()))

    scores += [0] * len(unmatched)
    return float(np.mean(scores)) if scores else 1.0


def compute_metrics(
    prediction: np.ndarray, reference: np.ndarray, spacing: np.ndarray
) -> dict[str, Metrics]:
    """Two label volumes (Z, H, W) -> the metrics of each region."""
    box = bounding_box((prediction > 0) | (reference > 0))  # no metric depends on what is outside
    predicted_masks = get_region_masks(prediction[box])
    reference_masks = get_region_masks(reference[box])

    metrics = {}
    for region in REGIONS:
        p, g = predicted_masks[region], reference_masks[region]
        overlap = np.count_nonzero(p & g)
        dice = float(compute_dice(overlap, p.sum() + g.sum()))
        if p.any() and g.any():
            sensitivity = float(overlap / g.sum())
            precision = float(overlap / p.sum())
            hd95 = compute_hd95(p, g, spacing)
        else:  # as in BraTS: the best values if both masks are empty, and the worst if one is
            sensitivity = precision = dice
            hd95 = 0.0 if dice else float(np.linalg.norm(reference.shape * spacing))
        metrics[region] = Metrics(
            dice=dice,
            lesion_dice=compute_lesion_dice(p, g, spacing.prod()),
            hd95=hd95,
            sensitivity=sensitivity,
            precision=precision,
        )
    return metrics
