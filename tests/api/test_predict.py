"""predict.py."""

import json

import numpy as np
import pytest
from scipy import ndimage
lazy import nibabel as nib

import data
import phantom
from predict import build_tiles
from tests.helpers import (
    NNUNET_NAMES,
    NNUNET_STRUCTURES,
    PATIENT,
    SUFFIXES_2017,
    SUFFIXES_2023,
    format_names,
    make_affine,
    make_small_patient,
    read_nifti,
    requires_nifti,
    write_nifti,
    write_patient,
)
from unet_kit.api import model
from unet_kit.inference.checkpoint import INCLUDED_PATH, load_checkpoint
from unet_kit.scans import discovery, loading
from unet_kit.utils.files import write_csv
from unet_kit.visualization import overlays

pytestmark = requires_nifti
SEQUENCES = SUFFIXES_2017[:4]


def test_mask_has_input_grid_and_labels(predict, oracle, read_rows, tmp_path):
    write_patient(tmp_path / "in/a", axes="SRA")
    write_patient(tmp_path / "in/=b", format_names("{}.nii", SUFFIXES_2023), (1, 2, 3), axes="RPI")
    assert predict().assert_success().stdout.count("1.000") == 6
    for name in ("a", "=b"):
        actual = nib.load(tmp_path / f"out/{name}.nii.gz")
        expected = nib.load(tmp_path / f"in/{name}/seg.nii")
        assert actual.get_data_dtype() == np.uint8
        assert actual.header.get_zooms() == expected.header.get_zooms()
        assert np.array_equal(actual.affine, expected.affine)
        assert np.array_equal(actual.dataobj, expected.dataobj)
        volume = float(read_rows()[name]["et_ml"])
        assert volume == pytest.approx((PATIENT.label == 4).sum() * 0.072)


def test_included_weights_give_same_mask_in_any_orientation(run_script, tmp_path):
    assert INCLUDED_PATH.stat().st_size <= 10e6
    identities = load_checkpoint(INCLUDED_PATH).get_training_identities()
    assert all(identity.fingerprint for identity in identities)
    masks = []
    for axes in ("LPS", "ASR"):
        names = format_names("p1_{}.nii", SEQUENCES)
        write_patient(tmp_path / axes, names, axes=axes)
        paths = dict(zip(data.SEQUENCES, names, strict=True))
        flags = [f"--{key}={tmp_path / axes / name}" for key, name in paths.items()]
        run_script("predict", *flags, "--out", tmp_path / axes).assert_success()
        masks.append(nib.as_closest_canonical(nib.load(tmp_path / axes / "p1.nii.gz")).get_fdata())
    assert masks[0].any() and np.array_equal(*masks)


def test_invalid_qform_and_time_unit_are_ignored(predict, oracle, tmp_path):
    write_patient(tmp_path / "in/a")
    path = tmp_path / "in/a/flair.nii"
    content = path.read_bytes()
    header = nib.Nifti1Header(content[:348])
    header["qform_code"], header["quatern_b"], header["xyzt_units"] = 1, 5, 2 + 56
    path.write_bytes(header.binaryblock + content[348:])
    predict().assert_success()
    assert np.array_equal(nib.load(tmp_path / "out/a.nii.gz").affine, header.get_sform())


def test_interrupted_cohort_resumes(predict, oracle, read_rows, study, tmp_path, monkeypatch):
    save_png = overlays.save_png

    def interrupt_at_b(image, path):
        if path.stem == "b":
            raise KeyboardInterrupt
        save_png(image, path)

    for name in "abc":
        write_patient(tmp_path / "in" / name)
    with monkeypatch.context() as patch:
        patch.setattr(overlays, "save_png", interrupt_at_b)
        assert predict().status == 130
    assert "a" in read_rows() and "b" not in read_rows()
    _, stdout, stderr = predict().assert_success()
    assert "a: already done" in stderr and "b: written" in stderr and stdout.count("1.000") == 9
    oracle.clear()
    assert predict().stdout == stdout and not oracle

    weights = study[0] / "unet-regions/fold0/checkpoint.pt"
    predict("--weights", weights).assert_error("not from these weights", "--overwrite")
    write_patient(tmp_path / "in/b", patient=make_small_patient(6))
    predict().assert_error("b.nii.gz", "scans")
    predict("--overwrite").assert_success()
    assert sorted(read_rows()) == ["a", "b", "c"] and float(read_rows()["b"]["wt_dice"]) < 0.9


