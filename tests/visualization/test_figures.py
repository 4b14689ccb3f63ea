"""The plots of a study, and the picture of a patient."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import PATIENT, requires_plots
from unet_kit.inference.checkpoint import load_checkpoint
from unet_kit.visualization import contours, overlays
from unet_kit.visualization.overview import Tile, save_overview


@requires_plots
def test_figures_are_saved_as_png_and_pdf(study, slices_directory, run_script, tmp_path):
    root = shutil.copytree(study[0], tmp_path / "copy")
    result = run_script("figures", "--runs", root, "--data", slices_directory, "--device", "cpu")
    paths = result.assert_success().stdout.splitlines()
    assert len(paths) == 12
    assert all(np.array(Image.open(path)).std() > 10 for path in paths[::2])
    assert all(Path(path).read_bytes().startswith(b"%PDF") for path in paths[1::2])


@requires_plots
def test_variant_from_edited_code_keeps_its_plots(study, slices_directory, run_script, tmp_path):
    root = shutil.copytree(study[0], tmp_path / "copy")
    for path in root.glob("unet-regions/*/checkpoint.pt"):
        checkpoint = load_checkpoint(path)
        checkpoint.signature["network output"][0] += 1
        checkpoint.save(path)
    result = run_script("figures", "--runs", root, "--data", slices_directory).assert_success()
    assert "unet-regions: no example patients" in result.stderr
    assert len(result.stdout.splitlines()) == 10


def test_picture_has_one_marked_row_per_lesion():
    label = np.zeros_like(PATIENT.label)
    label[1, 30:50, 30:50] = 2
    label[4, 60:66, 50:56] = 4
    numbers = [np.arange(size) for size in label.shape]
    picture = contours.draw_patient(PATIENT, {"lesion": label}, numbers, "title", {}, "")
    first, second = np.split(np.array(picture)[2 * overlays.LINE_HEIGHT :], 2)
    for row, half, region in [(first, 0, "WT"), (second, 0, "WT"), (second, 1, "TC")]:
        for panel in np.split(np.split(row, 2, axis=1)[half], 3, axis=1):
            assert 0 < (panel == overlays.REGION_COLOURS[region]).all(axis=2).mean() < 0.02
            assert (panel[20:, 15:-15] == 255).all(axis=2).sum() > 60  # the box around the lesion


def test_window_keeps_tissue_visible_beside_bright_vessels():
    sequence = np.random.default_rng(0).normal(100, 10, (30, 30, 30))
    sequence[0] = 600
    assert contours.fit_window(sequence)(np.array([100.0, 600])).tolist() == pytest.approx(
        [102, 255], abs=4
    )


def test_overview_has_pages_and_removes_stale_ones(tmp_path):
    picture = Image.new("RGB", (520, 48 + 260))
    picture.paste((0, 200, 0), (0, 48, 260, 308))
    picture.save(tmp_path / "p.png")
    tiles = [Tile(tmp_path / "p.png", ["p"], "a long note " * 50)] * 25
    save_overview(tiles, tmp_path)
    for name, count in [("overview.png", 24), ("overview-2.png", 1)]:
        assert (np.array(Image.open(tmp_path / name)) == (0, 200, 0)).all(
            axis=2
        ).sum() == count * 260**2
    save_overview(tiles[:24], tmp_path)
    assert not (tmp_path / "overview-2.png").exists()
