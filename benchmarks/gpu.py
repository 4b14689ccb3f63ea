"""Test every GPU code path on phantoms, time the training, and print tables for a report.

    python benchmarks/gpu.py                    # needs no data and no extras
    python benchmarks/gpu.py --device cpu       # at a tiny size, to test this script

Each trial has its own process and, on a GPU, a timeout, so one failure does not stop the others.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.job import TITLES, Job, run_in_subprocess
from benchmarks.trials import CODE_PATHS, run_trials
from unet_kit.utils import cli, devices
from unet_kit.utils.tables import format_markdown

TIMEOUT = 300  # seconds per process, most of which goes to compilation


def get_timeout(device: str) -> int | None:
    """The CPU mode has none, so that its verdict does not depend on the machine's speed."""
    return None if device == "cpu" else TIMEOUT


def format_failure(error: Exception) -> str:
    reason = "timeout" if isinstance(error, subprocess.TimeoutExpired) else str(error)[:200]
    return f"FAILED: {reason}"


def check_code_path(code_path: str, device: str) -> list[dict[str, Any]]:
    arguments = [__file__, "--device", device, "--path", code_path]
    try:
        rows = run_in_subprocess(arguments, get_timeout(device))
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        rows = [{"verdict": format_failure(error)}]
    return [{"path": code_path, **row} for row in rows]


def measure_training(device: torch.device) -> list[dict[str, str]]:
    """Time the paper's Inception network and batch size."""
    dtype = str(devices.get_compute_dtype(device)).removeprefix("torch.")
    job = Job("kit", "inception", 32, 64, device.type, dtype, step_count=128, inference=False)
    implementations = ["kit", "torch", "compiled"]
    if device.type == "cpu":
        job = job._replace(width=2, batch_size=2, step_count=2, duration=0)
        implementations.remove("compiled")

    speeds = {}
    cells = {}
    for name in implementations:
        try:
            results = job._replace(implementation=name).measure(get_timeout(device.type))
            speeds[name] = results["training"]
            cells[TITLES[name]] = f"{speeds[name]:.0f}"
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            cells[TITLES[name]] = format_failure(error)

    if len(speeds) == len(implementations):
        cells["speed-up over the best"] = f"{speeds.pop('kit') / max(speeds.values()):.2f}×"
    return [{"Inception training": name, "slices per second": cells[name]} for name in cells]


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("environment")
    add("--device", choices=["cuda", "mps", "cpu"], default="cuda", help="cpu tests this script")
    add("--path", choices=[*CODE_PATHS, "float32"], help="run only this one, and print JSON")
    args = parser.parse_args()
    if args.path:
        print(json.dumps(run_trials(args.path, args.device)))
        return

    selected = devices.select_devices(args.device)
    name = torch.cuda.get_device_name(selected[0]) if args.device == "cuda" else args.device
    print(f"{len(selected)} × {name}, torch {torch.__version__}, synthetic data\n", flush=True)

    code_paths = ["float32"] if args.device == "mps" else CODE_PATHS
    with ThreadPoolExecutor(len(code_paths)) as pool:
        results = pool.map(partial(check_code_path, device=args.device), code_paths)
        trials = [row for rows in results for row in rows]
    print(format_markdown(trials) + "\n", flush=True)

    speeds = measure_training(selected[0])
    print(format_markdown(speeds))
    if "FAILED" in str([trials, speeds]):
        sys.exit(1)


if __name__ == "__main__":
    cli.run_command(main)
