"""A run is never resumed, extended, rescored or used for prediction by different code."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import data
import train
import unet_inception
from tests.helpers import ROOT, RUN, load_run, make_config, requires_nifti, write_patient
from unet_kit.inference.checkpoint import INCLUDED_PATH, load_checkpoint
from unet_kit.inference.signature import find_changed_parts
from unet_kit.training import augmentation, tuned
from unet_kit.training.signature import compute_signature

NETWORK = {"network output", "gradient"}
HOOK = "self.bottom.register_forward_hook(lambda module, x, y: y / 2)\n        self.pool ="
RARE_DROPOUT = "self.bottom(F.dropout(x) if self.training and torch.rand(1) < 0.01 else x)"
EDITS = {  # module, old text, new text, recipe, and the parts that must be reported
    "activation": (unet_inception, "nn.ReLU(inplace=True)", "nn.LeakyReLU()", "paper", NETWORK),
    "upsampling": (unet_inception, '"nearest"', '"bilinear"', "paper", NETWORK),
    "hook": (unet_inception, "self.pool =", HOOK, "paper", NETWORK),
    "clamp": (unet_inception, "skips = []", "skips, x = [], x.clamp(-5, 5)", "paper", NETWORK),
    "detach": (unet_inception, "append(x)", "append(x.detach())", "paper", {"gradient"}),
    "rare dropout": (unet_inception, "self.bottom(x)", RARE_DROPOUT, "paper", {"gradient"}),
    "init": (unet_inception, "data[0] = 4", "data[0] = 3", "paper", {"initialisation"}),
    "loss": (tuned, "+ cross_entropy", "+ 0.9 * cross_entropy", "tuned", {"loss"}),
    "schedule": (train, "epoch // 10", "epoch // 11", "paper", {"schedule"}),
    "warm-up": (tuned, "progress / 0.03", "progress / 0.02", "tuned", {"schedule"}),
    "optimizer": (train, "fused=True", "betas=(0.8, 0.999)", "paper", {"optimizer"}),
    "weight decay": (tuned, "weight_decay=0.05", "weight_decay=0.1", "tuned", {"optimizer"}),
    "augmentation": (augmentation, "radians(20)", "radians(25)", "tuned", {"batch"}),
    "bias field": (
        augmentation,
        "= bias_strength *",
        "= 1.2 * bias_strength *",
        "tuned",
        {"batch"},
    ),
    "patch schedule": (tuned, "(64, 0.85)", "(64, 0.7)", "tuned", {"batch"}),
    "windowing": (data, "[1, 99]", "[1, 99.5]", "paper", {"preprocessing", "batch"}),
    "comment": (unet_inception, "skips = []", "skips = []  # a comment", "paper", set()),
    "rename": (unet_inception, "self.bottom", "self.bottleneck", "paper", set()),
    "other network": (unet_inception, '{"unet": UNet', '{"x": UNet, "unet": UNet', "paper", set()),
    "unused function": (train, "epoch // 10", "epoch // 11", "tuned", set()),
}


@pytest.fixture
def apply_edit(monkeypatch):
    """Edit a module's source in memory, as if a reader had edited the file."""

    def apply(module, old, new):
        source = (ROOT / module.__file__).read_text("utf-8")
        assert old in source
        edited = {"__name__": module.__name__}
        exec(source.replace(old, new), edited)
        for name, value in edited.items():
            if not name.startswith("__") and name != "main":
                monkeypatch.setattr(module, name, value)
        if module is tuned:
            monkeypatch.setitem(train.RECIPES, "tuned", tuned.TUNED)
        if module is data:
            pipeline = train.PAPER.pipeline._replace(preprocess=data.preprocess_patient)
            monkeypatch.setitem(train.RECIPES, "paper", replace(train.PAPER, pipeline=pipeline))

    return apply


def get_signature(recipe="paper", **overrides):
    config = make_config(model="unet", target="structures", recipe=recipe, **overrides)
    return compute_signature(config, train.RECIPES[recipe], train.build_optimizer)


@pytest.mark.parametrize("edit", EDITS)
def test_signature_reports_exactly_the_edited_parts(edit, apply_edit):
    module, old, new, recipe, expected = EDITS[edit]
    original = get_signature(recipe)
    apply_edit(module, old, new)
    assert set(find_changed_parts(get_signature(recipe), original)) == expected


def test_signature_is_independent_of_settings():
    other = get_signature(seed=3, repeat=2, fold=1, lr=0.5, epochs=7, width=5, batch_size=1)
    assert not find_changed_parts(other, get_signature())


def test_changed_random_streams_block_nothing():
    signature = get_signature("tuned")
    shifted = {part: [tensor + 1 for tensor in signature[part]] for part in signature}
    upgraded = signature | {part: shifted[part] for part in ("generators", "batch", "loss")}
    assert find_changed_parts(upgraded, signature) == ["loss"]


def test_tuned_recipe_matches_its_released_signature():
    expected = torch.load(ROOT / "tests/training/tuned_signature.pt")
    config = replace(load_checkpoint(INCLUDED_PATH).settings, recipe="tuned")
    signature = compute_signature(config, tuned.TUNED, train.build_optimizer)
    assert signature.keys() == expected.keys()
    assert not find_changed_parts(signature, expected)


