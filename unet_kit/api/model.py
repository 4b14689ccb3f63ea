"""The Python API of docs/python.md: `load` weights, segment a patient, and `score` a mask."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
lazy from nibabel.spatialimages import SpatialImage

from loss import OEDEMA, REGIONS
from unet_kit.api import outputs
from unet_kit.api.inputs import PATH_TYPES, resolve_case
from unet_kit.api.result import Result
from unet_kit.dataset.subjects import get_non_glioma_type, has_same_subject, identify_patient
from unet_kit.evaluation.metrics import Metrics, compute_metrics
from unet_kit.inference.checkpoint import resolve_checkpoint_path
from unet_kit.inference.confidence import estimate_confidence
from unet_kit.inference.pipelines import CUBE
from unet_kit.inference.predictor import Predictor, segment_patient
from unet_kit.inference.signature import CheckpointLoader
from unet_kit.scans import coverage, label_maps, loading, skull, validation
from unet_kit.scans.label_validation import LabelValidator
from unet_kit.scans.naming import Case
from unet_kit.utils.devices import select_devices
from unet_kit.utils.errors import UserError, require_type
from unet_kit.utils.files import compute_digest

type Input = str | Path | SpatialImage | None


class Model:
    """One trained network, or an ensemble whose probabilities are averaged."""

    def __init__(self, predictors: list[Predictor]) -> None:
        self.predictors = predictors
        self.runs = [predictor.checkpoint for predictor in predictors]
        self.is_tuned = all(predictor.pipeline is CUBE for predictor in predictors)
        versions = [
            f"{predictor.checkpoint.hash_weights()} {predictor.pipeline.postprocessing_version}"
            for predictor in predictors
        ]
        self.digest = compute_digest("".join(sorted(versions)).encode())

    def segment(
        self,
        folder: str | Path | None = None,
        *,
        flair: Input = None,
        t1: Input = None,
        t1c: Input = None,
        t2: Input = None,
        seg: Input = None,
        labels: str | None = None,
        force: bool = False,
        name: str | None = None,
    ) -> Result:
        """Segment the patient in a directory, or in the given files or images."""
        inputs = {"flair": flair, "t1": t1, "t1c": t1c, "t2": t2, "seg": seg}
        with TemporaryDirectory() as directory:
            case = resolve_case(folder, inputs, labels, name, Path(directory))
            loading.require_sequences(case, allow_missing=self.is_tuned)
            provenance = outputs.get_provenance(case, self.digest)
            return self.segment_case(case, provenance, LabelValidator([case]), force)

    def segment_case(
        self, case: Case, provenance: outputs.Provenance, validator: LabelValidator, force: bool
    ) -> Result:
        # The `tuned` recipe trains with partly erased sequences, so it tolerates a missing one.
        scan = loading.load_scan(case, allow_missing=self.is_tuned)
        patient = scan.patient
        skull.require_skull_stripped(case, patient)
        validation.require_distinct_sequences(case, patient)
        sample = validation.subsample_brain(patient, case.sequences)
        failures = list(validation.check_scan(case, patient, sample))
        validation.require_valid(failures, force)

        segmentation = segment_patient(self.predictors, patient)
        gaps = coverage.find_gaps(case, scan, sample)
        failures += coverage.check_gaps(case, gaps, sample, segmentation.label | patient.label)
        failures = failures or validator.check_labels(case, scan)  # which needs a valid image
        validation.require_valid(failures, force)

        regions = REGIONS if "t1c" in case.files else ["WT"]
        if "t1c" not in case.files:  # then the core cannot be distinguished from oedema
            segmentation.label[segmentation.label > 0] = OEDEMA
            segmentation.probabilities[:, 1:] = 0
        confidence: dict[str, float | None] = dict.fromkeys(REGIONS)
        if self.is_tuned:  # the only pipeline for which it has been measured
            estimates = estimate_confidence(segmentation)
            confidence |= {region: estimates[region] for region in regions}
        scores = {}
        if scan.has_reference:
            metrics = compute_metrics(segmentation.label, patient.label, patient.spacing)
            scores = {region: metrics[region] for region in regions}

        training_set = [other for run in self.runs for other in run.get_training_identities()]
        is_training_patient = has_same_subject(identify_patient(case.name, patient), training_set)
        tumour_type = get_non_glioma_type(case.name)
        conditions = {
            "in the training data": is_training_patient,
            "weights from synthetic data": any(run.source == "synthetic" for run in self.runs),
            "weights from an unfinished run": any(run.done < 1 for run in self.runs),
            "no T1": "t1" not in case.files,
            "no T2": "t2" not in case.files,
            "no T1C, so only the whole tumour, written as oedema": "t1c" not in case.files,
            f"{' and '.join(scan.resampled).upper()} resampled": scan.resampled,
            f"part of the brain is outside the {' and '.join(gaps).upper()}": gaps,
            "the tumour reaches the scan's edge": coverage.touches_boundary(segmentation.label),
            "incomplete skull stripping": skull.has_residual_fat(case, sample),
            f"named as a {tumour_type}, but the method is for adult glioma": tumour_type,
            "its mask is a prediction, so not scored": "seg" in case.files and not scores,
            f"forced, although {'; '.join(failures)}": failures,
        }
        warnings = [warning for warning, applies in conditions.items() if applies]
        return Result(
            case, scan, segmentation, warnings, scores, confidence, is_training_patient, provenance
        )


def load(*checkpoints: str | Path, device: str | None = None) -> Model:
    """Load these checkpoints, or the included weights, on `device` or the best available one."""
    for path in checkpoints:
        require_type("checkpoints", path, PATH_TYPES, "paths (unpack a list with *)")
    selected_device = select_devices(None if device is None else str(device))[0]
    paths = map(resolve_checkpoint_path, checkpoints or ["included"])
    loader = CheckpointLoader()
    return Model([Predictor(loader.load(path), selected_device) for path in paths])


def to_numeric_array(name: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError, TypeError:  # such as a ragged list
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise UserError(f"`{name}` must be an array of numbers. For an image, use get_fdata().")
    return array


def score(
    prediction: np.ndarray,
    reference: np.ndarray,
    spacing: Sequence[float] | np.ndarray,
    labels: str = "1=core,2=oedema,4=enhancing",
) -> dict[str, Metrics]:
    """Compute the metrics of evaluate.py by region. `spacing` is in mm, along the masks' axes."""
    prediction = to_numeric_array("prediction", prediction)
    reference = to_numeric_array("reference", reference)
    sizes = to_numeric_array("spacing", spacing).astype(float)
    require_type("labels", labels, (str,), "text such as 1=core,2=oedema,4=enhancing")
    if prediction.shape != reference.shape or reference.ndim != 3 or not reference.size:
        shapes = f"{prediction.shape} and {reference.shape}"
        raise UserError(f"The masks have shapes {shapes}; expected two equal 3-D shapes.")
    if sizes.shape != (3,) or not np.all((sizes > 0) & np.isfinite(sizes)):
        raise UserError(f"spacing is {spacing}; expected three positive sizes in mm.")

    label_map = label_maps.parse_label_map(labels)
    prediction = label_maps.remap_labels(prediction, label_map, "the prediction", "labels")
    reference = label_maps.remap_labels(reference, label_map, "the reference", "labels")
    metrics = compute_metrics(prediction, reference, sizes)
    return {"WT": metrics["WT"]} if label_maps.is_whole_tumour_only(label_map) else metrics
