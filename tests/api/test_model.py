"""The Python API."""

import numpy as np
import pytest
import torch
from PIL import Image
lazy import nibabel as nib

import unet_kit
from tests.helpers import (
    PATIENT,
    SUFFIXES_2023,
    format_names,
    read_nifti,
    requires_nifti,
    write_patient,
)
from unet_kit.scans import nifti

pytestmark = requires_nifti


def test_api_matches_command(predict, tmp_path, capsys):
    write_patient(tmp_path / "in/a", axes="SRA")
    predict("--probabilities")
    rng_state = torch.get_rng_state()
    result = unet_kit.load().segment(tmp_path / "in/a")
    result.save(tmp_path / "saved", probabilities=True)
    assert torch.equal(rng_state, torch.get_rng_state()) and capsys.readouterr() == ("", "")

    for name in ("a.nii.gz", "a-probabilities.nii.gz", "a.png", "volumes.csv"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "saved" / name).read_bytes()
    assert np.array_equal(result.labels, read_nifti(tmp_path / "out/a.nii.gz"))
    assert np.array_equal(result.probabilities, read_nifti(tmp_path / "out/a-probabilities.nii.gz"))
    assert result.probabilities[..., 0][result.labels > 0].min() > 0.5
    assert isinstance(result.picture(), Image.Image) and result.spacing.tolist() == [24, 1.5, 2]

    scores = unet_kit.score(result.labels, read_nifti(tmp_path / "in/a/seg.nii"), result.spacing)
    assert scores["WT"] == pytest.approx(result.scores["WT"])
    with pytest.raises(unet_kit.UserError, match="label 3 is unknown"):
        unet_kit.score(result.labels, np.full(result.labels.shape, 3), result.spacing)


def test_tiny_tumour_gets_warning(oracle, tmp_path):
    write_patient(tmp_path / "a")
    result = unet_kit.load().segment(tmp_path / "a")
    result.segmentation.label[:] = 0
    result.segmentation.label[3, 40:43, 40:44] = 2  # 0.86 mL
    assert "too small to trust" in result.note


def test_low_confidence_gets_warning(oracle, tmp_path):
    write_patient(tmp_path / "a")
    result = unet_kit.load().segment(tmp_path / "a")
    assert result.confidence == dict.fromkeys(["WT", "TC", "ET"], 0.947)  # 2 * 0.9 / (1 + 0.9)
    assert result.build_row()["tc_confidence"] == 0.947 and not result.note
    result.confidence["TC"] = 0.4
    assert result.note == "low confidence in TC"


def test_nibabel_images_give_same_result_as_paths(oracle, tmp_path):
    names = format_names("p7-{}.nii.gz", SUFFIXES_2023)
    write_patient(tmp_path, names, (1, 2, 3), axes="SRA")
    model = unet_kit.load()
    expected = model.segment(tmp_path)
    keys = ["flair", "t1", "t1c", "t2", "seg"]
    images = {key: nib.load(tmp_path / name) for key, name in zip(keys, names, strict=True)}
    actual = model.segment(**images)
    assert np.array_equal(actual.labels, expected.labels) and actual.scores == expected.scores
    assert actual.case.name == "p7"

    del images["seg"]
    in_memory = {
        key: nib.Nifti1Image(x.get_fdata(), x.affine, x.header) for key, x in images.items()
    }
    model.segment(**in_memory, name="mine").save(tmp_path / "out")
    assert np.array_equal(oracle[0], oracle[2]) and (tmp_path / "out/mine.nii.gz").exists()


def test_invalid_arguments_raise_user_error():
    model = unet_kit.load()
    array = np.zeros((4, 4, 4))
    image = nib.Nifti1Image(array, np.eye(4))
    for call in [
        lambda: model.segment(image),
        lambda: model.segment(array),
        lambda: model.segment(["a", "b"]),
        lambda: model.segment(flair=array, t1=array, t2=array),
        lambda: model.segment(flair=nib.Nifti1Image(array, None)),
        lambda: model.segment(flair="missing.nii", t1="a.nii", t2="b.nii"),
        lambda: model.segment("p", labels={1: "core"}),
        lambda: unet_kit.load(["a.pt", "b.pt"]),
        lambda: unet_kit.load(device="tpu"),
        lambda: unet_kit.score(image, array, [1, 1, 1]),
        lambda: unet_kit.score(array, array, "1 mm"),
        lambda: unet_kit.score([[1], [1, 2]], array, [1, 1, 1]),
    ]:
        with pytest.raises(unet_kit.UserError):
            call()


def test_slice_numbers_are_those_of_file(tmp_path):
    write_patient(tmp_path, axes="IRP")
    z, h, w = nifti.get_stored_indices(nifti.read_volume(tmp_path / "flair.nii"))
    assert read_nifti(tmp_path / "flair.nii")[z[1], w[30], h[40]] == PATIENT.image[1, 0, 40, 30]
