"""Run trained networks on preprocessed slices, or on a whole scan."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
from loss import to_labels, to_probabilities, to_region_probabilities
from unet_kit.dataset.fingerprints import compute_checksum
from unet_kit.dataset.patients import Cohort, Patient
from unet_kit.fast.optimize import optimize_for_inference
from unet_kit.inference.checkpoint import Checkpoint
from unet_kit.inference.pipelines import CUBE, PIPELINES
from unet_kit.inference.postprocessing import postprocess_labels
from unet_kit.utils.errors import UserError


class Predictor:
    """A trained network, with the pipeline that it was trained with."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.pipeline = PIPELINES[checkpoint.view]
        self.net = optimize_for_inference(checkpoint.build_model(), device)

    @torch.inference_mode()
    def predict_slices(self, images: Tensor) -> Tensor:
        """Preprocessed slices (N, 4, H, W) uint8 -> probabilities (N, K, H, W)."""
        batch_size = 16 if self.device.type == "cpu" else 64
        outputs = []
        for batch in images.to(self.device).split(batch_size):
            # Each new input shape has a setup cost, so pad to a multiple of a quarter batch.
            padded = F.pad(batch, (0, 0, 0, 0, 0, 0, 0, -len(batch) % (batch_size // 4)))
            logits = self.net(data.normalise(padded, self.checkpoint.mean, self.checkpoint.std))
            outputs.append(to_probabilities(logits[: len(batch)]))
        return torch.cat(outputs)

    def predict_labels(self, images: np.ndarray) -> Tensor:
        """Preprocessed slices -> labels (N, H, W), on the CPU."""
        return to_labels(self.predict_slices(torch.from_numpy(images))).cpu()

    def read_patient(self, cohort: Cohort, name: str) -> Patient:
        """Read one of the run's patients, and verify that the data has not changed."""
        patient = cohort[name]() if name in cohort else None
        if patient is None or compute_checksum(patient) != self.checkpoint.checksums[name]:
            hint = "Restore those slices, or pass the run's directory of slices as --data."
            raise UserError(f"The run started with other data for {name}. {hint}")
        return patient


class Segmentation(NamedTuple):
    label: np.ndarray  # (Z, H, W)
    box: tuple[slice, ...]  # the brain's bounding box
    probabilities: np.ndarray  # (z, 3, h, w): WT, TC and ET in the box, before post-processing


@torch.inference_mode()
def segment_patient(predictors: list[Predictor], patient: Patient) -> Segmentation:
    """Segment a whole scan. With several predictors, average their probabilities."""
    brain = np.asarray(patient.image.any(axis=1))
    z, h, w = box = data.bounding_box(brain)
    image = patient.image[z, :, h, w]

    # Networks with different output channels are averaged as regions.
    output_types = {(one.pipeline.name, one.checkpoint.settings.target) for one in predictors}
    total = torch.zeros(())
    for predictor in predictors:
        config = predictor.checkpoint.settings
        predict_volume = predictor.pipeline.predict_volume
        output = predict_volume(predictor.predict_slices, image, patient.spacing, config)
        total = total + (output if len(output_types) == 1 else to_region_probabilities(output))
    probabilities = total / len(predictors)

    label = np.zeros(brain.shape, np.uint8)
    label[box] = to_labels(probabilities).numpy() * brain[box]
    if any(predictor.pipeline is CUBE for predictor in predictors):
        label[box] = postprocess_labels(label[box], patient.spacing.prod())
    regions = to_region_probabilities(probabilities).numpy() * brain[z, None, h, w]
    return Segmentation(label, box, regions)
