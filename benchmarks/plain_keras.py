"""The Keras baseline: both networks as in the paper, on TensorFlow, which its authors used."""

import json
import sys
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks.job import Job, Step, measure_baseline


def apply_unit(x: Any, filters: int, size: int) -> Any:
    x = layers.Conv2D(filters, size, padding="same", kernel_initializer="he_normal")(x)
    x = layers.BatchNormalization()(x)
    return layers.ReLU()(x)


def apply_branch(x: Any, filters: int, sizes: list[int]) -> Any:
    for size in sizes:
        x = apply_unit(x, filters, size)
    return x


def apply_block(model: str, x: Any, filters: int) -> Any:
    if model == "unet":
        return apply_unit(x, filters, 3)
    pool = layers.MaxPooling2D(3, strides=1, padding="same")
    branches = [
        apply_branch(x, filters, [1]),
        apply_branch(x, filters, [1, 3]),
        apply_branch(x, filters, [1, 3, 3]),
        apply_branch(pool(x), filters, [1]),
    ]
    return layers.Concatenate()(branches)


def build_model(model: str, width: int) -> Any:
    """Slices (N, 128, 128, 4) -> probabilities (N, 128, 128, 4). Keras has the channels last."""
    image = keras.Input((128, 128, 4))
    x = image

    skips = []
    for factor in (1, 2, 4, 8):
        x = apply_block(model, x, factor * width)
        skips.append(x)
        x = layers.MaxPooling2D(2)(x)

    x = apply_block(model, x, 16 * width)

    for factor in (8, 4, 2, 1):
        x = apply_block(model, x, factor * width)
        x = layers.UpSampling2D(2)(x)
        x = layers.Concatenate()([x, skips.pop()])

    logits = layers.Conv2D(4, 1)(x)
    probabilities = layers.Softmax(dtype="float32")(logits)
    return keras.Model(image, probabilities)


def log_dice_loss(g: Any, p: Any) -> Any:
    """Equation 3, for the ground truth g and the probabilities p."""
    p = p[..., 1:]  # without the background
    overlap = ops.sum(p * g, (0, 1, 2))
    total = ops.sum(p + g, (0, 1, 2))
    dice = (2 * overlap + 100) / (total + 100)
    return -ops.log(ops.mean(dice))


def build_steps(job: Job) -> tuple[Step, Step]:
    """A training step and an inference step on one fixed batch. TensorFlow picks the device."""
    if job.dtype != "float32":
        keras.mixed_precision.set_global_policy(f"mixed_{job.dtype}")
    net = build_model(job.model, job.width)
    net.compile(keras.optimizers.Adam(1e-4), log_dice_loss)

    rng = np.random.default_rng(0)
    images = rng.standard_normal((job.batch_size, 128, 128, 4), np.float32)
    masks = (rng.random((job.batch_size, 128, 128, 3)) < 0.1).astype(np.float32)

    train_step = partial(net.train_on_batch, images, masks)
    inference_step = partial(net.predict_on_batch, images)
    return train_step, inference_step


if __name__ == "__main__":
    print(json.dumps(measure_baseline(Job(*json.loads(sys.argv[1])), build_steps)))
