"""Every naming convention gives the same slices, and nothing ambiguous is guessed."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import data
from tests.helpers import (
    NNUNET_NAMES,
    NNUNET_REGIONS,
    NNUNET_STRUCTURES,
    PATIENT,
    SUFFIXES_2017,
    SUFFIXES_2023,
    assert_converted_exactly,
    encode_mask,
    format_names,
    requires_nifti,
    write_nifti,
    write_patient,
)
from unet_kit.scans import discovery

pytestmark = requires_nifti

DECATHLON = {
    "description": "Müller",
    "modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"},
    "labels": {
        "0": "background",
        "1": "edema",
        "2": "non-enhancing tumor",
        "3": "enhancing tumour",
    },
}
SEQUENCES = SUFFIXES_2017[:4]
UPENN = ["FLAIR", "T1", "T1GD", "T2"]
UCSF = ["FLAIR", "T1", "T1c", "T2", "tumor_segmentation"]
BIDS = ["FLAIR", "acq-mprage_T1w", "ce-gad_run-1_T1w", "T2w", "seg"]
LABELS_2017 = "1=core,2=oedema,4=enhancing"
LABELS_WITH_CAVITY = "1=core,2=oedema,3=enhancing,4=background"

LAYOUTS = {  # `names` are for FLAIR, T1, T1C, T2 and the mask
    "2018": {"names": format_names("HGG/p1/p1_{}.nii.gz"), "extra": ["HGG/p1/atlas_t1.nii.gz"]},
    "upper case": {"names": format_names("p1/P1_{}.NII.GZ", map(str.upper, SUFFIXES_2017))},
    "flat": {"names": format_names("p1_{}.nii")},
    "patient 355": {"names": [*format_names("p1/p1_{}.nii", SEQUENCES), "p1/W39_1998_Segm.nii"]},
    "directories": {"names": format_names("p1/p1_{}.nii/57_brain.nii")},
    "seg_new": {"names": format_names("p1/p1_{}.nii", [*SEQUENCES, "seg_new"])},
    "no prefix": {"names": format_names("a/b/p1/{}.nii.gz")},
    "any prefix": {"names": format_names("p1/my scan-{}.nii.gz")},
    "2023": {"names": format_names("p1/p1-{}.nii.gz", SUFFIXES_2023), "values": (1, 2, 3)},
    "nnU-Net": {"names": NNUNET_NAMES, "values": (3, 2, 1), "json": NNUNET_STRUCTURES},
    "nnU-Net regions": {"names": NNUNET_NAMES, "values": (2, 1, 3), "json": NNUNET_REGIONS},
    "UCSF-PDGM": {
        "names": format_names("p1_nifti/p1_{}.nii.gz", UCSF),
        "extra": format_names("p1_nifti/p1_{}.nii.gz", ["T1_bias", "brain_segmentation"]),
    },
    "UPENN-GBM": {
        "names": [*format_names("structural/p1/p1_{}.nii.gz", UPENN), "images_segm/p1_segm.nii.gz"],
        "extra": ["automated_segm/p1_automated_approx_segm.nii.gz"],
    },
    "TCGA": {
        "names": format_names("x/p1_{}.nii.gz", [*UPENN, "GlistrBoost_ManuallyCorrected"]),
        "extra": ["x/p1_GlistrBoost.nii.gz"],
    },
    "BIDS": {"names": format_names("sub-p1/anat/sub-p1_{}.nii.gz", BIDS), "labels": LABELS_2017},
    "BIDS derivative": {
        "names": format_names(
            "sub-p1/anat/sub-p1_{}.nii",
            [f"space-SRI_desc-brain_{suffix}" for suffix in ("FLAIR", "T1w")]
            + ["ce-gad_space-SRI_desc-brain_T1w", "res-1_T2w", "desc-manual_dseg"],
        ),
        "labels": LABELS_2017,
    },
    "T2_FLAIR": {"names": format_names("p1_{}.nii", ["T2_FLAIR", "T1", "T1c", "T2", "seg"])},
    "tumorMask": {
        "names": [*format_names("p1/brain_{}.nii", SUFFIXES_2023[:4]), "p1/x_tumorMask.nii"],
        "values": (1, 2, 3),
    },
    "series descriptions": {
        "names": format_names("p1/{}.nii", ["AX_5_flair", "SE_10_t1", "POST_t1c", "TSE_t2", "seg"])
    },
    "T2-FLAIR channel": {
        "names": NNUNET_NAMES,
        "values": (2, 1, 3),
        "json": NNUNET_REGIONS
        | {"channel_names": dict(enumerate(["T1", "T1c", "T2", "T2-FLAIR"]))},
    },
    "tools": {
        "names": format_names("p1_{}.nii", ["fla_bet", "t1_skull_strip", "CT1", "T2_bias", "seg"]),
        "labels": LABELS_2017,
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_same_slices(name, convert, tmp_path):
    layout = LAYOUTS[name]
    source = tmp_path / "in"
    write_patient(source, layout["names"], layout.get("values", (1, 2, 4)))
    siblings = map(Path(layout["names"][0]).with_name, ["._p1_t1.nii", "a.csv", "a.mha"])
    for path in [*siblings, "template.mha", *layout.get("extra", [])]:
        (source / path).parent.mkdir(exist_ok=True)
        (source / path).write_text("unrelated")
    if "json" in layout:
        (source / "d/dataset.json").write_text(json.dumps(layout["json"]))
    convert(*["--labels", layout["labels"]] if "labels" in layout else []).assert_success()
    assert_converted_exactly(tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_decathlon_json_is_read_in_any_encoding(encoding, convert, tmp_path):
    image = PATIENT.image.swapaxes(0, 1)
    write_nifti(tmp_path / "in/imagesTr/p1.nii.gz", image.astype(np.float32), "RAS")
    write_nifti(tmp_path / "in/imagesTs/p2.nii.gz", image)
    write_nifti(tmp_path / "in/labelsTr/p1.nii.gz", encode_mask(2, 1, 3), "RAS")
    text = json.dumps(DECATHLON, ensure_ascii=False, indent=1)
    (tmp_path / "in/dataset.json").write_text(text, encoding, newline="\r\n")
    convert().assert_success()
    assert_converted_exactly(tmp_path / "out")


@pytest.mark.parametrize(
    "names, values, pattern",
    [
        (format_names("p1-{}.nii", SUFFIXES_2023), (1, 2, 4), "1=NAME,2=NAME,4=NAME.*cavity"),
        (format_names("p1_{}.nii"), (1, 2, 3), "label 3 is unknown.*1=NAME,2=NAME,3=NAME"),
        (format_names("p1_{}.nii", ["flair", *SUFFIXES_2023[1:]]), (1, 2, 3), "convention is"),
        (format_names("BraTS-PED-1-000/p1-{}.nii", SUFFIXES_2023), (2, 3, 1), "From 2024"),
    ],
)
def test_unknown_label_map_requires_labels_flag(names, values, pattern, convert, tmp_path):
    write_patient(tmp_path / "in", names, values)
    status, _, stderr = convert()
    assert status == 1 and "--labels" in stderr and re.search(pattern, stderr), stderr
    convert("--labels", "{}=core,{}=edema,{}=enhancing".format(*values)).assert_success()
    assert_converted_exactly(tmp_path / "out")


@pytest.mark.parametrize(
    "names, pattern",
    [
        (NNUNET_NAMES, "dataset.json"),
        (format_names("p1_{}.nii", SEQUENCES), "no mask"),
        ([*format_names("p1_{}.nii", SEQUENCES), "p2_seg.nii"], "no mask"),
        (format_names("p1_{}.nii", [*UPENN, "GlistrBoost"]), "no mask"),
        (format_names("p1_{}.nii", [*UPENN, "automated_approx_segm"]), "no mask"),
        (format_names("Validation/p1_{}.nii", SEQUENCES), "predict.py"),
        (format_names("p1_{}.nii", SEQUENCES[:3]), "no t2"),
        (format_names("p1/{}.nii", ["flair"]), "no t1 or t1c or t2"),
        (format_names("p1_{}.nii", [*SEQUENCES, "t1c"]), "both its t1c"),
        (format_names("p1_{}.nii", [*SEQUENCES, "t1_bet"]), "both its t1"),
        (format_names("p1_{}.nii", ["flair", "t1", "post_t1", "t2"]), "p1_post_t1.nii.*--t1c"),
        (format_names("series{}.nii", range(4)), "(?s)series0.nii.*--flair"),
        (format_names("{}/p1.nii"), "one directory per sequence"),
        (format_names("{0}/p1_{0}.nii"), "one directory per sequence"),
        (format_names("volume_1_slice_{}.h5", range(5)), "Kaggle's .h5"),
        (format_names("p1/VSD.{}.mha"), "SimpleITK"),
        (format_names("p1/{}.dcm"), "dcm2niix"),
        (format_names("p1/{}.tif"), "TIFF"),
        (format_names("p1/{}.hdr"), "Analyze"),
        (format_names("p1/{}.mgz"), "FreeSurfer"),
    ],
)
def test_ambiguous_layout_is_rejected_with_hint(names, pattern, convert, tmp_path):
    write_patient(tmp_path / "in", names)
    status, _, stderr = convert()
    assert status == 1 and re.search(pattern, stderr), stderr
    assert not (tmp_path / "out").exists()


def test_labels_flag_does_not_override_conventions_in_mixed_directory(convert, tmp_path):
    write_patient(tmp_path / "in/old")
    write_patient(tmp_path / "in/upenn", format_names("{}.nii", [*UPENN, "segm"]))
    write_patient(tmp_path / "in/new", format_names("{}.nii", SUFFIXES_2023), (4, 2, 3))
    convert("--labels", LABELS_WITH_CAVITY).assert_success()
    labels = {name: read().label for name, read in data.find_patients(tmp_path / "out").items()}
    assert np.array_equal(labels["old"], PATIENT.label)
    assert np.array_equal(labels["upenn"], PATIENT.label)
    assert np.array_equal(labels["new"], encode_mask(0, 2, 4))  # its core is a cavity


@pytest.mark.parametrize("suffix", ["segm", "seg"])  # with and without a known convention
def test_labels_flag_that_erases_tumour_is_rejected(suffix, convert, tmp_path):
    write_patient(tmp_path / "in/p1", format_names("{}.nii", [*UPENN, suffix]))
    convert("--labels", LABELS_WITH_CAVITY).assert_error("erases 4", "--force")


def test_ignore_label_is_not_offered_as_background(convert, tmp_path):
    write_patient(tmp_path / "in", NNUNET_NAMES, (4, 2, 1))
    description = NNUNET_STRUCTURES | {"labels": NNUNET_STRUCTURES["labels"] | {"ignore": 4}}
    (tmp_path / "in/d/dataset.json").write_text(json.dumps(description))
    result = convert()
    result.assert_error("unannotated")
    assert "background" not in result.stderr


def test_unreadable_paths_are_reported(convert, tmp_path, monkeypatch):
    write_patient(tmp_path / "in/valid")
    write_patient(tmp_path / "in/private")
    (tmp_path / "in/moved").symlink_to(tmp_path / "missing")
    scandir = os.scandir

    def deny_private(path):  # file modes do not stop root
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_private)
    result = convert()
    result.assert_error("moved", "broken link")
    result.assert_error("private", "denied")
    assert "1 converted; 2 skipped" in result.stdout


def test_discovery_lists_each_directory_once(tmp_path, monkeypatch):
    for index in range(50):
        (tmp_path / f"p{index}").mkdir()
        for name in format_names("{}.nii", SEQUENCES):
            (tmp_path / f"p{index}" / name).touch()
    listed = []
    iterdir = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed.append(path) or iterdir(path))
    assert len(discovery.find_cases([tmp_path])) == 50
    assert len(listed) == len(set(listed))
