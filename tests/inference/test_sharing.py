"""weights.pt."""

import numpy as np

import unet_kit
from tests.helpers import make_small_patient, requires_nifti, write_patient
from unet_kit.inference.checkpoint import load_checkpoint

RUN = "runs/unet-structures/fold0"


@requires_nifti
def test_weights_file_has_no_names_and_predicts_like_checkpoint(train_tiny, tmp_path):
    def train_generation(directory, seeds, *flags):
        directory.mkdir()
        for seed in seeds:
            patient = make_small_patient(seed)._asdict()
            np.savez(directory / f"secret{seed}.npz", subject=f"private{seed // 2}", **patient)
        result = train_tiny("--data", directory, "--runs", directory / "runs", *flags)
        content = (directory / RUN / "weights.pt").read_bytes()
        assert b"secret" in (directory / RUN / "checkpoint.pt").read_bytes()
        assert b"secret" not in content and b"private" not in content
        return result.stderr

    train_generation(tmp_path / "a", range(4))
    for name in ("checkpoint.pt", "weights.pt"):
        stderr = train_generation(
            tmp_path / name, range(4, 8), "--init", tmp_path / "a" / RUN / name
        )
        assert ("has no patient names" in stderr) == (name == "weights.pt")
    runs = [
        load_checkpoint(tmp_path / name / RUN / "weights.pt")
        for name in ("checkpoint.pt", "weights.pt")
    ]
    assert runs[0].hash_weights() == runs[1].hash_weights() and not runs[0].optimizer
    assert [len({scan.subject for scan in run.ancestors}) for run in runs] == [2, 2]

    directory = tmp_path / "weights.pt" / RUN
    seed = int(load_checkpoint(tmp_path / "a" / RUN / "checkpoint.pt").train_patients[0][-1])
    write_patient(tmp_path / "renamed", patient=make_small_patient(seed))
    actual, expected = [
        unet_kit.load(directory / name).segment(tmp_path / "renamed")
        for name in ("weights.pt", "checkpoint.pt")
    ]
    assert np.array_equal(actual.probabilities, expected.probabilities)
    assert "in the training data" in actual.note
    assert actual.confidence == {"WT": None, "TC": None, "ET": None}  # the weights are not `tuned`
