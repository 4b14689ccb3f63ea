"""The tests of the six scripts, in reading order: `pytest test_all.py`.

Each compares with an independent reference: a worked example, another library, or brute force.
The same command runs the kit's tests in tests/. None needs a network, a scan or a GPU.
"""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist

import data
import evaluate
import loss
import phantom
import stats
import train
from tests.helpers import CPU, load_run, make_checkpoint, make_config
from unet_inception import InceptionUNet, UNet, build_model
from unet_kit.evaluation.metrics import compute_metrics
from unet_kit.evaluation.scores import PROTOCOLS, Score
from unet_kit.evaluation.variants import Variant, load_all_variants
from unet_kit.training.flags import build_parser
from unet_kit.training.grid import build_grid
from unet_kit.training.run import Run
from unet_kit.utils.files import read_csv

# ---- data.py


def test_bounding_box_covers_all_sequences():
    image = np.zeros((4, 30, 40))
    image[0, 5, 7] = 1
    image[3, 20, 11] = -1
    assert data.preprocess_slice(image)[1] == (slice(5, 21), slice(7, 12))
    assert data.bounding_box(np.zeros((3, 4), bool)) == (slice(0, 3), slice(0, 4))


@pytest.mark.parametrize("shape", [(170, 140), (31, 300), (1, 1)])
def test_resize_matches_pillow_and_torch(shape):
    image = np.random.default_rng(0).random(shape, np.float32)
    expected = Image.fromarray(image).resize((128, 128), Image.BILINEAR)
    np.testing.assert_allclose(data.resize(image), expected, atol=1e-5)

    label = (image * 5).astype(np.uint8)
    expected = F.interpolate(torch.from_numpy(label)[None, None], 128, mode="nearest-exact")
    assert np.array_equal(data.resize_labels(label), expected[0, 0])


def test_preprocessing_keeps_only_tumour_slices():
    patient = phantom.make(0)
    images, labels = data.preprocess_patient(patient)
    assert len(images) == sum(bool(label.max()) for label in patient.label) < len(patient.label)
    assert set(np.unique(labels)) == {0, 1, 2, 4}


def test_window_scales_each_sequence_separately():
    ramp = np.arange(101, dtype=np.float32)[None]
    actual = data.window(np.stack([ramp, 300 * ramp - 7, 0 * ramp, 0 * ramp + 9]))[:, 0]
    assert actual[0, [0, 1, 15, 99, 100]].tolist() == [0, 0, round(14 / 98 * 255), 255, 255]
    assert abs(actual[0].astype(int) - actual[1]).max() <= 1  # invariant to scale
    assert not actual[2:].any()


def test_normalisation_excludes_held_out_patients(slices):
    run = Run(Path(), make_checkpoint(slices), slices)
    is_held_out = np.isin(slices.owners, run.checkpoint.held_out_patients)
    normalised = data.normalise(slices.images[~is_held_out], run.mean, run.std)
    assert (normalised.mean(), normalised.std()) == pytest.approx((0, 1), abs=1e-4)

    slices.images[is_held_out] = 255
    second_run = Run(Path(), make_checkpoint(slices), slices)
    assert (second_run.mean, second_run.std) == (run.mean, run.std)


def test_folds_are_balanced_and_depend_only_on_seed():
    subject_ids = [f"p{index}" for index in range(23)]
    for seed in range(10):
        folds = data.assign_folds(subject_ids, 5, seed)
        assert sorted(np.bincount(folds)) == [4, 4, 5, 5, 5]
        assert folds == data.assign_folds(subject_ids[::-1], 5, seed)[::-1]
        assert folds != data.assign_folds(subject_ids, 5, seed + 1)


def test_each_patient_is_held_out_exactly_once(slices):
    all_held_out = []
    for fold in range(4):
        rows, held_out = data.split(slices, fold, 4, 0, "patients")
        assert set(slices.owners[rows]) == set(slices.identities) - set(held_out)
        all_held_out += held_out
    assert sorted(all_held_out) == sorted(slices.identities)


def test_split_by_slice_holds_out_no_patient(slices):
    rows, held_out = data.split(slices, 0, 5, 0, "slices")
    assert not held_out
    assert len(slices.owners) - len(rows) == math.ceil(len(slices.owners) / 5)


def test_no_threshold_on_one_sequence_segments_phantom():
    image, label, _ = phantom.make(3)
    brain = image[:, 0] > 0
    tumour = label[brain] > 0
    for sequence in image.swapaxes(0, 1):
        values = sequence[brain]
        for threshold in np.percentile(values, range(1, 100)):
            for mask in (values > threshold, values < threshold):
                assert 2 * (mask & tumour).sum() / (mask.sum() + tumour.sum()) < 0.6


