"""The titles and footnotes of tables: what is missing, and how the variants differ."""

from collections import Counter

from unet_kit.dataset.subjects import (
    find_changed_patients,
    get_data_source,
    get_non_glioma_type,
    group_by_subject,
)
from unet_kit.evaluation.scores import PROTOCOLS
from unet_kit.evaluation.variants import Variant
from unet_kit.inference.checkpoint import Checkpoint
from unet_kit.inference.signature import find_changed_parts
from unet_kit.utils.errors import format_truncated_list


def get_source(variants: dict[str, Variant]) -> str:
    return get_data_source(name for variant in variants.values() for name in variant.checksums)


def format_subtitle(variants: dict[str, Variant], protocol: str) -> str:
    return f"on {get_source(variants)} data, protocol {protocol}: {PROTOCOLS[protocol]}"


def list_differences(run: Checkpoint, other: Checkpoint) -> list[str]:
    """List the settings that differ, and the code changes that those settings do not explain."""
    config, other_config = run.settings, other.settings
    changed = find_changed_parts(run.signature, other.signature)
    if config.target != other_config.target or run.view != other.view:
        changed = []
    if config.model != other_config.model:
        network_parts = "network output", "gradient", "initialisation", "optimizer"
        changed = [part for part in changed if part not in network_parts]
    differences = config.list_differences(other_config, ignored=("fold", "repeat"))
    return differences + [f"code ({', '.join(changed)})"] * bool(changed)


def list_run_notes(name: str, variant: Variant) -> list[str]:
    runs = list(variant.runs.values())
    config = variant.first_run.settings
    finished = {(score.fold, score.repeat) for score in variant.scores}

    notes = []
    for repeat in range(1, max(run.settings.repeat for run in runs) + 1):
        missing = [fold for fold in range(config.folds) if (fold, repeat) not in finished]
        suffix = f" of repeat {repeat}" if repeat > 1 else ""
        if missing:
            notes.append(f"{name} is missing folds {format_truncated_list(missing, 10)}{suffix}.")
    if len({run.settings.init for run in runs}) > 1:
        notes.append(f"The runs of {name} were fine-tuned from different weights.")
    if config.split == "slices":
        notes.append("The split is by slice, so the networks were trained on every patient.")
    if any(run.fold_patients != run.held_out_patients for run in runs):
        notes.append(f"{name} is not scored on the training patients of its initial weights.")

    # A run keeps its folds, even if a later release groups the scans differently.
    subject_ids = group_by_subject(map(variant.first_run.get_identity, variant.checksums))
    for run in runs:
        training_subjects = {subject_ids[patient] for patient in run.train_patients}
        if any(subject_ids[patient] in training_subjects for patient in run.held_out_patients):
            notes.append(f"{name} was trained on other scans of held-out subjects. Train it again.")
    return notes


def list_notes(variants: dict[str, Variant], baseline: str | None = None) -> list[str]:
    """Describe each variant relative to `baseline`, or else to the first trained variant."""
    first_name = max(variants, key=lambda name: (bool(variants[name].runs), name == baseline))
    first = variants[first_name]

    notes = []
    for name, variant in variants.items():
        if variant.runs:
            if differences := list_differences(variant.first_run, first.first_run):
                notes.append(f"{name} differs from {first_name}: {', '.join(differences)}.")
            notes += list_run_notes(name, variant)
        elif variant.scores:
            notes.append(f"{name} is a set of external masks, whose training set is unknown.")
            counts = Counter(score.region for score in variant.scores)
            if count := counts["WT"] - counts["TC"]:
                notes.append(f"{name} has only a whole-tumour mask for {count} patient(s).")
            if changed := find_changed_patients(variant.checksums, first.checksums):
                names = format_truncated_list(changed, 3)
                notes.append(f"{name} and {first_name} differ in their data for {names}.")
    tumour_types = {get_non_glioma_type(name) for x in variants.values() for name in x.checksums}
    for tumour_type in sorted(filter(None, tumour_types)):
        notes.append(f"Some patients have a {tumour_type}, but the lesion rules are for glioma.")
    return list(dict.fromkeys(notes))
