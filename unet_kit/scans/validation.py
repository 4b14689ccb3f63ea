"""Validate a scan against its voxels, since a network returns a plausible mask for any input."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from data import SEQUENCES, bounding_box
from unet_kit.dataset.patients import Patient
from unet_kit.scans import alignment, sequence_order
from unet_kit.scans.naming import Case
from unet_kit.utils.errors import UserError

MIN_SPACING = 0.15  # mm, of a voxel's longest side
MAX_SPACING = 50
MIN_BRAIN_VOLUME = 750  # mL. Adult brains measure about 900 to 2,000.
SAMPLE_SPACING = 2  # mm: the checks use every second voxel of a BraTS scan
MIN_VOXEL_COUNT = 1000  # in the brain, for its statistics to be meaningful


class BrainSample(NamedTuple):
    """A scan subsampled to about SAMPLE_SPACING, and cropped to the brain."""

    volumes: np.ndarray  # (sequences, Z, H, W) float32
    interior: np.ndarray  # without the surface, where skull stripping leaves the same edge in all
    spacing: np.ndarray
    selection: tuple[slice, ...]  # selects the sample's voxels from a (Z, H, W) array of the scan

    def get_millilitres(self, mask: np.ndarray) -> float:
        return np.count_nonzero(mask) * self.spacing.prod() / 1000

    def scale(self, values: np.ndarray) -> np.ndarray:
        """Scale (sequences, n) values by each sequence's median and interquartile range."""
        interior_values = self.volumes[:, self.interior]
        low, median, high = np.percentile(interior_values, [25, 50, 75], axis=1, keepdims=True)
        return (values - median) / np.where(high > low, high - low, 1)


def subsample_brain(patient: Patient, sequences: list[str]) -> BrainSample:
    strides = np.maximum(1, np.round(SAMPLE_SPACING / patient.spacing)).astype(int)
    volumes = patient.image[:: strides[0], :, :: strides[1], :: strides[2]].swapaxes(0, 1)
    volumes = volumes[[SEQUENCES.index(modality) for modality in sequences]]
    box = bounding_box(volumes.any(axis=0))
    volumes = volumes[:, *box].astype(np.float32)
    interior = ndimage.binary_erosion(volumes.all(axis=0), iterations=2)
    index = [slice(a.start * n, a.stop * n, n) for a, n in zip(box, strides, strict=True)]
    return BrainSample(volumes, interior, patient.spacing * strides, tuple(index))


def format_files(case: Case, *modalities: str) -> str:
    return " and ".join(f"the {modality} {case.files[modality]}" for modality in modalities)


def check_intensities(case: Case, sample: BrainSample) -> Iterator[str]:
    named = tuple(case.sequences)
    features = sequence_order.compute_features(sample.scale(sample.volumes[:, sample.interior]))
    correlations = features[1][..., 0]
    for a, b in combinations(range(len(named)), 2):
        if correlations[a, b] > 0.999:
            yield f"{format_files(case, named[a], named[b])} appear to be one image, rescaled"
            return

    inferred = sequence_order.infer_order(features, named)
    if inferred != named:
        pairs = zip(named, inferred, strict=True)
        moves = [f"{format_files(case, old)} is a {new}" for old, new in pairs if old != new]
        yield f"the sequences appear to be swapped: by their intensities, {' and '.join(moves)}"


def check_scan(case: Case, patient: Patient, sample: BrainSample) -> Iterator[str]:
    """Yield a message for each validation failure."""
    flair = case.files["flair"]
    if not MIN_SPACING < patient.spacing.max() < MAX_SPACING:
        reason = "as if in metres or microns with no unit in its header"
        yield f"{flair} has voxels of {patient.spacing.max():g} mm, {reason}"
        return
    volume = sample.get_millilitres(sample.volumes.any(axis=0))
    if volume < MIN_BRAIN_VOLUME:
        yield f"{flair} shows {volume:.0f} mL of brain, so it is partial or its voxel size is wrong"
    if sample.interior.sum() < MIN_VOXEL_COUNT:
        if np.count_nonzero(sample.volumes[0]) > 100 * MIN_VOXEL_COUNT:
            yield f"{format_files(case, *case.sequences)} hardly overlap"
        return

    if mismatch := alignment.find_mismatch(sample.volumes, sample.interior, sample.spacing):
        indices, shift = mismatch
        files = format_files(case, *(case.sequences[index] for index in indices))
        reason = f"{shift:.0f} mm away" if shift else "another patient, mirrored or not registered"
        yield f"no other sequence matches {files} ({reason})"
    else:
        yield from check_intensities(case, sample)


def require_distinct_sequences(case: Case, patient: Patient) -> None:
    volumes = dict(zip(SEQUENCES, patient.image.swapaxes(0, 1), strict=True))
    for a, b in combinations(case.sequences, 2):
        if np.array_equal(volumes[a], volumes[b]):
            raise UserError(f"{format_files(case, a, b)} are the same image. Replace one.")


def require_valid(failures: list[str], force: bool) -> None:
    if failures and not force:
        hint = "Correct the names, labels, headers or registration. If they are right, add --force."
        raise UserError(f"{'; '.join(failures)}. {hint}")
