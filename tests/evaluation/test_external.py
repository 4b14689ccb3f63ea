"""evaluate.py --masks."""

import json
import re
import shutil

import pytest

from tests.helpers import (
    NNUNET_REGIONS,
    PATIENT_NAMES,
    ROOT,
    encode_mask,
    load_run,
    make_affine,
    make_small_patient,
    requires_nifti,
    write_nifti,
    write_patient,
)
from unet_kit.utils.files import read_csv

pytestmark = requires_nifti
PATIENTS = {name: make_small_patient(seed) for seed, name in enumerate(PATIENT_NAMES)}


@pytest.fixture
def score_masks(run_script, tmp_path):
    """Write the reference masks with other `values`, and score them as the variant `name`."""
    for name, patient in PATIENTS.items():
        write_patient(tmp_path / "reference" / name, patient=patient)

    def score(name, *flags, values=None):
        for patient_name, patient in PATIENTS.items() if values else []:
            path = tmp_path / name / f"{patient_name}_seg.nii.gz"
            write_nifti(path, encode_mask(*values, patient), "RAS", make_affine(patient.spacing))
        paths = ["--masks", tmp_path / name, "--truth", tmp_path / "reference"]
        return run_script("evaluate", *paths, "--runs", tmp_path / "runs", "--name", name, *flags)

    return score


def test_external_masks_join_tables(score_masks, study, run_script, tmp_path):
    root = shutil.copytree(study[0], tmp_path / "runs")
    score_masks("exact", values=(2, 1, 3)).assert_error("label 3 is unknown", "--labels")
    score_masks("exact", "--labels", "1=oedema,2=core,3=enhancing").assert_success()
    assert {row["lesion_dice"] for row in read_csv(root / "exact/scores.csv")} == {"1.0"}
    stdout = score_masks("no-et", values=(1, 2, 2)).stdout
    assert re.search(r"\| no-et +\| +\| 4 +\| \*\*1.000 ± 0.000.* 0.000 ± 0.000", stdout)
    assert "unet-regions" in stdout and "differ in their data" not in stdout

    run_script("stats", "--compare", root / "no-et", root / "exact").assert_success()
    differences = [row["B - A"] for row in read_csv(next(root.glob("paired-*no-et*exact*.csv")))]
    assert (differences[0], differences[2]) == ("0.0", "1.0")
    assert "| 4 " in run_script("stats", "--compare", root / "unet-regions", root / "no-et").stdout
    run_script("stats", "--runs", root).assert_success()

    (tmp_path / "no-et/=1+1_seg.nii.gz").unlink()
    score_masks("no-et").assert_error("no mask for =1+1")
    score_masks("exact", "--name", "unet-regions").assert_error("--name")
    score_masks("exact", "--name", "../up").assert_error("--name")


def read_dice(tmp_path, name):
    rows = read_csv(tmp_path / "runs" / name / "scores.csv")
    return {(row["region"], float(row["dice"])) for row in rows}


def test_permuted_masks_need_labels_flag_or_dataset_json(score_masks, tmp_path):
    score_masks("tool", values=(2, 1, 4)).assert_error("--labels 1=oedema,2=core,4=enhancing")
    score_masks("tool", values=(2, 1, 3)).assert_error("--labels 1=oedema,2=core,3=enhancing")
    (tmp_path / "tool/dataset.json").write_text(json.dumps(NNUNET_REGIONS))
    score_masks("tool").assert_success()
    assert read_dice(tmp_path, "tool") == {("WT", 1), ("TC", 1), ("ET", 1)}


def test_two_label_masks_are_scored_with_their_label_map(score_masks, tmp_path):
    score_masks("tool", values=(0, 1, 2)).assert_error("--labels 1=oedema,2=enhancing")
    score_masks("tool", "--labels", "1=oedema,2=enhancing").assert_success()
    assert {dice for region, dice in read_dice(tmp_path, "tool") if region == "ET"} == {1}


def test_binary_masks_get_only_whole_tumour_scores(score_masks, tmp_path):
    score_masks("tool", values=(1, 1, 1)).assert_error("binary", "--labels 1=whole")
    assert "only a whole-tumour mask for 4" in score_masks("tool", "--labels", "1=whole").stdout
    assert read_dice(tmp_path, "tool") == {("WT", 1)}


def test_flags_in_our_masks_are_honoured(score_masks, study, run_script, tmp_path):
    weights = study[0] / "unet-regions/fold0/checkpoint.pt"
    run_script("predict", tmp_path / "reference", "--out", tmp_path / "seen", "--weights", weights)
    assert "training patients" in score_masks("seen", "--force").assert_success().stderr
    scored = {row["patient"] for row in read_csv(tmp_path / "runs/seen/scores.csv")}
    assert scored == set(load_run(study[0], "unet-regions/fold0").held_out_patients)

    scans = shutil.copytree(tmp_path / "reference", tmp_path / "scans")
    for path in scans.glob("*/t1ce.nii"):
        path.unlink()
    weights = ROOT / "tests/format2/tuned/unet-regions/fold0/checkpoint.pt"
    run_script("predict", scans, "--out", tmp_path / "no-t1c", "--weights", weights)
    score_masks("no-t1c").assert_success()
    assert {region for region, _ in read_dice(tmp_path, "no-t1c")} == {"WT"}
