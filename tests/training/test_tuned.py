"""The `tuned` recipe's sampling and augmentation."""

import numpy as np
import torch
import torch.nn.functional as F

import data
import phantom
from tests.helpers import make_config
from unet_kit.inference.pipelines import CUBE
from unet_kit.training import augmentation, tuned


def test_augmentation_transforms_image_and_mask_together():
    torch.manual_seed(0)
    dataset = data.load(phantom.cohort(1), CUBE.preprocess)
    dataset.images[:] = np.where(dataset.labels > 0, 200, 50)[:, None]
    points = tuned.sample_patch_centres(dataset, np.arange(128), make_config())[-12:]  # in ET
    tensors = map(torch.from_numpy, [dataset.images, dataset.labels, points])
    slices, centres = tuned.extract_slices(*tensors, 3)
    columns, rows = ((centres + 1) * 64).long().T
    assert (slices[range(12), 4, rows, columns] == 4).all()
    for size in (64, 128):
        x, y = augmentation.apply_spatial_transform(slices, centres, size)
        assert set(y.unique().tolist()) == {0, 1, 2, 4}
        assert ((x[:, 0] > 125) != (y > 0)).sum() < 0.02 * (y > 0).sum()
        assert not augmentation.apply_intensity_transform(x)[x == 0].any()
        pasted_x, pasted_y = augmentation.apply_copy_paste(x, y)
        assert (pasted_y != y).any()
        assert ((pasted_x[:, 0] > 110) != (pasted_y > 0)).sum() < 0.05 * (pasted_y > 0).sum()
    assert ((y > 0) != (slices[:, 4] > 0)).sum() > 0.2 * (y > 0).sum()


def test_blur_matrix_matches_average_pooling():
    x = torch.rand(2, 4, 16, 16)
    vertical = augmentation.get_blur_matrix(x, 5) @ x
    horizontal = x @ augmentation.get_blur_matrix(x, 3)
    torch.testing.assert_close(vertical, F.avg_pool2d(x, (5, 1), 1, (2, 0)))
    torch.testing.assert_close(horizontal, F.avg_pool2d(x, (1, 3), 1, (0, 1)))


def test_upsample_field_matches_bilinear_interpolation():
    points = torch.rand(2, 4, 3, 3, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(points, size=16, mode="bilinear", align_corners=True)
    torch.testing.assert_close(augmentation.upsample_field(points, 16), expected)


def test_patch_centres_lie_only_in_training_rows():
    dataset = data.load(phantom.cohort(3), CUBE.preprocess)
    centres = tuned.sample_patch_centres(dataset, np.r_[0:128, 256:384], make_config())
    assert set(centres[:, 0] // 128) == {0, 2}
