"""Collect the variants in a runs directory, and verify that their scores are comparable."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from unet_kit.dataset.subjects import Identity, group_by_subject
from unet_kit.evaluation.scores import Score, is_paper_deferred, read_run_scores, read_scores
from unet_kit.inference.checkpoint import Checkpoint, load_checkpoint
from unet_kit.inference.config import TrainConfig
from unet_kit.inference.signature import require_same_code
from unet_kit.utils import logger
from unet_kit.utils.errors import UserError, format_truncated_list, wrap_file_errors
from unet_kit.utils.files import list_directory, path_exists

type Runs = dict[Path, Checkpoint]  # by run directory

REFERENCE_FILE = "truth.json"  # marks a directory with the scores of external masks

# The fields of TrainConfig that may differ between the runs of a variant, and between variants.
RUN_SETTINGS = ("fold", "repeat", "init")  # each fold may be fine-tuned from its own checkpoint
VARIANT_SETTINGS = set(TrainConfig.__annotations__) - {"folds", "split", "seed"}


class Variant(NamedTuple):
    scores: list[Score]
    runs: Runs  # empty for external masks
    checksums: dict[str, int]  # of the data that it was scored on

    @property
    def first_run(self) -> Checkpoint:
        """Represents all the runs, which differ only in fold and repeat."""
        return next(iter(self.runs.values()))


def find_runs(variant_directories: list[Path], fold_pattern: str = r"\d") -> Runs:
    """Load the runs' checkpoints without their weights. By default, exclude foldnone."""
    runs = {}
    for variant_directory in variant_directories:
        for directory in list_directory(variant_directory):
            path = directory / "checkpoint.pt"
            if not re.match(f"fold{fold_pattern}", directory.name) or not path_exists(path):
                continue
            run = load_checkpoint(path, load_weights=False)
            if directory.name == run.settings.run_name:
                runs[directory] = run
            else:
                logger.warning(f"{directory}: ignored, as it is a renamed {run.settings.run_name}")
    return runs


def require_comparable(runs: Runs, hint: str) -> None:
    """Variants must share their data and folds. A variant's runs also share settings and code."""

    def require_none(directory: Path, other: Path, differences: list[str]) -> None:
        if differences:
            details = ", ".join(differences)
            raise UserError(f"{directory} cannot share a table with {other} ({details}). {hint}")

    first = next(iter(runs), Path())
    first_by_variant: dict[Path, Path] = {}
    first_with_signature: dict[Path, Path] = {}
    first_by_fold: dict[int | None, Path] = {}
    for directory, run in runs.items():
        config = run.settings
        differences = config.list_differences(runs[first].settings, VARIANT_SETTINGS)
        require_none(directory, first, differences)
        require_none(directory, first, run.list_data_differences(runs[first].checksums))
        other = first_by_variant.setdefault(directory.parent, directory)
        differences = config.list_differences(runs[other].settings, RUN_SETTINGS)
        if bool(config.init) != bool(runs[other].settings.init):
            differences.append("only one has --init")
        require_none(directory, other, differences)
        if run.signature:
            other = first_with_signature.setdefault(directory.parent, directory)
            require_same_code(run.signature, runs[other], other / "checkpoint.pt")

        # Runs of one fold hold out the same patients, and runs of different folds share none.
        first_by_fold.setdefault(config.fold, directory)
        for fold, other in first_by_fold.items():
            patients, other_patients = set(run.fold_patients), set(runs[other].fold_patients)
            moved = patients ^ other_patients if fold == config.fold else patients & other_patients
            require_none(directory, other, [f"{min(moved)} is in another fold"] if moved else [])


def load_variant(directory: Path, all_runs: Runs, protocol: str) -> Variant:
    runs = {path: run for path, run in all_runs.items() if path.parent == directory}
    if runs:
        scores = []
        for path, run in runs.items():
            run_scores = read_run_scores(path, run)
            if protocol == "paper" and is_paper_deferred(run_scores):
                hint = "Run evaluate.py --protocol paper first, with its --runs and --data."
                raise UserError(f"{path} has no `paper` scores yet. {hint}")
            scores += run_scores
        return Variant(scores, runs, next(iter(runs.values())).checksums)
    if not path_exists(directory / REFERENCE_FILE):
        raise UserError(f"{directory} contains no folds. Pass a directory like runs/unet-regions.")

    hint = "Score the masks again with evaluate.py --masks."
    with wrap_file_errors(directory / REFERENCE_FILE, hint):
        checksums = json.loads((directory / REFERENCE_FILE).read_bytes())
    scores = read_scores(directory / "scores.csv", {"volumes": list(checksums)}, hint)
    return Variant(scores, {}, checksums)


def load_variants(directories: dict[str, Path], runs: Runs, protocol: str) -> dict[str, Variant]:
    """Load the variants in `directories`, by name, with their scores under one protocol."""
    require_comparable(runs, "Move one of them elsewhere.")
    variants = {name: load_variant(path, runs, protocol) for name, path in directories.items()}

    identities = {}
    for variant in sorted(variants.values(), key=lambda variant: bool(variant.runs)):
        for name, checksum in variant.checksums.items():
            identity = variant.first_run.get_identity(name) if variant.runs else None
            identities[name] = identity or Identity(name, checksum)
    subject_ids = group_by_subject(identities.values())

    versions = set()
    for variant in variants.values():
        variant.scores[:] = [
            score._replace(subject_id=subject_ids.get(score.patient, score.patient))
            for score in variant.scores
            if score.protocol == protocol
        ]
        versions |= {score.cleanup for score in variant.scores} - {"", "none"}
    if protocol == "volumes" and len(versions) > 1:
        names = format_truncated_list(directories.values())
        hint = "Run evaluate.py --rescore on each runs directory, with the --data that it used."
        raise UserError(f"{names} mix post-processing {' and '.join(sorted(versions))}. {hint}")
    return variants


def load_all_variants(root: Path, protocol: str, runs: Runs | None = None) -> dict[str, Variant]:
    """Load every variant in a runs directory. `runs` avoids reading the checkpoints again."""
    children = list_directory(root)
    runs = find_runs(children) if runs is None else runs
    trained = {directory.parent for directory in runs}
    directories = {
        child.name: child
        for child in children
        if child in trained or path_exists(child / REFERENCE_FILE)
    }
    variants = load_variants(directories, runs, protocol)
    if not any(variant.scores for variant in variants.values()):
        hint = "Train with a numbered --fold, or correct --runs. --split slices has only `paper`."
        raise UserError(f"No finished fold in {root} has `{protocol}` scores. {hint}")
    return variants


def load_variant_pair(directories: list[Path], protocol: str) -> dict[str, Variant]:
    """Load two variants, which may be in different runs directories."""
    if directories[0].resolve() == directories[1].resolve():
        raise UserError(f"{directories[0]} is given twice. Pass two different variants.")
    by_name = {directory.as_posix(): directory for directory in directories}
    return load_variants(by_name, find_runs(directories), protocol)


def select_scored(variants: dict[str, Variant]) -> dict[str, Variant]:
    return {name: variant for name, variant in variants.items() if variant.scores}
