"""Patients in a slices directory, in the formats of docs/formats.md."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unet_kit.dataset import manifest, png
from unet_kit.utils.errors import UserError, wrap_file_errors
from unet_kit.utils.files import escape_file_name, list_directory, path_exists


class Patient(NamedTuple):
    image: np.ndarray  # (Z, 4, H, W), raw intensities, zero outside the brain
    label: np.ndarray  # (Z, H, W) uint8, with the labels of loss.py
    spacing: np.ndarray  # (3,), the voxel size in mm along Z, H and W


@dataclass
class PatientReader:
    """Reads a stored patient when called, and carries the subject that is stored with them."""

    read: Callable[[], Patient]
    subject: str

    def __call__(self) -> Patient:
        return self.read()


type Cohort = dict[str, Callable[[], Patient]]  # name -> reader, since not all fit in memory


def find_patient_paths(directory: Path) -> dict[str, Path]:
    """Return each patient's .npz file or directory of PNG slices, by patient name."""
    hint = "Create slices with convert.py, or correct --data."
    if not path_exists(directory):
        raise UserError(f"{directory}: no such directory. {hint}")

    paths: dict[str, Path] = {}
    for path in manifest.exclude_withdrawn(directory, list_directory(directory)):
        with wrap_file_errors(path, "Fix the link or the permissions, or remove it."):
            path.stat()
            is_patient = png.has_slices(path) if path.is_dir() else path.suffix.lower() == ".npz"
        if not is_patient:
            continue
        name = escape_file_name(path.name if path.is_dir() else path.stem)
        if name in paths:
            raise UserError(f"{path} is a second copy of patient {name}. Remove one.")
        paths[name] = path
    if not paths:
        raise UserError(f"{directory} contains no slices. {hint}")
    return paths


def read_archive(path: Path) -> Patient:
    with np.load(path, allow_pickle=False) as archive:
        if sum(member.file_size for member in archive.zip.infolist()) > 4e9:
            raise ValueError("it exceeds the limit of 4 GB uncompressed")
        return Patient(archive["image"], archive["label"], archive.get("spacing", np.ones(3)))


def validate_patient(patient: Patient, valid_labels: tuple[int, ...]) -> Patient:
    """Check the shapes and values, and return contiguous arrays with the standard dtypes."""
    image, label, spacing = patient
    if label.ndim != 3 or image.shape != (len(label), 4, *label.shape[1:]):
        shapes = f"image is {image.shape} and label is {label.shape}"
        raise ValueError(f"{shapes}; expected (Z, 4, H, W) and (Z, H, W)")
    unknown_labels = np.setdiff1d(label[label != 0], valid_labels)
    if len(unknown_labels):
        raise ValueError(f"unknown label {unknown_labels[0]}; expected 0 or one of {valid_labels}")
    if not image.any() or (image.dtype.kind == "f" and not np.isfinite(image).all()):
        raise ValueError("image is all zero, or contains NaN or infinity")
    if spacing.shape != (3,) or not np.all((spacing > 0) & np.isfinite(spacing)):
        raise ValueError(f"spacing is {spacing}; expected three positive sizes in mm")

    label = np.ascontiguousarray(label, np.uint8)
    return Patient(np.ascontiguousarray(image), label, spacing.astype(float))
