"""Small synthetic patients, and functions that write them as files."""

import gzip
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
lazy import nibabel as nib

import data
import phantom
from unet_kit.dataset.patients import Patient
from unet_kit.inference.checkpoint import load_checkpoint
from unet_kit.inference.config import TrainConfig
from unet_kit.training.planning import create_checkpoint

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
TINY_FLAGS = "--width 2 --epochs 1 --batch-size 4 --lr 0.01 --folds 2 --device cpu".split()
PATIENT_NAMES = ["synthetic-0", "=1+1", "José, 50%_a", "'quoted"]
RUN = "unet-structures/fold0"  # the run directory of the `train_tiny` fixture

requires_nifti = pytest.mark.skipif(not find_spec("nibabel"), reason="needs the nifti extra")
requires_plots = pytest.mark.skipif(not find_spec("matplotlib"), reason="needs the plots extra")


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str

    def assert_error(self, *fragments):
        """Assert that the command failed, with all the fragments in one line of stderr."""
        assert self.status == 1 and "Traceback" not in self.stderr, self
        lines = self.stderr.splitlines()
        assert any(all(text in line for text in fragments) for line in lines), self.stderr

    def assert_success(self):
        assert self.status == 0, self.stderr
        return self


def make_small_patient(seed):
    """Subsample a phantom to six slices, of which the middle ones have tumour."""
    image, label, _ = phantom.make(seed)
    return Patient(image[2::4].copy(), label[2::4].copy(), np.array([24.0, 2.0, 2.0]))


def make_config(**overrides):
    run = dict(model="inception", target="regions", fold=0, folds=2, split="patients", seed=0)
    training = dict(recipe="paper", width=2, epochs=1, batch_size=4, lr=0.01)
    return TrainConfig(**run | training | overrides)


def make_checkpoint(slices, view="slices", **overrides):
    return create_checkpoint(make_config(**overrides), slices, view)


def load_run(root, run=RUN):
    return load_checkpoint(root / run / "checkpoint.pt")


# ---- NIfTI

PATIENT = make_small_patient(5)._replace(spacing=np.array([24.0, 2.0, 1.5]))
SUFFIXES_2017 = ["flair", "t1", "t1ce", "t2", "seg"]
SUFFIXES_2023 = ["t2f", "t1n", "t1c", "t2w", "seg"]
NNUNET_NAMES = [*(f"d/imagesTr/p1_000{n}.nii.gz" for n in (3, 0, 1, 2)), "d/labelsTr/p1.nii.gz"]
NNUNET_CHANNELS = {"channel_names": {"0": "T1", "1": "T1ce", "2": "T2", "3": "Flair"}}
NNUNET_STRUCTURES = NNUNET_CHANNELS | {
    "labels": {"background": 0, "Enhancing": 1, "Oedema": 2, "NCR/NET": 3}
}
NNUNET_REGIONS = NNUNET_CHANNELS | {
    "labels": {"whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]},
    "regions_class_order": [1, 2, 3],
}


def make_affine(spacing):
    z, h, w = spacing
    return np.array([[-w, 0, 0, 70], [0, -h, 0, 90], [0, 0, z, -60], [0, 0, 0, 1]])


AFFINE = make_affine(PATIENT.spacing)


def write_nifti(path, voxels, axes="LPS", affine=AFFINE, dtype=None):
    """Save (..., Z, H, W) as a NIfTI file with the axis codes `axes`."""
    source, target = map(nib.orientations.axcodes2ornt, ["LPS", axes])
    image = nib.Nifti1Image(voxels.T, affine, dtype=dtype)
    content = image.as_reoriented(nib.orientations.ornt_transform(source, target)).to_bytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, 1) if path.suffix.lower() == ".gz" else content)


def read_nifti(path):
    return np.asarray(nib.load(path).dataobj)


def encode_mask(necrotic, oedema, enhancing, patient=PATIENT):
    return np.array([0, necrotic, oedema, 0, enhancing], np.uint8)[patient.label]


def format_names(pattern, suffixes=SUFFIXES_2017):
    return [pattern.format(suffix) for suffix in suffixes]


def write_patient(root, names=None, values=(1, 2, 4), patient=PATIENT, **options):
    """`names` are for FLAIR, T1, T1C, T2 and the mask. A name that is None or absent is skipped."""
    volumes = [*patient.image.swapaxes(0, 1), encode_mask(*values, patient)]
    for name, voxels in zip(names or format_names("{}.nii"), volumes, strict=False):
        if name:
            write_nifti(root / name, voxels, **{"affine": make_affine(patient.spacing)} | options)


def write_example_patient(root):
    """Write a phantom where docs/python.md expects a patient."""
    write_patient(root / "BraTS2021_00495", format_names("BraTS2021_00495_{}.nii.gz"))


def assert_converted_exactly(directory):
    (path,) = directory.glob("*.npz")
    assert path.stem.removeprefix("sub-") == "p1"
    actual = data.read(path)
    assert actual.image.dtype == np.int16
    for actual_array, expected_array in zip(actual, PATIENT, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)
