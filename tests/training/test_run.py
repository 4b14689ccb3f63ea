"""Run state: resuming, locking, timing, repeats and validation."""

import math
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import phantom
import train
from loss import paper_loss
from tests.helpers import CPU, ROOT, RUN, TINY_FLAGS, load_run, make_checkpoint, make_small_patient
from unet_kit.training import timing
from unet_kit.training.run import Run
from unet_kit.utils.errors import UserError
from unet_kit.utils.files import lock_directory, read_csv


def call_after_each_step(monkeypatch, callback):
    """Call `callback` with each step's loss, and record the value that it returns."""
    record_step = Run.record_step
    monkeypatch.setattr(Run, "record_step", lambda run, loss: record_step(run, callback(loss)))


def test_torchrun_trains_each_run_once(study, run_script):
    _, flags, process = study
    started = re.findall(r"(\w+-\w+.fold\d): training", process.stderr)
    assert len(started) == len(set(started)) == 8
    assert process.stderr.count("Reading 4 patients") == 2
    assert process.stdout.count("synthetic") == 8
    stderr = run_script("train", *flags).assert_success().stderr
    assert (stderr.count("already finished"), stderr.count(": training")) == (8, 0)


@pytest.mark.parametrize("recipe", ["paper --epochs 60", "tuned --epochs 4 --batch-size 16"])
def test_killed_run_resumes_to_same_weights(slices_directory, train_tiny, tmp_path, recipe):
    directory = tmp_path / "killed" / RUN
    flags = ["--recipe", *recipe.split(), "--runs", tmp_path / "killed"]
    command = [sys.executable, ROOT / "train.py", "--model", "unet", "--data", slices_directory]
    with subprocess.Popen([*command, *TINY_FLAGS, *flags]) as process:
        while not (directory / "checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.005)
        with pytest.raises(UserError, match="in use"), lock_directory(directory):
            pass
        process.kill()
    assert 0 < load_run(tmp_path / "killed").done < 1
    train_tiny(*flags).assert_success()
    train_tiny(*flags, "--runs", tmp_path / "uninterrupted").assert_success()
    actual, expected = load_run(tmp_path / "killed"), load_run(tmp_path / "uninterrupted")
    assert actual.hash_weights() == expected.hash_weights()
    assert [record.loss for record in actual.log] == [record.loss for record in expected.log]


def test_locked_run_is_rejected(train_tiny, tmp_path):
    with lock_directory(tmp_path / "runs" / RUN):
        train_tiny("--seed", 1).assert_error(RUN, "in use")
    assert not (tmp_path / "runs" / RUN / "checkpoint.pt").exists()


def test_run_resumes_with_stored_patients_and_scaler(slices, tmp_path):
    checkpoint = make_checkpoint(slices)
    checkpoint.train_patients = checkpoint.held_out_patients
    run = Run(tmp_path, checkpoint, slices)
    assert set(slices.owners[run.rows]) == set(checkpoint.train_patients)

    model = checkpoint.build_model()
    optimizer = torch.optim.Adam(model.parameters())
    run.record_step(torch.tensor(1.0))
    run.save_checkpoint(model, optimizer, torch.GradScaler("cpu", init_scale=8), {})
    run.wait_for_write()
    scaler = torch.GradScaler("cpu")
    Run(tmp_path, load_run(tmp_path, ""), slices).restore_state(optimizer, scaler)
    assert scaler.get_scale() == 8


def train_and_collect(checkpoint, slices, device=CPU):
    """Return the checkpoint of each epoch, without writing any."""
    checkpoints = []
    run = Run(Path(), checkpoint, slices)
    run.write_files = checkpoints.append
    train.train(run, train.PAPER, slices, [device])
    return checkpoints


def test_run_resumes_from_another_memory_layout(slices):
    """MPS keeps the weights and moments contiguous, and the other devices in channels-last."""
    first, expected = train_and_collect(make_checkpoint(slices, epochs=2), slices)
    for state in first.optimizer.values():
        state.update({name: moment.contiguous() for name, moment in state.items()})
    assert train_and_collect(first, slices)[-1].hash_weights() == expected.hash_weights()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("first, second", [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_run_resumes_on_another_device(first, second):
    slices = data.load(phantom.cohort(8))
    checkpoint = make_checkpoint(slices, width=8, epochs=3, batch_size=8, lr=1e-3)
    expected = train_and_collect(checkpoint, slices, torch.device(first))
    actual = train_and_collect(expected[0], slices, torch.device(second))
    assert actual[-1].log[-1].loss == pytest.approx(expected[-1].log[-1].loss, rel=0.15)


def test_non_finite_loss_keeps_last_valid_checkpoint(train_tiny, tmp_path, monkeypatch):
    factors = iter([1, math.nan])
    call_after_each_step(monkeypatch, lambda loss: loss * next(factors))
    train_tiny("--epochs", 3, "--batch-size", 8).assert_error("not finite", "--lr")
    checkpoint = load_run(tmp_path / "runs")
    assert len(checkpoint.log) == 1
    assert all(tensor.isfinite().all() for tensor in checkpoint.weights.values())


def test_data_changed_during_run_is_not_scored(train_tiny, slices_directory, tmp_path, monkeypatch):
    copy = shutil.copytree(slices_directory, tmp_path / "copy")

    def change_masks(loss):
        for path in copy.iterdir():
            patient = data.read(path)
            np.savez(path, **patient._replace(label=patient.label.clip(0, 2))._asdict())
        return loss

    call_after_each_step(monkeypatch, change_masks)
    train_tiny("--data", copy).assert_error("other data")
    assert not (tmp_path / "runs" / RUN / "scores.csv").exists()


def test_patient_added_between_folds_is_rejected(train_tiny, slices_directory, tmp_path):
    copy = shutil.copytree(slices_directory, tmp_path / "copy")
    train_tiny("--data", copy).assert_success()
    np.savez(copy / "new.npz", **make_small_patient(7)._asdict())
    train_tiny("--data", copy, "--fold", 1).assert_error("cannot share a table", "new", "--runs")
    assert not (tmp_path / "runs/unet-structures/fold1").exists()


def test_timer_excludes_pauses(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    timer = timing.TrainingTimer(100)
    for duration in [3600, 0.2, 0.2, 0.2, 3600, 0.8, 0.2]:  # 0.8: whole slices after the patches
        now[0] += duration
        timer.record_step()
    assert timer.seconds == pytest.approx(100 + 1 + 0.2 * 4 + 0.8 + 0.2)


def test_long_run_logs_warning(caplog):
    caplog.set_level("INFO", "unet_kit")
    progress = timing.ProgressLogger(queued_run_count=1)
    assert not progress.record_step(1, 0, 4) and progress.record_step(11, 1 / 3600, 4)
    progress.log_progress(11, 1 / 3600, "loss 0.5")  # 2 runs x 3,600 steps x 10 s
    assert re.search(r"0.4 slices/s, .* left\n.* 20.0 hours.*--minutes", caplog.text)


def test_validation_runs_every_epoch_and_changes_no_weight(train_tiny, tmp_path, monkeypatch):
    train_tiny("--epochs", 3, "--runs", tmp_path / "with")
    monkeypatch.setattr(train, "validate_model", lambda *args: {})
    train_tiny("--epochs", 3, "--runs", tmp_path / "without")
    log = read_csv(tmp_path / "with" / RUN / "log.csv")
    assert len(log) == 3 and all(value for row in log for value in row.values())
    actual, expected = load_run(tmp_path / "with"), load_run(tmp_path / "without")
    assert actual.hash_weights() == expected.hash_weights()


def test_repeats_share_folds_and_differ_in_seed(train_tiny, run_script, tmp_path):
    root = tmp_path / "runs"
    train_tiny("--runs", tmp_path / "once")
    train_tiny("--repeats", 2, "--fold", "all", "--target", "all").assert_success()
    first, second = load_run(root), load_run(root, f"{RUN}-2")
    assert first.held_out_patients == second.held_out_patients
    assert load_run(tmp_path / "once").hash_weights() == first.hash_weights()
    assert first.hash_weights() != second.hash_weights()
    assert "SD between repeats" in run_script("evaluate", "--runs", root).stdout
    run_script("stats", "--runs", root)
    sample_sizes = [("dice", "patients", "4"), ("paired", "patients", "4"), ("ttest", "folds", "2")]
    for table, column, expected in sample_sizes:
        assert {row[column] for row in read_csv(root / f"{table}-volumes.csv")} == {expected}


@pytest.mark.parametrize(
    "flags", ["--fold none", "--split slices", "--split slices --recipe tuned --minutes 0.005"]
)
def test_only_paper_protocol_is_scored_without_held_out(train_tiny, run_script, tmp_path, flags):
    assert "includes training data" in train_tiny(*flags.split()).stdout
    assert {row["protocol"] for row in read_csv(next(tmp_path.rglob("scores.csv")))} == {"paper"}
    run_script("evaluate", "--runs", tmp_path / "runs").assert_error("volumes")


def test_invalid_flags_and_data_leave_runs_unchanged(study, slices_directory, run_script, tmp_path):
    root, flags, _ = study
    expected = {path: path.read_bytes() for path in root.glob("*/fold*/*.*")}
    for invalid_flags, message in {
        "--fold 2": "--fold 2",
        "--fold -1": "range",
        "--folds 5": "4 subjects",
        "--width 3": "--width 2 versus 3",
        "--lr 0": "--lr",
        "--repeats 0": "--repeats",
        "--init missing": "no such file",
        "--device cuda:99": "--device",
        "--model x": "--model",
        "--data missing": "no such",
    }.items():
        run_script("train", *flags, *invalid_flags.split()).assert_error(message)
    run_script("train", *flags, "--data", tmp_path).assert_error("contains no slices")

    other = shutil.copytree(slices_directory, tmp_path / "other")
    path = other / "synthetic-0.npz"
    patient = make_small_patient(0)
    patient.image[0, 0, 0, 0] += 1
    np.savez(path, **patient._asdict())
    run_script("train", *flags, "--data", other).assert_error("synthetic-0", "--runs")
    run_script("evaluate", "--runs", root, "--data", other).assert_error("other data")
    np.savez(path, image=patient.image, label=patient.label.clip(0, 3))
    run_script("train", *flags, "--data", other).assert_error(path.name, "unknown label 3")
    path.write_bytes(path.read_bytes()[:9999])
    run_script("train", *flags, "--data", other).assert_error(path.name, "again")
    assert expected == {path: path.read_bytes() for path in root.glob("*/fold*/*.*")}


def test_out_of_memory_suggests_smaller_batch(train_tiny, monkeypatch):
    def allocate(logits, labels):
        return paper_loss(logits, labels) + torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setitem(train.RECIPES, "paper", replace(train.PAPER, compute_loss=allocate))
    train_tiny().assert_error("--batch-size")


@pytest.mark.parametrize("name, target", [("paper", "structures"), ("tuned", "regions")])
def test_step_never_synchronises_with_host(name, target, monkeypatch):
    """Meta tensors have no values, so any operation that would block on a GPU raises."""
    recipe = train.RECIPES[name]
    slices = data.load(phantom.cohort(2), recipe.pipeline.preprocess)
    settings = dict(model="unet", target=target, batch_size=64)
    run = Run(Path(), make_checkpoint(slices, recipe.pipeline.name, **settings), slices)
    saved = []
    run.save_checkpoint = lambda model, optimizer, *args: saved.append((model, optimizer))
    run.progress_logger.record_step = lambda *args: False  # it reads the loss every five seconds
    monkeypatch.setattr(train, "validate_model", lambda *args: {})
    # Fused Adam has a meta kernel, but rejects the device.
    adam_module = sys.modules["torch.optim.adam"]
    monkeypatch.setattr(adam_module, "_device_dtype_check_for_fused", lambda *args: None)

    train.train(run, recipe, slices, [torch.device("meta")])
    ((model, optimizer),) = saved
    assert len(optimizer.state) == len(list(model.parameters()))
