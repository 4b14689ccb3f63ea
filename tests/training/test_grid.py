"""Variant names, several recipes, and custom networks."""

from dataclasses import replace

import pytest
from torch import nn

import train
from tests.helpers import load_run
from unet_inception import MODELS
from unet_kit.training.flags import build_parser
from unet_kit.training.grid import build_grid
from unet_kit.utils.files import read_csv


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--recipe tuned", ["inception-structures"]),
        ("--name mine --repeats 2", ["mine"]),
        ("--name mine --model all", ["mine-unet-structures", "mine-inception-structures"]),
        ("--recipe demo tuned --model unet", ["unet-structures-demo", "unet-structures-tuned"]),
    ],
)
def test_variant_directory_names(flags, expected):
    options = vars(build_parser(train.__doc__, train.RECIPES).parse_args(flags.split()))
    directories = build_grid(options, train.RECIPES, "paper").configs
    assert list(dict.fromkeys(directory.parent.name for directory in directories)) == expected


def test_several_recipes_share_folds_and_tables(train_tiny, run_script, tmp_path, monkeypatch):
    monkeypatch.setitem(train.RECIPES, "flat", replace(train.PAPER, get_lr=lambda c, _: c.lr))
    train_tiny("--recipe", "paper", "flat", "--fold", "all").assert_success()
    stdout = run_script("stats", "--runs", tmp_path / "runs").assert_success().stdout
    assert "--recipe paper versus flat, code (schedule)" in stdout
    assert len(read_csv(tmp_path / "runs/paired-volumes.csv")) == 3


def test_name_cannot_mix_networks_or_escape_runs_directory(train_tiny):
    train_tiny("--name", "mine").assert_success()
    train_tiny("--name", "mine", "--model", "inception", "--fold", 1).assert_error("--model")
    train_tiny("--name", "../mine").assert_error("--name")


def test_network_without_head_trains(train_tiny, tmp_path, monkeypatch):
    def build_network(classes, width):  # its GroupNorm also rejects the signature's small width
        layers = nn.Conv2d(4, width, 3, padding=1), nn.GroupNorm(3, width), nn.ReLU()
        return nn.Sequential(*layers, nn.Conv2d(width, classes, 1))

    monkeypatch.setitem(MODELS, "shallow", build_network)
    train_tiny("--model", "shallow", "--width", 3, "--fold", "all").assert_success()
    assert load_run(tmp_path / "runs", "shallow-structures/fold0").weights["3.bias"][0] > 3
