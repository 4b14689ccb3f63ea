"""Compare our speed with Keras, PyTorch, MedPy and nibabel. Run it on idle Linux or macOS.

    python benchmarks/speed.py --all --scans BRATS_DIRECTORY    # every row; needs medpy and nibabel
    python benchmarks/speed.py --keras-python ENV/bin/python    # with Keras from that environment
    python benchmarks/speed.py --device cuda --batch-size 64    # on a GPU, against PyTorch

Every baseline gets the dtype that we select for the machine.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import patients
from benchmarks.job import TITLES, Job, measure_seconds
from unet_inception import MODELS
from unet_kit.utils import cli, devices, logger
from unet_kit.utils.tables import Table, format_markdown

MODEL_TITLES = {"inception": "Inception", "unet": "U-Net"}
FORWARD_PASSES = {"training": 3, "inference": 1}  # the arithmetic of each task

# What --all adds for Inception training: flags, and variables that torch and TensorFlow read.
EXTRA_CONFIGURATIONS: list[tuple[str, dict[str, str]]] = [
    ("--width 12 --batch-size 24", {}),
    ("--width 20 --batch-size 8", {}),
]
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    EXTRA_CONFIGURATIONS += [("", {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"})]


def measure_matmul_rate(device: torch.device) -> float:
    """Return the FLOP/s on large matrices, with the faster of torch's two libraries."""
    size = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=device, dtype=devices.get_compute_dtype(device))

    def multiply_matrices() -> float:
        return (a @ b.T)[0, 0].item()

    def convolve_1x1() -> float:
        images = a.view(-1, 16, 16, size).movedim(3, 1)
        return F.conv2d(images, b[:, :, None, None])[0, 0, 0, 0].item()

    seconds = min(measure_seconds(multiply_matrices, 1), measure_seconds(convolve_1x1, 1))
    return 2 * size**3 / seconds


def count_flops(model: str, width: int) -> int:
    """Count the operations for one slice in the plain network."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        MODELS[model](width=width)(torch.zeros(1, 4, 128, 128))
    return counter.get_total_flops()


def build_column(task: str, results: dict[Job, dict[str, float]], rate: float) -> dict[str, str]:
    """Format one network's results on one task. The first job is the kit's."""
    kit, *baselines = results
    speed = results[kit][task]
    cells = {TITLES[kit.implementation]: f"{speed:.4g}"}
    for tuned, suffix in [(False, ""), (True, ", with our allocator setting")]:
        speeds = {job: results[job][task] for job in baselines if job.tune_allocator == tuned}
        for job in speeds:
            cells[TITLES[job.implementation] + suffix] = f"{speeds[job]:.4g}"
        if speeds:
            cells[f"speed-up over the best{suffix}"] = f"{speed / max(speeds.values()):.2f}×"

    limit = rate / count_flops(kit.model, kit.width) / FORWARD_PASSES[task]
    cells[f"fraction of the matrix-multiply rate, {rate / 1e9:.0f} GFLOP/s"] = (
        f"{speed / limit:.0%}"
    )
    if task == "training":
        memory = results[kit]["memory"] / 1e9
        smallest = min(results[job]["memory"] for job in baselines) / 1e9
        cells["peak GB: unet-inception; the smallest baseline"] = f"{memory:.2f}; {smallest:.2f}"
    return cells


def compare_networks(kit_job: Job, models: list[str], keras_python: str | None) -> Table:
    """Return the slices per second of each implementation."""
    rate = measure_matmul_rate(devices.select_devices(kit_job.device)[0])
    interpreters = {"torch": sys.executable, "compiled": sys.executable}
    if keras_python and kit_job.device == "cpu":
        interpreters["keras"] = keras_python
    jobs = [kit_job]
    for tuned in [False, True] if kit_job.device == "cpu" else [False]:
        for name, python in interpreters.items():
            jobs.append(kit_job._replace(implementation=name, python=python, tune_allocator=tuned))

    rows: dict[str, dict[str, str]] = {}
    for model in models:
        results = {}
        for job in [job._replace(model=model) for job in jobs]:
            results[job] = job.measure()
            logger.info(f"{model}, {job.implementation}: {results[job]}")
        for task in FORWARD_PASSES if kit_job.inference else ["training"]:
            for name, cell in build_column(task, results, rate).items():
                rows.setdefault(name, {"": name})[f"{MODEL_TITLES[model]} {task}"] = cell
    return list(rows.values())


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("measurements")
    add("--all", action="store_true", help="also train Inception at two other widths, and on AVX2")
    add("--scans", type=Path, help="BraTS patients, for the rows that need real scans")
    add("--model", nargs="+", choices=MODEL_TITLES, default=list(MODEL_TITLES), help="the networks")
    add("--width", type=int, default=32, help="of the networks")
    add("--batch-size", type=int, default=16, help="slices per step")
    add("--training", action="store_true", help="skip inference")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the networks run")
    add("--keras-python", help="an interpreter with TensorFlow (default: this one, if it has it)")
    args = parser.parse_args()
    keras_python = args.keras_python or (sys.executable if find_spec("tensorflow") else None)

    device = devices.select_devices(args.device)[0]
    dtype = str(devices.get_compute_dtype(device)).removeprefix("torch.")
    step_count = 262 if args.device == "cuda" else 16  # on a GPU, an epoch of the paper's study
    job = Job("kit", "", args.width, args.batch_size, args.device, dtype, step_count)
    job = job._replace(inference=not args.training)

    print(f"Slices per second in {dtype}, at width {args.width} and batch size {args.batch_size}\n")
    print(format_markdown(compare_networks(job, args.model, keras_python)), end="\n\n", flush=True)

    if args.all:
        command = [sys.executable, __file__, "--model", "inception", "--training"]
        command += ["--keras-python", keras_python] if keras_python else []
        for flags, variables in EXTRA_CONFIGURATIONS:
            subprocess.run(command + flags.split(), env=os.environ | variables, check=True)
    if args.scans:
        print(format_markdown(patients.measure_patients(args.scans)))


if __name__ == "__main__":
    cli.run_command(main)
