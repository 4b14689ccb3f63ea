"""A recipe: the hyperparameters and functions that the training loop receives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from unet_kit.dataset.slices import SliceDataset
from unet_kit.inference.config import TrainConfig
from unet_kit.inference.pipelines import Pipeline


@dataclass(frozen=True)
class Recipe:
    # The flags of train.py override these four.
    width: int
    epochs: int
    batch_size: int
    lr: float

    weight_decay: float
    bias_background: bool  # see unet_inception.build_model
    validation_fraction: float  # validation slices per training slice
    pipeline: Pipeline  # the preprocessing, and its inverse for prediction

    # (slices, training rows, config) -> the samples that each epoch shuffles
    select_samples: Callable[[SliceDataset, np.ndarray, TrainConfig], np.ndarray]
    # (all images, all labels, a batch of samples, config, progress from 0 to 1) -> (x, y)
    get_batch: Callable[[Tensor, Tensor, Tensor, TrainConfig, float], tuple[Tensor, Tensor]]
    # (logits, labels) -> the loss
    compute_loss: Callable[[Tensor, Tensor], Tensor]
    # (config, progress) -> the learning rate
    get_lr: Callable[[TrainConfig, float], float]
