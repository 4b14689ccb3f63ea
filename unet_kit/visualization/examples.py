"""Each variant's worst, median and best held-out patient."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from loss import REGIONS
from unet_kit.dataset.patients import Cohort
from unet_kit.evaluation.variants import Variant
from unet_kit.inference.pipelines import SLICES
from unet_kit.inference.predictor import Predictor, segment_patient
from unet_kit.inference.signature import CheckpointLoader, CodeMismatchError
from unet_kit.utils import logger
from unet_kit.utils.parallel import map_in_threads
from unet_kit.visualization import overlays


class Example(NamedTuple):
    patient: str
    title: str
    run_directory: Path  # of the run that held the patient out


def select_examples(variant: Variant) -> list[Example]:
    """Rank the first repeat's patients by their mean Dice over the regions."""
    repeat = min(score.repeat for score in variant.scores)
    mean_dice: dict[str, float] = defaultdict(float)
    for score in variant.scores:
        if score.repeat == repeat:
            mean_dice[score.patient] += score.dice / len(REGIONS)
    ranked = sorted(mean_dice, key=mean_dice.__getitem__)

    run_directories: dict[str, Path] = {}
    for directory, run in variant.runs.items():
        if run.settings.repeat == repeat:
            run_directories.update(dict.fromkeys(run.held_out_patients, directory))

    examples = []
    for rank, index in [("worst", 0), ("median", len(ranked) // 2), ("best", -1)]:
        name = ranked[index]
        title = f"{name}, {rank}, mean Dice {mean_dice[name]:.3f}, {variant.first_run.source} data"
        examples.append(Example(name, title, run_directories[name]))
    return examples


def draw_examples(
    variants: dict[str, Variant], cohort: Cohort, device: torch.device, worker_count: int
) -> dict[str, Image.Image]:
    """Return one image per variant, except for those whose code has since been edited."""
    loader = CheckpointLoader()
    drawable = []

    def load_predictors() -> Iterator[tuple[Example, Predictor]]:
        for name, variant in variants.items():
            examples = select_examples(variant)
            try:
                runs = [
                    loader.load(example.run_directory / "checkpoint.pt") for example in examples
                ]
            except CodeMismatchError as error:
                logger.warning(f"{name}: no example patients. {error}")
                continue
            drawable.append(name)
            for example, run in zip(examples, runs, strict=True):
                yield example, Predictor(run, device)

    def draw_example(job: tuple[Example, Predictor]) -> list[Image.Image]:
        example, predictor = job
        patient = predictor.read_patient(cohort, example.patient)
        if predictor.pipeline is SLICES:  # whose slices are independent, and only one is shown
            z = overlays.select_display_slice(patient)
            prediction = np.zeros_like(patient.label)
            single_slice = patient._replace(image=patient.image[z : z + 1])
            prediction[z] = segment_patient([predictor], single_slice).label[0]
        else:
            prediction = segment_patient([predictor], patient).label
        target = predictor.checkpoint.settings.target
        return [overlays.draw_comparison(patient, prediction, target, example.title)]

    rows = list(map_in_threads(draw_example, load_predictors(), worker_count))
    return {
        name: overlays.build_grid(rows[3 * index : 3 * index + 3], [f"{name}: held-out patients"])
        for index, name in enumerate(drawable)
    }
