"""Our side of speed.py: time the loop of train.py and the inference of evaluate.py."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import train
from benchmarks.job import Job, get_peak_memory, measure_seconds
from unet_kit.dataset.slices import SliceDataset
from unet_kit.dataset.subjects import Identity
from unet_kit.fast import optimize
from unet_kit.inference.config import TrainConfig
from unet_kit.inference.predictor import Predictor
from unet_kit.training.planning import create_checkpoint
from unet_kit.training.run import Run
from unet_kit.utils import devices


def measure_kit(job: Job) -> dict[str, float]:
    """Time three epochs of train.py's loop after one for warm-up, then evaluate.py's inference."""
    count = job.step_count * job.batch_size
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (count, 4, 128, 128), np.uint8)
    labels = rng.integers(0, 3, (count, 128, 128), np.uint8)
    slices = SliceDataset(images, labels, np.full(count, "x"), {"x": Identity("x", 0)}, ["x"])
    config = TrainConfig(
        job.model, "structures", None, 0, "patients", 0, "paper", job.width, 5, job.batch_size, 1e-4
    )

    device = devices.select_devices(job.device)[0]
    devices.configure_process(device)
    optimize.MIN_SLICES_TO_COMPILE = 0  # as in a run of 100 epochs
    epoch_ends = []

    class TimedRun(Run):
        def save_checkpoint(self, *args: Any, **options: Any) -> None:
            super().save_checkpoint(*args, **options)
            epoch_ends.append(time.perf_counter())

    initial_memory = get_peak_memory(job.device)
    with tempfile.TemporaryDirectory() as directory:
        run = TimedRun(Path(directory), create_checkpoint(config, slices, "slices"), slices)
        train.train(run, train.PAPER, slices, [device])
    # The fifth epoch is not timed, since it alone waits for its checkpoint to be written.
    results = {"training": 3 * count / (epoch_ends[3] - epoch_ends[0])}
    results["memory"] = get_peak_memory(job.device) - initial_memory

    if job.inference:
        predictor = Predictor(run.checkpoint, device)
        x = torch.from_numpy(images[:64]).to(device)
        seconds = measure_seconds(lambda: predictor.predict_slices(x)[0, 0, 0, 0].item())
        results["inference"] = len(x) / seconds
    return results


if __name__ == "__main__":
    print(json.dumps(measure_kit(Job(*json.loads(sys.argv[1])))))
