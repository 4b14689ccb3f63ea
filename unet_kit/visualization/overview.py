"""overview.png: one tile per patient, for reviewing a cohort."""

import re
import textwrap
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from unet_kit.utils.errors import wrap_file_errors
from unet_kit.utils.files import list_directory
from unet_kit.visualization import overlays
from unet_kit.visualization.contours import PANEL_SIZE

PAGE_PATTERN = re.compile(r"overview(-\d+)?\.png")
COLUMN_COUNT = 6
TILES_PER_PAGE = 24
LINE_COUNT = 7  # of text below a tile
LINE_LENGTH = 38  # characters
LINE_HEIGHT = 16  # pixels


class Tile(NamedTuple):
    picture_path: Path  # of contours.draw_patient, whose first panel is shown
    lines: list[str]
    note: str


def draw_tile(tile: Tile) -> Image.Image:
    image = Image.new("RGB", (PANEL_SIZE, PANEL_SIZE + LINE_HEIGHT * (LINE_COUNT + 1)))
    hint = "Delete it, and run the same command again."
    with wrap_file_errors(tile.picture_path, hint), Image.open(tile.picture_path) as picture:
        top = picture.height % PANEL_SIZE  # the header is lower than a panel
        image.paste(picture.crop((0, top, PANEL_SIZE, top + PANEL_SIZE)))

    lines = [part for line in tile.lines for part in textwrap.wrap(line, LINE_LENGTH)]
    note_lines = textwrap.wrap(tile.note, LINE_LENGTH, max_lines=max(1, LINE_COUNT - len(lines)))
    for index, line in enumerate(lines + note_lines):
        xy = PANEL_SIZE // 2, PANEL_SIZE + LINE_HEIGHT * index + 8
        colour = overlays.WHITE if index < len(lines) else overlays.YELLOW
        overlays.draw_text(image, xy, line, centred=True, colour=colour)
    return image


def save_overview(tiles: list[Tile], directory: Path) -> None:
    """Save overview.png, overview-2.png and so on, and remove any stale later pages."""
    pages = list(batched(tiles, TILES_PER_PAGE, strict=False))
    names = ["overview.png", *(f"overview-{number}.png" for number in range(2, len(pages) + 1))]
    for number, page in enumerate(pages, start=1):
        rows = [list(row) for row in batched(map(draw_tile, page), COLUMN_COUNT, strict=False)]
        header = ["Lowest WT confidence first", f"WT / TC / ET, page {number} of {len(pages)}"]
        overlays.save_png(overlays.build_grid(rows, header), directory / names[number - 1])
    for path in list_directory(directory):
        if PAGE_PATTERN.fullmatch(path.name) and path.name not in names:
            path.unlink(missing_ok=True)
