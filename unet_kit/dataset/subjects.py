"""Group scans by subject (person), so that no subject is on both sides of a split."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import combinations
from typing import NamedTuple

lazy from scipy.cluster.hierarchy import DisjointSet

from unet_kit.dataset import fingerprints
from unet_kit.dataset.patients import Patient

SYNTHETIC_PREFIX = "synthetic-"  # of a phantom's name; it marks all derived results as synthetic
NON_GLIOMA_TYPES = {"met": "metastasis", "men": "meningioma", "ped": "paediatric tumour"}

# Collections have repeat scans of some subjects, and BraTS renames subjects between editions.
SUBJECT_PATTERNS = {
    r"brats2021_(\d{5})": r"brats-gli-\1",
    r"brats1[789]_(2013|cbica|tcia|tmc)\d*_(\w+)_\d": r"brats-\1-\2",
    r"(brats-[a-z]+-\d{5})-\d{3}": r"\1",
    r"(sub-[a-z0-9]+)(_[a-z]+-[a-z0-9]+)+": r"\1",
    r"(.+)[-_]ses-[a-z0-9]+": r"\1",
    r"(upenn-gbm-\d+)_\d\d": r"\1",
    r"(ucsf-pdgm-\d+)_.*": r"\1",
    r"(tcga-\w\w-[a-z0-9]{4})_.*": r"\1",
}
VISIT_WORDS = [
    r"(baseline|follow.?up|fu|recurrence|(pre|post)(.?(op|treatment|rt))?)(.?\d{1,2})?",
    r"(time.?point|tp|visit|ses|session|week|month|day).?\d+",
    r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|[0-3]\d[-_.][0-3]\d[-_.](19|20)\d\d",  # a date
]
VISIT_PATTERN = re.compile(rf"(^|[-_. ])({'|'.join(VISIT_WORDS)})(?=$|[-_. ])", re.I)
# Suffixes that may number either a subject's visits or a site's subjects, as in P01_2 or P01b.
AMBIGUOUS_PATTERN = re.compile(r"(.*\d)(?:[-_. ]?[a-z]|[-_. ][a-z]*[-_. ]?\d{1,2}|[-_. ]20\d\d)")
MAX_VISITS = 9  # a prefix that more scans share is taken to be a site or a study


class Identity(NamedTuple):
    """The keys by which a scan is recognised. Unknown ones are empty."""

    name: str
    checksum: int
    fingerprint: str = ""
    perceptual_hash: str = ""
    subject: str = ""  # from convert.py; it overrides what the name suggests


def identify_patient(name: str, patient: Patient, subject: str = "") -> Identity:
    flair = next(sequence for sequence in patient.image.swapaxes(0, 1) if sequence.any())
    fingerprint = fingerprints.compute_fingerprint(flair)
    perceptual_hash = fingerprints.compute_perceptual_hash(flair)
    checksum = fingerprints.compute_checksum(patient)
    return Identity(name, checksum, fingerprint, perceptual_hash, subject)


@cache
def parse_subject_id(name: str) -> str:
    subject_id = unicodedata.normalize("NFC", name).lower()
    for pattern, replacement in SUBJECT_PATTERNS.items():
        subject_id = re.sub(f"^{pattern}$", replacement, subject_id)
    return subject_id


def remove_visit(name: str) -> str:
    return VISIT_PATTERN.sub("", name).strip("-_. ")


@cache
def get_match_keys(identity: Identity) -> frozenset[str]:
    """Return strings that two scans share only if they are of one subject."""
    subject_id = parse_subject_id(identity.subject or identity.name)
    name_key = subject_id if identity.subject else remove_visit(subject_id) or subject_id
    keys = {"name": name_key, "fingerprint": identity.fingerprint, "checksum": identity.checksum}
    return frozenset(f"{key_type} {key}" for key_type, key in keys.items() if key)


def find_ambiguous_visits(names: list[str]) -> list[list[str]]:
    """Return the groups of names that may or may not be visits of one subject."""
    groups = defaultdict(list)
    for name in names:
        subject_id = parse_subject_id(name)
        is_known = subject_id != name.lower() or remove_visit(subject_id) != subject_id
        if not is_known:
            match = AMBIGUOUS_PATTERN.fullmatch(subject_id)
            groups[match[1] if match else subject_id].append(name)
    return [group for group in groups.values() if 1 < len(group) <= min(MAX_VISITS, len(names) - 1)]


def group_by_subject(identities: Iterable[Identity]) -> dict[str, str]:
    """Return each scan's subject ID by name. Scans are linked by their names or their images."""
    return dict(link_scans(tuple(identities)))


@lru_cache(maxsize=4)  # every run of a study asks for the same cohort
def link_scans(scans: tuple[Identity, ...]) -> dict[str, str]:
    subject_ids = {scan.name: parse_subject_id(scan.subject or scan.name) for scan in scans}
    groups = DisjointSet(subject_ids)
    first_names: dict[str, str] = {}
    for scan in scans:
        for key in get_match_keys(scan):
            groups.merge(scan.name, first_names.setdefault(key, scan.name))
    for a, b in combinations(scans, 2):
        if fingerprints.is_similar(a.perceptual_hash, b.perceptual_hash):
            groups.merge(a.name, b.name)
    # Keeping possible visits together cannot leak. convert.py --subjects separates them.
    for first, *others in find_ambiguous_visits([scan.name for scan in scans if not scan.subject]):
        for other in others:
            groups.merge(first, other)
    return {name: min(map(subject_ids.__getitem__, groups.subset(name))) for name in subject_ids}


def has_same_subject(identity: Identity, others: Iterable[Identity]) -> bool:
    return any(
        get_match_keys(identity) & get_match_keys(other)
        or fingerprints.is_similar(identity.perceptual_hash, other.perceptual_hash)
        for other in others
    )


def get_data_source(names: Iterable[str]) -> str:
    return "synthetic" if any(name.startswith(SYNTHETIC_PREFIX) for name in names) else "real"


def get_non_glioma_type(name: str) -> str:
    """Return the tumour type if a BraTS name is not of an adult glioma, or else an empty string."""
    match = re.search(f"brats[-_]({'|'.join(NON_GLIOMA_TYPES)})s?[-_]", name.lower())
    return NON_GLIOMA_TYPES[match[1]] if match else ""


def find_changed_patients(checksums: dict[str, int], other: dict[str, int]) -> list[str]:
    """Return the patients that only one side has, or whose checksums differ."""
    return sorted(name for name in checksums | other if checksums.get(name) != other.get(name))
