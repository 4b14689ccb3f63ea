"""weights.pt: a finished run without patient names, held-out patients or optimizer state."""

from dataclasses import replace

from unet_kit.dataset.subjects import Identity, group_by_subject
from unet_kit.inference.checkpoint import Checkpoint

PLACEHOLDER_PREFIX = "anonymous/"  # no patient's name has a slash, so none can match


def anonymise_identities(identities: list[Identity]) -> list[Identity]:
    """Replace the names by numbers. Scans of one subject keep a shared subject number."""
    subject_ids = group_by_subject(identities)
    numbers: dict[str, int] = {}
    anonymous = []
    # Sorted by checksum, since the order of the names would be a clue to them.
    for index, scan in enumerate(sorted(set(identities), key=lambda scan: scan.checksum)):
        number = numbers.setdefault(subject_ids[scan.name], len(numbers))
        name = f"{PLACEHOLDER_PREFIX}scan/{index}"
        anonymous.append(scan._replace(name=name, subject=f"{PLACEHOLDER_PREFIX}{number}"))
    return anonymous


def export_weights(checkpoint: Checkpoint, keep_names: bool = False) -> Checkpoint:
    """Return the shareable form of `checkpoint`, which lists its training scans as `ancestors`."""
    identities = checkpoint.get_training_identities()
    exported = replace(
        checkpoint,
        ancestors=identities if keep_names else anonymise_identities(identities),
        tumour_patients=[],
        fold_patients=[],
        held_out_patients=[],
        train_patients=[],
        optimizer={},
        scaler={},
    )
    exported.set_identities({})
    return exported


def is_anonymous(checkpoint: Checkpoint) -> bool:
    return any(scan.name.startswith(PLACEHOLDER_PREFIX) for scan in checkpoint.ancestors)
