"""Turn the arguments of `Model.segment` into a case."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
lazy import nibabel as nib

from unet_kit.scans import discovery, naming
from unet_kit.scans.naming import Case
from unet_kit.utils.errors import UserError, format_truncated_list, require_extra, require_type

PATH_TYPES = (str, PathLike)


def save_image(modality: str, image: Any, directory: Path) -> Path:
    """Save a nibabel image without loss, so that it is read and validated like any other file."""
    require_extra("nifti", "nibabel")
    description = "a path or a nibabel image, whose affine gives the orientation and spacing"
    require_type(modality, image, (nib.spatialimages.SpatialImage,), description)
    if image.affine is None:
        raise UserError(f"The {modality} image has no affine. Create it with its scan's affine.")
    voxels = np.asanyarray(image.dataobj)
    header = image.header if isinstance(image, nib.Nifti1Pair) else None
    copy = nib.Nifti1Image(voxels, image.affine, header, dtype=voxels.dtype)

    # An image from a file keeps that name, which identifies the patient and the label convention.
    stem = naming.get_stem(Path(image.get_filename() or modality))
    path = directory / modality / "patient" / f"{stem}.nii"
    path.parent.mkdir(parents=True)
    copy.to_filename(path)
    return path


def resolve_case(
    folder: Any, inputs: dict[str, Any], labels: Any, name: Any, temporary_directory: Path
) -> Case:
    """`inputs` has a path, a nibabel image or None for each modality."""
    require_type("labels", labels, (str, type(None)), "text such as 1=core,2=oedema,4=enhancing")
    require_type("name", name, (str, type(None)), "text")
    inputs = {modality: value for modality, value in inputs.items() if value is not None}
    if (folder is None) != bool(inputs) or (name and not inputs):
        raise UserError("Pass either a patient's directory, or flair=, t1=, t1c=, t2= and name=.")

    if inputs:
        files = {
            key: Path(x) if isinstance(x, PATH_TYPES) else save_image(key, x, temporary_directory)
            for key, x in inputs.items()
        }
        return discovery.build_case(files, labels, name)

    require_type("folder", folder, PATH_TYPES, "a path (pass images as flair=, t1=, t1c= and t2=)")
    cases = discovery.find_cases([Path(folder)], labels)
    if len(cases) > 1:
        names = format_truncated_list(case.name for case in cases)
        raise UserError(f"{folder} contains several patients: {names}. Pass one at a time.")
    return cases[0]
