"""From slices on disk to network inputs: the five preprocessing steps (§2.1), and folds (§2.4).

A scan is a stack of Z axial slices, from the bottom of the head to the top. Each slice is imaged
with four MRI sequences, which are the input channels. H runs front to back, and W from the
patient's right to left. A `Patient` is an image (Z, 4, H, W), a label (Z, H, W) and a spacing.
"""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import phantom
from loss import LABELS
from unet_kit.dataset import manifest, patients, png
from unet_kit.dataset.patients import Cohort, Patient, PatientReader
from unet_kit.dataset.slices import Preprocess, SliceDataset, stack_slices
from unet_kit.dataset.subjects import group_by_subject
from unet_kit.utils.errors import UserError, wrap_file_errors
from unet_kit.utils.files import path_exists

SEQUENCES = ("flair", "t1", "t1c", "t2")
SIZE = 128


def read(path: Path) -> Patient:
    """Read one patient: a .npz file from convert.py, or a directory of PNG slices."""
    with wrap_file_errors(path, "Convert this patient again, or remove it."):
        if path.is_dir():
            patient = Patient(*png.read_series(path), spacing=np.ones(3))
        else:
            patient = patients.read_archive(path)
        return patients.validate_patient(patient, LABELS)


def resolve_directory(directory: Path | None) -> Path | None:
    """Resolve --data: the given directory, else slices/ if it exists, else None for phantoms."""
    return directory or (Path("slices") if path_exists(Path("slices")) else None)


def find_patients(directory: Path | None) -> Cohort:
    """Map each patient's name to a function that reads the patient."""
    directory = resolve_directory(directory)
    if directory is None:
        return phantom.cohort()
    paths = patients.find_patient_paths(directory)
    return {
        name: PatientReader(partial(read, path), subject=manifest.read_text_field(path, "subject"))
        for name, path in paths.items()
    }


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Step 1: the smallest box that contains a boolean mask, or the whole array if it is empty."""
    box = []
    for axis in range(mask.ndim):
        other_axes = tuple(other for other in range(mask.ndim) if other != axis)
        occupied = mask.any(axis=other_axes)
        box.append(slice(occupied.argmax(), len(occupied) - occupied[::-1].argmax()))
    return tuple(box)


def get_interpolation_matrix(old_size: int, new_size: int) -> np.ndarray:
    """The weights of linear interpolation along one axis: (new_size, old_size)."""
    centres = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5
    distances = abs(centres[:, None] - np.arange(old_size))
    radius = max(old_size / new_size, 1)  # wider when downsampling, for antialiasing
    weights = (1 - distances / radius).clip(min=0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def resize(image: np.ndarray, height: int = SIZE, width: int = SIZE) -> np.ndarray:
    """Step 2, and its inverse: (..., H, W) -> (..., height, width), bilinear."""
    row_weights = get_interpolation_matrix(image.shape[-2], height)
    column_weights = get_interpolation_matrix(image.shape[-1], width)
    return row_weights @ image.astype(np.float32) @ column_weights.T


def resize_labels(label: np.ndarray) -> np.ndarray:
    """Step 2 for masks: nearest neighbour, since the mean of labels 0 and 4 is not oedema."""
    for axis, old_size in enumerate(label.shape):
        centres = (np.arange(SIZE) + 0.5) * old_size / SIZE
        label = label.take(centres.astype(int), axis)
    return label


def has_tumour(labels: np.ndarray) -> np.ndarray:
    """Step 3: which slices to keep. (Z, H, W) -> (Z,) bool."""
    return labels.max(axis=(1, 2), initial=0) > 0


def window(image: np.ndarray) -> np.ndarray:
    """Step 4: MRI has no unit, so map each sequence's 1st percentile to 0 and its 99th to 255."""
    low, high = np.percentile(image, [1, 99], axis=(1, 2), keepdims=True, method="nearest")
    span = np.where(high > low, high - low, np.inf)  # a constant image becomes zero
    scaled = (image - low) / span * 255
    return scaled.clip(0, 255).round().astype(np.uint8)


def statistics(images: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
    """Step 5: the mean and SD. The paper uses all the data; we use only the training rows."""
    sums = np.zeros(2)
    for row in rows:  # one at a time, since a float copy of all would need gigabytes
        pixels = images[row].astype(np.float32)
        sums += pixels.mean(), np.square(pixels).mean()
    mean, mean_square = sums / len(rows)
    return float(mean), float(np.sqrt(mean_square - mean**2))


def normalise(images: Any, mean: float, std: float) -> Any:
    """Step 5, for one batch: an array, or a tensor that is already on the GPU."""
    return (images - mean) / std


def preprocess_slice(image: np.ndarray) -> tuple[np.ndarray, tuple[slice, ...]]:
    """Steps 1, 2 and 4 for one slice: (4, H, W) -> (4, 128, 128), and the crop's bounding box."""
    h, w = bounding_box(image.any(axis=0))  # from the image, since a new patient has no mask
    return window(resize(image[:, h, w])), (h, w)


def preprocess_patient(patient: Patient) -> tuple[np.ndarray, np.ndarray]:
    """Steps 1 to 4: a patient -> the tumour slices (n, 4, 128, 128) and labels (n, 128, 128)."""
    images = []
    labels = []
    for z in np.flatnonzero(has_tumour(patient.label)):
        image, box = preprocess_slice(patient.image[z])
        label = resize_labels(patient.label[z][box])
        if label.any():  # downsampling can erase a tumour of a few pixels
            images.append(image)
            labels.append(label)
    return np.array(images), np.array(labels)


def load(cohort: Cohort, preprocess: Preprocess = preprocess_patient) -> SliceDataset:
    """Stack all patients' slices: `images`, `labels`, and each slice's patient in `owners`."""
    return stack_slices(cohort, preprocess, SIZE)


def assign_folds(subject_ids: list[str], fold_count: int, seed: int) -> list[int]:
    """Shuffle the distinct subjects, assign them to folds round-robin, and return each's fold."""

    def hash_subject(subject_id: str) -> bytes:  # gives the same order on every machine
        return hashlib.sha256(f"{seed} {subject_id}".encode()).digest()

    shuffled = sorted(set(subject_ids), key=hash_subject)
    if fold_count > len(shuffled):
        hint = "Lower it, use --fold none, or correct the subjects with convert.py --subjects."
        raise UserError(f"--folds {fold_count} exceeds the {len(shuffled)} subjects. {hint}")
    folds = {subject_id: index % fold_count for index, subject_id in enumerate(shuffled)}
    return [folds[subject_id] for subject_id in subject_ids]


def split(
    slices: SliceDataset, fold: int | None, folds: int, seed: int, by: str
) -> tuple[np.ndarray, list[str]]:
    """Return the rows of `slices` to train on, and the names of the held-out patients."""
    rows = np.arange(len(slices.owners))
    if fold is None:
        return rows, []
    if by == "slices":  # this leaks: adjacent, nearly identical slices fall on both sides
        row_folds = assign_folds([str(row) for row in rows], folds, seed)
        return rows[np.array(row_folds) != fold], []

    # Repeat scans of one subject, and copies under another name, share a fold.
    subject_ids = group_by_subject(slices.identities.values())
    patient_folds = assign_folds(list(subject_ids.values()), folds, seed)
    held_out = [name for index, name in enumerate(subject_ids) if patient_folds[index] == fold]
    return rows[~np.isin(slices.owners, held_out)], held_out
