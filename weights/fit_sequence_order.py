"""Fit the model that detects swapped sequences, and cross-validate it.

    python weights/fit_sequence_order.py SLICES MORE_SLICES --test TEST_SLICES

It writes unet_kit/scans/sequence_order.json.
"""

import json
import sys
from collections import Counter
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import data
from data import SEQUENCES
from unet_kit.scans import sequence_order, validation
from unet_kit.utils import cli
from unet_kit.utils.parallel import map_in_threads

SHRINKAGE = 0.2  # towards a multiple of the identity
FOLD_COUNT = 5

type Features = tuple[np.ndarray, np.ndarray]


def read_features(directory: Path) -> list[Features]:
    def compute_features(name: str) -> Features:
        sample = validation.subsample_brain(cohort[name](), list(SEQUENCES))
        return sequence_order.compute_features(sample.scale(sample.volumes[:, sample.interior]))

    cohort = data.find_patients(directory)
    return list(map_in_threads(compute_features, cohort))


def fit_model(patients: list[Features]) -> dict[str, np.ndarray]:
    vectors = np.array([sequence_order.arrange_features(one, SEQUENCES) for one in patients])
    covariance = np.cov(vectors.T)
    target = np.eye(len(covariance)) * covariance.diagonal().mean()
    shrunk = (1 - SHRINKAGE) * covariance + SHRINKAGE * target
    return {"mean": vectors.mean(axis=0), "covariance": shrunk}


def count_rejections(patients: list[Features], model: dict[str, np.ndarray]) -> Counter[str]:
    """Count the rejections under the right names, and with each pair of names exchanged."""
    orders: dict[str, tuple[str, ...]] = {"none": SEQUENCES}
    for a, b in combinations(SEQUENCES, 2):
        orders[f"{a}/{b}"] = tuple({a: b, b: a}.get(name, name) for name in SEQUENCES)
    counts: Counter[str] = Counter()
    with patch.object(sequence_order, "load_model", lambda: model):
        for swap, order in orders.items():
            counts[swap] = sum(sequence_order.infer_order(one, order) != order for one in patients)
    return counts


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("directories from convert.py")
    add("slices", type=Path, nargs="+", help="to fit on")
    add("--test", type=Path, nargs="*", default=[], help="only to count rejections on")
    args = parser.parse_args()

    features = {directory: read_features(directory) for directory in [*args.slices, *args.test]}
    counts: dict[Path, Counter[str]] = {directory: Counter() for directory in features}
    for fold in range(FOLD_COUNT):
        model = fit_model(
            [
                patient
                for directory in args.slices
                for index, patient in enumerate(features[directory])
                if index % FOLD_COUNT != fold
            ]
        )
        for directory, patients in features.items():
            counts[directory].update(count_rejections(patients[fold::FOLD_COUNT], model))
    for directory, patients in features.items():
        print(f"{directory}: of {len(patients)}, rejected by swap: {dict(counts[directory])}")

    model = fit_model([patient for directory in args.slices for patient in features[directory]])
    content = {key: array.round(5).tolist() for key, array in model.items()}
    sequence_order.MODEL_PATH.write_text(json.dumps(content, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    cli.run_command(main)
