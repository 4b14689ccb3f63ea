"""Coarse-to-fine prediction on a cube: locate the tumour, then average three planes around it."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from data import SIZE
from unet_kit.inference.postprocessing import label_components

type Predict = Callable[[Tensor], Tensor]  # (N, 4, H, W) uint8 -> region probabilities (N, 3, H, W)
type Box = tuple[slice, ...]  # along Z, H and W

SEARCH_STRIDE = 4  # axial slices, about 5 mm
SEARCH_THRESHOLD = 0.3
MIN_CANDIDATE_VOLUME = 500  # mm³: half the volume of the smallest lesion that post-processing keeps
MARGIN = 4  # voxels around a candidate
CONTEXT = 4  # further voxels that the network sees around that
CROP_SIZES = range(48, SIZE + 1, 16)  # the network needs multiples of 16


def find_candidate_boxes(whole_tumour: np.ndarray, voxel_volume: float) -> list[Box]:
    """Return disjoint boxes around the components of the search's probabilities."""
    components, voxel_counts = label_components(whole_tumour > SEARCH_THRESHOLD, connectivity=6)
    volumes = voxel_counts * voxel_volume * SEARCH_STRIDE
    is_candidate = (volumes >= min(MIN_CANDIDATE_VOLUME, volumes.max())) & (voxel_counts > 0)
    covered = is_candidate[components].repeat(SEARCH_STRIDE, axis=0)
    covered = ndimage.maximum_filter(covered, 2 * MARGIN + 1)

    # Fill each component's bounding box, until no two boxes touch.
    while True:
        boxes = ndimage.find_objects(label_components(covered, connectivity=6)[0])
        if all(covered[box].all() for box in boxes):
            return boxes
        for box in boxes:
            covered[box] = True


def get_crop(extent: slice) -> slice:
    """Return a range of one of CROP_SIZES around `extent`, inside the cube."""
    length = min(extent.stop - extent.start + 2 * CONTEXT, SIZE)
    size = next(size for size in CROP_SIZES if size >= length)
    start = min(max((extent.start + extent.stop - size) // 2, 0), SIZE - size)
    return slice(start, start + size)


def predict_box(predict: Predict, cube: Tensor, box: Box, plane: int) -> Tensor:
    """Predict the slices of one plane that cross `box`: (4, Z, H, W) -> (3, z, h, w)."""
    crop = [extent if axis == plane else get_crop(extent) for axis, extent in enumerate(box)]
    slices = cube[:, *crop].movedim(1 + plane, 0)
    probabilities = predict(slices).movedim(0, 1 + plane)
    inner = [slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, crop, strict=True)]
    return probabilities[:, *inner]


def predict_triplanar(
    predict: Predict, cube: Tensor, voxel_volume: float, plane_count: int
) -> Tensor:
    """(Z, 4, H, W) uint8 -> probabilities (3, Z, H, W), which are zero away from the tumour."""
    search = predict(cube[SEARCH_STRIDE // 2 :: SEARCH_STRIDE])[:, 0].numpy()
    probabilities = torch.zeros(3, SIZE, SIZE, SIZE)
    for box in find_candidate_boxes(search, voxel_volume):
        # Averaging suppresses what resembles a tumour in only one plane.
        for plane in range(plane_count):
            probabilities[:, *box] += predict_box(predict, cube.transpose(0, 1), box, plane)
        probabilities[:, *box] /= plane_count
    return probabilities
