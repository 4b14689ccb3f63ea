"""The paper's Figure 3, and the panels from which all images of scans are built. Needs Pillow."""

from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import data
from loss import ENHANCING, NECROTIC, OEDEMA, get_region_masks
from unet_kit.dataset.patients import Patient
from unet_kit.utils.files import atomic_write

type Colour = tuple[int, int, int]
type Overlay = tuple[np.ndarray, Colour]  # a mask and its colour

# From Okabe and Ito's palette, which is safe for colour blindness.
BLUE = (86, 180, 233)
RED = (213, 94, 0)
YELLOW = (240, 228, 66)
WHITE = (255, 255, 255)
REGION_COLOURS = {"WT": BLUE, "TC": RED, "ET": YELLOW}

LABEL_WEIGHTS = np.array([0, 8, 1, 0, 8], np.uint8)  # by label, to select a slice through the core
PANEL_SIZE = 208  # pixels
LINE_HEIGHT = 24

load_font = cache(ImageFont.load_default)


def draw_text(
    image: Image.Image,
    xy: tuple[int, int],
    text: str,
    centred: bool = False,
    colour: Colour = WHITE,
) -> None:
    """Draw a small label centred on `xy`, or a line of text that starts there."""
    font = load_font(13 if centred else 15)
    ImageDraw.Draw(image).text(xy, text, colour, font, anchor="mm" if centred else "la")


def get_display_size(shape: tuple[int, ...], spacing: np.ndarray, size: int) -> tuple[int, int]:
    """Return the (width, height) at which a slice fits a panel with its true aspect ratio."""
    extent = spacing * shape  # mm
    available = size - 30  # without the caption and the orientation letters
    height, width = (extent * available / extent.max()).round().clip(min=1)
    return int(width), int(height)


def build_panel(image: Image.Image, size: int, caption: str, sides: str = "RL") -> Image.Image:
    """Centre `image` on a black square, with a caption and an orientation letter on each side."""
    panel = Image.new("RGB", (size, size))
    panel.paste(image, ((size - image.width) // 2, (size - image.height) // 2 + 8))
    draw_text(panel, (size // 2, 11), caption, centred=True)
    draw_text(panel, (8, size // 2), sides[0], centred=True)
    draw_text(panel, (size - 8, size // 2), sides[1], centred=True)
    return panel


def build_grid(rows: list[list[Image.Image]], header_lines: list[str]) -> Image.Image:
    """Arrange panels of equal size in rows, below some lines of text."""
    width, height = rows[0][0].size
    top = LINE_HEIGHT * len(header_lines)
    grid = Image.new("RGB", (width * max(map(len, rows)), top + height * len(rows)))

    for index, line in enumerate(header_lines):
        draw_text(grid, (8, 5 + LINE_HEIGHT * index), line)
    for y, row in enumerate(rows):
        for x, panel in enumerate(row):
            grid.paste(panel, (x * width, top + y * height))
    return grid


def draw_overlays(
    grey: np.ndarray, overlays: list[Overlay], caption: str, spacing: np.ndarray
) -> Image.Image:
    """Draw a panel of one axial slice, (H, W) uint8, with masks blended over it."""
    pixels = np.stack([grey, grey, grey], axis=2).astype(float)
    for mask, colour in overlays:
        pixels[mask] = 0.25 * pixels[mask] + 0.75 * np.array(colour)

    size = get_display_size(grey.shape, spacing, PANEL_SIZE)
    image = Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
    return build_panel(image, PANEL_SIZE, caption)


def get_class_overlays(label: np.ndarray, target: str) -> dict[str, Overlay]:
    """Return the mask and colour of each of a target's three classes, by name."""
    if target == "regions":
        masks = get_region_masks(label)
        return {region: (masks[region], colour) for region, colour in REGION_COLOURS.items()}
    return {
        "necrotic": (label == NECROTIC, RED),
        "oedema": (label == OEDEMA, BLUE),
        "enhancing": (label == ENHANCING, YELLOW),
    }


def select_display_slice(patient: Patient) -> int:
    """Return the axial slice with the most tumour or, if there is none, the most brain."""
    weights = LABEL_WEIGHTS[patient.label] if patient.label.any() else patient.image[:, 0] != 0
    return int(weights.sum(axis=(1, 2)).argmax())


def draw_comparison(
    patient: Patient, prediction: np.ndarray, target: str, title: str
) -> Image.Image:
    """Draw Figure 3: the four sequences, then the ground truth above the prediction."""
    z = select_display_slice(patient)
    h, w = data.bounding_box(patient.image[z].any(axis=0))
    windowed = data.window(patient.image[z, :, h, w].astype(np.float32))
    draw_panel = partial(draw_overlays, spacing=patient.spacing[1:])

    names = [name.upper() for name in data.SEQUENCES]
    rows = [[draw_panel(grey, [], name) for grey, name in zip(windowed, names, strict=True)]]
    flair = windowed[0]
    for source, volume in [("ground truth", patient.label), ("prediction", prediction)]:
        row = []
        for name, overlay in get_class_overlays(volume[z, h, w], target).items():
            row.append(draw_panel(flair, [overlay], f"{source}: {name}"))
        structures = get_class_overlays(volume[z, h, w], "structures")
        row.append(draw_panel(flair, list(structures.values()), f"{source}: all"))
        rows.append(row)
    return build_grid(rows, [f"{title}, slice {z}"])


def save_png(image: Image.Image, path: Path) -> None:
    with atomic_write(path) as file:
        image.save(file, format="png", compress_level=3)
