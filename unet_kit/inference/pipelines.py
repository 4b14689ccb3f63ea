"""The two pipelines: how a scan becomes 2-D inputs, and how the outputs map back to its grid."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
from loss import to_region_probabilities
from unet_kit.dataset.patients import Patient
from unet_kit.dataset.slices import Preprocess
from unet_kit.inference import postprocessing
from unet_kit.inference.config import TrainConfig
from unet_kit.inference.triplanar import predict_triplanar

type PredictSlices = Callable[[Tensor], Tensor]  # (N, 4, H, W) uint8 -> probabilities (N, K, H, W)


class Pipeline(NamedTuple):
    name: str
    preprocess: Preprocess
    # A scan cropped to the brain, (Z, 4, H, W), and its spacing -> probabilities (Z, K, H, W).
    predict_volume: Callable[[PredictSlices, np.ndarray, np.ndarray, TrainConfig], Tensor]
    postprocessing_version: str  # recorded in scores.csv


def predict_axial(
    predict: PredictSlices, image: np.ndarray, spacing: np.ndarray, config: TrainConfig
) -> Tensor:
    """Preprocess each slice as the paper does, predict, and invert the resize and the crop."""
    slices, boxes = zip(*map(data.preprocess_slice, image), strict=True)
    resized = predict(torch.from_numpy(np.stack(slices))).cpu().numpy()  # (Z, K, 128, 128)

    probabilities = np.zeros(resized.shape[:2] + image.shape[2:], np.float32)
    for z, (h, w) in enumerate(boxes):
        probabilities[z, :, h, w] = data.resize(resized[z], h.stop - h.start, w.stop - w.start)
    return torch.from_numpy(probabilities)


def remove_outliers(values: np.ndarray) -> np.ndarray:
    """Drop artefacts that would dominate the SD. Real tissue stays within 16 of these units."""
    median, high = np.percentile(values[:: max(1, len(values) // 20_000)], [50, 99])
    limit = 20 * (high - median)
    if limit == 0 or (median - limit <= values.min() and values.max() <= median + limit):
        return values
    return values[abs(values - median) <= limit]


def build_cube(image: np.ndarray) -> np.ndarray:
    """A scan cropped to the brain, (Z, 4, H, W) -> (128, 4, 128, 128) uint8, at about 1.2 mm.

    Windowing each slice, as the paper does, makes healthy tissue as bright as tumour in slices that
    have none. One z-score per sequence keeps the slices comparable.
    The values 1 to 255 encode z from -4 to 8, and 0 is the background.
    """
    volume = torch.from_numpy(image.swapaxes(0, 1).astype(np.float32, order="C"))  # (4, Z, H, W)
    for sequence in volume:
        brain = sequence != 0
        brain_values = sequence.numpy()[brain.numpy()]
        if len(brain_values) > 1:
            std, mean = torch.std_mean(torch.from_numpy(remove_outliers(brain_values)))
            sequence.sub_(mean).div_(std + 1e-12)
            sequence.add_(4).mul_(255 / 12).clamp_(1, 255)
            sequence *= brain

    volume = F.interpolate(volume[None], size=[data.SIZE] * 3, mode="trilinear")[0]
    return volume.round_().byte().transpose(0, 1).contiguous().numpy()


def preprocess_cube(patient: Patient) -> tuple[np.ndarray, np.ndarray]:
    """Replaces steps 1 to 4. It keeps every slice, so the network also learns healthy brain."""
    z, h, w = data.bounding_box(patient.image.any(axis=1))
    return build_cube(patient.image[z, :, h, w]), data.resize_labels(patient.label[z, h, w])


def get_plane_count(config: TrainConfig) -> int:
    """With a split by slice, coronal and sagittal slices would cross held-out axial ones."""
    return 1 if config.split == "slices" else min(3, config.batch_size)


def predict_cube(
    predict: PredictSlices, image: np.ndarray, spacing: np.ndarray, config: TrainConfig
) -> Tensor:
    def predict_regions(slices: Tensor) -> Tensor:
        return to_region_probabilities(predict(slices)).cpu()

    shape = image[:, 0].shape
    voxel_volume = np.prod(spacing * shape / data.SIZE)
    cube = torch.from_numpy(build_cube(image))
    probabilities = predict_triplanar(predict_regions, cube, voxel_volume, get_plane_count(config))
    return F.interpolate(probabilities[None], size=shape, mode="trilinear")[0].transpose(0, 1)


SLICES = Pipeline("slices", data.preprocess_patient, predict_axial, "none")
CUBE = Pipeline("cube", preprocess_cube, predict_cube, postprocessing.VERSION)
PIPELINES = {pipeline.name: pipeline for pipeline in (SLICES, CUBE)}
