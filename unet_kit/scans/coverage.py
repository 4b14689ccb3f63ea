"""Find the parts of the brain that a sequence misses, and judge them against a tumour mask."""

from itertools import product

import numpy as np
from scipy import ndimage

from unet_kit.scans.loading import Scan
from unet_kit.scans.naming import Case
from unet_kit.scans.validation import BrainSample, format_files

# The fraction of the tumour that may lie in or next to a gap. FLAIR and T1C define the regions.
MAX_AFFECTED_FRACTION = {"flair": 0.05, "t1": 0.25, "t1c": 0.05, "t2": 0.25}


def find_gaps(case: Case, scan: Scan, sample: BrainSample) -> dict[str, np.ndarray]:
    """Return a mask on the sample's grid for each sequence that has a gap."""
    covered = sample.volumes != 0
    brain = covered.sum(axis=0) >= 2
    # The opening removes thin differences between the sequences' brain masks.
    masks = [ndimage.binary_opening(brain & ~mask, iterations=2) for mask in covered]

    if scan.is_cropped:  # the rest of the brain lies beyond the faces of the FLAIR's grid
        flair = scan.patient.image[:, 0]
        for axis, end in product(range(3), (0, -1)):
            face = np.moveaxis(flair, axis, 0)[end]
            if face.any():
                np.moveaxis(masks[0], axis, 0)[end] = True
    return {key: mask for key, mask in zip(case.sequences, masks, strict=True) if mask.any()}


def check_gaps(
    case: Case, gaps: dict[str, np.ndarray], sample: BrainSample, label: np.ndarray
) -> list[str]:
    """Report the gaps that reach the tumour of `label`, a ground-truth mask or a prediction."""
    tumour = label[sample.selection] > 0
    margin = np.ones(2 * (4 // sample.spacing).astype(int) + 1, bool)  # 4 mm each way
    failures = []
    for modality, gap in gaps.items():
        near_gap = ndimage.maximum_filter(gap, footprint=margin)
        affected_count = (tumour & near_gap).sum()
        if affected_count > MAX_AFFECTED_FRACTION[modality] * tumour.sum():
            failures.append(f"{format_files(case, modality)} does not cover the whole tumour")
    return failures


def touches_boundary(label: np.ndarray) -> bool:
    return any(np.moveaxis(label, axis, 0)[[0, -1]].any() for axis in range(3))
