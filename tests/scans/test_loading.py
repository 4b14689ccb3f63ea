"""NIfTI files in any orientation, dtype and grid."""

import gzip
import tracemalloc

import numpy as np
import pytest
from scipy import ndimage
lazy import nibabel as nib

import data
import phantom
from tests.helpers import (
    AFFINE,
    PATIENT,
    assert_converted_exactly,
    format_names,
    make_affine,
    requires_nifti,
    write_nifti,
    write_patient,
)
from unet_kit.scans import nifti
from unet_kit.scans.background import zero_background
from unet_kit.utils.errors import UserError

pytestmark = requires_nifti
PHANTOM = phantom.make(5)


@pytest.mark.parametrize(
    "axes, dtype", [("RAS", np.float32), ("SLA", np.uint16), ("PIR", np.float64), ("LAI", np.int32)]
)
def test_orientation_and_dtype_have_no_effect(axes, dtype, convert, tmp_path):
    write_patient(tmp_path / "in", format_names("p1_{}.nii.gz"), axes=axes, dtype=dtype)
    convert().assert_success()
    assert_converted_exactly(tmp_path / "out")


def test_scaling_and_constant_background_have_no_effect(convert, tmp_path):
    write_patient(tmp_path / "in", format_names("p1_{}.nii"))
    flair = nib.Nifti1Image(PATIENT.image[:, 0].T * 2 - 20, AFFINE)
    flair.header.set_slope_inter(0.5, 10)
    flair.to_filename(tmp_path / "in/p1_flair.nii")
    mask = nib.Nifti1Image(PATIENT.label.T.astype(float), AFFINE, dtype=np.int16)
    mask.to_filename(tmp_path / "in/p1_seg.nii")
    write_nifti(tmp_path / "in/p1_t1.nii", PATIENT.image[:, 1] - 1000)
    convert().assert_success()
    assert_converted_exactly(tmp_path / "out")


def test_ringing_from_cubic_resampling_becomes_background():
    volume = PHANTOM.image[:, 1].astype(np.float32)
    resampled = ndimage.shift(volume, (0, 0.4, 0.4), order=3)
    assert np.mean(resampled != 0) > 0.9
    brain = zero_background(resampled) != 0
    assert np.mean(brain != (volume != 0)) < 0.03
    assert zero_background(volume) is volume


def test_oversized_header_is_rejected_before_allocation(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((1024, 1024, 1024))
    header.set_sform(np.eye(4), 1)
    (tmp_path / "t1.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    tracemalloc.start()
    with pytest.raises(UserError, match="too short"):
        nifti.read_volume(tmp_path / "t1.nii.gz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1e7


def test_sequence_on_another_grid_is_resampled_if_registered(convert, tmp_path):
    write_patient(tmp_path / "in/p", patient=PHANTOM)
    t2 = PHANTOM.image[:, 3].repeat(2, axis=1)
    affine = make_affine((6, 1, 2))
    affine[1, 3] += 0.5  # two voxels around the centre of each original one
    write_nifti(tmp_path / "in/p/t2.nii", t2, "RAS", affine)
    convert().assert_success()
    assert np.array_equal(data.read(tmp_path / "out/p.npz").image, PHANTOM.image)

    affine[0, 3] += 20
    write_nifti(tmp_path / "in/p/t2.nii", t2, "RAS", affine)
    convert().assert_error("20 mm")


def test_nan_background_scaled_mask_and_zero_sform_have_no_effect(convert, tmp_path):
    image = np.where(PATIENT.image == 0, np.nan, PATIENT.image).astype(np.float32)
    write_patient(tmp_path / "in", format_names("p1_{}.nii"), patient=PATIENT._replace(image=image))
    mask = nib.Nifti1Image(PATIENT.label.T.astype(float), AFFINE, dtype=np.uint8)  # 2 reads as 1.99
    mask.to_filename(tmp_path / "in/p1_seg.nii")
    flair = nib.Nifti1Image(PATIENT.image[:, 0].T, None)
    flair.header.set_qform(AFFINE, code=1)
    flair.header.set_sform(np.zeros((4, 4)), code=1)
    flair.to_filename(tmp_path / "in/p1_flair.nii")
    convert().assert_success()
    assert_converted_exactly(tmp_path / "out")


def test_invalid_masks_are_described_as_stored(convert, tmp_path):
    write_patient(tmp_path / "in/one-hot")
    write_nifti(tmp_path / "in/one-hot/seg.nii", np.stack([PATIENT.label] * 3))
    write_patient(tmp_path / "in/moved", axes="RAS")
    write_nifti(tmp_path / "in/moved/seg.nii", PATIENT.label, "RAS", AFFINE + np.eye(4, k=3))
    result = convert()
    result.assert_error("one-hot", "multi-channel mask")
    result.assert_error(str(nib.load(tmp_path / "in/moved/seg.nii").affine[0].tolist()))
