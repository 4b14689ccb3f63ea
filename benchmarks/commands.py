"""Time the commands against an earlier commit, both with that commit's weights. Needs a git clone.

    python benchmarks/commands.py --scans BRATS_DIRECTORY --slices slices --runs runs-study

The earlier commit must be able to read --slices and --runs. Run this on an idle machine.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.job import ROOT
from benchmarks.patients import run_script, time_call
from unet_kit.scans import discovery
from unet_kit.utils import cli, logger
from unet_kit.utils.files import read_csv
from unet_kit.utils.tables import format_markdown

LAPTOP_FLAGS = "--recipe tuned --target regions --width 8 --minutes 5"  # from 0.2.0's README

type Measure = Callable[[Path, Path], float]  # (checkout, empty output directory) -> seconds


def time_predict(directories: list[Path], weights: Path, patient_count: int) -> Measure:
    """Run one command per directory, and return the time per patient."""

    def measure(checkout: Path, output: Path) -> float:
        script = checkout / "predict.py"
        options = "--weights", weights, "--out", output
        times = [time_call(run_script, script, directory, *options) for directory in directories]
        return sum(times) / patient_count

    return measure


def time_training_overhead(slices: Path) -> Measure:
    def measure(checkout: Path, output: Path) -> float:
        arguments = *LAPTOP_FLAGS.split(), "--data", slices, "--runs", output
        total = time_call(run_script, checkout / "train.py", *arguments)
        *_, last_epoch = read_csv(next(output.rglob("log.csv")))
        return total - float(last_epoch["seconds"])

    return measure


def time_report(script: str, runs: Path, *arguments: str | Path) -> Measure:
    def measure(checkout: Path, output: Path) -> float:
        shutil.copytree(runs, output, dirs_exist_ok=True)
        return time_call(run_script, checkout / script, "--runs", output, *arguments)

    return measure


def time_help(script: str) -> Measure:
    return lambda checkout, output: time_call(run_script, checkout / script, "--help")


def compare_checkouts(measure: Measure, trial_count: int, checkouts: list[Path]) -> list[float]:
    """Return each checkout's median time. Their trials alternate, so that drift affects both."""
    times: dict[Path, list[float]] = {checkout: [] for checkout in checkouts}
    for checkout in checkouts * trial_count:
        with tempfile.TemporaryDirectory() as output:
            times[checkout].append(measure(checkout, Path(output)))
    return [statistics.median(values) for values in times.values()]


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("inputs; each that is given adds rows")
    add("--commit", default="4392559", help="the earlier commit")
    add("--scans", type=Path, help="patients for predict.py, one per directory")
    add("--slices", type=Path, help="for a five-minute training run")
    add("--runs", type=Path, help="finished runs for evaluate.py, stats.py and figures.py")
    add("--runs-data", type=Path, default=Path("slices"), help="the slices of those runs")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        baseline = Path(directory)
        subprocess.run(["git", "clone", "-q", ROOT, baseline], check=True)
        subprocess.run(["git", "-C", baseline, "checkout", "-q", args.commit], check=True)
        weights = baseline / "weights/inception.pt"

        tasks = {f"{x} --help": (time_help(x), 5) for x in ("predict.py", "figures.py")}
        if args.scans:
            cases = discovery.find_cases([args.scans])
            cohort = time_predict([args.scans], weights, len(cases))
            tasks[f"predict.py, per patient of {len(cases)}"] = cohort, 1
            # The time depends on the tumour's size, so one patient would not be representative.
            sample = [case.directory for case in cases[::3]]
            single = time_predict(sample, weights, len(sample))
            tasks[f"predict.py on one patient, mean of {len(sample)}"] = single, 1
        if args.slices:
            count = len(list(args.slices.glob("*.npz")))
            title = f"the laptop command on {count} patients, outside training steps"
            tasks[title] = time_training_overhead(args.slices), 1
        if args.runs:
            suffix = f"on {len(list(args.runs.glob('*/fold*')))} runs"
            figures = time_report("figures.py", args.runs, "--data", args.runs_data)
            tasks[f"figures.py {suffix}"] = figures, 1
            for script in ("evaluate.py", "stats.py"):
                tasks[f"{script} {suffix}"] = time_report(script, args.runs), 3

        rows = []
        for title, (measure, trial_count) in tasks.items():
            before, after = compare_checkouts(measure, trial_count, [baseline, ROOT])
            times = {args.commit: f"{before:.3g} s", "current": f"{after:.3g} s"}
            rows.append({"command": title, **times, "speed-up": f"{before / after:.1f}×"})
            logger.info(rows[-1])
    print(format_markdown(rows))


if __name__ == "__main__":
    cli.run_command(main)