def test_prediction_is_not_ground_truth_until_edited(run_script, oracle, tmp_path):
    write_patient(tmp_path, NNUNET_NAMES[:4])
    (tmp_path / "d/dataset.json").write_text(json.dumps(NNUNET_STRUCTURES))
    predict = ["predict", tmp_path / "d", "--out", tmp_path / "d/labelsTr"]
    convert = ["convert", tmp_path / "d", tmp_path / "slices"]
    for flags in ([], [], ["--overwrite"]):
        assert "Dice" not in run_script(*predict, *flags).assert_success().stdout
    run_script(*convert).assert_error("is a prediction")

    mask = nib.load(tmp_path / NNUNET_NAMES[4])
    edited = np.asarray(mask.dataobj).clip(0, 2)
    nib.Nifti1Image(edited, None, mask.header).to_filename(tmp_path / NNUNET_NAMES[4])
    run_script(*convert).assert_success()
    run_script(*predict, "--overwrite").assert_error("input files")


def test_one_sequence_other_than_flair_may_be_missing(predict, oracle, read_rows, study, tmp_path):
    for name in [*SEQUENCES, "t1-t2", "unknown"]:
        missing = ["t1ce"] if name == "unknown" else name.split("-")
        names = [None if suffix in missing else f"{suffix}.nii" for suffix in SUFFIXES_2017]
        write_patient(tmp_path / "in" / f"no {name} 1", names)
    (tmp_path / "in/no unknown 1/post.nii").write_text("?")
    (tmp_path / "in/no t1 1/adc.nii").write_text("another image type")
    result = predict()
    result.assert_error("no flair 1", "FLAIR is required")
    result.assert_error("no t1 or t2")
    result.assert_error("no unknown 1", "post.nii", "--t1c")

    rows = read_rows()
    assert [row["note"][:6] for row in rows.values()] == ["no T1", "no T1C", "no T2"]
    assert sorted(image.any(axis=(0, 2, 3)).argmin() for image in oracle) == [1, 2, 3]
    row = rows["no t1ce 1"]
    assert (row["wt_ml"], row["tc_ml"], row["et_dice"]) == (rows["no t1 1"]["wt_ml"], "", "")
    assert set(np.unique(read_nifti(tmp_path / "out/no t1ce 1.nii.gz"))) == {0, 2}
    weights = study[0] / "unet-regions/fold0/checkpoint.pt"
    predict("--weights", weights, "--overwrite").assert_error("no t1 1", "need all four")


def test_training_patients_are_recognised_by_image(predict, study, tmp_path):
    for seed in range(4):
        names = format_names("{}.nii", SEQUENCES)
        write_patient(tmp_path / f"in/p{seed}", names, patient=make_small_patient(seed))
    stdout = predict("--weights", *study[0].glob("unet-*/fold0/checkpoint.pt")).stdout
    assert (stdout.count("in the training data"), stdout.count("synthetic")) == (2, 4)


def test_scan_with_skull_is_rejected_and_z_score_is_not(predict, oracle, read_rows, tmp_path):
    image = PATIENT.image
    write_patient(tmp_path / "in/z", patient=PATIENT._replace(image=(image - 300.5) / 200))
    head = image.copy()
    distance = np.stack([ndimage.distance_transform_edt(t1 == 0) for t1 in image[:, 1]])
    head.swapaxes(0, 1)[:, (distance > 2) & (distance < 5)] = image.max()
    write_patient(tmp_path / "in/head", patient=PATIENT._replace(image=head))
    noise = np.random.default_rng(0).integers(1, 200, image.shape, np.int16)
    write_patient(tmp_path / "in/noisy", patient=PATIENT._replace(image=head + noise))
    result = predict("--force")
    result.assert_error("head", "scalp")
    result.assert_error("noisy", "Strip the skull")
    assert list(read_rows()) == ["z"]
    np.testing.assert_allclose(oracle[0], image / 200, atol=1e-5)


def test_tight_crop_is_loaded_unchanged(tmp_path):
    image, label = PATIENT.image[..., 18:-18, 22:-22], PATIENT.label[..., 18:-18, 22:-22]
    write_patient(tmp_path / "p", patient=PATIENT._replace(image=image, label=label))
    (case,) = discovery.find_cases([tmp_path])
    assert np.array_equal(loading.load_scan(case).patient.image, image)


