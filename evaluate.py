"""Score the runs (§2.5), and print the Dice table.

    python evaluate.py                      # whole scans of held-out patients: the headline figure
    python evaluate.py --protocol paper     # the paper's protocol, which includes training data
    python evaluate.py --masks OUT --truth SCANS --name nnunet      # add another tool's masks

train.py calls `score_run` when a run ends. It scores under three protocols, into scores.csv.
Dice itself is in loss.py, and HD95 and the other metrics are in unet_kit/evaluation/metrics.py.
"""

from itertools import chain
from pathlib import Path

import numpy as np
import torch

import data
from loss import REGIONS, slice_dice
from unet_kit.dataset.patients import Cohort
from unet_kit.dataset.slices import SliceDataset
from unet_kit.evaluation import scores, variants
from unet_kit.evaluation.dice_report import Summary, save_dice_report
from unet_kit.evaluation.metrics import compute_metrics
from unet_kit.evaluation.scores import Score, compute_means
from unet_kit.inference.checkpoint import Checkpoint
from unet_kit.inference.pipelines import CUBE
from unet_kit.inference.predictor import Predictor, segment_patient
from unet_kit.inference.sharing import export_weights
from unet_kit.inference.signature import CheckpointLoader
from unet_kit.utils import cli, devices
from unet_kit.utils.errors import UserError
from unet_kit.utils.files import list_directory, lock_directory, resolve_child
from unet_kit.utils.parallel import map_in_threads
from unet_kit.visualization import overlays
lazy from unet_kit.evaluation import external, rescoring

PAPER_DICE = {  # §3
    "unet-structures": {"WT": 0.903, "TC": 0.938, "ET": 0.937},
    "inception-structures": {"WT": 0.925, "TC": 0.952, "ET": 0.948},
    "unet-regions": {"WT": 0.898, "TC": 0.942, "ET": 0.942},
    "inception-regions": {"WT": 0.918, "TC": 0.951, "ET": 0.948},
}


def score_run(
    directory: Path,
    run: Checkpoint,
    cohort: Cohort,
    slices: SliceDataset,
    device: torch.device,
    defer_paper: bool = False,
) -> None:
    """Write a run's weights.pt, and its scores.csv, which marks it as finished."""
    export_weights(run).save(directory / "weights.pt")
    predictor = Predictor(run, device)
    held_out = run.held_out_patients
    # After a short `tuned` run, scoring every training patient would add minutes. It can wait
    # until `--protocol paper` asks for it.
    defer_paper = defer_paper and predictor.pipeline is CUBE and bool(held_out)

    def score_volume(name: str) -> list[Score]:
        """`volumes`: a held-out patient's whole scan, healthy slices included, at full size."""
        patient = predictor.read_patient(cohort, name)
        prediction = segment_patient([predictor], patient).label
        if name == held_out[0]:
            title = f"{name}, held out, {run.source} data"
            figure = overlays.draw_comparison(patient, prediction, run.settings.target, title)
            overlays.save_png(figure, directory / "prediction.png")
        metrics = compute_metrics(prediction, patient.label, patient.spacing)
        return scores.build_volume_scores(name, metrics, len(prediction))

    def score_slices(name: str) -> list[Score]:
        """`paper`: any patient's Dice per tumour slice at 128x128. `slices`: a held-out one's."""
        (indices,) = np.nonzero(slices.owners == name)
        indices = indices[data.has_tumour(slices.labels[indices])]
        prediction = predictor.predict_labels(slices.images[indices])
        dice = slice_dice(prediction, torch.from_numpy(slices.labels[indices]))  # (n, 3)
        means = dice.mean(dim=0).tolist()

        protocols = []
        if name in held_out:
            protocols.append("slices")
        if not defer_paper:
            protocols.append("paper")
        return [
            Score(protocol, name, region, mean, slices=len(dice))
            for protocol in protocols
            for region, mean in zip(REGIONS, means, strict=True)
        ]

    slice_patients = slices.tumour_patients
    if defer_paper:
        slice_patients = [name for name in slice_patients if name in held_out]

    rows: list[Score] = []
    for score_patient, names in [(score_volume, held_out), (score_slices, slice_patients)]:
        with devices.configure_inference(device, len(names)) as worker_count:
            rows += chain.from_iterable(map_in_threads(score_patient, names, worker_count))
    version = predictor.pipeline.postprocessing_version
    scores.write_scores(directory / "scores.csv", rows, run.source, version)

    protocol = "volumes" if held_out else "paper"
    means = [f"{name} {compute_means(rows, name, 'protocol')[protocol]:.3f}" for name in REGIONS]
    description = f"{run.source} data, {scores.PROTOCOLS[protocol]}"
    print(f"{directory}: Dice {', '.join(means)} ({description})", flush=True)


