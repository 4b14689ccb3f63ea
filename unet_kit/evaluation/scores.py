"""The rows of scores.csv: writing, validated reading and averaging."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from loss import REGIONS
from unet_kit.utils.errors import wrap_file_errors
from unet_kit.utils.files import path_exists, read_csv, restore_names, write_csv
lazy from unet_kit.evaluation.metrics import Metrics
lazy from unet_kit.inference.checkpoint import Checkpoint

PROTOCOLS = {
    "volumes": "whole scans of held-out patients",
    "slices": "held-out tumour slices at 128x128",
    "paper": "all tumour slices, includes training data",
}
PROTOCOL_HELP = "; ".join(f"{name}: {text}" for name, text in PROTOCOLS.items())
METRIC_TITLES = {
    "dice": "Dice",
    "lesion_dice": "Lesion-wise Dice",
    "hd95": "HD95 in mm",
    "sensitivity": "Sensitivity",
    "precision": "Precision",
}
RUN_FIELDS = ("fold", "repeat", "subject_id")  # of Score: taken from the run, and not stored


class Score(NamedTuple):
    protocol: str
    patient: str
    region: str
    dice: float
    hd95: float | None = None  # the per-slice protocols have only Dice
    sensitivity: float | None = None
    precision: float | None = None
    slices: int = 1  # the slice count behind this row
    source: str = ""
    lesion_dice: float | None = None
    cleanup: str = ""  # the post-processing version
    fold: int | None = None
    repeat: int = 1
    subject_id: str = ""


def build_volume_scores(name: str, metrics: dict[str, Metrics], slice_count: int) -> list[Score]:
    return [Score("volumes", name, key, slices=slice_count, **metrics[key]) for key in metrics]


def write_scores(path: Path, scores: list[Score], source: str, cleanup: str) -> None:
    columns = [column for column in Score._fields if column not in RUN_FIELDS]
    scores = [score._replace(source=source, cleanup=cleanup) for score in scores]
    write_csv(path, [{column: getattr(score, column) for column in columns} for score in scores])


def parse_score(row: dict[str, str], default_cleanup: str) -> Score:
    values: dict[str, Any] = {key: row[key] for key in ("protocol", "patient", "region", "source")}
    for metric in METRIC_TITLES:
        text = row[metric] if metric == "dice" else row.get(metric, "")
        if "," in text:
            raise ValueError(f"{text} has a decimal comma, as a spreadsheet may save it")
        if text or metric == "dice":
            values[metric] = float(text)
            if not math.isfinite(values[metric]):
                raise ValueError(f"a {metric} is {text}")
    cleanup = row.get("cleanup", default_cleanup)
    return Score(slices=int(float(row["slices"])), cleanup=cleanup, **values)


def is_paper_deferred(scores: list[Score]) -> bool:
    """Return whether train.py has scored a run, but left its `paper` protocol to evaluate.py."""
    return bool(scores) and all(score.protocol != "paper" for score in scores)


def read_scores(
    path: Path, expected_patients: dict[str, list[str]], hint: str, default_cleanup: str = ""
) -> list[Score]:
    """Read a scores.csv, which must cover `expected_patients` under each protocol."""
    is_external = "paper" not in expected_patients
    regions = ["WT"] if is_external else REGIONS  # external masks may lack TC and ET
    with wrap_file_errors(path, hint):
        scores = [parse_score(row, default_cleanup) for row in read_csv(path)]
        names = {name for names in expected_patients.values() for name in names}
        restored = restore_names([score.patient for score in scores], names)
        scores = [row._replace(patient=name) for row, name in zip(scores, restored, strict=True)]
        keys = {(score.protocol, score.patient, score.region) for score in scores}
        for protocol in expected_patients:
            if protocol == "paper" and is_paper_deferred(scores):
                continue
            for name in expected_patients[protocol]:
                if any((protocol, name, region) not in keys for region in regions):
                    raise ValueError(f"it is truncated, and lacks the {protocol} scores of {name}")
        origins = {(score.source, score.cleanup) for score in scores}
        if len(keys) != len(scores) or len(origins) != 1:
            raise ValueError("it is truncated, or has duplicate rows")
    return scores


def read_run_scores(run_directory: Path, checkpoint: Checkpoint) -> list[Score]:
    """Return a run's scores, or [] if it has not been scored."""
    path = run_directory / "scores.csv"
    if not path_exists(path):
        return []
    held_out = checkpoint.held_out_patients
    expected_patients = {
        "volumes": held_out,
        "slices": [name for name in held_out if name in checkpoint.tumour_patients],
        "paper": checkpoint.tumour_patients,
    }
    hint = "Delete it, and evaluate.py will score the run again."
    default_cleanup = "v1" if checkpoint.view == "cube" else "none"  # format 1 has no such column
    scores = read_scores(path, expected_patients, hint, default_cleanup)
    config = checkpoint.settings
    return [score._replace(fold=config.fold, repeat=config.repeat) for score in scores]


def compute_means(scores: list[Score], region: str, by: str, metric: str = "dice") -> dict:
    """Average `metric` for each value of the Score field `by`. Return {} if a score lacks it.

    Each patient's repeats are averaged first, so that repeats do not increase the sample size.
    """
    repeats = defaultdict(list)
    for score in scores:
        if score.region == region:
            repeats[getattr(score, by), score.fold, score.patient].append(score)

    totals: dict[Any, float] = defaultdict(float)
    weights: dict[Any, float] = defaultdict(float)
    for (key, _, _), patient_scores in repeats.items():
        values = [getattr(score, metric) for score in patient_scores]
        if None in values:
            return {}
        weight = 1 if patient_scores[0].protocol == "volumes" else patient_scores[0].slices
        totals[key] += weight * sum(values) / len(values)
        weights[key] += weight
    return {key: totals[key] / weights[key] for key in totals}


def get_sample_unit(protocol: str) -> str:
    """Whole scans are summarised over patients, and slices over fold means, as in the paper."""
    return "patient" if protocol == "volumes" else "fold"
