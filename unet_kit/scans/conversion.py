"""Convert cases into a slices directory, without ever overwriting another patient's slices."""

import re
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

import data
from unet_kit.dataset import manifest
from unet_kit.dataset.fingerprints import share_sequence
from unet_kit.scans import coverage, loading, validation
from unet_kit.scans.label_validation import LabelValidator
from unet_kit.scans.naming import Case
from unet_kit.utils import logger
from unet_kit.utils.errors import UserError
from unet_kit.utils.files import LOCK_NAME, atomic_write, compute_digest, lock_directory
from unet_kit.utils.parallel import map_skipping_errors

SKIPPED = "skipped"
UNLABELLED = "excluded, as validation sets have no masks"


def is_validation_case(case: Case) -> bool:
    directories = "/".join(case.directory.absolute().parts[-2:])
    is_unlabelled = not case.error and loading.get_reference_path(case) is None
    return is_unlabelled and bool(re.search("(?i)validation|imagests", directories))


def write_archive(path: Path, arrays: dict[str, object], comment: bytes) -> None:
    """Like np.savez_compressed, which has no option for zlib's fastest level."""
    with (
        atomic_write(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.comment = comment
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(array))


def convert_case(
    case: Case, path: Path, label_validator: LabelValidator, force: bool, protected: set[str]
) -> str:
    """Write one archive, and return the outcome. If it is another patient's, add to `protected`."""
    if is_validation_case(case):
        return UNLABELLED
    loading.require_reference(case)
    inputs = (
        loading.hash_files(case, sorted(case.files)),
        case.channels,
        case.label_map,
        case.subject,
    )
    comment = manifest.COMMENT_PREFIX + compute_digest(ascii(inputs).encode()).encode()
    old_comment = manifest.read_comment(path)  # None for a truncated archive, which is rewritten
    if old_comment == comment:
        return "up to date"
    if manifest.is_external_archive(path):
        raise UserError(f"{path} exists, and convert.py did not write it. Move it.")

    scan = loading.load_scan(case)
    patient = scan.patient
    if old_comment and not share_sequence(data.read(path).image, patient.image):
        protected.add(path.name)
        hint = "Rename the new patient, or delete that file to replace it."
        raise UserError(f"{path} has another patient with this name. {hint}")

    validation.require_distinct_sequences(case, patient)
    sample = validation.subsample_brain(patient, case.sequences)
    failures = list(validation.check_scan(case, patient, sample))
    gaps = coverage.find_gaps(case, scan, sample)
    failures += coverage.check_gaps(case, gaps, sample, patient.label)
    failures = failures or label_validator.check_labels(case, scan)  # which needs a valid image
    validation.require_valid(failures, force)

    text_fields = {"doubt": "; ".join(failures), "subject": case.subject}
    text_fields = {key: text for key, text in text_fields.items() if text}
    write_archive(path, patient._asdict() | text_fields, comment)
    return "replaced" if old_comment else "converted"


def convert_cases(cases: list[Case], source: Path, directory: Path, force: bool) -> Counter[str]:
    """Convert the cases found under `source`, and count the outcomes."""
    root = source.resolve()
    is_new_directory = not directory.exists()
    label_validator = LabelValidator(cases)
    outcomes: Counter[str] = Counter()
    origins = {}
    protected: set[str] = set()

    def convert_into_directory(case: Case) -> str:
        return convert_case(case, directory / f"{case.name}.npz", label_validator, force, protected)

    with lock_directory(directory):
        manifest.start_conversion(directory, root)
        named_cases = [(case.name, case) for case in cases]
        for case, outcome in map_skipping_errors(convert_into_directory, named_cases):
            logger.info(f"{case.name}: {outcome}")
            outcomes[outcome] += 1
            if outcome != UNLABELLED:
                origins[f"{case.name}.npz"] = str(root / case.directory.relative_to(source))
        outcomes[SKIPPED] = len(cases) - outcomes.total()
        attempted = {f"{case.name}.npz" for case in cases}
        manifest.finish_conversion(directory, root, origins, attempted, protected)

    if is_new_directory and not origins:  # an empty slices/ would disable train.py's phantoms
        for name in (manifest.MANIFEST_NAME, LOCK_NAME):
            (directory / name).unlink()
        directory.rmdir()
    return +outcomes
