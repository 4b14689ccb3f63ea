"""Read a patient from a directory of greyscale PNG files named <z>_<modality>.png."""

import re
from pathlib import Path

import numpy as np
lazy from PIL import Image

from unet_kit.utils.files import list_directory

MODALITIES = ("flair", "t1", "t1c", "t2", "seg")
SLICE_PATTERN = re.compile(rf"(.*?)(\d+)_({'|'.join(MODALITIES)})\.png", re.I)
CANDIDATE_PATTERN = re.compile(r"\d+_.*\.png|.*(flair|t1|t2|seg).*\.png", re.I)


def has_slices(directory: Path) -> bool:
    """Also true for misnamed slices, so that they cause an error and are not skipped."""
    return any(CANDIDATE_PATTERN.fullmatch(path.name) for path in list_directory(directory))


def read_greyscale(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        if image.mode == "1":
            raise ValueError(f"{path.name} has one bit per pixel; expected 8 or 16")
        if image.mode in ("L", "I", "I;16"):
            return np.asarray(image)
        if ";16" in str(image.tile):  # Pillow would drop the low byte
            raise ValueError(f"{path.name} has several 16-bit channels; expected one")
        red, green, blue, alpha = np.asarray(image.convert("RGBA")).transpose(2, 0, 1)
    if (red != green).any() or (red != blue).any() or (alpha < 255).any():
        raise ValueError(f"{path.name} has colour or transparency; expected greyscale")
    return red


def find_slice_paths(directory: Path) -> dict[tuple[int, str], Path]:
    """Return the paths by (slice index, modality)."""
    paths: dict[tuple[int, str], Path] = {}
    prefixes = set()
    for path in list_directory(directory):
        if match := SLICE_PATTERN.fullmatch(path.name):
            prefix, index, modality = match.groups()
            prefixes.add(prefix.lower())
            key = int(index), modality.lower()
            if key in paths or len(prefixes) > 1:
                raise ValueError(f"{path.name} duplicates a slice, or belongs to another series")
            paths[key] = path
    if not paths:
        raise ValueError(f"no file is named like 0_flair.png, for {', '.join(MODALITIES)}")
    return paths


def read_series(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the image (Z, 4, H, W) and the label (Z, H, W)."""
    paths = find_slice_paths(directory)
    indices = [z for z, _ in paths]

    volumes = []
    for modality in MODALITIES:
        slices = []
        for z in range(min(indices), max(indices) + 1):
            if (z, modality) not in paths:
                raise ValueError(f"{z}_{modality}.png is missing, which leaves a gap")
            slices.append(read_greyscale(paths[z, modality]))
        if len({(pixels.shape, pixels.dtype) for pixels in slices}) > 1:
            raise ValueError(f"its {modality} slices differ in size or bit depth")
        volumes.append(np.stack(slices))

    *sequences, label = volumes
    return np.stack(sequences, axis=1), label