# ---- unet_inception.py


def test_shapes_match_figure_1():
    shapes = []
    with torch.device("meta"):  # computes shapes without values
        net = InceptionUNet()
        for block in [*net.down, net.bottom, *net.up, net.head]:
            block.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape[1:3]))
        assert net(torch.zeros(2, 4, 128, 128)).shape == (2, 4, 128, 128)
    encoder = [(4, 128), (128, 64), (256, 32), (512, 16), (1024, 8)]
    decoder = [(2048, 8), (2048, 16), (1024, 32), (512, 64), (256, 128)]
    assert shapes == encoder + decoder


def test_parameter_counts():
    filters = np.array([32, 64, 128, 256, 512, 256, 128, 64, 32])
    channels = np.array([4, 128, 256, 512, 1024, 2048, 2048, 1024, 512])
    # Four 1x1s, three 3x3s and seven BatchNorms in each block, and then the head.
    expected = sum(4 * channels * filters + 27 * filters**2 + 14 * filters) + 256 * 4 + 4
    with torch.device("meta"):
        nets = InceptionUNet(), UNet(), UNet(width=72)
    counts = [sum(parameter.numel() for parameter in net.parameters()) for net in nets]
    assert counts[0] == expected
    assert counts == pytest.approx([18.06e6, 3.52e6, 17.8e6], rel=2e-3)


def test_he_initialisation():
    torch.manual_seed(0)
    weights = UNet(width=8).bottom[0].weight  # fan_in is 64 channels x 3 x 3
    assert weights.std().item() == pytest.approx(math.sqrt(2 / (64 * 9)), rel=0.02)


@pytest.mark.parametrize("name", ["unet", "inception"])
def test_background_bias_makes_background_most_likely(name):
    assert not build_model(name, classes=4, width=4).head.bias.any()  # it is off by default
    for seed in range(5):
        torch.manual_seed(seed)
        model = build_model(name, classes=4, width=4, bias_background=True)
        background = loss.to_probabilities(model(torch.randn(2, 4, 32, 32)))[:, 0]
        assert background.min() > 0.5
        assert background.mean().item() == pytest.approx(1 / (1 + 3 / math.e**4), abs=0.02)


# ---- loss.py


def test_labels_round_trip_through_structures_and_regions():
    labels = torch.tensor([[[0, 1, 2, 4]]], dtype=torch.uint8)
    regions = loss.to_regions(labels).float()
    structures = torch.cat([labels[:, None] == 0, loss.to_structures(labels)], dim=1).float()
    assert regions[0, :, 0].tolist() == [[0, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1]]
    assert torch.equal(loss.to_region_probabilities(structures), regions)
    assert torch.equal(loss.to_labels(regions), labels)
    assert torch.equal(loss.to_labels(structures), labels)


def test_to_labels_enforces_region_nesting():
    inconsistent = torch.tensor([[0.1, 0.9, 0.9], [0.9, 0.1, 0.9]])[..., None, None]
    assert loss.to_labels(inconsistent).flatten().tolist() == [0, 2]


def test_slice_dice_matches_worked_example():
    prediction = torch.tensor([[[2, 2, 0, 0]]])
    reference = torch.tensor([[[0, 2, 1, 0]]])
    assert loss.slice_dice(prediction, reference).tolist() == [[0.5, 0, 1]]


def test_loss_matches_worked_example():
    p, g = torch.zeros(2, 2, 2, 10, 10)
    p[:, 0] = 0.5  # class 0: an overlap of 50, from 100 + 100
    g[0, 0] = 1
    g[1, 1, :5] = 1  # class 1: 50 pixels, all missed
    assert loss.log_dice_loss(p, g) == pytest.approx(-math.log((200 / 300 + 100 / 150) / 2))
    assert loss.log_dice_loss(p, g, 10) == pytest.approx(-math.log((110 / 210 + 10 / 60) / 2))
    assert loss.log_dice_loss(g, g) == 0


def test_loss_does_not_overflow_float16():
    ones = torch.ones(64, 1, 128, 128, dtype=torch.float16)
    assert loss.log_dice_loss(ones / 2, ones) == pytest.approx(-math.log(2 / 3), abs=1e-4)


def test_loss_excludes_background():
    labels = torch.zeros(1, 20, 20)  # a uniform softmax puts 100 into each of three empty classes
    assert loss.paper_loss(torch.zeros(1, 4, 20, 20), labels) == pytest.approx(-math.log(100 / 200))
    assert loss.paper_loss(torch.zeros(1, 3, 20, 20), labels) == pytest.approx(-math.log(100 / 300))


# ---- train.py


