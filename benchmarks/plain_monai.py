"""The baseline of race.py: MONAI's 2D U-Net on axial slices, with our post-processing."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
lazy from monai.losses import DiceLoss
lazy from monai.networks.nets import UNet

import data
from loss import to_labels, to_probabilities, to_regions
from unet_kit.dataset.patients import Cohort, Patient
from unet_kit.fast.optimize import AutocastWrapper
from unet_kit.inference.postprocessing import postprocess_labels
from unet_kit.utils.devices import get_compute_dtype

# MONAI 1.6 applies this decorator on import, and torch 2.16 no longer has it.
vars(torch.jit).setdefault("interface", lambda interface: interface)

CROP_SIZE = (192, 160)
BATCH_SIZE = 16

type Segment = Callable[[Patient], np.ndarray]


def standardise(image: np.ndarray) -> Tensor:
    """Z-score each sequence over its non-zero voxels."""
    volume = torch.from_numpy(image.astype(np.float32))
    for sequence in volume.unbind(dim=1):
        brain = sequence != 0
        values = sequence[brain]
        sequence[brain] = (values - values.mean()) / values.std()
    return volume


def get_crop(image: np.ndarray) -> list[slice]:
    """Crop around the brain at native resolution, so that no time goes to the background."""
    z, *sides = data.bounding_box(np.asarray(image.any(axis=1)))
    box = [z]
    for side, size in zip(sides, CROP_SIZE, strict=True):
        start = max(0, (side.start + side.stop - size) // 2)
        box.append(slice(start, start + size))
    return box


def generate_batches(cohort: Cohort) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield augmented images and their region masks, indefinitely."""
    images = []
    labels = []
    for read in cohort.values():
        patient = read()
        z, h, w = get_crop(patient.image)
        images += list(standardise(patient.image[z, :, h, w]).half())
        labels += list(torch.from_numpy(patient.label[z, h, w].copy()))

    # Three slices in four have tumour, which suits a Dice loss better than uniform sampling.
    has_tumour = torch.tensor([bool(label.any()) for label in labels])
    weights = torch.where(has_tumour, 3 / has_tumour.sum(), 1 / (~has_tumour).sum())

    while True:
        rows = torch.multinomial(weights, BATCH_SIZE).tolist()
        x = torch.stack([images[row] for row in rows]).float()
        y = to_regions(torch.stack([labels[row] for row in rows])).float()

        flips = [axis for axis in (2, 3) if torch.rand(1) < 0.5]
        scale, shift = torch.rand(2, BATCH_SIZE, 4, 1, 1) * 0.2 - 0.1
        yield (x * (1 + scale) + shift).flip(flips), y.flip(flips)


@torch.inference_mode()
def segment_patient(net: nn.Module, patient: Patient) -> np.ndarray:
    z, h, w = get_crop(patient.image)
    image = patient.image[z, :, h, w]
    logits = torch.cat([net(x) for x in standardise(image).split(BATCH_SIZE)])
    label = np.zeros_like(patient.label)
    label[z, h, w] = to_labels(to_probabilities(logits)).numpy() * image.any(axis=1)
    return postprocess_labels(label, patient.spacing.prod())


def train_unet(cohort: Cohort, minutes: float, lr: float) -> Segment:
    torch.manual_seed(0)
    model = UNet(2, 4, 3, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
    net = AutocastWrapper(model, get_compute_dtype(torch.device("cpu")))
    optimizer = torch.optim.Adam(net.parameters(), lr, fused=True)
    # Without squared_pred, it barely learns in five minutes.
    dice_loss = DiceLoss(sigmoid=True, batch=True, squared_pred=True)

    batches = generate_batches(cohort)
    x, y = next(batches)  # this reads the patients, before the timer starts
    start = time.perf_counter()
    progress = 0.0
    while progress < 1:
        optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2
        optimizer.zero_grad()
        dice_loss(net(x).float().contiguous(), y).backward()
        optimizer.step()

        x, y = next(batches)
        progress = (time.perf_counter() - start) / 60 / minutes
    return partial(segment_patient, net.eval())
