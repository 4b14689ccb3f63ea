"""Corrupt, unsafe and unwritable checkpoints."""

import os

import pytest
import torch

from tests.helpers import RUN, load_run
from unet_kit.inference.checkpoint import load_checkpoint
from unet_kit.utils.errors import UserError


def test_corrupt_and_unsafe_checkpoints_are_rejected(study, tmp_path):
    class Unsafe:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    path = tmp_path / "x.pt"
    content = (study[0] / RUN / "checkpoint.pt").read_bytes()
    weight = load_run(study[0]).weights["head.weight"].numpy().tobytes()
    for corrupt in (b"", content[:-500], content.replace(weight, bytes(len(weight)))):
        path.write_bytes(corrupt)
        with pytest.raises(UserError, match="x.pt.*Restore"):
            load_checkpoint(path)
    for content, message in [(Unsafe(), "run code"), ({"format": 99}, "Upgrade"), ({}, "missing")]:
        torch.save(content, path)
        with pytest.raises(UserError, match=message):
            load_checkpoint(path)
    assert not (tmp_path / "executed").exists()


def test_full_disk_keeps_old_checkpoint(study, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "checkpoint.pt"
    path.write_text("old")
    checkpoint = load_run(study[0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write .*checkpoint.pt.*disk space"):
            checkpoint.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
