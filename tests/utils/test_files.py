"""Atomic writes, escaping in tables, and error reporting."""

import os
from pathlib import Path

import pytest

from unet_kit.utils import files, tables
from unet_kit.utils.errors import UserError, wrap_file_errors


def test_interrupted_write_keeps_old_file(tmp_path):
    (tmp_path / ".a.123.part").write_text("from a killed process")
    os.utime(tmp_path / ".a.123.part", (0, 0))
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), files.atomic_write(tmp_path / "a") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_concurrent_writers_keep_each_others_temporary_files(tmp_path):
    with files.atomic_write(tmp_path / "a") as file:
        files.write_text(tmp_path / "a", "inner")
        file.write(b"outer")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["outer"]


def test_spreadsheet_names_are_restored_only_if_unambiguous():
    names = ["001", "002", "2", "03", "003", "Jose\u0301"]
    assert files.restore_names(["1", "2", "3", "Jos\xe9"], names) == ["001", "2", "3", "Jose\u0301"]


def test_user_text_is_escaped(tmp_path):
    names = ["=1+1", "'a", "-b", 'é, "c"']
    files.write_csv(tmp_path / "t.csv", [{"patient": name, "x": -1.5} for name in names])
    assert (tmp_path / "t.csv").read_text("utf-8").splitlines()[1] == "'=1+1,-1.5"
    assert [row["patient"] for row in files.read_csv(tmp_path / "t.csv")] == names
    latex = tables.format_latex("t", [{"name": r"a_50% & \x"}], [])
    assert r"a\_50\% \& \textbackslash{}x" in latex
    assert r"a\|\*b" in tables.format_markdown([{"name": "a|*b"}])


def test_memory_error_is_not_reported_as_corrupt_file():
    with pytest.raises(UserError, match="Cannot read x: bad header. Fix it."):
        with wrap_file_errors(Path("x"), "Fix it."):
            raise ValueError("bad header")
    with pytest.raises(MemoryError), wrap_file_errors(Path("x"), "Fix it."):
        raise MemoryError


def test_unreadable_slices_do_not_fall_back_to_phantoms(run_script, tmp_path, monkeypatch):
    lstat = Path.lstat

    def deny_slices(path):  # file modes do not stop root
        if path.name == "slices":
            raise PermissionError(13, "Permission denied", str(path))
        return lstat(path)

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "lstat", deny_slices)
        run_script("train").assert_error("Permission denied", "slices")
    Path("slices").symlink_to("unmounted")
    run_script("train").assert_error("slices")
    assert not Path("runs").exists()
