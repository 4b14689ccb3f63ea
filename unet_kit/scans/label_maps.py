"""Label maps: parse --labels, and convert masks to and from the labels of loss.py."""

import re
from pathlib import Path

import numpy as np
from scipy import ndimage

from data import bounding_box
from loss import ENHANCING, LABELS, NECROTIC, OEDEMA
from unet_kit.dataset.patients import Patient
from unet_kit.scans.naming import LABELS_2017, Case, LabelMap
from unet_kit.utils.errors import UserError

# By mask value: the fraction of its voxels on the tumour's surface, and its median T1C minus T1.
type LabelStatistics = dict[int, np.ndarray]

MIN_MEASURED_VOLUME = 500  # mm³. The statistics of a smaller structure are unreliable.
LABEL_NAMES = {0: "background", NECROTIC: "core", OEDEMA: "oedema", ENHANCING: "enhancing"}
LABEL_PATTERNS = {  # the names that dataset.json and --labels may use, without punctuation
    0: "background",
    OEDEMA: ".*(edema|flairhyperintensity).*|ed|snfh|whole|wholetumou?r|tumou?r",
    NECROTIC: "(?!.*(and|or)enhanc)(necro|nonenhanc).*|core|ncr|net|ncrnet|netc",
    ENHANCING: "(gd)?enhancing(?!.*(non|necro)).*|et",
}
CONVENTION_HINTS = {
    "BraTS 2023 or later": "In post-treatment scans of 2024, 4 is the resection cavity.",
    "BraTS-PED": "Its 2023 edition has 1 core, 2 oedema, 3 enhancing. "
    "From 2024 it has 1 enhancing, 2 and 3 core, 4 oedema.",
}


def strip_punctuation(text: str) -> str:
    return re.sub("[^a-z0-9]", "", text.lower())


def parse_label_name(name: str) -> int | None:
    for label, pattern in LABEL_PATTERNS.items():
        if re.fullmatch(pattern, strip_punctuation(name)):
            return label
    return None


def parse_label_map(text: str) -> LabelMap:
    """Parse, for example, 1=core,2=oedema,3=enhancing into {1: 1, 2: 2, 3: 4}."""
    label_map: LabelMap = {}
    for entry in text.split(","):
        value, _, name = entry.strip().partition("=")
        label = parse_label_name(name)
        if label is None or not value.isdecimal() or int(value) in label_map or int(value) > 255:
            names = ", ".join(LABEL_NAMES.values())
            raise UserError(f"Invalid labels {text}. Map each value up to 255 once, to {names}.")
        label_map[int(value)] = label
    if not any(label_map.values()) or label_map.get(0):
        raise UserError(f"Invalid labels {text}. The tumour needs values above 0.")
    return label_map


def is_whole_tumour_only(label_map: LabelMap | None) -> bool:
    return set((label_map or {}).values()) - {0} == {OEDEMA}


def format_label_map(label_map: LabelMap) -> str:
    return ",".join(f"{value}={LABEL_NAMES[label]}" for value, label in label_map.items() if value)


def apply_user_labels(cases: list[Case], text: str | None) -> None:
    """Apply --labels. It overrides a convention that all cases share; otherwise it fills gaps."""
    if not text:
        return
    user_map = parse_label_map(text)
    cases = [case for case in cases if not case.error]
    is_uniform = all(case.default_label_map == cases[0].default_label_map for case in cases)
    for case in cases:
        default_map = case.default_label_map
        if is_uniform or default_map is None:
            case.user_label_map = user_map
        elif all(user_map.get(value, label) == label for value, label in default_map.items()):
            case.user_label_map = default_map | user_map


def get_output_label_map(case: Case) -> LabelMap:
    label_map = case.label_map or LABELS_2017
    if not set(LABELS) <= set(label_map.values()):
        raise UserError(f"{case.convention} lacks core, oedema or enhancing. Pass --labels.")
    return label_map


def get_mask_values(mask: np.ndarray) -> list[float]:
    """Return the non-zero values, rounded, since a scaled file can store 1 as 1.0001."""
    values = np.unique(np.unique(mask[mask != 0]).astype(float).round(2))
    return values[values != 0].tolist()


