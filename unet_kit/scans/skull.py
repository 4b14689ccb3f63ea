"""Reject scans that are not skull-stripped, on which the networks return wrong masks."""

import numpy as np
from scipy import ndimage

from data import SEQUENCES
from unet_kit.dataset.patients import Patient
from unet_kit.scans.naming import Case
from unet_kit.scans.validation import BrainSample
from unet_kit.utils.errors import UserError

MAX_BRAIN_VOLUME = 2300  # mL. Adult brains measure about 900 to 2,000, and heads 3,000 or more.
MAX_FAT_VOLUME = 20  # mL
HINT = "Strip the skull first, for instance with HD-BET or SynthStrip."


def has_scalp(t1: np.ndarray, spacing: np.ndarray) -> bool:
    """In T1, a brain brightens from its surface inwards. A head has dark bone under bright skin."""
    areas = np.count_nonzero(t1, axis=(1, 2))
    largest_slice = t1[areas.argmax()]
    filled = np.pad(ndimage.binary_fill_holes(largest_slice != 0), 1)
    depth = ndimage.distance_transform_edt(filled, spacing[1:])[1:-1, 1:-1]  # mm
    rings = np.ceil(depth / 2).astype(int)
    intensity = largest_slice - min(largest_slice.min(), 0.0)  # a z-score has negative values
    outer_rings = [ring for ring in np.unique(rings) if 0 < ring <= 10]
    profile = np.array([np.median(intensity[rings == ring]) for ring in outer_rings])
    brightest_outside = np.maximum.accumulate(profile)
    is_dark_ring = profile < 0.6 * brightest_outside
    return bool(is_dark_ring.any())


def has_residual_fat(case: Case, sample: BrainSample) -> bool:
    """Detect fat that skull stripping has left: tissue near the surface that is bright in T1."""
    if "t1" not in case.files or not sample.interior.any():
        return False
    tissue = ndimage.binary_fill_holes(sample.volumes[1] != 0)
    shell = tissue & ~ndimage.binary_erosion(tissue, iterations=3)
    shell_t1 = sample.scale(sample.volumes[:, shell])[1]
    is_fat = shell_t1 > 2  # interquartile ranges above the brain's median
    return sample.get_millilitres(is_fat) > MAX_FAT_VOLUME


def require_skull_stripped(case: Case, patient: Patient) -> None:
    for modality in case.sequences:
        path = case.files[modality]
        voxel_count = np.count_nonzero(patient.image[:, SEQUENCES.index(modality)])
        volume = voxel_count * patient.spacing.prod() / 1000
        if voxel_count > 0.95 * patient.label.size:
            raise UserError(f"{path} has no constant background. {HINT}")
        if volume > MAX_BRAIN_VOLUME:
            raise UserError(f"{path} has {volume:.0f} mL of tissue, too much for a brain. {HINT}")

    modality = "t1" if "t1" in case.files else "t1c"
    if has_scalp(patient.image[:, SEQUENCES.index(modality)], patient.spacing):
        reason = "has a bright rim around a dark one, like scalp around skull"
        raise UserError(f"{case.files[modality]} {reason}. {HINT}")
