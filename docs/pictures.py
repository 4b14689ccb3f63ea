"""Redraw the pictures of the README and the tutorial.

    python docs/pictures.py                     # those from phantoms
    python docs/pictures.py BraTS2021_00019     # and the one of this patient

Only a BraTS 2021 patient's licence allows a picture here. It must not be in the training set.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import data
import phantom
import unet_kit
from loss import log_dice_loss
from unet_kit.visualization import overlays


def draw_steps() -> None:
    image, label, _ = phantom.make(0)
    flair = image[label.sum(axis=(1, 2)).argmax(), :1]
    h, w = data.bounding_box(flair[0] > 0)
    training_slices, _ = data.preprocess_patient(phantom.make(1))
    stages = {"raw": flair, "1 cropped": flair[:, h, w]}
    stages["2 resized"] = data.resize(stages["1 cropped"])
    stages["4 windowed"] = data.window(stages["2 resized"])
    mean, std = data.statistics(training_slices, np.arange(4))
    stages["5 normalised"] = data.normalise(stages["4 windowed"], mean, std)

    figure = Figure((11, 2.6), dpi=90, layout="constrained")
    figure.suptitle("One FLAIR slice of a synthetic patient")
    for axes, title in zip(figure.subplots(1, len(stages)), stages, strict=True):
        figure.colorbar(axes.imshow(stages[title][0], cmap="gray"), shrink=0.8)
        axes.set_title(title)
    figure.savefig(HERE / "steps.png")


def draw_gamma() -> None:
    sizes = np.geomspace(1, 10_000, 50).astype(int)
    tumours = [torch.ones(1, 1, 1, size) for size in sizes]
    figure = Figure((6, 3), dpi=90, layout="constrained")
    axes = figure.subplots()
    for value, colour in [(1, "#d55e00"), (100, "#0072b2")]:
        losses = [log_dice_loss(0 * tumour, tumour, value).item() for tumour in tumours]
        axes.semilogx(sizes, losses, color=colour, label=f"γ = {value}")
    axes.set(xlabel="pixels of tumour, all missed", ylabel="loss")
    axes.legend()
    figure.savefig(HERE / "gamma.png")


def draw_patient(directory: str) -> None:
    result = unet_kit.load().segment(directory)
    assert result.case.name.startswith("BraTS2021_") and not result.is_training_patient
    title = f"{result.case.name} (BraTS 2021, CC BY 4.0), held out"
    picture = overlays.draw_comparison(
        result.scan.patient, result.segmentation.label, "structures", title
    )
    overlays.save_png(picture, HERE / "prediction.png")


if __name__ == "__main__":
    draw_steps()
    draw_gamma()
    if len(sys.argv) > 1:
        draw_patient(sys.argv[1])