def compute_repeat_sd(rows: list[Score], region: str, unit: str) -> float | None:
    """The seed variance, as an SD: of each repeat's mean Dice, on the folds that all have."""
    repeats = [
        compute_means([row for row in rows if row.repeat == repeat], region, unit)
        for repeat in {row.repeat for row in rows}
    ]
    shared = [key for key in repeats[0] if all(key in dice for dice in repeats)]
    if len(repeats) < 2 or not shared:
        return None
    repeat_means = [np.mean([dice[key] for key in shared]) for dice in repeats]
    return float(np.std(repeat_means, ddof=1))


def summarise_region(variant: str, rows: list[Score], region: str, protocol: str) -> Summary:
    """One cell of the table: the mean and SD over patients or, as in the paper, over folds."""
    unit = scores.get_sample_unit(protocol)
    metrics: dict[str, tuple[float, float | None]] = {}
    for metric in scores.METRIC_TITLES:
        values = np.array(list(compute_means(rows, region, unit, metric).values()))
        if len(values):
            sd = values.std(ddof=1) if len(values) > 1 else None
            metrics[metric] = values.mean(), sd
    sample_size = len(compute_means(rows, region, unit))
    repeat_sd = compute_repeat_sd(rows, region, unit)
    paper_dice = PAPER_DICE.get(variant, {}).get(region) if protocol == "paper" else None
    return Summary(variant, region, sample_size, metrics, repeat_sd, paper_dice)


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    add = parser.add_group("scores")
    add("--protocol", choices=scores.PROTOCOLS, default="volumes", help=scores.PROTOCOL_HELP)
    add("--runs", type=Path, default=Path("runs"), help="contains the runs, and gets the tables")

    add = parser.add_group("scoring, for finished runs that have no scores")
    add("--rescore", action="store_true", help="also score every other finished run again")
    add("--data", type=Path, help=cli.DATA_HELP)
    add("--device", help=cli.DEVICE_HELP)

    add = parser.add_group("external masks, from another tool")
    add("--masks", type=Path, metavar="DIR", help="NIfTI masks, each named after its patient")
    add("--truth", type=Path, metavar="SCANS", help="the labelled scans, as for convert.py")
    add("--name", help="the name of their table row, and of their directory in --runs")
    add("--labels", help="their label map, as in 1=oedema,2=core,3=enhancing (default: --truth's)")
    add("--truth-labels", metavar="LABELS", help="the label map of --truth, as for convert.py")
    add("--force", action="store_true", help="score masks whose voxels contradict their labels")
    return parser


def main() -> None:
    args = build_parser().parse_args()
    if any([args.masks, args.truth, args.name, args.labels, args.truth_labels]):
        if not all([args.masks, args.truth, args.name]):
            raise UserError("External masks need all of --masks, --truth and --name.")
        output_directory = resolve_child(args.runs, args.name)
        cases = external.find_reference_cases(args.truth, args.truth_labels)
        external.score_masks(args.masks, cases, args.labels, output_directory, args.force)

    runs = variants.find_runs(list_directory(args.runs))
    pending = rescoring.find_pending(args.runs, runs, args.data, args.rescore, args.protocol)
    loader = CheckpointLoader()
    errors = []
    for directory, (cohort, slices) in pending.items():
        device = devices.select_devices(args.device)[0]
        devices.configure_process(device)
        try:
            with lock_directory(directory):
                run = loader.load(directory / "checkpoint.pt")
                score_run(directory, run, cohort, slices, device)
        except UserError as error:  # a run from other code must not block the rest
            errors.append(error)
    if errors:
        raise UserError(f"{len(errors)} run(s) could not be scored. {errors[0]}")

    all_variants = variants.load_all_variants(args.runs, args.protocol, runs)
    summaries = [
        summarise_region(name, variant.scores, region, args.protocol)
        for name, variant in variants.select_scored(all_variants).items()
        for region in REGIONS
    ]
    print(save_dice_report(args.runs, summaries, all_variants, args.protocol))


if __name__ == "__main__":
    cli.run_command(main)
