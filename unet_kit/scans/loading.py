"""Load a case's NIfTI files into one image on the FLAIR's grid."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from data import SEQUENCES
from unet_kit.dataset.patients import Patient
from unet_kit.scans import label_maps, nifti
from unet_kit.scans.background import zero_background
from unet_kit.scans.grouping import RENAME_HINT
from unet_kit.scans.naming import Case
from unet_kit.scans.nifti import Volume
from unet_kit.utils.errors import UserError, format_truncated_list, wrap_file_errors
from unet_kit.utils.files import compute_digest


class Scan(NamedTuple):
    patient: Patient  # a missing sequence or mask is all zero
    flair: Volume  # whose grid and header the outputs get
    has_reference: bool
    resampled: list[str]  # the sequences that were stored on another grid
    is_cropped: bool  # whether some of their brain lies outside the FLAIR's grid
    mask_values: list[int]  # as stored
    label_statistics: label_maps.LabelStatistics


def hash_files(case: Case, modalities: list[str]) -> str:
    """Hash the contents of the case's files for `modalities`."""
    digests = []
    for modality in modalities:
        path = case.files[modality]
        with (
            wrap_file_errors(path, "Check the path and its permissions."),
            open(path, "rb") as file,
        ):
            digests.append(modality.encode() + hashlib.file_digest(file, "sha256").digest())
    return compute_digest(*digests)


def require_sequences(case: Case, allow_missing: bool) -> None:
    """With `allow_missing`, one of T1, T1C and T2 may be absent."""
    if case.error:
        raise UserError(case.error)
    missing = [modality for modality in SEQUENCES if modality not in case.files]
    if not missing:
        return
    reason = f"{case.directory} has no {' or '.join(missing)}"
    if case.unrecognised_paths:
        names = format_truncated_list(path.name for path in case.unrecognised_paths)
        raise UserError(f"{reason}, and has unrecognised files: {names}. {RENAME_HINT}")
    if not allow_missing:
        raise UserError(f"{reason}. Training, and weights that are not `tuned`, need all four.")
    if len(missing) > 1 or missing == ["flair"]:
        raise UserError(f"{reason}. The FLAIR is required, and at least two of the other three.")


def get_reference_path(case: Case) -> Path | None:
    """Return the path of the ground-truth mask. A mask from predict.py does not count."""
    path = case.files.get("seg")
    return None if path is None or nifti.is_prediction(path) else path


def require_reference(case: Case) -> None:
    require_sequences(case, allow_missing=False)
    if "seg" not in case.files:
        hint = "Add a rater's mask as <patient>_seg.nii.gz, or segment the scan with predict.py."
        raise UserError(f"{case.directory} has no mask. {hint}")
    if get_reference_path(case) is None:
        hint = "Replace it with a rater's mask."
        raise UserError(f"{case.files['seg']} is a prediction from predict.py. {hint}")


def resample_sequence(voxels: np.ndarray, source: Volume, target: Volume) -> np.ndarray:
    """Resample trilinearly between the grids that the headers give. The background stays zero."""
    matrix = np.linalg.inv(source.affine) @ target.affine
    shape = target.voxels.shape[:0:-1]  # the affines take (w, h, z)
    options: dict[str, Any] = {"output_shape": shape, "order": 1, "mode": "grid-constant"}

    def transform_volume(volume: np.ndarray) -> np.ndarray:
        return ndimage.affine_transform(volume.T.astype(np.float32), matrix, **options).T

    # Dividing by each voxel's brain fraction keeps the background from darkening the surface.
    fraction = transform_volume(voxels != 0)
    return np.where(fraction >= 0.5, transform_volume(voxels) / fraction.clip(min=0.5), 0)


def read_mask(path: Path, flair: Volume) -> np.ndarray:
    """Return a mask's stored values. It is never resampled, since its header may be wrong."""
    mask = nifti.read_volume(path)
    if mask.has_same_grid(flair):
        return mask.voxels[0]
    shape, expected_shape = [volume.header.get_data_shape()[:3] for volume in (mask, flair)]
    if shape != expected_shape:
        hint = "Resample it onto the FLAIR's grid, by nearest neighbour."
        raise UserError(f"{path} has shape {shape}, but the FLAIR has {expected_shape}. {hint}")
    affines = [volume.header.get_best_affine()[:3].round(3) + 0 for volume in (mask, flair)]
    affine, expected = [matrix.tolist() for matrix in affines]
    hint = "If it was drawn on the FLAIR's voxels, copy the FLAIR's header into it."
    raise UserError(f"{path} has the affine {affine}, but the FLAIR has {expected}. {hint}")


def stack_sequences(volumes: list[np.ndarray]) -> np.ndarray:
    """Stack as int16 if that is lossless, as in BraTS, so that the stored dtype has no effect."""
    with np.errstate(invalid="ignore"):
        fits_int16 = all(
            volume.dtype == np.int16 or np.array_equal(volume.astype(np.int16), volume)
            for volume in volumes
        )
    depth, height, width = volumes[0].shape
    image = np.empty((depth, 4, height, width), np.int16 if fits_int16 else np.float32)
    return np.stack(volumes, axis=1, out=image, casting="unsafe")


def load_scan(case: Case, allow_missing: bool = False, labels_flag: str = "--labels") -> Scan:
    require_sequences(case, allow_missing)
    paths = dict.fromkeys(case.files[modality] for modality in case.sequences)
    files = {path: nifti.read_volume(path, 4 if case.channels else 1) for path in paths}
    flair = files[case.files["flair"]]
    zeros = np.zeros(flair.voxels.shape[1:], np.uint8)

    volumes = dict.fromkeys(SEQUENCES, zeros)
    resampled = []
    is_cropped = False
    for modality in case.sequences:
        path = case.files[modality]
        voxels = zero_background(files[path].voxels[case.channels.get(modality, 0)])
        if not voxels.any():
            raise UserError(f"The {modality} {path} is all zero. Replace it or remove it.")
        if not files[path].has_same_grid(flair):
            brain_volume = np.count_nonzero(voxels) * files[path].voxel_volume
            voxels = resample_sequence(voxels, files[path], flair)
            if np.count_nonzero(voxels) * flair.voxel_volume < 0.97 * brain_volume:
                is_cropped = True
            resampled.append(modality)
            if not voxels.any():
                raise UserError(f"{path} lies outside the FLAIR's grid. Register it to the FLAIR.")
        volumes[modality] = voxels

    patient = Patient(stack_sequences(list(volumes.values())), zeros, flair.spacing)
    mask_path = get_reference_path(case)
    if mask_path is None:
        return Scan(patient, flair, False, resampled, is_cropped, [], {})

    mask = read_mask(mask_path, flair)
    values = [int(value) for value in label_maps.get_mask_values(mask)]
    if case.ignore_value in values:
        hint = "Complete the annotation, or remove this patient."
        raise UserError(f"{mask_path} has unannotated voxels (nnU-Net's `ignore` label). {hint}")
    if label_maps.is_whole_tumour_only(case.label_map):
        raise UserError(f"{mask_path} has only the whole tumour. Use masks with all structures.")
    statistics = label_maps.measure_labels(mask, patient)
    label = label_maps.remap_labels(
        mask, case.label_map, mask_path, labels_flag, statistics, case.convention
    )
    patient = patient._replace(label=label)
    return Scan(patient, flair, True, resampled, is_cropped, values, statistics)
