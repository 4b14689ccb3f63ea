"""Set the background to zero. All later steps take the non-zero voxels to be the brain."""

import numpy as np
from scipy import ndimage

# Fractions of the brain's 99th-percentile intensity. Cubic resampling leaves ringing around it.
MAX_OUTER_RINGING = 0.01  # a real brain surface is far brighter than this
MAX_RINGING = 0.04


def get_edge_voxels(volume: np.ndarray) -> np.ndarray:
    """Return the voxels on the array's twelve edges, which even a tight crop leaves empty."""
    corners = [0, 0, -1, -1], [0, -1, 0, -1]
    edges = [np.moveaxis(volume, axis, -1)[corners] for axis in range(3)]
    return np.concatenate(edges, axis=None)


def get_brain_mask(volume: np.ndarray, high_intensity: float) -> np.ndarray:
    """Return the brain without the ringing around it."""
    positive = volume > MAX_RINGING * high_intensity
    negative = volume < -MAX_RINGING * high_intensity
    is_z_scored = negative.sum() > positive.sum() / 4  # then part of the brain is negative
    tissue = positive | negative if is_z_scored else positive

    # The background is what connects to the array's edges. Dark spots in the brain do not.
    components, count = ndimage.label(~tissue)
    is_background = np.zeros(count + 1, bool)
    is_background[get_edge_voxels(components)] = True
    is_background[0] = False  # the tissue
    return ~is_background[components]


def zero_background(volume: np.ndarray) -> np.ndarray:
    """Process one sequence (Z, H, W). If its background is already zero, return it unchanged."""
    edge_voxels = get_edge_voxels(volume)
    background = np.sort(edge_voxels)[len(edge_voxels) // 2]  # the median, as a value that occurs

    def subtract_background(voxels: np.ndarray) -> np.ndarray:
        return voxels.astype(np.float32) - np.float32(background)

    # Find the first non-background voxel in each of a sample of rows.
    sample = subtract_background(volume[::4, ::4])
    rows = abs(sample[sample.any(axis=2)])  # (n, W)
    if not len(rows):
        return volume
    outermost = rows[np.arange(len(rows)), (rows > 0).argmax(axis=1)]
    high_intensity = float(np.percentile(rows[rows > 0], 99))

    if np.median(outermost) < MAX_OUTER_RINGING * high_intensity:
        volume = subtract_background(volume)
        return volume * get_brain_mask(volume, high_intensity)
    if background != 0 and np.mean(edge_voxels == background) > 0.5:  # as after a global z-score
        return subtract_background(volume)
    return volume