def test_included_weights_match_their_recipe():
    """The stored signature pins what the recipe computes, across releases and machines."""
    checkpoint = load_checkpoint(INCLUDED_PATH)
    config = checkpoint.settings
    signature = compute_signature(config, train.RECIPES[config.recipe], train.build_optimizer)
    assert signature.keys() == checkpoint.signature.keys()
    assert not find_changed_parts(signature, checkpoint.signature)


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_signature_is_independent_of_compute_dtype(dtypes, train_tiny, monkeypatch):
    for fold, dtype in enumerate(dtypes):
        monkeypatch.setattr("unet_kit.fast.optimize.get_compute_dtype", lambda _, x=dtype: x)
        train_tiny("--fold", fold).assert_success()
    assert train_tiny("--fold", "all").assert_success().stderr.count("already finished") == 2


def test_edited_loss_needs_new_name_and_joins_tables(train_tiny, run_script, apply_edit, tmp_path):
    train_tiny("--name", "baseline").assert_success()
    apply_edit(train, "compute_loss=paper_loss", "compute_loss=lambda *x: 2 * paper_loss(*x)")
    for fold in ("0", "1", "all"):
        result = train_tiny("--name", "baseline", "--fold", fold)
        result.assert_error("code has changed", "(loss)", "--name", "baseline/fold0/source")
    assert not (tmp_path / "runs/baseline/fold1").exists()

    train_tiny("--name", "mine").assert_success()
    stdout = run_script("stats", "--runs", tmp_path / "runs", "--baseline", "baseline").stdout
    assert "mine differs from baseline: code (loss)." in stdout and "on one fold has no p" in stdout
    run_script("stats", "--runs", tmp_path / "runs", "--baseline", "x").assert_error(
        "baseline, mine"
    )


def test_unfinished_run_does_not_resume_under_edited_code(train_tiny, apply_edit, tmp_path):
    train_tiny("--epochs", 2)
    checkpoint = load_run(tmp_path / "runs")
    replace(checkpoint, done=0.5, log=checkpoint.log[:1]).save(
        tmp_path / "runs" / RUN / "checkpoint.pt"
    )
    apply_edit(*EDITS["schedule"][:3])
    train_tiny("--epochs", 2).assert_error("(schedule)")


@requires_nifti
def test_edited_network_neither_predicts_nor_rescores(
    train_tiny, run_script, apply_edit, slices_directory, tmp_path
):
    train_tiny()
    directory = tmp_path / "runs" / RUN
    expected = (directory / "scores.csv").read_bytes()
    write_patient(tmp_path / "p")
    predict = [tmp_path / "p", "--out", tmp_path / "masks"]
    paths = ["--runs", tmp_path / "runs", "--data", slices_directory]

    apply_edit(
        unet_inception, "nn.ReLU(inplace=True),", "nn.ReLU(), nn.Conv2d(filters, filters, 1),"
    )
    for command in [
        ["predict", *predict],
        ["predict", *predict, "--weights", directory / "checkpoint.pt"],
        ["evaluate", *paths, "--rescore"],
        ["train", *paths, "--init", "included"],
    ]:
        result = run_script(*command)
        result.assert_error("network output", "--name")
        assert len(result.stderr.splitlines()[-1]) < 500 and "elete" not in result.stderr
    assert (directory / "scores.csv").read_bytes() == expected
    assert "unet-structures" in run_script("evaluate", *paths).assert_success().stdout

    # The run's own copy of the code still works.
    command = [sys.executable, directory / "source/predict.py", *predict]
    subprocess.run([*command, "--weights", directory / "checkpoint.pt"], check=True, cwd=tmp_path)


def test_changed_layers_give_short_error_without_signature(study, apply_edit):
    checkpoint = replace(load_run(study[0]), signature={})
    apply_edit(unet_inception, "bias=False", "bias=True")
    with pytest.raises(Exception, match=r"^The layers of unet .* at down.0.0.bias. .{0,60}$"):
        checkpoint.build_model()


def test_renamed_layers_load(study, apply_edit):
    checkpoint = load_run(study[0])
    apply_edit(*EDITS["rename"][:3])
    assert torch.equal(
        checkpoint.build_model().bottleneck[0].weight, checkpoint.weights["bottom.0.weight"]
    )


def test_detached_skips_train_as_written(train_tiny, apply_edit, tmp_path):
    train_tiny("--name", "plain", "--no-fusion")
    apply_edit(*EDITS["detach"][:3])
    train_tiny("--name", "detached")
    train_tiny("--name", "detached-plain", "--no-fusion")
    plain, detached, expected = [
        load_run(tmp_path / "runs", f"{name}/fold0").hash_weights()
        for name in ("plain", "detached", "detached-plain")
    ]
    assert plain != detached == expected


def test_renamed_run_is_not_averaged(study, run_script, tmp_path):
    root = shutil.copytree(study[0], tmp_path / "copy")
    (root / RUN).rename(root / f"{RUN}.old")
    result = run_script("evaluate", "--runs", root).assert_success()
    assert "fold0.old: ignored" in result.stderr
    assert "unet-structures is missing folds 0" in result.stdout
