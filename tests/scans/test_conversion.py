"""What convert.py writes, replaces and withdraws."""

import gzip
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
lazy import nibabel as nib

import data
from tests.helpers import (
    AFFINE,
    PATIENT,
    encode_mask,
    format_names,
    make_small_patient,
    requires_nifti,
    write_nifti,
    write_patient,
)
from unet_kit.dataset.subject_table import read_subject_table
from unet_kit.scans import conversion
from unet_kit.utils.errors import UserError

pytestmark = requires_nifti


def test_invalid_patients_are_skipped_and_only_changes_are_converted(convert, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    for name in [*"valid truncated corrupt moved coarse huge taken".split(), os.fsdecode(b"\xe9")]:
        write_patient(source / name, format_names("{}.nii.gz"))
    content = (source / "valid/t1.nii.gz").read_bytes()
    (source / "truncated/t1.nii.gz").write_bytes(content[:5000])
    (source / "corrupt/t1.nii.gz").write_bytes(content[:-8] + bytes(4) + content[-4:])  # its CRC
    write_nifti(source / "moved/seg.nii.gz", PATIENT.label, affine=AFFINE + np.eye(4, k=3))
    write_nifti(source / "coarse/seg.nii.gz", PATIENT.label[::2])
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (source / "huge/t2.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    output.mkdir()
    np.savez(output / "taken.npz", custom=1)

    result = convert()
    assert {path.stem for path in output.glob("*.npz")} == {"valid", "taken", r"\xe9"}
    assert "6 skipped" in result.stdout
    result.assert_error("huge", "1024")
    result.assert_error("moved", "71.0", "70.0", "copy the FLAIR's header")
    result.assert_error("coarse", "nearest neighbour")
    assert zipfile.ZipFile(output / "taken.npz").namelist() == ["custom.npy"]

    assert "valid: up to date" in convert().stderr
    write_nifti(source / "valid/seg.nii.gz", encode_mask(2, 2, 4))
    assert "valid: replaced" in convert().stderr
    assert 1 not in data.read(output / "valid.npz").label


def test_slices_of_missing_or_rejected_scans_are_withdrawn(convert, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    for seed, name in enumerate(["kept", "removed", "renamed", "rejected"]):
        write_patient(source / name, patient=make_small_patient(seed))
    write_patient(tmp_path / "second/other", patient=make_small_patient(4))
    convert().assert_success()
    convert(source="second").assert_success()
    np.savez(output / "custom.npz", **make_small_patient(6)._asdict())

    shutil.move(source / "removed", tmp_path / "removed")
    (source / "renamed").rename(source / "new")
    (source / "rejected/t1.nii").write_text("corrupt")
    assert convert().stderr.count(": withdrawn") == 3
    assert set(data.find_patients(output)) == {"kept", "new", "other", "custom"}
    assert len(list(output.glob("*.npz*"))) == 7
    (output / "conversions.json").rename(tmp_path / "manifest")  # as after `cp slices/*.npz*`
    assert set(data.find_patients(output)) == {"kept", "new", "other", "custom"}
    (tmp_path / "manifest").rename(output / "conversions.json")

    shutil.move(tmp_path / "removed", source / "removed")
    convert(source="in/removed").assert_success()
    assert set(data.find_patients(output)) == {"kept", "new", "other", "custom", "removed"}

    write_patient(tmp_path / "second/kept", patient=make_small_patient(7))
    convert(source="second").assert_error("kept.npz", "another patient")
    assert np.array_equal(data.find_patients(output)["kept"]().image, make_small_patient(0).image)


def test_training_rejects_unfinished_conversion(convert, train_tiny, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    for seed in range(2):
        write_patient(tmp_path / f"in/p{seed}", patient=make_small_patient(seed))
    convert()
    with monkeypatch.context() as patch:
        patch.setattr(conversion, "convert_case", interrupt)
        assert convert().status == 130
    train_tiny("--data", tmp_path / "out").assert_error("did not finish", "convert.py")
    convert()
    train_tiny("--data", tmp_path / "out").assert_success()


@pytest.mark.parametrize("second_source", ["in", "other site"])
def test_same_name_never_overwrites_another_patient(second_source, convert, tmp_path):
    write_patient(tmp_path / "in/001")
    convert().assert_success()
    shutil.rmtree(tmp_path / "in")
    write_patient(tmp_path / second_source / "001", patient=make_small_patient(1))
    convert(source=second_source).assert_error("001.npz", "another patient")
    assert np.array_equal(data.find_patients(tmp_path / "out")["001"]().image, PATIENT.image)


def test_swapped_files_with_equal_size_and_time_are_not_up_to_date(convert, tmp_path):
    write_patient(tmp_path / "in/p")
    t1, t2 = tmp_path / "in/p/t1.nii", tmp_path / "in/p/t2.nii"
    for path in (t1, t2):
        os.utime(path, (0, 0))
    convert()
    t1.rename(tmp_path / "spare")
    t2.rename(t1)
    (tmp_path / "spare").rename(t2)
    assert "1 replaced" in convert("--force").stdout
    assert np.array_equal(data.read(tmp_path / "out/p.npz").image[:, 1], PATIENT.image[:, 3])


def test_format_2_manifest_keeps_archives_withdrawn(convert, tmp_path):
    for seed in range(2):
        write_patient(tmp_path / f"in/p{seed}", patient=make_small_patient(seed))
    convert()
    (tmp_path / "out/conversions.json").unlink()
    manifest = {"unfinished": [], "origins": {}, "withdrawn": ["p1.npz"]}
    (tmp_path / "out/.conversions.json").write_text(json.dumps(manifest))
    assert list(data.find_patients(tmp_path / "out")) == ["p0"]
    convert(source="in/p0").assert_success()
    assert list(data.find_patients(tmp_path / "out")) == ["p0"]


def write_visits(root, pattern, visits):
    for seed, (subject, visit) in enumerate((a, b) for a in ("P1", "P2") for b in visits):
        names = format_names(pattern.format(subject=subject, visit=visit) + "{}.nii")
        write_patient(root, names, patient=make_small_patient(seed))


def list_fold_patients(directory):
    slices = data.load(data.find_patients(directory))
    return sorted(data.split(slices, fold, 2, 0, "patients")[1] for fold in (0, 1))


@pytest.mark.parametrize(
    "pattern, visits",
    [
        ("{subject}/{visit}/{subject}_", ["2021-01-15", "2022-01-15"]),
        ("{subject}/{visit}/{subject}_", ["first", "second"]),
        ("{subject}/{visit}/", ["baseline", "followup"]),
        ("{visit}/{subject}_", ["Timepoint_1", "Timepoint_2"]),
    ],
)
def test_visits_share_fold(pattern, visits, convert, tmp_path):
    write_visits(tmp_path / "in", pattern, visits)
    convert().assert_success()
    expected = [[f"{subject}_{visit}" for visit in visits] for subject in ("P1", "P2")]
    assert list_fold_patients(tmp_path / "out") == expected


def test_invisible_differences_do_not_split_a_subject(tmp_path):
    table = tmp_path / "subjects.csv"
    table.write_text("patient,subject\na,S 1\n  \nb,S\xa01\nc,S  1\n", "utf-8")
    assert read_subject_table(table, list("abc")) == dict.fromkeys("abc", "S 1")
    table.write_text("patient,subject\na,S1\nb,S1\u200b\n", "utf-8")
    with pytest.raises(UserError, match="invisible character"):
        read_subject_table(table, list("ab"))


def test_ambiguous_visits_require_subjects_table(convert, tmp_path):
    write_visits(tmp_path / "in", "{subject}_{visit}_", ["1", "2"])
    convert().assert_error("P1_1, P1_2", "--subjects")
    table = tmp_path / "subjects.csv"
    table.write_text("\ufeffPatient, Subject\r\nP1_1,a\r\nP1_2,b\r\nP2_1,a\r\n")
    convert("--subjects", table).assert_error("no subject for P2_2")
    table.write_text(table.read_text() + "p2_2,b\n")
    convert("--subjects", table).assert_success()
    assert "4 up to date" in convert().stdout  # the archives keep their subjects
    assert list_fold_patients(tmp_path / "out") == [["P1_1", "P2_1"], ["P1_2", "P2_2"]]
