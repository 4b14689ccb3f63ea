"""The figures of a study. They need matplotlib, from the `plots` extra."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
lazy from matplotlib.figure import Figure

from loss import REGIONS
from unet_kit.evaluation.notes import format_subtitle, get_source
from unet_kit.evaluation.scores import compute_means, get_sample_unit
from unet_kit.evaluation.variants import Variant
from unet_kit.utils.files import atomic_write

# Okabe and Ito's palette.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999"]


def create_figure(width: float, height: float, title: str) -> Figure:
    figure = Figure((width, height), dpi=130, layout="constrained")
    figure.suptitle(title, fontsize=10)
    return figure


def save_figure(figure: Any, stem: Path) -> list[Path]:
    """Save a matplotlib figure or a Pillow image as PNG and PDF, and return the paths."""
    save = figure.save if isinstance(figure, Image.Image) else figure.savefig
    paths = [Path(f"{stem}.png"), Path(f"{stem}.pdf")]
    for path in paths:
        with atomic_write(path) as file:
            save(file, format=path.suffix[1:])
    return paths


def plot_boxes(variants: dict[str, Variant], protocol: str) -> Figure:
    """Plot Figure 2, with the variants side by side in each region."""
    unit = get_sample_unit(protocol)
    figure = create_figure(8, 4.2, f"Dice of each {unit} {format_subtitle(variants, protocol)}")
    axes = figure.subplots()
    box_spacing = 0.8 / len(variants)  # the regions are 1 apart

    boxes = []
    for index, variant in enumerate(variants.values()):
        artists = axes.boxplot(
            [list(compute_means(variant.scores, region, unit).values()) for region in REGIONS],
            positions=np.arange(len(REGIONS)) + (index + 0.5) * box_spacing - 0.4,
            widths=0.8 * box_spacing,
            showmeans=True,
            patch_artist=True,
            boxprops={"facecolor": COLOURS[index % len(COLOURS)]},
            medianprops={"color": "black"},
            meanprops={"markerfacecolor": "white", "markeredgecolor": "black"},
            flierprops={"markersize": 3},
        )
        boxes.append(artists["boxes"][0])

    axes.set_xticks(range(len(REGIONS)), REGIONS)
    axes.set_ylabel("Dice (line: median, triangle: mean)")
    legend = figure.legend(boxes, variants, loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def plot_curves(variants: dict[str, Variant]) -> Figure:
    title = f"Training on {get_source(variants)} data, one line per run"
    figure = create_figure(max(7, 3.2 * len(variants)), 5.5, title)
    top, bottom = figure.subplots(2, len(variants), sharex="col", sharey="row", squeeze=False)

    for name, loss_axes, dice_axes in zip(variants, top, bottom, strict=True):
        for run in variants[name].runs.values():
            epochs = np.array([record.epoch for record in run.log])
            losses = [record.loss for record in run.log]
            loss_axes.plot(epochs, losses, ".-", color="black", alpha=0.5, markersize=3)
            held_out_losses = np.array([record.held_out_loss for record in run.log], float)
            loss_axes.plot(epochs, held_out_losses, ".--", color=COLOURS[3], alpha=0.7, ms=3)

            rows = [(row.held_out_wt, row.held_out_tc, row.held_out_et) for row in run.log]
            dice = np.array(rows, float)
            is_validated = ~np.isnan(dice[:, 0])
            dice_axes.set_prop_cycle(color=COLOURS[:3])
            lines = dice_axes.plot(epochs[is_validated], dice[is_validated], ".-", alpha=0.6, ms=3)
        loss_axes.set_title(name, fontsize=10, parse_math=False)
        dice_axes.set_xlabel("epoch")

    bottom[-1].legend(lines, REGIONS)
    top[-1].legend(["training", "held out"])
    top[0].set_ylabel("loss")
    bottom[0].set_ylabel("Dice on a sample of held-out slices")
    return figure
