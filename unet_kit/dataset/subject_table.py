"""convert.py --subjects: a CSV file that assigns each patient to a subject."""

from pathlib import Path

from unet_kit.dataset.manifest import read_text_field
from unet_kit.dataset.subjects import find_ambiguous_visits
from unet_kit.utils.errors import UserError, format_truncated_list, wrap_file_errors
from unet_kit.utils.files import read_csv, restore_names

HINT = "Pass --subjects a CSV file with the columns patient and subject, and one row per patient."


def normalise_subject(cell: str) -> str:
    """Collapse whitespace, so that a non-breaking space cannot split a subject across folds."""
    subject = " ".join(cell.split())
    if not subject.isprintable():
        raise ValueError(f"the subject {subject!a} has an invisible character")
    return subject


def read_subject_table(path: Path, names: list[str]) -> dict[str, str]:
    with wrap_file_errors(path, HINT):
        rows = [{key.strip().lower(): row[key].strip() for key in row} for row in read_csv(path)]
        patients = restore_names([row["patient"] for row in rows], names)
        subjects: dict[str, str] = {}
        for patient, row in zip(patients, rows, strict=True):
            subject = normalise_subject(row["subject"])
            if subjects.setdefault(patient, subject) != subject:
                raise ValueError(f"{patient} has two subjects")
    if missing := [name for name in names if not subjects.get(name)]:
        raise UserError(f"{path} has no subject for {format_truncated_list(missing)}. {HINT}")
    return subjects


def assign_subjects(inferred: dict[str, str], path: Path | None, directory: Path) -> dict[str, str]:
    """Return each patient's subject: from the table, from an earlier conversion, or `inferred`."""
    if path:
        return read_subject_table(path, list(inferred))
    subjects = {
        name: read_text_field(directory / f"{name}.npz", "subject") or subject
        for name, subject in inferred.items()
    }
    for group in find_ambiguous_visits(list(subjects)):
        if not all(subjects[name] for name in group):
            raise UserError(f"{format_truncated_list(group)} may be visits of one subject. {HINT}")
    return subjects
