"""The `tuned` recipe, for small datasets and short runs, and `long`. Neither is in the paper.

Each scan is resized to a cube (inference/pipelines.py). Patches are sampled from all three planes,
mostly around tumour, and heavily augmented (augmentation.py).
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import SIZE
from loss import CLASSES, ENHANCING, NECROTIC, paper_loss, to_regions
from unet_kit.dataset.slices import SliceDataset
from unet_kit.inference import pipelines
from unet_kit.inference.config import TrainConfig
from unet_kit.training import augmentation
from unet_kit.training.recipe import Recipe


def sample_patch_centres(slices: SliceDataset, rows: np.ndarray, config: TrainConfig) -> np.ndarray:
    """Return (n, 3) points as (row, y, x): 4,096 per patient, five in eight of them in tumour."""
    rng = np.random.default_rng(abs(config.run_seed))
    centres = []
    for patient_index in np.unique(rows // SIZE):
        patient_rows = rows[rows // SIZE == patient_index]
        label = slices.labels[patient_rows]
        brain = slices.images[patient_rows].any(axis=1)
        masks = brain, label > 0, label == NECROTIC, label == ENHANCING
        for mask, count in zip(masks, (1536, 1536, 512, 512), strict=True):
            voxels = np.flatnonzero(mask if mask.any() else brain)
            if len(voxels):
                z, y, x = np.unravel_index(rng.choice(voxels, count), mask.shape)
                centres.append(np.stack([patient_rows[z], y, x], axis=1))
    return np.concatenate(centres)


def extract_slices(
    images: Tensor, labels: Tensor, points: Tensor, plane_count: int
) -> tuple[Tensor, Tensor]:
    """Extract a slice through each point, alternating planes: (N, 5, 128, 128), labels last.

    Also return each point's (x, y) in its slice, (N, 2), from -1 to 1.
    """
    cubes = [  # (patients, channels, Z, H, W)
        images.view(-1, SIZE, 4, SIZE, SIZE).transpose(1, 2),
        labels.view(-1, 1, SIZE, SIZE, SIZE),
    ]
    slices = []
    centres = []
    for plane in range(plane_count):
        row, y, x = points[plane::plane_count].unbind(dim=1)
        coordinates = [row % SIZE, y, x]
        slice_index = coordinates.pop(plane)
        channels = [cube.movedim(2 + plane, 1)[row // SIZE, slice_index] for cube in cubes]
        slices.append(torch.cat(channels, dim=1))
        centres.append(torch.stack(coordinates[::-1], dim=1))
    return torch.cat(slices).float(), (torch.cat(centres) + 0.5) * 2 / SIZE - 1


def get_augmented_batch(
    images: Tensor,
    labels: Tensor,
    points: Tensor,
    config: TrainConfig,
    progress: float,
    patch_schedule: tuple[tuple[int, float], ...] = ((64, 0.85),),  # (size, until this progress)
    bias_strength: float = 0.5,  # the bias field's largest value, in standard deviations
) -> tuple[Tensor, Tensor]:
    # Patches allow several times the steps. Whole slices at the end adapt BatchNorm to inference.
    size = next((size for size, end in patch_schedule if progress < end), SIZE)
    slices, centres = extract_slices(images, labels, points, pipelines.get_plane_count(config))
    x, y = augmentation.apply_spatial_transform(slices, centres, size)
    x, y = augmentation.apply_copy_paste(x, y)
    return augmentation.apply_intensity_transform(x, bias_strength), y


def dice_cross_entropy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Dice scores the batch as a whole. Cross-entropy adds an independent gradient per pixel."""
    logits = logits.float().contiguous()
    if logits.shape[1] == CLASSES["regions"]:
        cross_entropy = F.binary_cross_entropy_with_logits(logits, to_regions(labels).float())
    else:
        cross_entropy = F.cross_entropy(logits, labels.long().clamp(max=3))  # label 4 is channel 3
    return paper_loss(logits, labels) + cross_entropy


def warmup_cosine_decay(config: TrainConfig, progress: float) -> float:
    warmup = min(1, 0.05 + progress / 0.03)
    return config.lr * warmup * (1 + math.cos(math.pi * progress)) / 2


TUNED = Recipe(
    width=16,
    epochs=100,
    batch_size=16,
    lr=1e-2,
    weight_decay=0.05,
    bias_background=False,  # cross-entropy does reward the background
    validation_fraction=0.025,  # a validation slice has four times the pixels of a patch
    pipeline=pipelines.CUBE,
    select_samples=sample_patch_centres,
    get_batch=get_augmented_batch,
    compute_loss=dice_cross_entropy_loss,
    get_lr=warmup_cosine_decay,
)

# The recipe of the included weights, for hundreds of patients and hours of training. The patches
# start small, so that a CPU sees more of them, and 30% of the schedule is on whole slices.
LONG = replace(
    TUNED,
    batch_size=64,
    get_batch=partial(get_augmented_batch, patch_schedule=((32, 0.5), (48, 0.7)), bias_strength=1),
)
