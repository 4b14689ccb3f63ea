"""Synthetic patients, so that no dataset is needed. Their scores say nothing about real scans.

A phantom is the middle of an ellipsoidal brain, with an irregular tumour of three nested
structures. As in real MRI, no threshold on one sequence separates the tumour from healthy tissue.
"""

from functools import partial

import numpy as np
from scipy import ndimage

from loss import ENHANCING, NECROTIC, OEDEMA
from unet_kit.dataset.patients import Cohort, Patient
from unet_kit.dataset.subjects import SYNTHETIC_PREFIX

SHAPE = (24, 96, 96)
SPACING = (6.0, 2.0, 2.0)  # mm

# Intensity in FLAIR, T1, T1C and T2.
TISSUE_INTENSITIES = {
    "white matter": (0.40, 0.70, 0.50, 0.35),
    "grey matter": (0.50, 0.50, 0.42, 0.50),
    "fluid": (0.15, 0.20, 0.15, 0.95),  # as bright as a tumour in T2, as dark in T1
    "artefact": (0.90, 0.70, 0.50, 0.35),  # as bright in FLAIR
    "vessel": (0.40, 0.55, 0.95, 0.30),  # as bright in T1C
    "oedema": (0.90, 0.50, 0.42, 0.80),
    "enhancing": (0.75, 0.50, 0.95, 0.65),
    "necrotic": (0.65, 0.25, 0.20, 0.95),
}
TISSUE_LABELS = {"necrotic": NECROTIC, "oedema": OEDEMA, "enhancing": ENHANCING}


def get_ellipsoid_distance(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """0 at the ellipsoid's centre and 1 on its surface. The coordinates run from -1 to 1."""
    coordinates = [np.linspace(-1, 1, size) for size in SHAPE]
    grid = np.meshgrid(*coordinates, indexing="ij", sparse=True)
    squares = [((grid[axis] - centre[axis]) / radii[axis]) ** 2 for axis in range(3)]
    return np.sqrt(np.asarray(sum(squares)))


def make(seed: int) -> Patient:
    rng = np.random.default_rng(seed)

    def sample_field(point_count: int) -> np.ndarray:
        """A smooth random field, interpolated from `point_count` control points per axis."""
        control_points = rng.normal(size=(point_count, point_count, point_count))
        return ndimage.zoom(control_points, np.divide(SHAPE, point_count), order=1)

    brain = get_ellipsoid_distance(np.zeros(3), rng.uniform(0.92, 1.0, 3) * (1.5, 0.9, 0.75))
    tumour = get_ellipsoid_distance(rng.uniform(-0.3, 0.3, 3), rng.uniform(0.28, 0.42, 3))
    tumour *= 1 + 0.12 * sample_field(8)
    tissue_masks = {  # later tissues overwrite earlier ones
        "white matter": brain < 1,
        "grey matter": brain + 0.08 * sample_field(16) > 0.8,
        "fluid": sample_field(12) > 0.55,
        "artefact": sample_field(12) > 0.55,
        "vessel": sample_field(16) > 0.9,
        "oedema": tumour < 1,
        "enhancing": tumour < 0.7,
        "necrotic": tumour < 0.45,
    }
    image = np.zeros((*SHAPE, 4))
    label = np.zeros(SHAPE, np.uint8)
    for tissue, mask in tissue_masks.items():
        image[mask] = TISSUE_INTENSITIES[tissue]
        label[mask] = TISSUE_LABELS.get(tissue, 0)

    # A scanner adds noise, a bias field (smooth multiplicative shading) and an arbitrary scale.
    image += rng.normal(0, 0.04, image.shape)
    image *= 1 + 0.08 * sample_field(3)[..., None]
    image *= rng.uniform(300, 3000, 4)
    image = image.clip(min=1)

    image[brain >= 1] = 0
    label[brain >= 1] = 0
    image = image.transpose(0, 3, 1, 2).astype(np.int16, order="C")
    return Patient(image, label, np.array(SPACING))


def cohort(count: int = 20) -> Cohort:
    return {f"{SYNTHETIC_PREFIX}{seed:03}": partial(make, seed) for seed in range(count)}
