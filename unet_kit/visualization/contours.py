"""The quality-control picture of a mask: contours in three planes through each lesion."""

import math
import textwrap
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

import data
from loss import get_region_masks
from unet_kit.dataset.patients import Patient
from unet_kit.inference.postprocessing import label_components
from unet_kit.visualization import overlays
from unet_kit.visualization.overlays import REGION_COLOURS

PANEL_SIZE = 260  # pixels
MAX_LESION_ROWS = 4
MAX_NOTE_LINES = 8  # which keeps the header lower than a panel
MIN_LESION_VOLUME = 0.1  # mL. Raters' masks have many smaller components, which get no row.
PLANES = {"axial": "RL", "coronal": "RL", "sagittal": "AP"}  # with the left and right sides


class Lesion(NamedTuple):
    centre: list[int]  # the slice to show in each plane
    mask: np.ndarray
    volume: float  # mL


def find_largest_lesions(label: np.ndarray, spacing: np.ndarray) -> list[Lesion]:
    box = data.bounding_box(label > 0)
    components, voxel_counts = label_components(label[box] > 0, connectivity=26)
    lesions: list[Lesion] = []
    for number in np.argsort(-voxel_counts[1:])[:MAX_LESION_ROWS] + 1:
        volume = voxel_counts[number] * spacing.prod() / 1000
        if lesions and volume < MIN_LESION_VOLUME:
            break
        mask = np.zeros(label.shape, bool)
        mask[box] = components == number
        indices = np.nonzero(mask[box])
        weights = overlays.LABEL_WEIGHTS[label[box][indices]]
        centre = []
        for extent, coordinates in zip(box, indices, strict=True):
            slice_weights = np.bincount(coordinates, weights)
            centre.append(extent.start + int(slice_weights.argmax()))
        lesions.append(Lesion(centre, mask, volume))
    return lesions


def fit_window(sequence: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that maps this sequence's slices to uint8, with the median at mid-grey."""
    sample = sequence[::3, ::3, ::3]
    brain_values = sample[sample != 0] if sample.any() else sample
    low, median, high = np.percentile(brain_values, [0.5, 50, 99.8])
    # Bright vessels would leave the tissue dark under a linear window.
    median_level = np.clip((median - low) / (high - low + 1e-12), 0.05, 0.4)
    gamma = math.log(0.4) / math.log(median_level)

    def apply_window(pixels: np.ndarray) -> np.ndarray:
        scaled = ((pixels - low) / (high - low + 1e-12)).clip(0, 1) ** gamma
        return (255 * scaled * (pixels != 0)).astype(np.uint8)

    return apply_window


def draw_slice(
    grey: np.ndarray, label: np.ndarray, name: str, marked: np.ndarray, spacing: np.ndarray
) -> Image.Image:
    """Draw WT on the FLAIR, or TC and ET on the T1C, with a box around the `marked` pixels."""
    size = overlays.get_display_size(grey.shape, spacing, PANEL_SIZE)

    def resize_mask(mask: np.ndarray) -> Image.Image:
        return Image.fromarray(mask).resize(size, Image.Resampling.NEAREST)

    resized = Image.fromarray(grey).resize(size, Image.Resampling.BICUBIC)
    pixels = np.array(resized.convert("RGB"))
    masks = get_region_masks(np.array(resize_mask(label)))
    if name == "T1C":  # ET often shares its boundary with TC, so it is tinted and not outlined
        tint = np.array(REGION_COLOURS["ET"])
        pixels[masks["ET"]] = 0.5 * pixels[masks["ET"]] + 0.5 * tint
    region = "TC" if name == "T1C" else "WT"
    contour = ndimage.binary_dilation(masks[region], iterations=2) & ~masks[region]
    pixels[contour] = REGION_COLOURS[region]

    image = Image.fromarray(pixels)
    if box := resize_mask(marked).getbbox():
        padded_box = np.add(box, (-7, -7, 6, 6)).tolist()
        ImageDraw.Draw(image).rectangle(padded_box, outline="white")
    return image


def draw_lesion_rows(
    source: str,
    label: np.ndarray,
    sequences: dict[str, np.ndarray],
    spacing: np.ndarray,
    slice_numbers: list[np.ndarray],
) -> Iterator[list[Image.Image]]:
    """Yield one row of panels per lesion, or one through the centre if there is no lesion."""
    windows = {name: fit_window(sequence) for name, sequence in sequences.items()}
    lesions = find_largest_lesions(label, spacing)
    lesions = lesions or [Lesion([size // 2 for size in label.shape], label > 0, 0)]

    for number, (centre, mask, volume) in enumerate(lesions, start=1):
        row_caption = f"{source} {number}, {volume:.1f} mL" if volume else f"{source}: none"
        row: list[Image.Image] = []
        for name, sequence in sequences.items():
            for axis, (plane, sides) in enumerate(PLANES.items()):
                step = -1 if axis else 1  # Z points up
                pixels, labels, marked = [
                    np.moveaxis(array, axis, 0)[centre[axis], ::step]
                    for array in (sequence, label, mask)
                ]
                marked = marked & (len(lesions) > 1)
                plane_spacing = np.delete(spacing, axis)
                image = draw_slice(windows[name](pixels), labels, name, marked, plane_spacing)
                position = f"{plane} {slice_numbers[axis][centre[axis]]}"
                caption = f"{name}, {position}" if row else f"{row_caption}: {position}"
                row.append(overlays.build_panel(image, PANEL_SIZE, caption, sides))
        yield row


def draw_patient(
    patient: Patient,
    labels: dict[str, np.ndarray],
    slice_numbers: list[np.ndarray],
    title: str,
    legend: dict[str, str],
    note: str,
) -> Image.Image:
    """Draw each of `labels` in its own rows. `slice_numbers` has the captions' for each axis."""
    box = data.bounding_box(patient.image.any(axis=1))
    flair, _, t1c, _ = patient.image.swapaxes(0, 1)
    sequences = {"FLAIR": flair[box], "T1C": t1c[box]} if t1c.any() else {"FLAIR": flair[box]}
    slice_numbers = [numbers[side] for numbers, side in zip(slice_numbers, box, strict=True)]

    rows: list[list[Image.Image]] = []
    for source, label in labels.items():
        rows += draw_lesion_rows(source, label[box], sequences, patient.spacing, slice_numbers)
    line_length = 32 * len(rows[0])  # about 32 characters fit across a panel
    note_lines = textwrap.wrap(note, line_length, max_lines=MAX_NOTE_LINES)
    image = overlays.build_grid(rows, [title, "", *note_lines])

    for index, (region, text) in enumerate(legend.items()):  # on the empty line
        xy = 8 + PANEL_SIZE * index, 5 + overlays.LINE_HEIGHT
        overlays.draw_text(image, xy, f"{region}: {text}", colour=REGION_COLOURS[region])
    return image
