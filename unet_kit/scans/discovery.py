"""Find the cases under a directory, at any depth, and report the files that are not used."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from unet_kit.scans import case_names, label_maps, naming, nifti
from unet_kit.scans.grouping import RENAME_HINT, PathErrors, find_in_directory
from unet_kit.scans.naming import Case
from unet_kit.utils import logger
from unet_kit.utils.errors import UserError, format_truncated_list, require_extra
from unet_kit.utils.files import escape_file_name, resolve_child

UNSUPPORTED_FORMATS = {
    **dict.fromkeys([".mha", ".nrrd"], "is not NIfTI. Convert it with SimpleITK."),
    **dict.fromkeys([".dcm", ".ima"], "is DICOM. Convert it with dcm2niix."),
    **dict.fromkeys([".hdr", ".img"], "is an Analyze pair. Save it as .nii, with its orientation."),
    **dict.fromkeys([".mgz", ".mgh"], "is FreeSurfer's format. Convert it with mri_convert."),
    **dict.fromkeys([".tif", ".tiff"], "is TIFF, as in Kaggle's LGG set. Use NIfTI volumes."),
    ".h5": "is one of Kaggle's .h5 slices, which do not name their channels. Use a NIfTI copy.",
}


def walk_image_files(root: Path, errors: PathErrors) -> Iterator[Path]:
    def record_error(error: OSError) -> None:
        errors[Path(error.filename)] = f"cannot be read ({error.strerror}). Fix its permissions."

    if not root.is_dir():
        raise UserError(f"{root} is not a readable directory. Pass the unpacked scans' directory.")
    for directory, children, names in os.walk(root, followlinks=True, onerror=record_error):
        resolved = Path(directory).resolve()
        children[:] = [
            child
            for child in sorted(children)
            if not child.startswith((".", "__MACOSX"))
            and not resolved.is_relative_to((resolved / child).resolve())  # a cyclic link
        ]
        for name in sorted(name for name in names if not name.startswith(".")):
            path = Path(directory, name)
            if name.lower().endswith((".nii", ".nii.gz", *UNSUPPORTED_FORMATS)):
                yield path
            elif not path.exists():
                errors[path] = "is a broken link. Fix it or remove it."


def find_cases(roots: list[Path], labels: str | None = None) -> list[Case]:
    """Return the cases under `roots`, including invalid ones, which have their `error` set."""
    require_extra("nifti", "nibabel")

    @cache
    def index_directory(directory: Path) -> dict[str, Path]:
        is_readable = directory.is_dir() and os.access(directory, os.R_OK)
        return {path.name.lower(): path for path in directory.iterdir()} if is_readable else {}

    errors: PathErrors = {}
    paths = list(dict.fromkeys(path for root in roots for path in walk_image_files(root, errors)))
    nifti_paths: dict[Path, list[Path]] = defaultdict(list)
    other_paths: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        by_directory = other_paths if path.suffix.lower() in UNSUPPORTED_FORMATS else nifti_paths
        by_directory[naming.get_named_path(path).parent].append(path)

    cases = []
    for directory, files in nifti_paths.items():
        cases += find_in_directory(directory, files, index_directory, errors)
    case_directories = {case.directory for case in cases}
    for directory, files in other_paths.items():
        # A few such files, or any below a patient's directory, are not a patient.
        if not cases or (len(files) >= 4 and directory.parent not in case_directories):
            errors[directory] = f"{files[0].name} {UNSUPPORTED_FORMATS[files[0].suffix.lower()]}"

    used = {path.absolute() for case in cases for path in case.files.values()}
    unused = [path for path in paths if path.absolute() not in used]
    record_unrecognised(cases, unused)
    if not cases and not errors:
        expected = "Expected NIfTI files that end in flair, t1, t1ce and t2"
        raise UserError(f"No patients found in {roots[0]}. {expected}. {RENAME_HINT}")

    case_names.disambiguate_case_names(cases)
    label_maps.apply_user_labels(cases, labels)
    log_conventions(cases)
    for path, error in errors.items():
        if path not in case_directories:
            cases.append(Case(escape_file_name(str(path)), path, error=error))
    return cases


def record_unrecognised(cases: list[Case], unused: list[Path]) -> None:
    """Log the unused files that might be scans, and attach them to the cases above them."""
    paths = [path for path in unused if not naming.is_ignorable(path)]
    paths = [path for path in paths if not nifti.read_description(path)]
    if paths:
        logger.info(f"Unrecognised files, which are not used: {format_truncated_list(paths)}")
    paths_below = defaultdict(list)
    for path in paths:
        for directory in path.parents:
            paths_below[directory].append(path)
    for case in cases:
        case.unrecognised_paths = paths_below[case.directory]


def log_conventions(cases: list[Case]) -> None:
    counts: Counter[str] = Counter()
    for case in cases:
        labels = label_maps.format_label_map(case.label_map or {})
        if not case.error:
            counts[f"{case.convention}, with labels {labels or 'unknown'}"] += 1
    for convention, count in counts.items():
        logger.info(f"{count} patient(s) named as in {convention}")


def build_case(files: dict[str, Path], labels: str | None = None, name: str | None = None) -> Case:
    """Build a case from files that the user assigned to modalities."""
    require_extra("nifti", "nibabel")
    if "flair" not in files:
        raise UserError("The FLAIR is required. Pass it with at least two of T1, T1C and T2.")
    name = escape_file_name(resolve_child(Path(), name).name) if name else None
    case = Case(name or case_names.infer_case_name(files), files["flair"].parent, files)
    case.detect_convention()
    label_maps.apply_user_labels([case], labels)
    log_conventions([case])
    return case
