"""Lesion-wise Dice. test_all.py covers the other metrics."""

import numpy as np
import pytest

from unet_kit.evaluation.metrics import compute_lesion_dice


def test_lesion_dice_matches_worked_examples():
    prediction, reference = np.zeros((2, 10, 10, 100), bool)

    def get_score(voxel_volume=1):
        return compute_lesion_dice(prediction, reference, voxel_volume)

    assert get_score() == 1
    reference[:4, :4, 0:10] = True
    prediction[:4, :4, 0:5] = True  # half of a lesion of 160: 2 * 80 / 240
    assert get_score() == pytest.approx(2 / 3)

    reference[:4, :4, 16:21] = True  # six voxels away, so part of the same lesion: 2 * 80 / 320
    assert get_score() == pytest.approx(1 / 2)
    prediction[:4, :4, 23:33] = True  # it touches the zone, so all of it counts: 2 * 80 / 480
    assert get_score() == pytest.approx(1 / 3)

    reference[:4, :4, 40:44] = True  # a second lesion, missed
    assert get_score() == pytest.approx(1 / 6)
    prediction[9, 9, 99] = prediction[8, 8, 98] = True  # one false positive, by 26-connectivity
    assert get_score() == pytest.approx(1 / 9)

    reference[:2, :5, 60:65] = prediction[0, 0, 60] = True  # 50 mm³ is ignored, with its matches
    assert get_score() == pytest.approx(1 / 9)
    assert get_score(voxel_volume=2) == pytest.approx((1 / 3 + 2 / 51) / 4)