def test_paper_grid_has_forty_runs_with_step_decay():
    flags = "--model all --target all --fold all".split()
    options = vars(build_parser(train.__doc__, train.RECIPES).parse_args(flags))
    configs = list(build_grid(options, train.RECIPES, "paper").configs.values())
    assert len(set(configs)) == 40
    assert (configs[0].width, configs[0].epochs, configs[0].batch_size) == (32, 100, 64)
    actual = [train.step_decay(configs[0], epoch / 100) for epoch in (0, 9.99, 10, 29, 30, 99)]
    assert actual == pytest.approx([1e-4 / math.e**drops for drops in (0, 0, 1, 2, 3, 9)])


def test_epoch_covers_every_slice_in_full_batches():
    batches = train.shuffle_batches(torch.arange(10), step_count=3, batch_size=4)
    assert [len(batch) for batch in batches] == [4, 4, 4]
    assert sorted(torch.cat(batches)[:10].tolist()) == list(range(10))


def test_loop_matches_plain_adam_on_plain_network(slices, tmp_path, monkeypatch):
    monkeypatch.setattr("unet_kit.fast.optimize.get_compute_dtype", lambda device: torch.float32)
    rows, _ = data.split(slices, 0, 2, 0, "patients")
    settings = dict(epochs=3, batch_size=len(rows), lr=1e-3)  # one batch, so order has no effect
    checkpoint = make_checkpoint(slices, **settings)
    run = Run(tmp_path, checkpoint, slices)
    train.train(run, train.PAPER, slices, [CPU])

    model = checkpoint.build_model()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    x = data.normalise(torch.from_numpy(slices.images[rows]), run.mean, run.std)
    for record in run.checkpoint.log:
        expected = loss.paper_loss(model(x), torch.from_numpy(slices.labels[rows]))
        assert record.loss == pytest.approx(expected.item(), rel=2e-3)
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(run.checkpoint.log) == 3
    assert load_run(tmp_path, "").settings == make_config(**settings)


