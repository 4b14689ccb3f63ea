"""The preprocessed slices of a whole cohort, stacked in memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unet_kit.dataset.patients import Cohort, Patient
from unet_kit.dataset.subjects import Identity, identify_patient
from unet_kit.utils.parallel import map_in_threads

type Preprocess = Callable[[Patient], tuple[np.ndarray, np.ndarray]]  # returns images and labels


class SliceDataset(NamedTuple):
    images: np.ndarray  # (N, 4, 128, 128) uint8, a quarter of the memory of float32
    labels: np.ndarray  # (N, 128, 128) uint8
    owners: np.ndarray  # (N,), the patient name of each slice
    identities: dict[str, Identity]  # by patient name
    tumour_patients: list[str]  # the patients with at least one tumour slice

    @property
    def checksums(self) -> dict[str, int]:
        return {name: identity.checksum for name, identity in self.identities.items()}


def stack_slices(cohort: Cohort, preprocess: Preprocess, size: int) -> SliceDataset:
    """Read every patient, preprocess them into slices of size x size, and stack the slices."""

    def load_patient(name: str) -> tuple[Identity, np.ndarray, np.ndarray]:
        patient = cohort[name]()
        subject = getattr(cohort[name], "subject", "")  # a PatientReader has one
        return identify_patient(name, patient, subject), *preprocess(patient)

    # A bytearray grows in place, whereas np.concatenate would need twice the memory.
    image_buffer = bytearray()
    label_buffer = bytearray()
    owners = []
    identities = {}
    tumour_patients = []
    for identity, images, labels in map_in_threads(load_patient, cohort):
        image_buffer += images.tobytes()
        label_buffer += labels.tobytes()
        owners += [identity.name] * len(images)
        identities[identity.name] = identity
        if labels.any():
            tumour_patients.append(identity.name)

    images = np.frombuffer(image_buffer, np.uint8).reshape(-1, 4, size, size)
    labels = np.frombuffer(label_buffer, np.uint8).reshape(-1, size, size)
    return SliceDataset(images, labels, np.array(owners, str), identities, tumour_patients)
