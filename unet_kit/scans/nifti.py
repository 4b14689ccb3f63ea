"""Read NIfTI files into one orientation, and write results back in a file's own orientation.

A file may store its axes in any order and direction. Volumes are reoriented to LPS (axes that point
left, posterior and superior), and then transposed to (Z, H, W).
"""

import gzip
import math
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import nibabel as nib

from unet_kit.utils.errors import UserError, wrap_file_errors
from unet_kit.utils.files import atomic_write, compute_digest

LPS = np.array([[0, -1], [1, -1], [2, 1]])  # in nibabel's notation
MAX_AXIS_LENGTH = 1024  # voxels; BraTS has 240
MAX_GZIP_RATIO = 1032
MM_PER_UNIT = {1: 1000, 3: 0.001}  # by the header's code: metre and micron. The default is mm.
DESCRIPTION_PREFIX = "unet-inception"  # of the header's `descrip` field in every file we write
DESCRIPTION_BYTES = slice(148, 228)  # in a NIfTI-1 header


class Volume(NamedTuple):
    voxels: np.ndarray  # (channels, Z, H, W)
    affine: np.ndarray  # (4, 4), from a voxel index (w, h, z, 1) to mm
    header: Any

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)[::-1].round(5)

    @property
    def voxel_volume(self) -> float:
        """In mm³. On a sheared grid, this is less than the product of the spacings."""
        return abs(float(np.linalg.det(self.affine[:3, :3])))

    def has_same_grid(self, other: Volume) -> bool:
        same_shape = self.voxels.shape[1:] == other.voxels.shape[1:]
        return same_shape and np.allclose(self.affine, other.affine, rtol=1e-4, atol=1e-3)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_file(path: Path) -> Any:
    return gzip.open(path) if is_compressed(path) else open(path, "rb")


def load_header(file: Any) -> Any:
    """Return a nibabel image that reads its voxels from `file` on demand."""
    is_nifti2 = nib.Nifti2Header.may_contain_header(file.read(540))
    file.seek(0)
    return (nib.Nifti2Image if is_nifti2 else nib.Nifti1Image).from_stream(file)


def get_unit_code(header: Any) -> int:
    """Return the spatial unit. The field's higher bits are the time unit, often invalid."""
    code = int(header["xyzt_units"]) & 7
    return code if code <= 3 else 0


def decode_values(voxels: np.ndarray, image: Any) -> np.ndarray:
    if voxels.dtype.kind not in "iuf" or (voxels.dtype.kind == "f" and np.isinf(voxels).any()):
        raise ValueError("it contains infinite, complex or RGB values")
    if voxels.dtype.kind != "f":
        return voxels
    if image.get_data_dtype().kind == "f":
        return np.where(np.isnan(voxels), 0, voxels)  # SPM marks the background with NaN

    # Scaled integers store zero, and a mask's labels, only to within half a quantisation step.
    tolerance = 0.51 * abs(image.dataobj.slope)
    if tolerance < 0.1 and (abs(voxels - voxels.round()) < tolerance).all():
        return voxels.round()
    return np.where(abs(voxels) < tolerance, 0, voxels)


