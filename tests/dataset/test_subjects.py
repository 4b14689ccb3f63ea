"""Subject identity, from names and from images."""

import numpy as np
import pytest

import data
import phantom
from tests.helpers import make_small_patient
from unet_kit.dataset import subjects
from unet_kit.dataset.fingerprints import compute_fingerprint
from unet_kit.dataset.subjects import Identity


def count_subjects(names):
    identities = [Identity(name, index) for index, name in enumerate(names)]
    return len(set(subjects.group_by_subject(identities).values()))


@pytest.mark.parametrize(
    "names",
    [
        ["BraTS-GLI-00012-000", "brats-gli-00012-001", "BraTS2021_00012"],
        ["Brats18_TCIA01_2_1", "Brats17_TCIA_2_1"],
        ["sub-01_ses-1", "sub-01_ses-2", "sub-01"],
        ["UPENN-GBM-00001_11", "UPENN-GBM-00001_21"],
        ["UCSF-PDGM-0429", "UCSF-PDGM-0429_FU003d"],
        ["TCGA-02-0006_1996.08.23", "TCGA-02-0006_1997.01.02"],
        ["P01_baseline", "P01_followup", "P01_follow-up_2", "P01"],
        ["PatientID_0003_Timepoint_1_brain", "PatientID_0003_Timepoint_2_brain"],
        ["P01_2021-01-15", "P01_20220304", "preop_P01"],
        ["Jos\xe9_01", "Jose\u0301_01"],
    ],
)
def test_names_of_one_subject_are_grouped(names):
    assert count_subjects(names) == 1
    other = names[0].replace("0", "7", 2).replace("_2_", "_3_")
    assert count_subjects([*names, other]) == 2


@pytest.mark.parametrize(
    "names, expected",
    [
        ("P01_1 P01_2 P02_1 P03a P03b P04 P04_scan2", 4),  # possible visits stay together
        (" ".join(f"site{site}_{index:02}" for site in (1, 2) for index in range(12)), 24),
        ("study1_1 study1_2 study1_3", 3),
        ("BraTS20_Training_001 BraTS20_Training_002 Brats18_2013_2_1 Brats18_2013_3_1", 4),
        ("site1_baseline_001 site1_baseline_002 2021-01-15 2021-01-16", 4),
    ],
)
def test_subject_count(names, expected):
    assert count_subjects(names.split()) == expected


def test_explicit_subject_overrides_names():
    identities = [
        Identity(name, 0, subject=subject)
        for name, subject in [("P01_1", "a"), ("P01_2", "b"), ("x", "a")]
    ]
    assert subjects.group_by_subject(identities) == {"P01_1": "a", "P01_2": "b", "x": "a"}


def test_unicode_normalisation_does_not_change_fold():
    assert subjects.parse_subject_id("Jose\u0301") == subjects.parse_subject_id("Jos\xe9")


def test_fingerprint_is_invariant_to_scale_and_padding():
    flair = make_small_patient(0).image[:, 0]
    copies = [flair, flair / np.float32(7), np.pad(flair, [(1, 0), (3, 3), (0, 2)])]
    digests = set(map(compute_fingerprint, copies))
    assert len(digests) == 1
    assert compute_fingerprint(make_small_patient(1).image[:, 0]) not in digests


@pytest.mark.parametrize("axes", [(0, 2, 3), (2, 3)])  # one scale per sequence, or per slice
def test_8_bit_export_is_recognised(axes):
    patients = [phantom.make(seed) for seed in range(4)]
    identities = [subjects.identify_patient(f"p{i}", patient) for i, patient in enumerate(patients)]
    image = patients[0].image
    exported = (image / np.percentile(image, 99, axis=axes, keepdims=True)).clip(0, 1) * 255
    copy = subjects.identify_patient("copy", patients[0]._replace(image=exported.astype(np.uint8)))
    assert [subjects.has_same_subject(copy, [other]) for other in identities] == [1, 0, 0, 0]
    assert len(set(subjects.group_by_subject([*identities, copy]).values())) == 4


def test_copies_and_sessions_share_fold_for_every_seed():
    corrected = make_small_patient(0)
    corrected.label[0, 48, 48] = 2
    cohort = {f"p{seed}": lambda seed=seed: make_small_patient(seed) for seed in range(4)}
    cohort |= {"sub-01_ses-1": lambda: corrected, "sub-01_ses-2": lambda: make_small_patient(9)}
    slices = data.load(cohort)
    one_subject = {"p0", "sub-01_ses-1", "sub-01_ses-2"}
    for seed in range(10):
        for fold in range(2):
            rows, held_out = data.split(slices, fold, 2, seed, "patients")
            assert one_subject <= set(held_out) or one_subject <= set(slices.owners[rows])
