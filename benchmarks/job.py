"""One throughput measurement, which runs in its own process and prints its result as JSON.

The Keras baseline imports this in an environment without torch, on an older Python.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]

TITLES = {
    "kit": "unet-inception",
    "keras": "Keras",
    "torch": "PyTorch, channels-last",
    "compiled": "PyTorch with torch.compile",
}
MODULES = {
    "kit": "benchmarks.throughput",
    "keras": "benchmarks.plain_keras",
    "torch": "benchmarks.plain_torch",
    "compiled": "benchmarks.plain_torch",
}
# The allocator setting of devices.configure_process, as glibc's environment variables.
ALLOCATOR_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}

type Step = Callable[[], object]


class Job(NamedTuple):
    implementation: str  # a key of TITLES
    model: str
    width: int
    batch_size: int = 16
    device: str = "cpu"
    dtype: str = "bfloat16"  # for the baselines: the one that we select on this device
    step_count: int = 16  # per epoch. So few give checkpoints more weight than in a real run.
    inference: bool = True
    duration: float = 3  # seconds for which a step is repeated
    tune_allocator: bool = False
    python: str = sys.executable

    def measure(self, timeout: float | None = None) -> dict[str, float]:
        arguments = ["-m", MODULES[self.implementation], json.dumps(self)]
        # By default TensorFlow enables oneDNN only on recent CPUs, though older ones gain too.
        variables = {"TF_ENABLE_ONEDNN_OPTS": "1"}
        if self.tune_allocator:
            variables |= ALLOCATOR_VARIABLES
        return run_in_subprocess(arguments, timeout, self.python, os.environ | variables)


def run_in_subprocess(
    arguments: list[str], timeout: float | None, python: str = sys.executable, env: Any = None
) -> Any:
    """Run a script, and return the JSON on the last line of its output."""
    process = subprocess.run(
        [python, *arguments], capture_output=True, text=True, timeout=timeout, env=env, cwd=ROOT
    )
    if process.returncode:
        message = process.stderr.strip() or f"status {process.returncode}"
        raise RuntimeError(message.splitlines()[-1])
    return json.loads(process.stdout.splitlines()[-1])


def measure_seconds(function: Step, duration: float = 3) -> float:
    """Return the median time of at least three calls, after two for warm-up."""
    function()
    function()
    times: list[float] = []
    while len(times) < 3 or sum(times) < duration:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def get_peak_memory(device: str) -> int:
    """Return the peak memory of this process in bytes."""
    if device == "cuda":
        import torch

        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":  # which has no `resource`
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure_baseline(job: Job, build_steps: Callable[[Job], tuple[Step, Step]]) -> dict[str, float]:
    """Time a step on one fixed batch, with no loading, logging or checkpoints."""
    initial_memory = get_peak_memory(job.device)
    train_step, inference_step = build_steps(job)
    results = {"training": job.batch_size / measure_seconds(train_step, job.duration)}
    results["memory"] = get_peak_memory(job.device) - initial_memory
    if job.inference:
        results["inference"] = job.batch_size / measure_seconds(inference_step, job.duration)
    return results
