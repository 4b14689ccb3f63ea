"""Stored slices and runs open in every later release.

Commit 0744de3 wrote format1/, and commit 4392559 wrote format2/, both from phantoms.
"""

import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOT, load_run, requires_nifti, write_patient
from unet_kit.utils.files import read_csv

FLAGS = {
    "paper": "--model unet --width 2 --epochs 40 --batch-size 1 --lr 0.03 --folds 2".split(),
    "tuned": "--model unet --target regions --recipe tuned --width 2 --epochs 12".split()
    + "--batch-size 8 --lr 0.02 --folds 2".split(),
}


@pytest.fixture(params=[1, 2])
def version(request, tmp_path, monkeypatch):
    """Change to a copy of the files of each format."""
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/format{request.param}", tmp_path / "copy"))
    return request.param


def read_wt_dice(root):
    rows = [row for row in read_csv(next(Path(root).rglob("scores.csv"))) if row["region"] == "WT"]
    return {(row["protocol"], row["patient"]): float(row["dice"]) for row in rows}


@pytest.mark.parametrize("recipe", FLAGS)
def test_finished_runs_keep_tables_and_rescore_alike(version, run_script, recipe):
    expected = read_wt_dice(recipe)
    assert "already finished" in run_script("train", *FLAGS[recipe], "--runs", recipe).stderr
    table = run_script("evaluate", "--runs", recipe).stdout
    assert f"{expected['volumes', 'synthetic-0']:.3f}" in table
    assert ("Lesion" in table) == (version > 1)

    assert "Lesion" in run_script("evaluate", "--runs", recipe, "--rescore").stdout
    assert read_wt_dice(recipe) == pytest.approx(expected, abs=0.02)
    assert max(expected.values()) > 0.4


def test_unfinished_run_resumes_like_uninterrupted_one(version, run_script):
    recipe, target, epoch = {1: ("paper", "structures", 39), 2: ("tuned", "regions", 12)}[version]
    assert f"from epoch {epoch}" in run_script("train", *FLAGS[recipe], "--runs", "half").stderr
    logs = [load_run(Path(root), f"unet-{target}/fold0").log for root in ("half", recipe)]
    actual, expected = [[record.loss for record in log] for log in logs]
    assert actual == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("version", [1], indirect=True)
def test_table_rejects_mixed_postprocessing_until_rescored(version, run_script):
    run_script("train", *FLAGS["tuned"], "--target", "structures", "--epochs", 1, "--runs", "tuned")
    for script in ("evaluate", "stats"):
        run_script(script, "--runs", "tuned").assert_error("mix post-processing", "--rescore")
    run_script("evaluate", "--runs", "tuned", "--rescore").assert_success()
    run_script("stats", "--runs", "tuned").assert_success()


@requires_nifti
@pytest.mark.parametrize("root", ["paper", "tuned", "half"])
def test_stored_checkpoints_predict(version, run_script, root):
    write_patient(Path("p"))
    weights = next(Path(root).rglob("checkpoint.pt"))
    run_script("predict", "p", "--out", "masks", "--weights", weights).assert_success()
    (row,) = read_csv(Path("masks/volumes.csv"))
    assert float(row["wt_ml"]) > 0 and ("unfinished" in row["note"]) == (root == "half")