def measure_labels(mask: np.ndarray, patient: Patient) -> LabelStatistics:
    """Measure the structures of a mask in its stored values. `patient` gives the image."""
    z, h, w = box = bounding_box(mask != 0)
    mask = mask[box].round()
    # With thick slices nearly every voxel borders another slice's background, so stay in-plane.
    fine_axes = np.flatnonzero(patient.spacing < 2.5 * patient.spacing.min()).tolist()
    surface = (mask != 0) & ~ndimage.binary_erosion(mask != 0, axes=fine_axes)

    enhancement = np.zeros(mask.shape, np.float32)  # in interquartile ranges of the brain
    sample = patient.image[::3, 1:3, ::3, ::3].swapaxes(0, 1)
    sample = sample[:, sample.all(axis=0)]
    for channel, sign in [(1, -1), (2, 1)] if sample.size else []:  # unless T1 or T1C is missing
        low, median, high = np.percentile(sample[channel - 1], [25, 50, 75])
        enhancement += sign * (patient.image[z, channel, h, w] - median) / (high - low or 1)

    statistics = {}
    for value in get_mask_values(mask)[:8]:
        voxels = mask == value
        if voxels.sum() * patient.spacing.prod() >= MIN_MEASURED_VOLUME:
            statistics[int(value)] = np.array(
                [surface[voxels].mean(), np.median(enhancement[voxels])]
            )
    return statistics


def suggest_labels(statistics: LabelStatistics, flag: str) -> str:
    """Return a hint with the label map that fits the voxels."""
    if len(statistics) == 1:
        value = next(iter(statistics))
        return f"It is binary, which only evaluate.py --masks can score: --labels {value}=whole"
    label_map = dict.fromkeys(statistics, NECROTIC)
    *candidates, brightest = sorted(statistics, key=lambda value: statistics[value][1])
    if len(candidates) > 1 or statistics[brightest][1] > statistics[candidates[0]][1] + 0.6:
        label_map[brightest] = ENHANCING
    else:
        candidates.append(brightest)
    label_map[max(candidates, key=lambda value: statistics[value][0])] = OEDEMA
    return f"The voxels fit {flag} {format_label_map(label_map)}"


def remap_labels(
    mask: np.ndarray,
    label_map: LabelMap | None,
    path: Path | str,
    flag: str,
    statistics: LabelStatistics | None = None,
    convention: str = "",
) -> np.ndarray:
    """Convert a mask's values to the labels of loss.py. The other arguments are for errors."""
    label_map = label_map or {}
    values = get_mask_values(mask)
    unknown = [value for value in values if value not in label_map]
    if any(value % 1 or not 0 < value < 256 for value in unknown) or len(unknown) > 16:
        hint = "Check that it is a mask, and resample masks by nearest neighbour."
        raise UserError(f"{path} has values such as {unknown[0]:g}, which are not labels. {hint}")
    if unknown:
        reason = f"label {unknown[0]:g} is unknown" if label_map else "the convention is unknown"
        template = ",".join(f"{value:g}=NAME" for value in values)
        hint = f"Pass {flag} {template}, where NAME is core, oedema, enhancing or background."
        if statistics and list(statistics) == values and len(values) <= 3:
            hint += f" {suggest_labels(statistics, flag)}."
        hint += f" {CONVENTION_HINTS.get(convention, '')}"
        raise UserError(f"Cannot map the labels of {path}: {reason}. {hint}".strip())

    lookup_table = np.array([label_map.get(value, 0) for value in range(256)], np.uint8)
    label = np.zeros(mask.shape, np.uint8)
    foreground = mask != 0
    label[foreground] = lookup_table[mask[foreground].round().astype(int)]
    return label


def check_erased_labels(values: list[int], case: Case) -> list[str]:
    """Report values that --labels maps to background, in a mask that is valid without the flag."""
    default_map = case.default_label_map or LABELS_2017
    if not case.user_label_map or any(value not in default_map for value in values):
        return []
    return [
        f"--labels erases {value} from {case.files['seg']}, where it appears to be tumour"
        for value in values
        if default_map[value] and not case.user_label_map[value]
    ]


def encode_labels(label: np.ndarray, label_map: LabelMap) -> np.ndarray:
    """Invert `remap_labels`. If several values map to one label, the first is written."""
    lookup_table = np.zeros(max(LABELS) + 1, np.uint8)
    for value, mapped_label in reversed(label_map.items()):
        lookup_table[mapped_label] = value if mapped_label else 0
    return lookup_table[label]
