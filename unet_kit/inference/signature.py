"""A run's signature: what its code computes on fixed inputs, on the CPU.

Signatures are compared within a tolerance, so comments, renames, library upgrades and other
machines change nothing. This file has the parts that prediction needs, and
training/signature.py has the rest.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import data
import unet_inception
from loss import CLASSES, LABELS, to_probabilities
from unet_kit.dataset.patients import Patient
from unet_kit.inference.checkpoint import Checkpoint, Signature, load_checkpoint
from unet_kit.inference.pipelines import PIPELINES
from unet_kit.utils.errors import UserError

SAMPLE_SIZE = 1024  # values stored per array
PROBE_WIDTH = 4
RELATIVE_TOLERANCE = 1e-3
MAX_MISMATCH_FRACTION = 0.005  # rounding to uint8 can flip a few values between machines
RANDOM_PARTS = ("initialisation", "gradient", "batch")  # which depend on the libraries' generators


class CodeMismatchError(UserError):
    """The current code does not compute what a checkpoint's code computed."""


@contextmanager
def use_fixed_seeds() -> Iterator[None]:
    """Seed the global generators that a reader's code may use, and restore them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def make_noise(*shape: int, seed: int = 0) -> Tensor:
    """Return float64 values from -1 to 1. NumPy guarantees RandomState's stream across versions."""
    return torch.from_numpy(np.random.RandomState(seed).uniform(-1, 1, shape))


def sample_values(array: Tensor | np.ndarray) -> Tensor:
    """Return up to SAMPLE_SIZE values from all over `array`, as float32."""
    values = torch.as_tensor(array).detach().flatten()
    if len(values) > SAMPLE_SIZE:
        values = values[np.random.RandomState(0).randint(len(values), size=SAMPLE_SIZE)]
    return values.to(torch.float32, copy=True)


def make_probe_patient() -> Patient:
    """Return a tiny patient with heavy-tailed intensities, a background and all the labels."""
    image = np.zeros((7, 4, 45, 41), np.float32)
    image[1:6, :, 3:40, 5:36] = 300 * torch.exp(2 * make_noise(5, 4, 37, 31) ** 3).numpy()
    image[:, :, :12, :12] = 0
    label = np.zeros((7, 45, 41), np.uint8)
    for index, value in enumerate(LABELS):
        label[2:5, 14 + 7 * index : 21 + 7 * index, 10:30] = value
    return Patient(image, label, np.ones(3))


def build_probe_network(name: str, target: str, width: int) -> tuple[nn.Module, Tensor, Tensor]:
    """Return the network with fixed weights, an input, and its logits in eval mode."""

    def try_size(width: int, side: int, dtype: torch.dtype) -> tuple[nn.Module, Tensor, Tensor]:
        model = unet_inception.build_model(name, CLASSES[target], width).to(dtype).eval()
        noise = make_noise(10_007)
        for index, parameter in enumerate(model.parameters()):
            values = noise[(torch.arange(parameter.numel()) + 101 * index) % len(noise)]
            if parameter.ndim > 1:  # He's variance keeps the signal alive through all the layers
                values *= math.sqrt(6 / parameter[0].numel())
            parameter.data.copy_(values.view_as(parameter) + (parameter.ndim <= 1) * 0.5)
        x = (12 * make_noise(2, 4, side, side) ** 5).to(dtype)
        with torch.no_grad():
            return model, x, model(x)

    # A small size is fast, and in float64 rounding cannot flip a ReLU or a max-pool.
    try:
        return try_size(PROBE_WIDTH, 32, torch.float64)
    except RuntimeError, ValueError, AssertionError:  # the network needs its real size or dtype
        return try_size(width, data.SIZE, torch.float32)


def probe_preprocessing(images: np.ndarray, labels: np.ndarray) -> list[Tensor]:
    """The arguments are the pipeline's output for `make_probe_patient`."""
    normalised = data.normalise(torch.arange(256.0), 90.0, 60.0)
    return [sample_values(array) for array in (images, labels, normalised)]


def probe_output(logits: Tensor) -> list[Tensor]:
    probabilities = to_probabilities(4 * make_noise(8, logits.shape[1], 2, 2))
    return [sample_values(logits), sample_values(probabilities)]


def is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    absolute_tolerance = 1e-5 * expected.abs().nanmean().nan_to_num().item()
    matches = actual.isclose(expected, RELATIVE_TOLERANCE, absolute_tolerance, equal_nan=True)
    return (~matches).sum().item() <= MAX_MISMATCH_FRACTION * len(matches)


def find_changed_parts(actual: Signature, expected: Signature) -> list[str]:
    """Compare the parts that both have. Checkpoints of formats 1 and 2 have none."""
    changed = [
        part
        for part in actual
        if part in expected and not all(map(is_close, actual[part], expected[part], strict=True))
    ]
    if "generators" in changed:  # an upgrade changed the random streams, and not the code
        return [part for part in changed if part not in ("generators", *RANDOM_PARTS)]
    return changed


def require_same_code(signature: Signature, checkpoint: Checkpoint, path: Path) -> None:
    """Raise a UserError unless the current code's `signature` matches the checkpoint at `path`."""
    if changed := find_changed_parts(signature, checkpoint.signature):
        source = path.parent / "source"
        hint = f"run the scripts in {source}" if source.is_dir() else "use the unedited scripts"
        raise CodeMismatchError(
            f"Cannot use {path}: the code has changed since it was trained ({', '.join(changed)}). "
            f"Train the edited code under another --name, or {hint}."
        )


class CheckpointLoader:
    """Loads checkpoints for prediction, and verifies them. Each signature is computed once."""

    def __init__(self) -> None:
        self.get_signature = cache(compute_inference_signature)

    def load(self, path: Path) -> Checkpoint:
        checkpoint = load_checkpoint(path)
        config = checkpoint.settings
        if config.model not in unet_inception.MODELS:
            hint = "Add it to MODELS in unet_inception.py."
            raise CodeMismatchError(f"{path} needs the network {config.model}. {hint}")
        if checkpoint.signature:
            key = config.model, config.target, config.width, checkpoint.view
            require_same_code(self.get_signature(*key), checkpoint, path)
        return checkpoint


def compute_inference_signature(model: str, target: str, width: int, view: str) -> Signature:
    with use_fixed_seeds():
        preprocessing = probe_preprocessing(*PIPELINES[view].preprocess(make_probe_patient()))
    with use_fixed_seeds():
        _, _, logits = build_probe_network(model, target, width)
    return {"preprocessing": preprocessing, "network output": probe_output(logits)}
