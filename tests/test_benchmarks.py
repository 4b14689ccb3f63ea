"""benchmarks/gpu.py, on whichever devices are available."""

import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's MPS")


@pytest.mark.parametrize(
    "device, trial_count",
    [("cpu", 8), pytest.param("cuda", 8, marks=cuda), pytest.param("mps", 2, marks=mps)],
)
def test_every_path_learns_and_matches_cpu(device, trial_count):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--device", device]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.stdout.count("passed") == trial_count, process.stdout + process.stderr
    assert "speed-up" in process.stdout


def test_one_failure_does_not_stop_other_trials(run_script, monkeypatch):
    def run_trial(arguments, timeout):
        assert timeout is None  # on a CPU, the verdict must not depend on the machine's speed
        if "float16" in arguments:
            raise RuntimeError("no such kernel")
        return [{"verdict": "passed"}]

    def time_out(job, timeout):
        raise subprocess.TimeoutExpired("job", 1)

    monkeypatch.setattr("benchmarks.gpu.run_in_subprocess", run_trial)
    monkeypatch.setattr("benchmarks.gpu.Job.measure", time_out)
    status, stdout, _ = run_script("benchmarks.gpu", "--device", "cpu")
    assert (status, stdout.count("passed")) == (1, 3)
    assert "FAILED: no such kernel" in stdout and "FAILED: timeout" in stdout
