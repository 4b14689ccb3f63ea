"""Connected components, and the `tuned` recipe's post-processing, which removes small ones."""

import numpy as np
from scipy import ndimage

from loss import ENHANCING, NECROTIC, OEDEMA, get_region_masks

# Recorded with the scores, so that no table mixes two. Change it with these rules or triplanar.py.
VERSION = "v3"

# By region: the smallest component to keep, in mm³, and the label that replaces smaller ones.
COMPONENT_RULES = {"WT": (1000, 0), "TC": (250, OEDEMA), "ET": (50, NECROTIC)}
# Many low-grade tumours do not enhance, and there one false ET voxel gives a Dice of 0.
MIN_TOTAL_ENHANCING = 200  # mm³


def label_components(mask: np.ndarray, connectivity: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the connected components from 1. Also return the voxel count for each number.

    Post-processing uses 6-connectivity (shared faces). Lesion counts and lesion-wise Dice use
    26-connectivity (shared corners), as BraTS does.
    """
    structure = ndimage.generate_binary_structure(3, {6: 1, 26: 3}[connectivity])
    components, _ = ndimage.label(mask, structure)
    return components, np.bincount(components[mask], minlength=1)


def postprocess_labels(label: np.ndarray, voxel_volume: float) -> np.ndarray:
    """Merge small components into the surrounding region. A region's largest one always stays."""
    label = label.copy()
    for region, (min_volume, replacement) in COMPONENT_RULES.items():
        mask = get_region_masks(label)[region]
        components, voxel_counts = label_components(mask, connectivity=6)
        volumes = voxel_counts * voxel_volume
        is_small = volumes < min(min_volume, volumes.max())
        label[mask & is_small[components]] = replacement
    if np.count_nonzero(label == ENHANCING) * voxel_volume < MIN_TOTAL_ENHANCING:
        label[label == ENHANCING] = NECROTIC
    return label