def test_internal_errors_are_not_reported_as_invalid_files(predict, tmp_path, monkeypatch):
    def fail(*args):
        raise errors.pop()

    errors = [IndexError("a bug"), MemoryError()]
    write_patient(tmp_path / "in/a")
    monkeypatch.setattr(model, "segment_patient", fail)
    predict().assert_error("out of memory")
    with pytest.raises(IndexError):
        predict()


def test_truncated_flair_is_rejected(predict, tmp_path):
    patient = phantom.make(5)
    write_patient(tmp_path / "in/p", format_names("{}.nii", SEQUENCES), patient=patient)
    end = int(np.nonzero(patient.label)[0].mean())
    write_nifti(
        tmp_path / "in/p/flair.nii", patient.image[:end, 0], affine=make_affine(patient.spacing)
    )
    predict().assert_error("flair.nii does not cover the whole tumour")
    assert not (tmp_path / "out").exists()


def test_residual_fat_and_other_tumour_types_get_notes(predict, oracle, read_rows, tmp_path):
    image = PATIENT.image.copy()
    depth = np.stack([ndimage.distance_transform_edt(t1 != 0) for t1 in image[:, 1]])
    image[:, 1, :20][(depth[:, :20] > 0) & (depth[:, :20] < 3)] = 1.5 * image[:, 1].max()
    write_patient(tmp_path / "in/fat", patient=PATIENT._replace(image=image))
    write_patient(tmp_path / "in/BraTS-MET-00001-000")
    predict().assert_success()
    fat, metastasis = read_rows()["fat"]["note"], read_rows()["BraTS-MET-00001-000"]["note"]
    assert "skull stripping" in fat and "skull" not in metastasis and "metastasis" in metastasis


def test_volume_of_sheared_grid_uses_determinant(predict, oracle, read_rows, tmp_path):
    affine = make_affine(PATIENT.spacing)
    affine[1, 2] = 8
    write_patient(tmp_path / "in/a", affine=affine)
    predict().assert_success()
    assert float(read_rows()["a"]["wt_ml"]) == pytest.approx((PATIENT.label > 0).sum() * 0.072)


@pytest.mark.parametrize("pattern", ["{}_to_SRI_brain.nii", "brain_{}.nii", "{}.nii"])
def test_fixed_file_names_are_named_by_directory(pattern, run_script, oracle, read_rows, tmp_path):
    def predict_files(directory, *flags):
        names = format_names(pattern, SEQUENCES)
        write_patient(directory, names)
        paths = [f"--{key}={directory / name}" for key, name in zip(SEQUENCES, names, strict=True)]
        return run_script("predict", *paths, "--out", tmp_path / "out", *flags)

    for name in ("p1", "p2"):
        predict_files(tmp_path / name).assert_success()
    predict_files(tmp_path / "p1", "--name", "given").assert_success()
    assert list(read_rows()) == ["p1", "p2", "given"]
    predict_files(tmp_path / "p1", "--name", "../given").assert_error("--name")
    predict_files(tmp_path / "p1", "--name", "overview").assert_error("reserved")


@pytest.mark.parametrize("edit", ["none", "n/a", "deleted column"])
def test_table_survives_spreadsheet(edit, predict, oracle, read_rows, tmp_path):
    for name in ("001", "002"):
        write_patient(tmp_path / "in" / name)
    predict()
    expected = {name: row | {"grade": f"G{int(name)}"} for name, row in read_rows().items()}
    rows = [row | {"patient": int(name)} for name, row in expected.items()]
    if edit == "n/a":
        rows[0]["tc_ml"] = "n/a"
    if edit == "deleted column":
        rows = [{key: row[key] for key in row if key != "lesions"} for row in rows]
    write_csv(tmp_path / "out/volumes.csv", rows)

    assert "| 001 " in predict().assert_success().stdout
    predict("--overwrite").assert_success()
    assert read_rows() == expected


def test_overview_is_sorted_by_confidence(tmp_path):
    rows = []
    for name, confidence in {"a": "0.9", "b": "0.4", "c": "0.7"}.items():
        (tmp_path / f"{name}.png").touch()
        rows.append({"patient": name, "wt_ml": "1.26", "wt_confidence": confidence, "note": ""})
    tiles = build_tiles(rows, tmp_path)
    assert [tile.lines[0] for tile in tiles] == ["b", "c", "a"]
    assert tiles[0].lines[1:] == ["1.3 mL", "confidence 0.40"]
