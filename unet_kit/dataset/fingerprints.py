"""Hashes of a patient's voxels: a checksum, a fingerprint and a perceptual hash."""

import zlib
from functools import cache

import numpy as np

from unet_kit.dataset.patients import Patient
from unet_kit.utils.files import compute_digest

CELL_COUNT = 12  # per axis of the perceptual hash
MAX_HAMMING_FRACTION = 0.15  # copies differ in under 0.1 of the bits, and other brains in over 0.25


def compute_checksum(patient: Patient) -> int:
    """Return a CRC-32 of all the arrays, which records the exact data of a run."""
    checksum = zlib.crc32(patient.spacing.tobytes())
    checksum = zlib.crc32(patient.label.data, checksum)
    return zlib.crc32(patient.image.data, checksum)


def compute_fingerprint(sequence: np.ndarray) -> str:
    """Hash which voxels exceed the brain's median. Invariant to scale and padding."""
    brain_values = sequence[sequence != 0]
    median = np.percentile(brain_values, 50, method="lower")
    return compute_digest((brain_values > median).tobytes())


def compute_perceptual_hash(sequence: np.ndarray) -> str:
    """Return a difference hash in hex, which tolerates 8-bit export, windowing and resampling.

    It divides the brain into cells, and has one bit for whether each is brighter than its neighbour
    in the same slice.
    """
    brain = sequence != 0
    indices = []
    for axis, size in enumerate(brain.shape):
        profile = brain.sum(axis=tuple({0, 1, 2} - {axis}), dtype=np.int32)
        centre = np.average(np.arange(size), weights=profile)
        spread = np.sqrt(np.average((np.arange(size) - centre) ** 2, weights=profile))
        positions = centre + spread * np.linspace(-1.2, 1.2, 4 * CELL_COUNT)
        indices.append(positions.round().astype(int).clip(0, size - 1))
    cells = sequence[np.ix_(*indices)].reshape([CELL_COUNT, 4] * 3).mean(axis=(1, 3, 5))
    bits = np.diff(cells, axis=2) > 0
    is_informative = 0.25 < bits.mean() < 0.75  # flat images would all have the same hash
    return np.packbits(bits).tobytes().hex() if is_informative else ""


def is_similar(first_hash: str, second_hash: str) -> bool:
    if not first_hash or not second_hash:
        return False
    distance = (parse_hash(first_hash) ^ parse_hash(second_hash)).bit_count()
    return distance < MAX_HAMMING_FRACTION * 4 * len(first_hash)


@cache
def parse_hash(text: str) -> int:
    return int(text, 16)


def share_sequence(first_image: np.ndarray, second_image: np.ndarray) -> bool:
    """Return whether two (Z, 4, H, W) images have a sequence in common, in any channel."""
    if np.array_equal(first_image, second_image):
        return True
    first_hashes, second_hashes = [
        [compute_perceptual_hash(sequence) for sequence in image.swapaxes(0, 1) if sequence.any()]
        for image in (first_image, second_image)
    ]
    return any(is_similar(first, second) for first in first_hashes for second in second_hashes)
