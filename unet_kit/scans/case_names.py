"""Give each case a name that identifies it, from its file names or else its directory."""

import re
from collections import Counter
from pathlib import Path

from unet_kit.dataset.subjects import MAX_VISITS, remove_visit
from unet_kit.scans import naming
from unet_kit.scans.naming import Case
from unet_kit.utils.files import escape_file_name

GENERIC_PREFIX = r"(?i)([-_. ]?(brain|image|img|scan|mri|patient|subject|reg\w*|sri24|mni\d*|t2?))*"


def get_directory_name(directory: Path) -> str:
    """Return the directory's name, after its parent's if it only names a visit, as a date does."""
    directory = directory.resolve()
    if remove_visit(directory.name):
        return directory.name
    return f"{directory.parent.name}_{directory.name}"


def infer_case_name(files: dict[str, Path]) -> str:
    """Name the case of explicitly given files after their prefix, or else their directory."""
    stem = naming.get_stem(files["flair"])
    name = re.sub(f"(?i)[-_. ]?({naming.SUFFIXES['flair']})$", "", stem)
    if name == stem:  # then take the words that all the sequences' names start with
        stems = [naming.get_stem(path) for key, path in files.items() if key != "seg"]
        prefixes = [stem[: separator.end()] for separator in re.finditer("[-_. ]", stem)]
        shared = [prefix for prefix in prefixes if all(x.startswith(prefix) for x in stems)]
        name = shared[-1][:-1] if shared else ""
    if re.fullmatch(GENERIC_PREFIX, name):
        name = get_directory_name(files["flair"].parent)
    return escape_file_name(name)


def disambiguate_case_names(cases: list[Case]) -> None:
    """Rename cases that share a prefix after their directories. Reject any that still collide."""
    counts = Counter(case.name.lower() for case in cases)
    for case in cases:
        prefix = case.name
        count = counts[prefix.lower()]
        if count > 1 and not case.channels:
            directory = case.directory.resolve()
            case.name = get_directory_name(directory)
            # The prefix names either a subject with several visits, or a tool's fixed output.
            is_ancestor = prefix.lower() in map(str.lower, directory.parent.parts)
            if is_ancestor or count < min(len(cases), MAX_VISITS + 1):
                case.subject = escape_file_name(prefix)
                if prefix.lower() not in case.name.lower():
                    case.name = f"{prefix}_{directory.name}"
        case.name = escape_file_name(case.name)

    counts = Counter(case.name.lower() for case in cases)
    for case in cases:
        if counts[case.name.lower()] > 1:
            case.error = f"{case.directory} is one of several patients with this name. Rename it."
