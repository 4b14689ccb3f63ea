"""One patient's segmentation, on the input's grid and with the input's label values."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from data import bounding_box
from loss import REGIONS, get_region_masks
from unet_kit.api import outputs, volume_table
from unet_kit.evaluation.external import TRAINING_FLAG, WHOLE_TUMOUR_FLAG
from unet_kit.evaluation.metrics import Metrics
from unet_kit.inference.confidence import LOW_CONFIDENCE
from unet_kit.inference.postprocessing import label_components
from unet_kit.inference.predictor import Segmentation
from unet_kit.scans import label_maps, nifti
from unet_kit.scans.loading import Scan
from unet_kit.scans.naming import Case
from unet_kit.utils.errors import require_type
from unet_kit.visualization import contours, overlays

MIN_RELIABLE_VOLUME = 1  # mL. A brain without a tumour can get a false positive up to this size.


@dataclass(repr=False)
class Result:
    case: Case
    scan: Scan
    segmentation: Segmentation
    warnings: list[str]
    scores: dict[str, Metrics]  # by region; empty without a ground-truth mask
    confidence: dict[str, float | None]  # by region; None where it is not calibrated or predicted
    is_training_patient: bool
    provenance: outputs.Provenance

    def __repr__(self) -> str:
        return f"Result({self.case.name!r}, volumes={self.volumes}, note={self.note!r})"

    @cached_property
    def labels(self) -> np.ndarray:
        """The mask, uint8, with the axes of the FLAIR's file."""
        label_map = label_maps.get_output_label_map(self.case)
        encoded = label_maps.encode_labels(self.segmentation.label, label_map)
        return nifti.restore_orientation(encoded, self.scan.flair.header)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Float32, before post-processing, with the axes of `labels` and then WT, TC and ET."""
        label, box, cropped = self.segmentation
        probabilities = np.zeros((len(REGIONS), *label.shape), np.float32)
        probabilities[:, *box] = cropped.swapaxes(0, 1)
        return nifti.restore_orientation(probabilities, self.scan.flair.header)

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size in mm, along the axes of `labels`."""
        return nifti.get_stored_spacing(self.scan.flair.header)

    @cached_property
    def volumes(self) -> dict[str, float | None]:
        """In mL. Without a T1C, those of TC and ET are None."""
        masks = get_region_masks(self.segmentation.label[self.segmentation.box])
        voxel_volume = self.scan.flair.voxel_volume / 1000
        volumes: dict[str, float | None] = dict.fromkeys(REGIONS)
        for region in REGIONS if "t1c" in self.case.files else ["WT"]:
            volumes[region] = float(np.count_nonzero(masks[region]) * voxel_volume)
        return volumes

    @cached_property
    def lesions(self) -> int:
        """The number of 26-connected components of the whole tumour."""
        whole_tumour = self.segmentation.label[self.segmentation.box] > 0
        _, voxel_counts = label_components(
            whole_tumour[bounding_box(whole_tumour)], connectivity=26
        )
        return len(voxel_counts) - 1

    @property
    def note(self) -> str:
        """The warnings about this result, if any."""
        warnings = list(self.warnings)
        if (self.volumes["WT"] or 0) < MIN_RELIABLE_VOLUME:
            warnings.append(f"under {MIN_RELIABLE_VOLUME} mL, too small to trust")
        values = self.confidence.items()
        if low := [key for key, value in values if value is not None and value < LOW_CONFIDENCE]:
            warnings.append(f"low confidence in {', '.join(low)}")
        return "; ".join(warnings)

    def picture(self) -> Image.Image:
        labels = {"lesion": self.segmentation.label}
        if self.scan.has_reference:
            labels["ground truth"] = self.scan.patient.label
        title = f"{self.case.name}: {self.lesions} lesion(s)"
        if self.lesions > contours.MAX_LESION_ROWS:
            title += ", of which the largest are shown"
        legend = {}
        for region, volume in self.volumes.items():
            legend[region] = "not predicted" if volume is None else f"{volume:.1f} mL"
            if self.confidence[region] is not None:
                legend[region] += f", confidence {self.confidence[region]:.2f}"
        numbers = nifti.get_stored_indices(self.scan.flair)
        return contours.draw_patient(self.scan.patient, labels, numbers, title, legend, self.note)

    def build_row(self) -> dict[str, object]:
        """Return the patient's row of volumes.csv."""
        row: dict[str, object] = {"patient": self.case.name}
        for region, volume in self.volumes.items():
            row[f"{region.lower()}_ml"] = None if volume is None else round(volume, 3)
        row |= {"lesions": self.lesions, "note": self.note}
        for region, metrics in self.scores.items():
            row |= {f"{region.lower()}_{name}": value for name, value in metrics.items()}
        row |= {f"{region.lower()}_confidence": value for region, value in self.confidence.items()}
        return row

    def save(
        self, folder: str | Path, probabilities: bool = False, overwrite: bool = False
    ) -> None:
        """Write the mask, the picture and a row of volumes.csv, as predict.py does."""
        require_type("folder", folder, (str, PathLike), "a path")
        directory = Path(folder)
        outputs.require_writable(self.case, directory, self.provenance, overwrite)
        paths = outputs.get_output_paths(self.case.name, directory)
        header = self.scan.flair.header
        flags = TRAINING_FLAG * self.is_training_patient
        flags += WHOLE_TUMOUR_FLAG * ("t1c" not in self.case.files)
        description = [*self.provenance, flags or "-", nifti.hash_label_counts(self.labels)]

        volume_table.update_row(directory, self.case.name, {})  # a complete row means done
        nifti.write_volume(paths.mask, self.labels, header, description)
        overlays.save_png(self.picture(), paths.picture)
        if probabilities or paths.probabilities.exists():  # never leave stale ones
            nifti.write_volume(paths.probabilities, self.probabilities, header, description[:2])
        volume_table.update_row(directory, self.case.name, self.build_row())
