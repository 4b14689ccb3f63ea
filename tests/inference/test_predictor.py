"""Whole-scan prediction and post-processing."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import phantom
from tests.helpers import CPU, PATIENT, make_checkpoint, make_config
from unet_kit.dataset.patients import Patient
from unet_kit.evaluation.metrics import compute_metrics
from unet_kit.inference import pipelines
from unet_kit.inference.confidence import estimate_confidence
from unet_kit.inference.postprocessing import postprocess_labels
from unet_kit.inference.predictor import Predictor, Segmentation, segment_patient
from unet_kit.inference.triplanar import find_candidate_boxes


def make_threshold_predictor(slices, view, threshold):
    """Build a predictor whose network marks the bright FLAIR pixels as oedema."""
    checkpoint = make_checkpoint(slices, view)
    checkpoint.mean, checkpoint.std = 0, 1
    predictor = Predictor(checkpoint, CPU)
    predictor.net = lambda x: torch.cat([x[:, :1] - threshold, x[:, 1:3] - 999], dim=1) / 30
    return predictor


@pytest.mark.parametrize("view, threshold", [("slices", 160), ("cube", 150)])
def test_prediction_maps_back_to_scan_grid(view, threshold, slices):
    image = np.zeros((40, 4, 70, 90), np.float32)
    image[3:38, :, 9:60, 20:81] = np.random.default_rng(0).normal(100, 1, (35, 4, 51, 61))
    image[3:38, :, 9:60:6, 20:81:6] = 0
    image[3:38, 0, 50:58, 70:80] = 400
    patient = Patient(image, 2 * (image[:, 0] == 400).astype(np.uint8), np.ones(3))

    prediction = segment_patient([make_threshold_predictor(slices, view, threshold)], patient).label
    assert compute_metrics(prediction, patient.label, patient.spacing)["WT"]["dice"] > 0.97


def test_search_finds_second_lesion_of_2_ml_with_few_pixels(slices):
    image = np.random.default_rng(0).normal(100, 5, (140, 4, 170, 140)).astype(np.float32)
    z, h, w = np.ogrid[:140, :170, :140]
    large = (z - 40) ** 2 + (h - 50) ** 2 + (w - 40) ** 2 < 20**2
    small = (z - 113) ** 2 + (h - 140) ** 2 + (w - 110) ** 2 < 7.8**2
    image[:, 0][large | small] = 400
    predictor = make_threshold_predictor(slices, "cube", 150)
    net, pixel_counts = predictor.net, []
    predictor.net = lambda x: pixel_counts.append(x[:, 0].numel()) or net(x)

    prediction = segment_patient([predictor], Patient(image, None, np.ones(3))).label > 0
    assert 1900 < small.sum() < 2050 and prediction[small].mean() > 0.9
    assert np.mean(prediction != (large | small)) < 0.001
    assert sum(pixel_counts) < 0.25 * 3 * 128**3


def test_search_boxes_are_disjoint_and_may_be_empty():
    search = np.zeros((32, 128, 128))
    assert find_candidate_boxes(search, 1) == []
    search[5, 10:80, 10:14] = search[5, 10:14, 10:80] = search[5, 60:72, 60:72] = 1
    assert find_candidate_boxes(search, 1) == [(slice(16, 28), slice(6, 84), slice(6, 84))]


def test_outliers_do_not_change_z_score():
    image = phantom.make(0).image.astype(np.float32)
    expected = pipelines.build_cube(image).astype(int)
    image[12, 2, 40:45, 48] = 300 * image.max()
    assert np.mean(abs(pipelines.build_cube(image) - expected) > 1) < 1e-4


def test_confidence_matches_worked_example():
    probabilities = np.array([[0.9, 0.7, 0.4, 0.04], [0.3, 0, 0, 0], [0, 0, 0, 0]])[None, :, None]
    segmentation = Segmentation(np.array([[[2, 2, 0, 0]]]), (slice(None),) * 3, probabilities)
    assert estimate_confidence(segmentation) == {"WT": 2 * 1.6 / (2 + 2), "TC": 0.7, "ET": 1}
    segmentation.label[:] = 0
    assert estimate_confidence(segmentation)["WT"] == 0


def test_ensemble_averages_probabilities_across_targets():
    def make_constant_predictor(target, *values):
        def predict_volume(predict, image, *args):
            return torch.tensor(values).view(1, -1, 1, 1).expand(len(image), -1, *image.shape[2:])

        return SimpleNamespace(
            pipeline=pipelines.SLICES._replace(predict_volume=predict_volume),
            predict_slices=None,
            checkpoint=SimpleNamespace(settings=make_config(target=target)),
        )

    regions = make_constant_predictor("regions", 0.4, 0.4, 0.1)
    structures = make_constant_predictor("structures", 0.1, 0.1, 0.1, 0.7)
    actual = segment_patient([regions, structures], PATIENT)
    assert actual.probabilities.max(axis=(0, 2, 3)) == pytest.approx([0.65, 0.6, 0.4])
    assert set(np.unique(actual.label)) == {0, 1}


def test_small_components_merge_into_surrounding_region():
    label = np.zeros((40, 40, 40), np.uint8)
    label[:2, :2, :2] = 2
    assert np.array_equal(postprocess_labels(label, 1), label)  # the largest component stays

    label[5:35, 5:35, 5:35] = 2
    label[6:20, 6:20, 6:20] = 1
    label[7:13, 7:13, 7:13] = 4  # 216 mm³
    expected = label.copy()
    expected[:2, :2, :2] = 0
    label[16:18, 16:18, 16:18] = 4
    label[25:29, 25:29, 25:29] = 4
    assert np.array_equal(postprocess_labels(label, 1), expected)

    label[7, 7:13, 7:13] = 1  # under 200 mm³ in total
    assert 4 not in postprocess_labels(label, 1)