def test_demo_learns_phantoms_and_labels_them_synthetic(run_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, stdout, stderr = run_script("train", "--model", "unet", "--fold", 2).assert_success()
    assert "synthetic" in stderr.splitlines()[0] and "synthetic" in stdout
    first, *_, last = read_csv(Path("runs/unet-structures/fold2/log.csv"))
    assert float(last["loss"]) < float(first["loss"]) / 2
    assert float(last["held_out_wt"]) > 0.7
    assert float(re.search(r"WT ([\d.]+)", stdout)[1]) > 0.7  # 0.1 if the background is lost


# ---- evaluate.py


@pytest.mark.parametrize("seed", range(4))
def test_metrics_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    p, g = ndimage.gaussian_filter(rng.normal(size=(2, 9, 14, 12)), (0, 1.5, 1.5, 1.5)) > 0.02
    spacing = rng.uniform(0.5, 4, 3)

    def get_surface(mask):
        inside = {tuple(voxel) for voxel in np.argwhere(mask)}
        steps = [*np.eye(3, dtype=int), *-np.eye(3, dtype=int)]
        return [v for v in np.argwhere(mask) if any(tuple(v + s) not in inside for s in steps)]

    distances = cdist(get_surface(p) * spacing, get_surface(g) * spacing)
    expected_hd95 = np.percentile([*distances.min(0), *distances.min(1)], 95)
    actual = compute_metrics(p * np.uint8(2), g * np.uint8(2), spacing)["WT"]
    overlap = (p & g).sum()
    assert actual["dice"] == pytest.approx(2 * overlap / (p.sum() + g.sum()))
    assert actual["hd95"] == pytest.approx(expected_hd95)
    assert actual["sensitivity"] == pytest.approx(overlap / g.sum())
    assert actual["precision"] == pytest.approx(overlap / p.sum())


def test_empty_masks_follow_brats():
    empty, reference = np.zeros((2, 155, 240, 240), np.uint8)
    reference[5:10, 5:10, 5:10] = 2
    actual = compute_metrics(empty, reference, np.ones(3))
    worst = dict(dice=0, lesion_dice=0, hd95=373.13, sensitivity=0, precision=0)
    assert actual["WT"] == pytest.approx(worst, abs=0.01)
    assert actual["ET"] == dict(dice=1, lesion_dice=1, hd95=0, sensitivity=1, precision=1)


def test_only_paper_protocol_scores_training_patients(study):
    run = "unet-regions/fold1"
    train_patients = set(load_run(study[0], run).train_patients)
    scored = {protocol: set() for protocol in PROTOCOLS}
    for row in read_csv(study[0] / run / "scores.csv"):
        scored[row["protocol"]].add(row["patient"])
    assert scored["volumes"] == scored["slices"] == scored["paper"] - train_patients
    assert (len(scored["volumes"]), len(scored["paper"])) == (2, 4)


def test_per_slice_means_weight_patients_by_slice_count():
    rows = [
        Score("slices", "a", "WT", dice=1.0, slices=3, fold=0),
        Score("slices", "b", "WT", dice=0.0, slices=1, fold=0),
        Score("slices", "c", "WT", dice=0.25, slices=9, fold=1),
    ]
    mean_and_sd = evaluate.summarise_region("v", rows, "WT", "slices").metrics["dice"]
    assert mean_and_sd == pytest.approx((0.5, math.sqrt(0.125)))  # of 0.75 and 0.25


def test_repeats_do_not_increase_sample_size():
    dice = {("a", 1): 0.2, ("a", 2): 0.4, ("b", 1): 0.6, ("b", 2): 0.8}
    rows = [Score("volumes", name, "WT", dice[name, n], fold=0, repeat=n) for name, n in dice]
    summary = evaluate.summarise_region("v", rows, "WT", "volumes")
    assert summary.sample_size == 2
    assert summary.metrics["dice"] == pytest.approx((0.5, math.sqrt(0.08)))  # of 0.3 and 0.7
    assert summary.repeat_sd == pytest.approx(math.sqrt(0.02))  # of 0.4 and 0.6


# ---- stats.py


def test_t_tests_match_worked_example_and_scipy():
    a = np.array([1.0, 2, 3])
    b = np.array([2.0, 4, 6])
    # The differences 1, 2, 3 give t = 2 sqrt(3). With two degrees of freedom,
    # p = 1 - t / sqrt(2 + t^2), and the 95% interval is 4.3027 standard errors each way.
    margin = 4.302653 / math.sqrt(3)
    expected = 3, 2, 2 - margin, 2 + margin, 1 - math.sqrt(12 / 14)
    assert tuple(stats.paired(a, b)) == pytest.approx(expected, abs=1e-6)
    assert stats.student(a, b).p == pytest.approx(scipy.stats.ttest_ind(a, b).pvalue)


def test_p_value_is_undefined_without_variance():
    a = np.array([1.0, 2, 3])
    assert stats.paired(a, a).p == 1
    assert stats.paired(a, a + 1).p is None
    assert stats.paired(a[:1], a[1:2]).p is None


def test_holm_correction():
    adjusted = stats.holm([0.01, 0.04, None, 0.03, 0.6])
    assert adjusted == pytest.approx([0.04, 0.09, None, 0.09, 0.6])


def test_four_variants_give_four_paper_comparisons(study):
    assert stats.list_pairs(load_all_variants(study[0], "volumes")) == list(stats.PAPER_P_VALUES)


def make_variant(dice, is_trained=True):
    """Build a variant from WT scores of shape (folds, patients per fold)."""
    rows = []
    for (fold, index), value in np.ndenumerate(dice):
        name = f"{fold}-{index}"
        fold = fold if is_trained else None
        rows.append(Score("volumes", name, "WT", value, fold=fold, subject_id=name))
    return Variant(rows, {Path(): None} if is_trained else {}, {})


def test_paired_test_rejects_five_percent_of_null_comparisons():
    """Scores are patient effect + run effect + noise, and the two variants are equally good."""
    rng = np.random.default_rng(0)
    by_fold = []
    by_patient = []
    for _ in range(1000):
        patient_effects = rng.normal(0.8, 0.1, (5, 6))
        a, b = patient_effects + rng.normal(0, 0.02, (2, 5, 1)) + rng.normal(0, 0.01, (2, 5, 6))
        (result,) = stats.compare_variants("a", "b", {"a": make_variant(a), "b": make_variant(b)})
        by_fold.append(result.paired.p < 0.05)
        by_patient.append(stats.paired(a.ravel(), b.ravel()).p < 0.05)
    assert 0.035 < np.mean(by_fold) < 0.065
    assert np.mean(by_patient) > 0.3
    assert (result.paired.n, result.subject_count) == (5, 30)


@pytest.mark.parametrize("is_trained", [False, True])
def test_external_masks_are_paired_by_fold_if_possible(is_trained):
    a, b = np.random.default_rng(0).random((2, 3, 4))
    variants = {"a": make_variant(a, is_trained=False), "b": make_variant(b, is_trained)}
    (result,) = stats.compare_variants("a", "b", variants)
    samples = (a.mean(axis=1), b.mean(axis=1)) if is_trained else (a.ravel(), b.ravel())
    assert result.paired.p == pytest.approx(scipy.stats.ttest_rel(*samples).pvalue)
    assert result.subject_count == 12 and result.student is None
