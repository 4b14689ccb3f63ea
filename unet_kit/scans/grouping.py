"""Group the NIfTI files of one directory into cases."""

import re
from collections import Counter
from pathlib import Path

from unet_kit.scans import case_names, dataset_json, naming
from unet_kit.scans.dataset_json import IndexDirectory
from unet_kit.scans.naming import Case, ParsedName

type PathErrors = dict[Path, str]  # paths that may be patients but cannot be read, with the reason

RENAME_HINT = "Rename them, or pass them to predict.py as --flair, --t1, --t1c and --t2."


def belongs_to_only_case(mask: ParsedName, patient: str) -> bool:
    """Return whether a mask with another prefix belongs to the only patient in its directory."""
    prefix = mask.patient.lower()
    if prefix == patient or (patient and patient in prefix):  # p1_model_segm is not a rater's mask
        return False
    return not prefix or bool(re.fullmatch(naming.IRREGULAR_MASKS, mask.suffix))


def parse_names(paths: list[Path]) -> dict[Path, ParsedName]:
    """Parse the names in one directory, and resolve what a single name leaves ambiguous."""
    names = {path: name for path in paths if (name := naming.parse_name(path))}
    prefixes = Counter(name.patient.lower() for name in names.values())

    # In p1_T2_FLAIR, the T2 is part of the suffix.
    for path, name in names.items():
        if name.modality == "flair" and prefixes[name.patient.lower()] == 1:
            names[path] = name._replace(patient=re.sub("(?i)(^|[-_. ])t2w?$", "", name.patient))

    # Series descriptions give each of one patient's files a different prefix.
    modalities = {name.modality for name in names.values()}
    if 3 <= len(names) == len(modalities) == len(prefixes):
        names = {path: name._replace(patient="") for path, name in names.items()}
    return names


def group_by_prefix(directory: Path, paths: list[Path]) -> list[Case]:
    names = parse_names(paths)

    # A bias-corrected copy is used only if the plain file is absent.
    untagged = {(name.patient.lower(), name.modality) for name in names.values() if not name.tags}
    groups: dict[str, Case] = {}
    for path, name in names.items():
        prefix = name.patient.lower()
        if name.tags != "bias" or (prefix, name.modality) not in untagged:
            groups.setdefault(prefix, Case(name.patient, directory)).add_file(name.modality, path)

    # Beside a patient, a single file such as atlas_t1.nii is not a case.
    cases = [case for case in groups.values() if case.sequences]
    cases = [case for case in cases if len(case.files) > 1] or cases
    if len(cases) == 1:
        for path, name in names.items():
            if name.modality == "seg" and belongs_to_only_case(name, cases[0].name.lower()):
                cases[0].add_file("seg", path)

    directory_name = case_names.get_directory_name(directory)
    for case in cases:
        is_generic = len(cases) == 1 and not re.search(r"\d|^sub-", case.name)  # such as "brain"
        if is_generic or case.name.lower() in ("", directory_name.lower()):
            case.name = directory_name
    return cases


def find_upenn_mask(case: Case, index_directory: IndexDirectory) -> Path | None:
    """UPENN-GBM keeps its raters' masks in images_segm/, two levels up."""
    directory = index_directory(case.directory.absolute().parent.parent).get("images_segm")
    masks = index_directory(directory) if directory else {}
    name = f"{case.name.lower()}_segm.nii"
    return masks.get(name) or masks.get(f"{name}.gz")


def find_in_directory(
    directory: Path, paths: list[Path], index_directory: IndexDirectory, errors: PathErrors
) -> list[Case]:
    cases = group_by_prefix(directory, paths)
    if not any(len(case.files) > 1 for case in cases):
        if dataset_json.is_images_directory(directory, paths):
            return dataset_json.find_cases(directory, paths, index_directory)
        if naming.get_modality(directory.absolute().name) not in ("", "seg"):
            reason = "has one directory per sequence, but a patient's files must share one."
            errors[directory.parent] = f"{reason} {RENAME_HINT}"
            return []
    for case in cases:
        if "seg" not in case.files and (mask := find_upenn_mask(case, index_directory)):
            case.add_file("seg", mask)
        case.detect_convention()
    return cases
