"""Shared fixtures, and the hook that makes `pytest test_all.py` also collect tests/."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import data
from tests.helpers import PATIENT_NAMES, ROOT, TINY_FLAGS, CommandResult, make_small_patient
from unet_kit.utils import cli, logger


def pytest_configure(config):
    if [Path(arg).name for arg in config.args] == ["test_all.py"]:
        config.args.append(str(ROOT / "tests"))


@pytest.fixture
def run_script(capsys, monkeypatch):
    """Run a script's entry point in this process, which saves the import time."""

    def run(script, *args):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        status = 0
        try:
            cli.run_command(importlib.import_module(script).main)
        except SystemExit as error:
            status = error.code
        finally:
            logger.handlers = []
            logger.setLevel("NOTSET")
        return CommandResult(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def slices_directory(tmp_path_factory):
    """Four small patients, whose names need escaping in tables."""
    directory = tmp_path_factory.mktemp("slices")
    for seed, name in enumerate(PATIENT_NAMES):
        np.savez(directory / f"{name}.npz", **make_small_patient(seed)._asdict())
    return directory


@pytest.fixture
def slices(slices_directory):
    return data.load(data.find_patients(slices_directory))


@pytest.fixture(scope="session")
def study(slices_directory, tmp_path_factory):
    """The four variants on two folds, from two torchrun ranks: (directory, flags, process)."""
    root = tmp_path_factory.mktemp("runs")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    grid_flags = "--model all --target all --fold all".split()
    flags = [*grid_flags, "--data", slices_directory, "--runs", root, *TINY_FLAGS]
    command = [*torchrun, "--nproc-per-node", "2", ROOT / "train.py", *flags]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return root, flags, process


@pytest.fixture
def train_tiny(run_script, slices_directory, tmp_path):
    """Train a tiny U-Net into tmp_path/runs. Later flags override earlier ones."""

    def train(*flags):
        path_flags = ["--data", slices_directory, "--runs", tmp_path / "runs"]
        return run_script("train", "--model", "unet", *path_flags, *TINY_FLAGS, *flags)

    return train


@pytest.fixture
def convert(run_script, tmp_path):
    """Convert tmp_path/in, or another `source`, into tmp_path/out."""

    def run(*flags, source="in"):
        return run_script("convert", tmp_path / source, tmp_path / "out", *flags)

    return run
