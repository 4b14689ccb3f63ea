"""Choose the thresholds of the low-confidence note, and plot confidence against Dice.

    python weights/calibrate_confidence.py runs-study/inception-regions --data slices --test test

The thresholds come from the cross-validation alone. The included weights on --test evaluate them.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import data
from loss import REGIONS
from unet_kit.dataset.patients import Patient
from unet_kit.evaluation.metrics import compute_metrics
from unet_kit.inference.checkpoint import INCLUDED_PATH
from unet_kit.inference.confidence import estimate_confidence
from unet_kit.inference.predictor import Predictor, segment_patient
from unet_kit.inference.signature import CheckpointLoader
from unet_kit.utils import cli, devices
from unet_kit.utils.tables import format_markdown

CPU = torch.device("cpu")
POOR_DICE = 0.75  # the note should flag results below this
CANDIDATES = [0.8, 0.85, 0.75, 0.9, 0.7, 0.65, 0.6]  # a tie goes to the earlier one


def score_patient(predictor: Predictor, patient: Patient) -> list[tuple[float, float]]:
    """Return the confidence and the Dice of each region."""
    segmentation = segment_patient([predictor], patient)
    confidence = estimate_confidence(segmentation)
    metrics = compute_metrics(segmentation.label, patient.label, patient.spacing)
    return [(confidence[region], metrics[region]["dice"]) for region in REGIONS]


def choose_threshold(confidence: np.ndarray, dice: np.ndarray) -> float:
    """Return the candidate with the fewest missed poor results plus flagged good ones."""
    return min(CANDIDATES, key=lambda value: np.sum((confidence < value) != (dice < POOR_DICE)))


def summarise_detection(confidence: np.ndarray, dice: np.ndarray, threshold: float) -> dict:
    is_flagged = confidence < threshold
    is_poor = dice < POOR_DICE
    return {
        "threshold": threshold,
        "Spearman": f"{spearmanr(confidence, dice).statistic:.2f}",
        "poor, flagged": f"{is_flagged[is_poor].sum()} of {is_poor.sum()}",
        "others, flagged": f"{is_flagged[~is_poor].sum()} of {(~is_poor).sum()}",
    }


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("inputs")
    add("variant", type=Path, help="a directory of finished folds of the tuned recipe")
    add("--data", type=Path, required=True, help="the slices of those folds")
    add("--test", type=Path, required=True, help="slices that the included weights have not seen")
    args = parser.parse_args()
    devices.configure_process(CPU)
    loader = CheckpointLoader()

    cohort = data.find_patients(args.data)
    validation = []
    for path in sorted(args.variant.glob("fold*/checkpoint.pt")):
        predictor = Predictor(loader.load(path), CPU)
        for name in predictor.checkpoint.held_out_patients:
            validation.append(score_patient(predictor, predictor.read_patient(cohort, name)))
    included = Predictor(loader.load(INCLUDED_PATH), CPU)
    test = [score_patient(included, read()) for read in data.find_patients(args.test).values()]
    results = {"cross-validation": np.array(validation), "test": np.array(test)}  # (n, 3, 2)

    figure = Figure((9, 3.3), dpi=100, layout="constrained")
    rows = []
    for index, axes in enumerate(figure.subplots(1, len(REGIONS), sharex=True, sharey=True)):
        threshold = choose_threshold(*results["cross-validation"][:, index].T)
        for (name, scores), marker in zip(results.items(), "xo", strict=True):
            confidence, dice = scores[:, index].T
            summary = summarise_detection(confidence, dice, threshold)
            rows.append({"region": REGIONS[index], "patients": name, **summary})
            axes.plot(confidence, dice, marker, markersize=5, label=name)
        axes.axline((0, 0), slope=1, color="lightgrey", zorder=0)
        axes.axvline(threshold, color="grey", linestyle="--", label="threshold")
        axes.set(title=REGIONS[index], xlabel="confidence")
    figure.axes[0].set_ylabel("Dice")
    figure.axes[0].legend()
    figure.savefig(HERE / "confidence.png")
    print(format_markdown(rows))


if __name__ == "__main__":
    cli.run_command(main)
