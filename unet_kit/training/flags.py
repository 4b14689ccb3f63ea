"""The flags of train.py."""

from pathlib import Path

from loss import CLASSES
from unet_inception import MODELS
from unet_kit.inference.config import format_flag
from unet_kit.training.recipe import Recipe
from unet_kit.utils import cli

HYPERPARAMETERS = {  # the fields of a recipe that flags override
    "width": (int, "filters in the first block; halve it for a quarter of the arithmetic"),
    "epochs": (int, "passes over the training slices"),
    "batch_size": (int, "slices per step; lower it if memory runs out"),
    "lr": (float, "the peak learning rate"),
}


def build_parser(docstring: str, recipes: dict[str, Recipe]) -> cli.Parser:
    parser = cli.Parser(docstring)
    add = parser.add_group("runs")
    add("--model", nargs="+", choices=[*MODELS, "all"], help="the networks (default: inception)")
    add("--target", nargs="+", choices=[*CLASSES, "all"], help="the classes (default: structures)")
    add(
        "--name", help="the variant's directory and table row, or their prefix if there are several"
    )
    add("--fold", default="0", metavar="N|all|none", help="the held-out fold, numbered from 0")
    add("--folds", type=int, default=10, help="the number of cross-validation folds")
    add("--split", choices=["patients", "slices"], default="patients", help="`slices` leaks")
    add("--seed", type=int, default=0, help="seeds the folds, the initialisation and the batches")
    add("--repeats", type=int, default=1, help="runs per fold, to measure the seed variance")

    add = parser.add_group("training (the recipe sets the defaults)")
    add("--recipe", nargs="+", choices=recipes, help="default: paper, or demo on phantoms")
    for name, (value_type, text) in HYPERPARAMETERS.items():
        defaults = ", ".join(f"{key} {getattr(recipe, name)}" for key, recipe in recipes.items())
        add(format_flag(name), type=value_type, help=f"{text} ({defaults})")
    add("--minutes", type=float, help="fit each run's whole schedule into this training time")
    add("--init", metavar="FILE|included", help="fine-tune these weights, at a tenth of the --lr")
    add("--keep", type=float, help="their weight in the final average (default: by patient count)")

    add = parser.add_group("environment")
    add("--data", type=Path, help=cli.DATA_HELP)
    add("--runs", type=Path, default=Path("runs"), help="for checkpoints, logs and scores")
    add("--device", help=cli.DEVICE_HELP)
    add("--no-fusion", action="store_true", help="train the plain network, even if it is unedited")
    return parser
