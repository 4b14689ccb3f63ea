"""Scans that are not what their names claim are rejected."""

import re
from itertools import permutations

import numpy as np
import pytest

import data
import phantom
from tests.helpers import (
    SUFFIXES_2017,
    assert_converted_exactly,
    make_small_patient,
    requires_nifti,
    write_patient,
)
from unet_kit.scans import sequence_order

pytestmark = requires_nifti
PHANTOM = phantom.make(5)


def replace_sequence(index, voxels):
    image = PHANTOM.image.copy()
    image[:, index] = voxels
    return PHANTOM._replace(image=image)


INVALID_SCANS = {  # by a fragment of the expected message
    "rescaled": replace_sequence(2, PHANTOM.image[:, 1] // 2),
    "8 mm": replace_sequence(2, np.roll(PHANTOM.image[:, 2], 4, axis=1)),
    "another patient": replace_sequence(2, phantom.make(6).image[:, 2]),
    "mirrored": replace_sequence(2, PHANTOM.image[:, 2, :, ::-1]),
    "voxel size": PHANTOM._replace(spacing=PHANTOM.spacing / 2),
    "metres": PHANTOM._replace(spacing=PHANTOM.spacing / 1000),
}


@pytest.mark.parametrize("failure", INVALID_SCANS)
def test_failure_is_rejected_and_recorded_if_forced(failure, convert, run_script, tmp_path, caplog):
    write_patient(tmp_path / "in/p", patient=INVALID_SCANS[failure])
    convert().assert_error(failure, ".nii", "--force")
    predict = ["predict", tmp_path / "in", "--out", tmp_path / "masks"]
    run_script(*predict).assert_error(failure, ".nii", "--force")

    convert("--force").assert_success()
    assert failure in str(np.load(tmp_path / "out/p.npz")["doubt"])
    caplog.clear()
    data.find_patients(tmp_path / "out")
    assert failure in caplog.text
    if failure == "8 mm":
        run_script(*predict, "--force").assert_success()
        assert failure in (tmp_path / "masks/volumes.csv").read_text()


@pytest.mark.parametrize("a, b", [(0, 1), (0, 3), (1, 2), (1, 3), (2, 3)])
def test_swapped_sequences_are_rejected_with_right_order(a, b, convert, tmp_path):
    order = [{a: b, b: a}.get(index, index) for index in range(4)]
    write_patient(tmp_path / "in/p", patient=PHANTOM._replace(image=PHANTOM.image[:, order]))
    convert().assert_error("swapped", f"{SUFFIXES_2017[a]}.nii is a {data.SEQUENCES[b]}", "--force")


@pytest.mark.parametrize("missing", [None, "t1", "t1c", "t2"])
def test_every_order_is_inferred_from_model_mean(missing):
    """Rebuild the features of the mean real patient, and present them under every naming."""
    mean = sequence_order.load_model()["mean"]
    pairs = np.zeros((4, 4, 3))
    rows, columns = np.triu_indices(4, k=1)
    pairs[rows, columns, 0] = pairs[columns, rows, 0] = mean[32:38]
    pairs[~np.eye(4, dtype=bool), 1:] = mean[38:].reshape(12, 2)
    expected = tuple(modality for modality in data.SEQUENCES if modality != missing)
    channels = [data.SEQUENCES.index(modality) for modality in expected]
    features = mean[:32].reshape(4, 8)[channels], pairs[np.ix_(channels, channels)]
    for named in permutations(expected):
        assert sequence_order.infer_order(features, named) == expected


def test_gap_is_rejected_only_if_it_reaches_tumour(convert, tmp_path):
    tumour_slices = np.flatnonzero(data.has_tumour(PHANTOM.label))
    for name, start in {"over": int(tumour_slices.mean()), "clear": tumour_slices[-1] + 2}.items():
        t1c = PHANTOM.image[:, 2].copy()
        t1c[start:] = 0
        write_patient(tmp_path / "in" / name, patient=replace_sequence(2, t1c))
    result = convert()
    result.assert_error("over/t1ce.nii does not cover the whole tumour")
    assert "clear: converted" in result.stderr


@pytest.mark.parametrize("values", [(2, 1, 4), (4, 2, 1), (2, 4, 1), (1, 4, 2)])
def test_permuted_labels_are_rejected_with_fitting_flag(values, convert, tmp_path):
    write_patient(tmp_path / "in/p1", values=values)
    result = convert()
    result.assert_error("contradict", "--force")
    convert("--labels", re.search(r"fit --labels ([\w=,]+)", result.stderr)[1]).assert_success()
    assert_converted_exactly(tmp_path / "out")


def test_single_label_mask_is_judged_with_its_set(convert, tmp_path):
    write_patient(tmp_path / "in/p0", values=(1, 1, 1), patient=make_small_patient(0))
    convert().assert_error("binary")
    for seed in (1, 2):
        write_patient(tmp_path / f"in/p{seed}", patient=make_small_patient(seed))
    convert().assert_success()

    write_patient(tmp_path / "permuted/p0", values=(2, 2, 2), patient=make_small_patient(0))
    for seed in (1, 2):
        write_patient(tmp_path / f"permuted/p{seed}", None, (2, 1, 4), make_small_patient(seed))
    assert convert(source="permuted").stderr.count("1=oedema,2=core,4=enhancing") == 3


def test_identical_sequences_cannot_be_forced(convert, tmp_path):
    write_patient(tmp_path / "in/p", patient=replace_sequence(2, PHANTOM.image[:, 1]))
    convert("--force").assert_error("t1.nii", "t1ce.nii", "same image")
