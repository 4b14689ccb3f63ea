"""Check registration: the edges of two registered sequences correlate best at zero shift."""

from itertools import combinations

import numpy as np
from scipy import fft, ndimage

SHIFT_TOLERANCE = 5.1  # mm. Valid scans peak within 4 mm, or within one 5 mm slice.
MIN_CORRELATION = 0.15  # a valid sequence reaches 0.22 with some other; another patient's, 0.13


def compute_edge_map(sequence: np.ndarray, brain: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the high-pass filtered gradient magnitude inside the brain, with unit norm."""
    denoised = ndimage.gaussian_filter(sequence, 1.4 / spacing)  # mm
    gradients = np.gradient(denoised, *spacing.tolist())  # (3, Z, H, W)
    magnitude = np.linalg.norm(gradients, axis=0) * brain
    magnitude = magnitude.clip(max=np.percentile(magnitude[brain], 98))  # or vessels dominate

    # Subtract the local mean over the neighbours that are inside the brain.
    brain_fraction = ndimage.uniform_filter(brain.astype(np.float32), 5)
    local_mean = ndimage.uniform_filter(magnitude, 5) / brain_fraction.clip(min=1e-6)
    edges = (magnitude - local_mean) * brain
    return edges / (np.linalg.norm(edges) + 1e-12)


def get_shift_distances(shape: list[int], spacing: np.ndarray) -> np.ndarray:
    """Return the shift in mm at each entry of a cross-correlation computed by FFT."""
    offsets = [fft.fftfreq(size, 1 / size) * spacing[axis] for axis, size in enumerate(shape)]
    z, h, w = np.meshgrid(*offsets, indexing="ij", sparse=True)
    return np.sqrt(z**2 + h**2 + w**2)


def find_mismatch(
    sequences: np.ndarray, brain: np.ndarray, spacing: np.ndarray
) -> tuple[list[int], float] | None:
    """Return the indices of the sequences that match none of the rest, and any shift that would."""
    shape = [fft.next_fast_len(size + 8, real=True) for size in brain.shape]  # the FFT is cyclic
    distances = get_shift_distances(shape, spacing)
    is_aligned = distances <= SHIFT_TOLERANCE
    spectra = [fft.rfftn(compute_edge_map(volume, brain, spacing), shape) for volume in sequences]

    # Two contrasts can share few edges, so a chain of matching pairs is enough.
    groups = [{index} for index in range(len(sequences))]
    shift = 0.0
    for a, b in combinations(range(len(sequences)), 2):
        if b in groups[a]:
            continue
        correlation = fft.irfftn(spectra[a] * spectra[b].conj(), shape)
        peak = correlation.max()
        aligned_peak = correlation[is_aligned].max()
        if aligned_peak >= max(MIN_CORRELATION, peak / 1.1):
            merged = groups[a] | groups[b]
            for index in merged:
                groups[index] = merged
        elif peak >= MIN_CORRELATION:
            shift = distances.flat[correlation.argmax()]

    smallest = min(groups, key=len)
    if len(smallest) == len(sequences):
        return None
    return sorted(smallest), shift
