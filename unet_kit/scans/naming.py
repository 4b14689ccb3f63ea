"""Naming conventions: a file named <patient>_<suffix> gives its patient, modality and label map."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from data import SEQUENCES
from loss import ENHANCING, NECROTIC, OEDEMA

type LabelMap = dict[int, int]  # a mask's values -> the labels of loss.py

LABELS_2017 = {1: NECROTIC, 2: OEDEMA, 4: ENHANCING}
LABELS_2023 = {1: NECROTIC, 2: OEDEMA, 3: ENHANCING}
IRREGULAR_MASKS = (
    "final_seg|seg_new|segm|tumou?r_?mask"  # not always prefixed with the patient's name
)
MASKS = f"{IRREGULAR_MASKS}|seg"


class Convention(NamedTuple):
    name: str
    flair: str  # each suffix is a lower-case regular expression
    t1: str
    t1c: str
    t2: str
    seg: str
    label_map: LabelMap | None


CONVENTIONS = [
    Convention("BraTS 2017-2021", "flair", "t1", "t1ce|t1c", "t2", MASKS, LABELS_2017),
    Convention("BraTS 2023 or later", "t2f", "t1n", "t1c", "t2w", MASKS, LABELS_2023),
    Convention("UCSF-PDGM", "flair", "t1", "t1c", "t2", "tumor_segmentation", LABELS_2017),
    Convention("UPENN-GBM", "flair", "t1", "t1gd", "t2", "segm", LABELS_2017),
    Convention("TCGA", "flair", "t1", "t1gd", "t2", "glistrboost_manuallycorrected", LABELS_2017),
    Convention("BIDS", "flair", "t1w", "ce-[a-z0-9]+_t1w", "t2w", "seg|dseg", None),
    Convention("a preprocessing tool's output", "fla|flair", "t1", "ct1|t1c", "t2", "seg", None),
]
MODALITIES = (*SEQUENCES, "seg")
SUFFIXES = {
    modality: "|".join(getattr(convention, modality) for convention in CONVENTIONS)
    for modality in MODALITIES
}

# Preprocessing tools append tags such as these to the suffix.
TAGS = "bet|bias|brain|n4|normalized|r2s|reg|registered|skull_?strip(?:ped)?|stripped"
EXTENSION = r"\.nii(?:\.gz)?"
NAME_PATTERN = re.compile(
    rf"(?:(.*?)[-_. ])??({'|'.join(SUFFIXES.values())})((?:[-_](?:{TAGS}))*){EXTENSION}", re.I
)
BIDS_ENTITY = r"_(?!ses-|ce-)[a-z]+-[a-z0-9+]+(?=_)"  # those that name neither scan nor sequence

# Recognised files that are not used: other image types, and automatic segmentations.
OTHER_IMAGES = "adc|asl|dsc|dti|dwi|swi|mask|unstripped|brain_(parenchyma_)?segmentation"
UNUSED_PATTERN = re.compile(rf"(^|[-_. ])({OTHER_IMAGES})[-_. ]", re.I)
AUTOMATIC_PATTERN = re.compile(rf"(glistrboost|automated[a-z_]*){EXTENSION}$|^automated_segm/")


class ParsedName(NamedTuple):
    patient: str
    modality: str
    suffix: str
    tags: str  # what follows the suffix, such as "bias"


@dataclass
class Case:
    """One patient's files, and how to interpret them."""

    name: str
    directory: Path
    files: dict[str, Path] = field(default_factory=dict)  # by modality
    channels: dict[str, int] = field(default_factory=dict)  # by modality, for a 4-D file
    convention: str = "an unknown convention"
    default_label_map: LabelMap | None = None  # from the convention
    user_label_map: LabelMap | None = None  # from --labels, where that applies
    unrecognised_paths: list[Path] = field(default_factory=list)  # in or below its directory
    ignore_value: int | None = None  # marks unannotated voxels in nnU-Net's masks
    subject: str = ""  # the person, if the name does not identify them
    error: str = ""  # why the case cannot be loaded

    @property
    def label_map(self) -> LabelMap | None:
        return self.user_label_map or self.default_label_map

    @property
    def sequences(self) -> list[str]:
        return [modality for modality in SEQUENCES if modality in self.files]

    def add_file(self, modality: str, path: Path) -> None:
        if modality in self.files:
            self.error = f"{self.files[modality]} and {path} are both its {modality}. Remove one."
        self.files[modality] = path

    def detect_convention(self) -> None:
        """Select the first convention that all the file names follow."""
        names = {modality: parse_name(path) for modality, path in self.files.items()}
        suffixes = {modality: name.suffix if name else "" for modality, name in names.items()}
        if not suffixes.get("seg"):  # --seg may have any name
            suffixes.pop("seg", None)
        for convention in CONVENTIONS:
            if all(re.fullmatch(getattr(convention, key), suffixes[key]) for key in suffixes):
                self.convention = convention.name
                self.default_label_map = convention.label_map
                break
        if re.search("(?i)brats[-_]peds?[-_]", f"{self.name} {self.directory.resolve().name}"):
            self.convention = "BraTS-PED"
            self.default_label_map = None  # its labels changed in 2024, and its names did not


def get_named_path(path: Path) -> Path:
    """On Kaggle, x_flair.nii can be a directory that contains one file. Return that directory."""
    return path.parent if NAME_PATTERN.fullmatch(path.parent.name) else path


def get_stem(path: Path) -> str:
    return re.sub(f"(?i){EXTENSION}$", "", path.name)


def get_modality(suffix: str) -> str:
    """Return the modality that `suffix` stands for, or an empty string."""
    return next((key for key in MODALITIES if re.fullmatch(SUFFIXES[key], suffix.lower())), "")


def is_automatic_mask(path: Path) -> bool:
    return bool(AUTOMATIC_PATTERN.search(f"{path.parent.name}/{path.name}".lower()))


def parse_name(path: Path) -> ParsedName | None:
    name = get_named_path(path).name
    if name.lower().startswith("sub-"):
        name = re.sub(BIDS_ENTITY, "", name, flags=re.I)
    match = NAME_PATTERN.fullmatch(name)
    if not match or is_automatic_mask(path):
        return None
    patient, suffix, tags = match.groups("")
    return ParsedName(patient, get_modality(suffix), suffix.lower(), tags[1:].lower())


def is_ignorable(path: Path) -> bool:
    """Return whether an unused file is known not to be a missing sequence."""
    name = parse_name(path)
    is_extra = name is not None and (name.modality == "seg" or name.tags == "bias")
    return is_extra or is_automatic_mask(path) or bool(UNUSED_PATTERN.search(path.name))
