"""The output directory of predict.py: which results are up to date, and which are protected."""

from pathlib import Path
from typing import NamedTuple

from unet_kit.scans import label_maps, loading, nifti
from unet_kit.scans.naming import Case
from unet_kit.utils.errors import UserError
from unet_kit.utils.files import compute_digest, path_exists
from unet_kit.visualization.overview import PAGE_PATTERN


class Provenance(NamedTuple):
    """Digests of what a result was computed from, which are stored in the mask's header."""

    scans: str
    settings: str  # the weights, the channel order and the label map
    reference: str


class OutputPaths(NamedTuple):
    mask: Path
    picture: Path
    probabilities: Path


def get_provenance(case: Case, model_digest: str) -> Provenance:
    settings = f"{model_digest} {case.channels} {label_maps.get_output_label_map(case)}"
    digests = [
        loading.hash_files(case, case.sequences),
        compute_digest(settings.encode()),
        loading.hash_files(case, ["seg"] if loading.get_reference_path(case) else []),
    ]
    return Provenance(*(digest[:12] for digest in digests))  # the header's field has 80 bytes


def get_output_paths(name: str, directory: Path) -> OutputPaths:
    suffixes = ".nii.gz", ".png", "-probabilities.nii.gz"
    return OutputPaths(*(directory / f"{name}{suffix}" for suffix in suffixes))


def is_up_to_date(case: Case, directory: Path, provenance: Provenance, probabilities: bool) -> bool:
    paths = get_output_paths(case.name, directory)
    is_complete = paths.picture.exists() and (paths.probabilities.exists() or not probabilities)
    return is_complete and nifti.read_description(paths.mask)[:3] == list(provenance)


def require_writable(case: Case, directory: Path, provenance: Provenance, overwrite: bool) -> None:
    """Without `overwrite`, existing files may be replaced only by the same result."""
    paths = get_output_paths(case.name, directory)
    if PAGE_PATTERN.fullmatch(paths.picture.name.lower()):
        raise UserError(f"{paths.picture} is reserved for the overview. Rename the patient.")
    input_paths = [path.resolve() for path in case.files.values()]
    if paths.mask.resolve() in input_paths and not nifti.is_prediction(paths.mask):
        raise UserError(f"{paths.mask} is one of the patient's input files. Use another --out.")
    existing = [path for path in paths if path_exists(path)]
    if overwrite or not existing:
        return

    path = paths.mask if paths.mask in existing else existing[-1]
    description = nifti.read_description(path)
    hint = "Use another --out, or add --overwrite."
    if description[:1] != [provenance.scans]:
        hint = f"If it is another patient's, pass --name or rename this patient. Otherwise: {hint}"
        raise UserError(f"{path} is from other scans, or from another release or program. {hint}")
    if description[1:2] != [provenance.settings]:
        raise UserError(f"{path} is not from these weights and labels. {hint}")
    if path == paths.mask and not nifti.is_prediction(path):
        raise UserError(f"{path} has been edited. {hint}")
