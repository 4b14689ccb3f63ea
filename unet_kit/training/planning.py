"""Plan a grid's runs: create or resume each, verify them together, and divide them among ranks."""

from pathlib import Path

import data
from unet_kit.dataset.slices import SliceDataset
from unet_kit.dataset.subjects import get_data_source, group_by_subject, has_same_subject
from unet_kit.evaluation.scores import read_run_scores
from unet_kit.evaluation.variants import REFERENCE_FILE, Runs, find_runs, require_comparable
from unet_kit.inference.checkpoint import Checkpoint, load_checkpoint
from unet_kit.inference.config import TrainConfig
from unet_kit.inference.signature import require_same_code
from unet_kit.training.grid import Grid
from unet_kit.training.signature import BuildOptimizer, compute_signature
from unet_kit.utils import logger
from unet_kit.utils.errors import UserError, format_truncated_list
from unet_kit.utils.files import list_directory, path_exists


def create_checkpoint(
    config: TrainConfig, slices: SliceDataset, view: str, initial: Checkpoint | None = None
) -> Checkpoint:
    """Return the checkpoint of a run that has not started."""
    rows, fold_patients = data.split(slices, config.fold, config.folds, config.seed, config.split)
    ancestors = initial.get_training_identities() if initial else []

    # A subject that the initial weights were trained on is never held out.
    subject_ids = group_by_subject(slices.identities.values()) if initial else {}
    seen = [name for name in fold_patients if has_same_subject(slices.identities[name], ancestors)]
    seen_subjects = {subject_ids[name] for name in seen}
    held_out = [name for name in fold_patients if subject_ids.get(name) not in seen_subjects]

    train_patients = set(slices.owners[rows].tolist()) | (set(fold_patients) - set(held_out))
    if train_patients.isdisjoint(slices.tumour_patients):
        hint = "Add patients, or check their masks."
        raise UserError(f"Fold {config.fold} leaves no tumour slice to train on. {hint}")
    checkpoint = Checkpoint(
        settings=config,
        view=view,
        source=get_data_source(slices.identities),
        checksums={},
        fingerprints={},
        tumour_patients=slices.tumour_patients,
        fold_patients=fold_patients,
        held_out_patients=held_out,
        train_patients=sorted(train_patients),
        ancestors=ancestors,
    )
    checkpoint.set_identities(slices.identities)
    if initial:
        checkpoint.weights = initial.weights
    if initial and initial.view == view:  # the weights expect their own normalisation
        checkpoint.mean, checkpoint.std = initial.mean, initial.std
    return checkpoint


def resume_or_start(directory: Path, requested: Checkpoint, load_weights: bool) -> Checkpoint:
    """Return the checkpoint in `directory`, which must match `requested`, or else `requested`."""
    hint = "Use another --name or --runs."
    if path_exists(directory.parent / REFERENCE_FILE):
        raise UserError(f"{directory.parent} has the scores of external masks. {hint}")
    if not path_exists(directory / "checkpoint.pt"):
        if path_exists(directory / "scores.csv"):
            raise UserError(f"{directory} has scores but no checkpoint. {hint}")
        return requested
    stored = load_checkpoint(directory / "checkpoint.pt", load_weights)
    differences = stored.settings.list_differences(requested.settings)
    differences += stored.list_data_differences(requested.checksums)
    if differences:
        reason = f"its checkpoint differs from the request in {', '.join(differences)}"
        raise UserError(f"Cannot resume {directory}: {reason}. {hint}")
    require_same_code(requested.signature, stored, directory / "checkpoint.pt")
    if stored.done < 1:  # a run of format 1 or 2 gets the signature of the code that finishes it
        stored.signature = requested.signature
    return stored


def plan_runs(
    grid: Grid, datasets: dict[str, SliceDataset], build_optimizer: BuildOptimizer, root: Path
) -> Runs:
    """Return the unfinished runs, after verifying all against each other and those in `root`.

    `datasets` has the slices for each pipeline, by name.
    """
    runs = {}
    signatures = {}  # by variant directory
    for directory, config in grid.configs.items():
        recipe = grid.recipes[config.recipe]
        if directory.parent not in signatures:
            signatures[directory.parent] = compute_signature(config, recipe, build_optimizer)
        view = recipe.pipeline.name
        run = create_checkpoint(config, datasets[view], view, grid.initial)
        run.signature = signatures[directory.parent]
        seen = [name for name in run.fold_patients if name not in run.held_out_patients]
        if seen:
            names = format_truncated_list(seen)
            logger.warning(f"{directory}: not held out, as --init was trained on them: {names}")
        if run.held_out_patients or not seen:
            runs[directory] = resume_or_start(directory, run, load_weights=False)
    if not runs:
        raise UserError("--init leaves no patient to hold out. Add patients, or use --fold none.")
    if config.fold is not None:
        require_comparable(find_runs(list_directory(root)) | runs, "Use another --name or --runs.")

    for directory, run in list(runs.items()):
        if run.done >= 1 and read_run_scores(directory, run):
            logger.info(f"{directory}: already finished")
            del runs[directory]
    return runs
