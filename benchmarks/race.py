"""The time-to-accuracy benchmark: the `tuned` recipe against MONAI's 2D U-Net. Needs monai.

    python benchmarks/race.py --data slices --test test-slices --plot docs/time_to_accuracy.png
    python benchmarks/race.py --data slices --ours 5 --monai 5      # on fold 0 of 3

Each point is a separate run, whose schedule fits its time budget. Each run gets one core and the
same dtype, and two run at a time.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
lazy from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).parents[1]))

import data
import train
from benchmarks import plain_monai
from loss import REGIONS
from unet_kit.dataset.patients import Cohort
from unet_kit.evaluation.metrics import compute_metrics
from unet_kit.inference.config import TrainConfig
from unet_kit.inference.predictor import Predictor, segment_patient
from unet_kit.training.planning import create_checkpoint
from unet_kit.training.run import Run
from unet_kit.utils import cli, devices, logger
from unet_kit.utils.tables import format_markdown

CPU = torch.device("cpu")
KIT = "unet-inception"
COLOURS = {KIT: "#0072b2", "MONAI": "#d55e00"}


class Entry(NamedTuple):
    implementation: str
    minutes: float
    lr: float


def train_kit(cohort: Cohort, entry: Entry) -> plain_monai.Segment:
    """Train as the README's laptop command does, with no held-out fold."""
    recipe = train.TUNED
    slices = data.load(cohort, recipe.pipeline.preprocess)
    config = TrainConfig(
        model="unet",
        target="regions",
        fold=None,
        folds=0,
        split="patients",
        seed=0,
        recipe="tuned",
        width=8,
        epochs=recipe.epochs,
        batch_size=recipe.batch_size,
        lr=entry.lr,
        minutes=entry.minutes,
    )
    with tempfile.TemporaryDirectory() as directory:
        run = Run(Path(directory), create_checkpoint(config, slices, recipe.pipeline.name), slices)
        train.train(run, recipe, slices, [CPU])
    predictor = Predictor(run.checkpoint, CPU)
    return lambda patient: segment_patient([predictor], patient).label


def run_entry(entry: Entry, training_set: Cohort, test_set: Cohort) -> np.ndarray:
    """Return the mean test Dice of each region."""
    devices.configure_process(CPU)
    if entry.implementation == KIT:
        segment = train_kit(training_set, entry)
    else:
        segment = plain_monai.train_unet(training_set, entry.minutes, entry.lr)
    dice = []
    for read in test_set.values():
        patient = read()
        metrics = compute_metrics(segment(patient), patient.label, patient.spacing)
        dice.append([metrics[region]["dice"] for region in REGIONS])
    mean_dice = np.mean(dice, axis=0)
    logger.warning(f"{entry}: {mean_dice.round(3)}")
    return mean_dice


def get_best_curve(results: dict[Entry, np.ndarray], implementation: str) -> dict[float, float]:
    """Return the mean Dice for each time budget, with the best learning rate for that budget."""
    curve: dict[float, float] = {}
    for entry, dice in sorted(results.items()):
        if entry.implementation == implementation:
            curve[entry.minutes] = max(curve.get(entry.minutes, 0), dice.mean())
    return curve


def plot_results(results: dict[Entry, np.ndarray], path: Path) -> None:
    figure = Figure((6, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, colour in COLOURS.items():
        curve = get_best_curve(results, name)
        label = name if name == KIT else f"{name}, best learning rate"
        axes.semilogx(list(curve), list(curve.values()), "o-", color=colour, label=label)
    for entry, dice in results.items():
        axes.plot(entry.minutes, dice.mean(), ".", color=COLOURS[entry.implementation], alpha=0.4)
    budgets = sorted({entry.minutes for entry in results})
    axes.set_xticks(budgets, [f"{minutes:g}" for minutes in budgets])
    axes.set(xlabel="minutes of training on one core", ylabel="test Dice, mean of WT, TC and ET")
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("benchmark")
    add("--data", type=Path, default=Path("slices"), help="the slices to train on")
    add("--test", type=Path, help="the slices to score (default: fold 0 of 3 from --data)")
    add("--ours", type=float, nargs="*", default=[1, 2, 5, 20], help="our budgets, in minutes")
    add("--monai", type=float, nargs="*", default=[1, 2, 5, 20], help="MONAI's budgets")
    add("--monai-lr", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2], help="its learning rates")
    add("--plot", type=Path, help="the image file for the curves")
    args = parser.parse_args()

    training_set = data.find_patients(args.data)
    if args.test:
        test_set = data.find_patients(args.test)
    else:
        _, held_out = data.split(data.load(training_set), 0, 3, 0, "patients")
        test_set = {name: training_set.pop(name) for name in held_out}

    entries = [Entry(KIT, minutes, train.TUNED.lr) for minutes in args.ours]
    entries += [Entry("MONAI", minutes, lr) for minutes in args.monai for lr in args.monai_lr]
    entries.sort(key=lambda entry: -entry.minutes)
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        jobs = [(entry, training_set, test_set) for entry in entries]
        results = dict(zip(entries, pool.starmap(run_entry, jobs, chunksize=1), strict=True))

    rows = []
    for entry, dice in sorted(results.items()):
        cells = {region: f"{value:.3f}" for region, value in zip(REGIONS, dice, strict=True)}
        rows.append({**entry._asdict(), **cells, "mean": f"{dice.mean():.3f}"})
    print(format_markdown(rows))
    if args.plot:
        plot_results(results, args.plot)


if __name__ == "__main__":
    cli.run_command(main)
