"""For gpu.py: check that a code path learns, and matches the plain float32 network on the CPU."""

import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import data
import phantom
import train
from loss import paper_loss, to_labels
from unet_kit.dataset.slices import SliceDataset
from unet_kit.fast import optimize
from unet_kit.inference.checkpoint import Checkpoint
from unet_kit.inference.config import TrainConfig
from unet_kit.inference.predictor import Predictor
from unet_kit.training.planning import create_checkpoint
from unet_kit.training.run import Run
from unet_kit.utils.devices import configure_process, select_devices
from unet_kit.utils.parallel import CORE_COUNT

CODE_PATHS = ["bfloat16", "float16", "compiled", "DataParallel"]

type Devices = list[torch.device]


def train_briefly(name: str, model: str, slices: SliceDataset, devices: Devices) -> Checkpoint:
    """Run train.py's loop with the recipe `name`."""
    recipe = train.RECIPES[name]
    width, epochs = (2, 2) if devices[0].type == "cpu" else (8, 6)
    config = TrainConfig(model, "regions", None, 0, "patients", 0, name, width, epochs, 8, 1e-2)
    with tempfile.TemporaryDirectory() as directory:
        run = Run(Path(directory), create_checkpoint(config, slices, recipe.pipeline.name), slices)
        train.train(run, recipe, slices, devices)
    return run.checkpoint


def measure_agreement(checkpoint: Checkpoint, x: Tensor, device: torch.device) -> float:
    """Return the fraction of pixels that get the same label on `device` and on the CPU."""
    actual = Predictor(checkpoint, device).predict_labels(x.numpy())
    with torch.no_grad():
        logits = checkpoint.build_model().eval()(data.normalise(x, checkpoint.mean, checkpoint.std))
    return (actual == to_labels(logits.sigmoid())).float().mean().item()


def compute_gradient(net: Any, checkpoint: Checkpoint, x: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of the loss for all parameters, as one vector."""
    logits = net(data.normalise(x, checkpoint.mean, checkpoint.std))
    loss = 1024 * paper_loss(logits, y)  # loss scaling, for float16
    gradients = torch.autograd.grad(loss, list(net.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients]).cpu()


def compare_gradients(checkpoint: Checkpoint, x: Tensor, y: Tensor, devices: Devices) -> float:
    """Return the cosine similarity of the gradients on `devices` and on the CPU."""
    # Under DataParallel, BatchNorm sees one replica's share. So give every replica the same slices.
    x = x.repeat(len(devices), 1, 1, 1)
    y = y.repeat(len(devices), 1, 1)

    net: Any = optimize.optimize_for_training(checkpoint.build_model().to(devices[0]), devices)
    if len(devices) > 1:
        net = torch.nn.DataParallel(net, devices)
    net = train.compile_for_gpu(net, devices, 0)

    actual = compute_gradient(net, checkpoint, x.to(devices[0]), y.to(devices[0]))
    expected = compute_gradient(checkpoint.build_model(), checkpoint, x, y)
    return torch.cosine_similarity(actual, expected, dim=0).item()


def run_trial(name: str, model: str, devices: Devices) -> dict[str, Any]:
    """Return the table row of the recipe `name`."""
    cohort = phantom.cohort(1 if name == "tuned" else 4)
    slices = data.load(cohort, train.RECIPES[name].pipeline.preprocess)
    checkpoint = train_briefly(name, model, slices, devices)

    (tumour_rows,) = data.has_tumour(slices.labels).nonzero()
    x = torch.from_numpy(slices.images[tumour_rows[:16:2]])
    y = torch.from_numpy(slices.labels[tumour_rows[:16:2]])
    agreement = measure_agreement(checkpoint, x, devices[0])
    similarity = compare_gradients(checkpoint, x, y, devices)

    first_loss, last_loss = checkpoint.log[0].loss, checkpoint.log[-1].loss
    passed = last_loss < first_loss and similarity > 0.9 and agreement > 0.98
    return {
        "recipe": name,
        "loss": f"{first_loss:.2f} to {last_loss:.2f}",
        "gradient cosine similarity to the CPU": f"{similarity:.3f}",
        "pixels with the CPU's label": f"{agreement:.2%}",
        "verdict": "passed" if passed else "FAILED",
    }


def force_compilation(net: Any, devices: Devices, slice_count: int) -> Any:
    """Replaces compile_for_gpu. On the CPU it only traces, which needs no C++ compiler."""
    if devices[0].type == "cpu":
        return torch.compile(net, dynamic=False, backend="eager")
    return optimize.compile_for_gpu(net, devices, optimize.MIN_SLICES_TO_COMPILE)


def run_trials(code_path: str, device: str) -> list[dict[str, Any]]:
    """Run both recipes on one code path. This patches modules, so it needs its own process."""
    available = select_devices(device)
    configure_process(available[0])
    torch.set_num_threads(max(1, CORE_COUNT // len(CODE_PATHS)))  # the paths run concurrently

    devices = available[:1]
    model = "inception"
    if code_path == "DataParallel":  # with one GPU, two replicas share it
        devices = available if len(available) > 1 else available * 2
    if code_path in ("bfloat16", "float16"):
        for module in (optimize, train):
            patch.object(
                module, "get_compute_dtype", return_value=getattr(torch, code_path)
            ).start()
    if code_path == "compiled":
        patch.object(train, "compile_for_gpu", force_compilation).start()
        model = "unet"  # which compiles five times as fast
    return [run_trial(name, model, devices) for name in ("paper", "tuned")]
