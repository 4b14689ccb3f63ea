"""train.py --init."""

import numpy as np
import pytest
import torch

from tests.helpers import load_run, make_small_patient

FULL_RUN = "unet-structures/foldnone"


@pytest.fixture
def finetune(run_script, tmp_path):
    """Train into tmp_path/runs-<name>, on the patients <name><seed> with changed masks."""

    def train(name, seeds, *flags):
        (tmp_path / name).mkdir()
        for seed in seeds:
            image, label, _ = make_small_patient(seed)
            np.savez(tmp_path / name / f"{name}{seed}.npz", image=image, label=label.clip(0, 2))
        paths = ["--data", tmp_path / name, "--runs", tmp_path / f"runs-{name}"]
        return run_script("train", *paths, "--epochs", 1, "--batch-size", 4, "--folds", 2, *flags)

    return train


def test_ancestor_patients_are_never_held_out(train_tiny, finetune, run_script, tmp_path):
    train_tiny("--fold", "none")  # on seeds 0 to 3
    grandparent = tmp_path / "runs" / FULL_RUN / "checkpoint.pt"
    finetune("b", [4, 5], "--init", grandparent, "--fold", "none").assert_success()
    parent = tmp_path / "runs-b" / FULL_RUN / "checkpoint.pt"
    finetune("c", [0, 1, 4, 6, 7, 8, 9], "--init", parent, "--fold", "all").assert_success()

    first, second = [load_run(tmp_path / "runs-c", f"unet-structures/fold{n}") for n in (0, 1)]
    assert sorted(first.held_out_patients + second.held_out_patients) == ["c6", "c7", "c8", "c9"]
    assert (first.settings.width, first.settings.lr) == (2, pytest.approx(1e-5))
    initial = load_run(tmp_path / "runs-b", FULL_RUN)
    assert first.mean == initial.mean
    assert torch.equal(*(run.weights["bottom.1.running_var"] for run in (first, initial)))
    assert (first.weights["head.weight"] - initial.weights["head.weight"]).abs().max() < 1e-3
    assert "its initial weights" in run_script("evaluate", "--runs", tmp_path / "runs-c").stdout
    finetune("d", [0, 4], "--init", parent).assert_error("no patient to hold out")
    finetune("e", [0, 4], "--init", parent, "--width", 3).assert_error("--width 2")


def test_weights_are_interpolated_by_patient_count(train_tiny, tmp_path):
    train_tiny("--fold", "none")  # on four patients
    initial = load_run(tmp_path / "runs", FULL_RUN)
    (tmp_path / "new").mkdir()
    np.savez(tmp_path / "new/synthetic-9.npz", **make_small_patient(9)._asdict())
    updates = {}
    for name, flags in {"default": [], "keep-0": ["--keep", 0]}.items():
        init = ["--init", tmp_path / "runs" / FULL_RUN / "checkpoint.pt", *flags]
        train_tiny(*init, "--fold", "none", "--data", tmp_path / "new", "--runs", tmp_path / name)
        weights = load_run(tmp_path / name, FULL_RUN).weights
        updates[name] = weights["head.weight"] - initial.weights["head.weight"]
    assert updates["keep-0"].abs().max() > 1e-3
    torch.testing.assert_close(updates["default"], updates["keep-0"] / 5)


def test_each_fold_finetunes_from_own_checkpoint(train_tiny, run_script, tmp_path):
    train_tiny("--fold", "all")
    for fold in (0, 1):
        init = tmp_path / f"runs/unet-structures/fold{fold}/checkpoint.pt"
        train_tiny("--name", "tuned", "--init", init, "--fold", fold).assert_success()
    stdout = run_script("evaluate", "--runs", tmp_path / "runs").assert_success().stdout
    assert "missing" not in stdout and "fine-tuned from different weights" in stdout
    train_tiny("--name", "tuned", "--repeats", 2).assert_error("--init")
