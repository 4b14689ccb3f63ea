"""Fixtures for predict.py and the Python API."""

import numpy as np
import pytest

from loss import get_region_masks
from tests.helpers import PATIENT
from unet_kit.api import model
from unet_kit.inference.predictor import Segmentation
from unet_kit.utils.files import read_csv


@pytest.fixture
def predict(run_script, tmp_path):
    """Segment tmp_path/in into tmp_path/out."""
    return lambda *flags: run_script("predict", tmp_path / "in", "--out", tmp_path / "out", *flags)


@pytest.fixture
def read_rows(tmp_path):
    return lambda: {row["patient"]: row for row in read_csv(tmp_path / "out/volumes.csv")}


@pytest.fixture
def oracle(monkeypatch):
    """Replace the network with PATIENT's mask. Returns the list of images that it receives."""
    images = []

    def segment_patient(predictors, patient):
        images.append(patient.image)
        masks = np.stack(list(get_region_masks(PATIENT.label).values()), axis=1)
        return Segmentation(PATIENT.label.copy(), (slice(None),) * 3, masks * np.float32(0.9))

    monkeypatch.setattr(model, "segment_patient", segment_patient)
    return images