def read_volume(path: Path, channel_count: int = 1) -> Volume:
    with wrap_file_errors(path, "Download or export it again."), open_file(path) as file:
        image = load_header(file)
        header = image.header
        shape = image.shape
        if max(shape) > MAX_AXIS_LENGTH or len(shape) < 3 or math.prod(shape[3:]) != channel_count:
            expected = f"{channel_count} channel(s) of at most {MAX_AXIS_LENGTH} voxels per axis"
            hint = "Save a multi-channel mask as one label volume, and each sequence as one file."
            raise UserError(f"{path} has shape {shape}; expected {expected}. {hint}")
        byte_count = math.prod(shape) * header.get_data_dtype().itemsize
        if byte_count > path.stat().st_size * (MAX_GZIP_RATIO if is_compressed(path) else 1):
            raise ValueError(f"it is too short for the shape {shape} in its header")
        if not abs(np.linalg.det(header.get_sform())) > 0:  # some tools write an all-zero sform
            header["sform_code"] = 0
        if not header["sform_code"] and not header["qform_code"]:
            hint = "Save it with the header of the original scan."
            raise UserError(f"{path} has no orientation (sform or qform). {hint}")

        voxels = np.asanyarray(image.dataobj).reshape((*shape[:3], channel_count), order="F")
        file.read(1)  # gzip verifies its checksum only at the end of the stream
        voxels = decode_values(voxels, image)
        stored_affine = header.get_best_affine()
        transform = nib.orientations.ornt_transform(nib.io_orientation(stored_affine), LPS)
    affine = stored_affine @ nib.orientations.inv_ornt_aff(transform, shape[:3])
    affine[:3] *= MM_PER_UNIT.get(get_unit_code(header), 1)
    return Volume(nib.apply_orientation(voxels, transform).T, affine, header)


def get_stored_spacing(header: Any) -> np.ndarray:
    """Return the voxel size in mm along the file's axes."""
    sizes = np.linalg.norm(header.get_best_affine()[:3, :3], axis=0)
    return (sizes * MM_PER_UNIT.get(get_unit_code(header), 1)).round(5)


def restore_orientation(voxels: np.ndarray, header: Any) -> np.ndarray:
    """(..., Z, H, W) -> the axes that `header` describes, followed by any others."""
    transform = nib.orientations.ornt_transform(LPS, nib.io_orientation(header.get_best_affine()))
    return nib.apply_orientation(voxels.T, transform)


def get_stored_indices(volume: Volume) -> list[np.ndarray]:
    """Return the file's own index of each slice along Z, H and W."""
    orientation = nib.io_orientation(volume.header.get_best_affine())
    directions = nib.orientations.ornt_transform(LPS, orientation)[::-1, 1].astype(int)
    sizes = volume.voxels.shape[1:]
    return [np.arange(size)[::step] for size, step in zip(sizes, directions, strict=True)]


def write_volume(path: Path, voxels: np.ndarray, header: Any, description: list[str]) -> None:
    """Save an array from `restore_orientation` on the grid that `header` describes."""
    image = nib.Nifti1Image(voxels, None)
    image.header["pixdim"][1:4] = header.get_zooms()[:3]
    image.header["xyzt_units"] = get_unit_code(header)
    image.header["descrip"] = " ".join([DESCRIPTION_PREFIX, *description])
    # Readers differ in whether they prefer the qform or the sform, so copy both if valid.
    with suppress(ValueError):
        qform, code = header.get_qform(coded=True)
        if code and np.isfinite(qform).all():
            image.set_qform(qform, code)
    image.set_sform(*header.get_sform(coded=True))
    with atomic_write(path) as file:
        file.write(gzip.compress(image.to_bytes(), compresslevel=1, mtime=0))


def hash_label_counts(mask: np.ndarray) -> str:
    """Hash the voxel count of each value. Invariant to orientation and dtype."""
    values, counts = np.unique(mask[mask != 0], return_counts=True)
    return compute_digest(str([values.astype(float).round().tolist(), counts.tolist()]).encode())


def read_description(path: Path) -> list[str]:
    """Return the `description` given to `write_volume`, or [] if we did not write the file."""
    try:
        with open_file(path) as file:
            description = file.read(DESCRIPTION_BYTES.stop)[DESCRIPTION_BYTES]
    except OSError, EOFError, zlib.error:
        return []
    words = description.rstrip(b"\0").decode("latin-1").split()
    return words[1:] if words[:1] == [DESCRIPTION_PREFIX] else []


def is_prediction(path: Path) -> bool:
    """Return whether the file is a mask from predict.py that has not been edited since."""
    description = read_description(path)
    with suppress(UserError):
        return bool(description) and description[-1] == hash_label_counts(read_volume(path).voxels)
    return False
