"""The tables: their contents, and which runs may share one."""

import re
import shutil

import numpy as np
import pytest

from tests.helpers import load_run
from unet_kit.evaluation.scores import PROTOCOLS
from unet_kit.utils.files import read_csv

RELEASED_COLUMNS = "variant,region,patients,dice,dice_sd,hd95,hd95_sd,sensitivity,sensitivity_sd"


@pytest.fixture
def root(study, tmp_path):
    return shutil.copytree(study[0], tmp_path / "copy")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tables_are_saved_in_three_formats(root, run_script, protocol):
    for script in ("evaluate", "stats"):
        stdout = run_script(script, "--runs", root, "--protocol", protocol).assert_success().stdout
        assert "synthetic" in stdout and "nan" not in stdout and "issing" not in stdout
        assert ("in the paper" in stdout) == (protocol == "paper")
    for table in ("dice", "ttest", "paired"):
        assert len(read_csv(root / f"{table}-{protocol}.csv")) == 12
        for extension in ("md", "tex"):
            assert "synthetic" in (root / f"{table}-{protocol}.{extension}").read_text("utf-8")
    assert read_csv(root / f"ttest-{protocol}.csv")[0]["p in the paper"] == "<0.001"


def test_dice_table_has_one_row_per_variant_with_best_in_bold(root, run_script):
    stdout = run_script("evaluate", "--runs", root).stdout
    assert (root / "dice-volumes.csv").read_text().startswith(RELEASED_COLUMNS)
    means = {}
    for variant in root.glob("*-*/"):
        rows = [row for path in variant.glob("*/scores.csv") for row in read_csv(path)]
        rows = [row for row in rows if (row["protocol"], row["region"]) == ("volumes", "WT")]
        means[variant.name] = np.mean([float(row["dice"]) for row in rows])
    best = max(means, key=means.get)
    model = load_run(root, f"{best}/fold0").build_model()
    count = sum(parameter.numel() for parameter in model.parameters())
    assert re.search(rf"\| {best} +\| {count:,} +\| 4 +\| \*\*{means[best]:.3f} ±", stdout)

    latex = (root / "dice-volumes.tex").read_text()
    assert rf"\textbf{{{means[best]:.3f}" in latex
    assert latex.index("empty masks") > latex.index(r"\end{tabular}")


def test_partial_grid_reports_missing_folds(root, slices_directory, run_script):
    shutil.rmtree(root / "unet-structures")
    shutil.rmtree(root / "unet-regions" / "fold1")
    path = root / "inception-regions" / "fold0" / "scores.csv"
    expected = [row["patient"] for row in read_csv(path)]
    path.unlink()
    for script, flags in [("evaluate", ["--data", slices_directory]), ("stats", [])]:
        stdout = run_script(script, "--runs", root, *flags).assert_success().stdout
        assert "unet-regions is missing folds 1" in stdout
        assert "unet-structures" not in stdout and "nan" not in stdout
    assert [row["patient"] for row in read_csv(path)] == expected


def test_paper_scores_of_tuned_run_are_computed_on_demand(
    train_tiny, run_script, slices_directory, tmp_path
):
    root = tmp_path / "runs"
    train_tiny("--recipe", "tuned", "--name", "a", "--fold", 0).assert_success()
    before = read_csv(root / "a/fold0/scores.csv")
    assert {row["protocol"] for row in before} == {"volumes", "slices"}
    run_script("evaluate", "--runs", root).assert_success()

    flags = ["--runs", root, "--protocol", "paper"]
    run_script("stats", *flags).assert_error("fold0", "evaluate.py --protocol paper")
    run_script("evaluate", *flags, "--data", slices_directory).assert_success()
    after = read_csv(root / "a/fold0/scores.csv")
    assert [row for row in after if row["protocol"] != "paper"] == before
    assert len({row["patient"] for row in after if row["protocol"] == "paper"}) == 4
    run_script("evaluate", *flags).assert_success()  # the scores are stored, so it needs no --data


def test_truncated_or_decimal_comma_scores_are_rejected(root, run_script):
    path = root / "unet-regions/fold0/scores.csv"
    text = path.read_text("utf-8")
    lines = text.splitlines(keepends=True)
    for content in ["", lines[0], "".join(lines[:4]), "".join(lines[:-3]), text[:-3], text[:-20]]:
        path.write_text(content, "utf-8")
        run_script("evaluate", "--runs", root).assert_error("scores.csv", "truncated", "Delete")
    semicolons = text.replace(",", ";").replace(".", ",")
    for content in [semicolons, re.sub(r"(\d)\.(\d+)", r'"\1,\2"', text)]:
        path.write_text(content, "utf-8")
        run_script("stats", "--runs", root).assert_error("scores.csv", "decimal comma")


def test_scores_without_dice_are_rejected(root, run_script):
    path = root / "unet-regions/fold0/scores.csv"
    text = path.read_text("utf-8")
    path.write_text(re.sub(r",WT,[^,]+", ",WT,NaN", text, count=1), "utf-8")
    run_script("stats", "--runs", root).assert_error("scores.csv", "a dice is NaN")
    path.write_text(text.replace(",dice,", ",Dice,"), "utf-8")
    run_script("stats", "--runs", root).assert_error("scores.csv", "'dice' is missing")


def test_stats_rejects_mismatched_folds(root, run_script):
    checkpoint = load_run(root)
    checkpoint.fold_patients = checkpoint.train_patients
    checkpoint.save(root / "unet-structures/fold0/checkpoint.pt")
    run_script("stats", "--runs", root).assert_error("is in another fold")


def test_compare_reports_differences_and_rejects_other_seed(root, train_tiny, run_script, tmp_path):
    compare = ["stats", "--compare", root / "inception-structures"]
    train_tiny("--width", 3, "--runs", tmp_path / "wide")
    stdout = run_script(*compare, tmp_path / "wide/unet-structures").assert_success().stdout
    assert "--width 3 versus 2" in stdout and "95% CI" in stdout
    train_tiny("--seed", 1, "--runs", tmp_path / "other")
    run_script(*compare, tmp_path / "other/unet-structures").assert_error("--seed 1 versus 0")
    run_script(*compare, root / "inception-structures").assert_error("twice")
