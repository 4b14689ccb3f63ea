"""Find the finished runs that evaluate.py has to score, and load their data."""

from functools import cache
from pathlib import Path

import data
from unet_kit.dataset.patients import Cohort
from unet_kit.dataset.slices import SliceDataset
from unet_kit.evaluation.scores import is_paper_deferred, read_run_scores
from unet_kit.evaluation.variants import Runs, find_runs
from unet_kit.inference.pipelines import PIPELINES
from unet_kit.utils.errors import UserError
from unet_kit.utils.files import list_directory, path_exists


def find_pending(
    root: Path, runs: Runs, data_directory: Path | None, rescore: bool, protocol: str
) -> dict[Path, tuple[Cohort, SliceDataset]]:
    """Return the data of each run to score. Verify a given `data_directory` against all runs."""

    @cache
    def load_data(view: str) -> tuple[Cohort, SliceDataset]:
        cohort = data.find_patients(data_directory)
        return cohort, data.load(cohort, PIPELINES[view].preprocess)

    pending = {}
    for directory, run in (runs | find_runs(list_directory(root), "none")).items():
        needs_scores = rescore or not path_exists(directory / "scores.csv")
        if protocol == "paper" and not needs_scores:
            needs_scores = is_paper_deferred(read_run_scores(directory, run))
        if run.done >= 1 and needs_scores:
            pending[directory] = load_data(run.view)
        if directory in pending or data_directory:
            _, slices = load_data(run.view)
            for difference in run.list_data_differences(slices.checksums):
                reason = f"it was trained on other data ({difference})"
                raise UserError(f"Cannot score {directory}: {reason}. Pass its slices as --data.")
    return pending
