"""The layout of the Decathlon and nnU-Net, where dataset.json gives the channels and labels."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data import SEQUENCES
from loss import ENHANCING, NECROTIC, OEDEMA
from unet_kit.scans.label_maps import LABEL_PATTERNS, parse_label_name, strip_punctuation
from unet_kit.scans.naming import Case, LabelMap, get_modality, get_stem
from unet_kit.utils.errors import UserError, wrap_file_errors

type IndexDirectory = Callable[[Path], dict[str, Path]]  # returns the entries by lower-case name

IMAGES_DIRECTORIES = ("imagestr", "imagests", "imagesval")
REGION_PATTERNS = {  # outermost first, by the label that a region has outside the next one
    OEDEMA: "whole.*|wt",
    NECROTIC: "(tumou?r)?core|tc",
    ENHANCING: LABEL_PATTERNS[ENHANCING],
}


def parse_regions(regions: dict[str, Any], class_order: list[int]) -> LabelMap:
    """Map each value to the label of the innermost region that lists it."""
    label_map = {}
    for label, pattern in REGION_PATTERNS.items():
        names = [name for name in regions if re.fullmatch(pattern, strip_punctuation(name))]
        if not names:
            raise ValueError("its regions are not whole tumor, tumor core and enhancing tumor")
        values = regions[names[0]]
        for value in values if isinstance(values, list) else [values]:
            label_map[int(value)] = label
    # Predictions are written with the first value of each label.
    return dict(sorted(label_map.items(), key=lambda item: item[0] not in class_order))


def parse_labels(description: dict[str, Any]) -> LabelMap:
    entries = description["labels"]
    if all(key.isdecimal() for key in entries):  # the Decathlon: {"1": "edema"}
        names = entries
    elif any(isinstance(value, list) for value in entries.values()):  # {"whole tumor": [1, 2, 3]}
        return parse_regions(entries, description.get("regions_class_order", []))
    else:  # nnU-Net: {"edema": 1}
        names = {value: name for name, value in entries.items()}
    labels = {int(value): parse_label_name(name) for value, name in names.items()}
    return {value: label for value, label in labels.items() if label is not None}


def parse_channels(description: dict[str, Any]) -> dict[str, int]:
    names = description.get("channel_names") or description["modality"]
    suffixes = {key: re.sub("^t2w?flair", "flair", strip_punctuation(names[key])) for key in names}
    channels = {get_modality(suffix): int(key) for key, suffix in suffixes.items()}
    if sorted(channels) != sorted(SEQUENCES) or len(names) != 4:
        raise ValueError(f"its channels are {', '.join(names.values())}")
    return channels


@contextmanager
def open_description(path: Path) -> Iterator[dict[str, Any]]:
    with wrap_file_errors(path, "It must name the labels and the channels FLAIR, T1, T1ce and T2."):
        content = path.read_bytes()
        yield json.loads(content.decode(json.detect_encoding(content), "replace"))


def is_images_directory(directory: Path, paths: list[Path]) -> bool:
    has_numbered_files = any("_0000.nii" in path.name.lower() for path in paths)
    return has_numbered_files or directory.absolute().name.lower() in IMAGES_DIRECTORIES


def find_cases(directory: Path, paths: list[Path], index_directory: IndexDirectory) -> list[Case]:
    """Group the files of imagesTr/: x_0000 to x_0003, or one 4-D file. Masks are in labelsTr/."""
    absolute = directory.absolute()
    siblings = index_directory(absolute.parent)
    json_path = index_directory(absolute).get("dataset.json") or siblings.get("dataset.json")
    channels: dict[str, int] = {}
    label_map = ignore_value = None
    error = "the channel order is unknown without a dataset.json. Add one."
    if json_path:
        try:
            with open_description(json_path) as description:
                channels, label_map = parse_channels(description), parse_labels(description)
                ignore_value = description["labels"].get("ignore")
            error = ""
        except UserError as description_error:
            error = str(description_error)

    mask_directory = siblings.get("labels" + absolute.name.lower().removeprefix("images"))
    masks = index_directory(mask_directory) if mask_directory else {}

    cases: dict[str, Case] = {}
    for path in paths:
        name, number = re.findall(r"^(.*?)(?:_(000\d))?$", get_stem(path))[0]
        case = cases.setdefault(name.lower(), Case(name, directory, error=error))
        case.convention = str(json_path)
        case.default_label_map = label_map
        case.ignore_value = ignore_value
        case.channels = {} if number else channels  # a file without a number has all four
        for modality, channel in channels.items():
            if not number or int(number) == channel:
                case.add_file(modality, path)
        if mask := masks.get(f"{name.lower()}.nii.gz") or masks.get(f"{name.lower()}.nii"):
            case.files["seg"] = mask
    return list(cases.values())
