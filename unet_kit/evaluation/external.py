"""Score another tool's masks into a directory that the tables read as a variant."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from unet_kit.dataset.fingerprints import compute_checksum
from unet_kit.dataset.subjects import get_data_source
from unet_kit.evaluation.metrics import compute_metrics
from unet_kit.evaluation.scores import Score, build_volume_scores, write_scores
from unet_kit.evaluation.variants import REFERENCE_FILE
from unet_kit.scans import dataset_json, discovery, label_maps, loading, naming, nifti
from unet_kit.scans.label_validation import LabelValidator, is_contradicted, pool_statistics
from unet_kit.scans.naming import Case, LabelMap
from unet_kit.scans.validation import require_valid
from unet_kit.utils import logger
from unet_kit.utils.errors import UserError, format_truncated_list
from unet_kit.utils.files import escape_file_name, list_directory, lock_directory, write_text
from unet_kit.utils.parallel import map_in_threads

# In the header of a mask from predict.py, one word has these flags.
TRAINING_FLAG = "T"  # the patient is in the training set
WHOLE_TUMOUR_FLAG = "W"  # it was made without a T1C


class ScoredMask(NamedTuple):
    scores: list[Score]
    checksum: int
    label_map: LabelMap
    statistics: label_maps.LabelStatistics  # empty if the mask has only the whole tumour
    error: str = ""


def find_reference_cases(root: Path, labels: str | None) -> list[Case]:
    all_cases = discovery.find_cases([root], labels)
    cases = [case for case in all_cases if "seg" in case.files or case.error]
    if not cases:
        raise UserError(f"No patient in {root} has a mask. Pass a labelled set as --truth.")
    if len(cases) < len(all_cases):
        names = format_truncated_list(case.name for case in all_cases if case not in cases)
        logger.warning(f"Not scored, as they have no ground truth: {names}")
    for case in cases:
        loading.require_reference(case)
    return cases


def match_masks(directory: Path, cases: list[Case]) -> dict[str, Path]:
    """Return each patient's mask: <patient>.nii.gz, optionally with a suffix such as _seg."""
    names = {case.name.lower() for case in cases}
    candidates = defaultdict(list)
    for path in discovery.walk_image_files(directory, {}):
        stem = escape_file_name(naming.get_stem(path)).lower()
        prefix = re.sub(r"[-_. ](seg\w*|pred\w*|mask|labels?)$", "", stem)
        if not stem.endswith("-probabilities"):
            candidates[stem if stem in names else prefix].append(path)

    missing = [case.name for case in cases if case.name.lower() not in candidates]
    if missing:
        hint = "Add each as <patient>.nii.gz, all zero if the tool predicted no tumour."
        raise UserError(f"{directory} has no mask for {format_truncated_list(missing)}. {hint}")
    for name, paths in candidates.items():
        if name not in names:
            logger.warning(f"{paths[0]}: not scored, as --truth has no mask for it")
        elif len(paths) > 1:
            raise UserError(f"{format_truncated_list(paths)} are masks of one patient. Keep one.")
    return {case.name: candidates[case.name.lower()][0] for case in cases}


def read_label_map(directory: Path, labels: str | None) -> LabelMap | None:
    """Return the label map from --labels, or else from a dataset.json beside the masks."""
    if labels:
        return label_maps.parse_label_map(labels)
    for path in list_directory(directory):
        if path.name.lower() == "dataset.json":
            with dataset_json.open_description(path) as description:
                return dataset_json.parse_labels(description)
    return None


def read_flags(path: Path) -> str:
    return "".join(word for word in nifti.read_description(path) if word.isupper())


def score_mask(
    case: Case, path: Path, label_map: LabelMap | None, validator: LabelValidator, force: bool
) -> ScoredMask:
    if path.samefile(case.files["seg"]):
        raise UserError(f"{path} is the ground truth. Pass the tool's output as --masks.")
    scan = loading.load_scan(case, labels_flag="--truth-labels")
    require_valid(validator.check_labels(case, scan), force)

    label_map = label_map or case.label_map or {}
    mask = loading.read_mask(path, scan.flair)
    statistics = label_maps.measure_labels(mask, scan.patient)
    try:
        prediction = label_maps.remap_labels(mask, label_map, path, "--labels")
    except UserError as error:  # reported later, with the label map that fits the whole set
        return ScoredMask([], 0, label_map, statistics, str(error))
    metrics = compute_metrics(prediction, scan.patient.label, scan.patient.spacing)
    is_flagged = WHOLE_TUMOUR_FLAG in read_flags(path) and nifti.is_prediction(path)
    if is_flagged or label_maps.is_whole_tumour_only(label_map):
        metrics = {"WT": metrics["WT"]}
        statistics = {}
    scores = build_volume_scores(case.name, metrics, len(prediction))
    return ScoredMask(scores, compute_checksum(scan.patient), label_map, statistics)


def check_label_maps(masks: list[ScoredMask], directory: Path) -> list[str]:
    """Judge the masks only as a set, since a tool's errors can make a single one implausible."""
    failures = []
    for label_map in {str(mask.label_map): mask.label_map for mask in masks}.values():
        statistics = pool_statistics(m.statistics for m in masks if m.label_map == label_map)
        if len(statistics) == 1 or is_contradicted(label_map, statistics):
            labels = label_maps.format_label_map(label_map)
            suggestion = label_maps.suggest_labels(statistics, "--labels")
            failures.append(f"the masks in {directory} contradict {labels}. {suggestion}")
    return failures


def score_masks(
    directory: Path, cases: list[Case], labels: str | None, output_directory: Path, force: bool
) -> None:
    """Score the masks against `cases`. `labels` is their label map, if not the reference's."""
    if any(output_directory.glob("fold*")):
        raise UserError(f"{output_directory} is a trained variant. Use another --name.")
    paths = match_masks(directory, cases)
    label_map = read_label_map(directory, labels)
    validator = LabelValidator(cases, "--truth-labels")

    seen = [name for name, path in paths.items() if TRAINING_FLAG in read_flags(path)]
    held_out = {case.name: case for case in cases if case.name not in seen}
    if not held_out:
        raise UserError(f"All masks in {directory} are of training patients. Score held-out ones.")
    if seen:
        logger.warning(f"Not scored, as they are training patients: {format_truncated_list(seen)}")

    def score_case(name: str) -> ScoredMask:
        return score_mask(held_out[name], paths[name], label_map, validator, force)

    masks = list(map_in_threads(score_case, held_out))
    if errors := [mask.error for mask in masks if mask.error]:
        statistics = pool_statistics(mask.statistics for mask in masks)
        hint = label_maps.suggest_labels(statistics, "--labels") if statistics else ""
        raise UserError(f"{errors[0]} {hint}")
    require_valid(check_label_maps(masks, directory), force)
    scores = [score for mask in masks for score in mask.scores]
    checksums = {name: mask.checksum for name, mask in zip(held_out, masks, strict=True)}
    with lock_directory(output_directory):
        if (output_directory / "scores.csv").exists():
            logger.info(f"{output_directory}: replacing its scores with those of {directory}")
        write_scores(output_directory / "scores.csv", scores, get_data_source(checksums), "")
        write_text(output_directory / REFERENCE_FILE, json.dumps(checksums, sort_keys=True))
