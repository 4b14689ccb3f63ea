"""Detect swapped sequences with one Gaussian model of their intensity statistics.

weights/fit_sequence_order.py fits the model, and writes sequence_order.json.
"""

import json
from functools import cache
from itertools import permutations
from pathlib import Path

import numpy as np

from data import SEQUENCES

MODEL_PATH = Path(__file__).with_suffix(".json")
PERCENTILES = [0.5, 2, 10, 25, 75, 90, 98, 99.5]
MAX_DISTANCE_RATIO = 0.93  # another order must be this much closer than the named one


def compute_features(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scaled brain intensities (n, voxels) -> features per sequence (n, 8) and pair (n, n, 3)."""
    percentiles = np.arcsinh(np.percentile(values, PERCENTILES, axis=1).T)
    pairs = np.empty((len(values), len(values), 3))
    pairs[..., 0] = np.corrcoef(values.clip(-3, 3))
    for index, sequence in enumerate(values):
        # The other sequences' appearance in this one's darkest and brightest tissue.
        low, high = np.percentile(sequence, [3, 99])
        darkest = values[:, sequence <= low]
        brightest = values[:, sequence >= high]
        pairs[index, :, 1] = np.arcsinh(np.median(darkest, axis=1))
        pairs[index, :, 2] = np.arcsinh(np.median(brightest, axis=1))
    return percentiles, pairs


def arrange_features(features: tuple[np.ndarray, np.ndarray], order: tuple[str, ...]) -> np.ndarray:
    """Return the 62 features, if the images are the sequences in `order`. Absent ones are NaN."""
    channels = [SEQUENCES.index(modality) for modality in order]
    percentiles = np.full((4, len(PERCENTILES)), np.nan)
    pairs = np.full((4, 4, 3), np.nan)
    percentiles[channels], pairs[np.ix_(channels, channels)] = features
    correlations = pairs[np.triu_indices(4, k=1)][:, 0]
    medians = pairs[~np.eye(4, dtype=bool)][:, 1:]
    return np.concatenate([percentiles, correlations, medians], axis=None)


@cache
def load_model() -> dict[str, np.ndarray]:
    return {key: np.array(value) for key, value in json.loads(MODEL_PATH.read_bytes()).items()}


def compute_distance(vector: np.ndarray, model: dict[str, np.ndarray]) -> float:
    """Return the Mahalanobis distance, with the absent features marginalised out."""
    present = ~np.isnan(vector)
    offset = (vector - model["mean"])[present]
    covariance = model["covariance"][present][:, present]
    squared_distance = offset @ np.linalg.solve(covariance, offset)
    return float(np.sqrt(squared_distance))


def infer_order(features: tuple[np.ndarray, np.ndarray], named: tuple[str, ...]) -> tuple[str, ...]:
    """Return the sequence that each image is: `named`, unless another order fits clearly better."""
    distances = {
        order: compute_distance(arrange_features(features, order), load_model())
        for order in permutations(named)
    }
    best = min(distances, key=distances.__getitem__)
    return best if distances[best] < MAX_DISTANCE_RATIO * distances[named] else named
