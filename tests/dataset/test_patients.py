"""Slices directories: archives and PNG series."""

import os

import numpy as np
import pytest
from PIL import Image

import data
from tests.helpers import RUN, make_small_patient
from unet_kit.utils.errors import UserError

IMAGE = (make_small_patient(1).image // 16).astype(np.uint8)
LABEL = make_small_patient(1).label


def write_png_series(directory, image=IMAGE, prefix="", transform=lambda picture: picture):
    directory.mkdir()
    for z in range(len(image)):
        for name, pixels in zip([*data.SEQUENCES, "SEG"], [*image[z], LABEL[z]], strict=True):
            transform(Image.fromarray(pixels)).save(directory / f"{prefix}{z + 7}_{name}.png")


PNG_FORMATS = {
    "8 bits": {},
    "16 bits": {"image": IMAGE * np.uint16(200)},
    "prefix": {"prefix": "slice"},
    "grey RGB": {"transform": lambda picture: picture.convert("RGB")},
    "opaque RGBA": {"transform": lambda picture: picture.convert("RGBA")},
    "grey palette": {
        "transform": lambda picture: picture.convert("P").remap_palette(list(range(255, -1, -1)))
    },
}


@pytest.mark.parametrize("png_format", PNG_FORMATS)
def test_greyscale_png_is_read_exactly(tmp_path, png_format):
    write_png_series(tmp_path / "p", **PNG_FORMATS[png_format])
    patient = data.find_patients(tmp_path)["p"]()
    assert np.array_equal(patient.image, PNG_FORMATS[png_format].get("image", IMAGE))
    assert np.array_equal(patient.label, LABEL)


@pytest.mark.parametrize("error", ["one bit", "colour", "gap", "duplicates", "differ", "is named"])
def test_invalid_png_is_rejected_with_reason(tmp_path, error):
    directory = tmp_path / "p"
    write_png_series(directory)
    if error == "one bit":
        Image.fromarray(LABEL[2] > 0).save(directory / "9_SEG.png")
    if error == "colour":
        mask = Image.fromarray(LABEL[2] + 1)
        mask.putpalette([0, 0, 0, 255, 0, 0] + [0, 255, 0] * 4)
        mask.save(directory / "9_SEG.png")
    if error == "duplicates":
        Image.fromarray(IMAGE[0, 0]).save(directory / "09_t1.png")
    if error == "differ":
        Image.fromarray(IMAGE[0, 0].astype(np.uint16)).save(directory / "9_t1.png")
    for path in list(directory.iterdir()):
        if error == "gap" and path.name.startswith("9_"):
            path.unlink()
        if error == "is named":
            path.rename(directory / f"{path.stem}_x.png")
    with pytest.raises(UserError, match=error):
        data.find_patients(tmp_path)["p"]()


def test_broken_link_is_reported(tmp_path):
    np.savez(tmp_path / "a.npz", **make_small_patient(0)._asdict())
    (tmp_path / "b").symlink_to(tmp_path / "missing")
    with pytest.raises(UserError, match="b: .*link"):
        data.find_patients(tmp_path)


def test_latin_1_name_and_patient_without_tumour_train(train_tiny, run_script, tmp_path):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate([os.fsdecode(b"Jos\xe9"), "b", "c", "healthy"]):
        image, label, _ = make_small_patient(seed)
        np.savez(tmp_path / "in" / f"{name}.npz", image=image, label=label * (name != "healthy"))
    train_tiny("--data", tmp_path / "in", "--fold", "all").assert_success()
    assert r"Jos\xe9" in (tmp_path / "runs" / RUN / "scores.csv").read_text()
    run_script("evaluate", "--runs", tmp_path / "runs").assert_success()
