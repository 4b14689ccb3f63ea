"""Expand the values of train.py's flags into one configuration per run."""

from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from loss import CLASSES
from unet_inception import MODELS
from unet_kit.inference.checkpoint import Checkpoint, resolve_checkpoint_path
from unet_kit.inference.config import MAX_FOLDS, TrainConfig
from unet_kit.inference.sharing import is_anonymous
from unet_kit.inference.signature import CheckpointLoader
from unet_kit.training.flags import HYPERPARAMETERS
from unet_kit.training.recipe import Recipe
from unet_kit.utils import logger
from unet_kit.utils.errors import UserError
from unet_kit.utils.files import resolve_child

MAX_REPEATS = 100


class Grid(NamedTuple):
    configs: dict[Path, TrainConfig]  # by run directory
    recipes: dict[str, Recipe]  # those that the configs name
    initial: Checkpoint | None  # from --init


def inherit_options(options: dict[str, Any], config: TrainConfig) -> dict[str, Any]:
    """Return the options that follow from the `config` of the --init weights."""
    inherited = {"model": [config.model], "target": [config.target], "width": config.width}
    for name, value in inherited.items():
        if options[name] not in (None, value):
            reason = f"{options['init']} requires --{name} {getattr(config, name)}"
            raise UserError(f"{reason}. Omit --{name}.")
    return inherited | {"recipe": options["recipe"] or [config.recipe]}


def expand_choices(names: list[str], choices: list[str]) -> list[str]:
    return choices if "all" in names else list(dict.fromkeys(names))


def parse_folds(fold: str, fold_count: int) -> list[int | None]:
    if fold == "all":
        return list(range(min(max(fold_count, 1), MAX_FOLDS)))
    if fold != "none" and not fold.isdecimal():
        raise UserError(f"--fold {fold} is out of range. Pass a number from 0, all or none.")
    return [None if fold == "none" else int(fold)]


def get_settings(options: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Return the fields of TrainConfig that all the runs of a recipe share."""
    settings = {name: getattr(recipe, name) for name in HYPERPARAMETERS}
    if options["init"]:
        settings["lr"] /= 10
    settings |= {name: options[name] for name in HYPERPARAMETERS if options[name] is not None}
    settings |= {name: options[name] for name in ("split", "seed", "minutes", "keep")}
    settings["folds"] = 0 if options["fold"] == "none" else options["folds"]
    return settings


def build_grid(options: dict[str, Any], recipes: dict[str, Recipe], default_recipe: str) -> Grid:
    """`options` has the value of each flag by name."""
    if not 1 <= options["repeats"] <= MAX_REPEATS:
        raise UserError(f"--repeats {options['repeats']} is outside the range 1 to {MAX_REPEATS}.")
    initial = None
    digest = None
    if options["init"]:
        initial = CheckpointLoader().load(resolve_checkpoint_path(options["init"]))
        digest = initial.hash_weights()
        if is_anonymous(initial):
            logger.warning(
                f"{options['init']} has no patient names. Its training scans are recognised by "
                "their images, but another visit of the same person may not be. Exclude any."
            )
        options = options | inherit_options(options, initial.settings)

    models = expand_choices(options["model"] or ["inception"], list(MODELS))
    targets = expand_choices(options["target"] or ["structures"], list(CLASSES))
    recipe_names = list(dict.fromkeys(options["recipe"] or [default_recipe]))
    if recipe_names[0] not in recipes:
        raise UserError(f"The recipe of --init, {recipe_names[0]}, is unknown. Pass --recipe.")
    variants = list(product(models, targets, recipe_names))

    # The variant changes fastest, so that an interrupted study has the same folds for each.
    configs = {}
    repeats = range(1, options["repeats"] + 1)
    folds = parse_folds(options["fold"], options["folds"])
    for repeat, fold, (model, target, recipe) in product(repeats, folds, variants):
        name = f"{model}-{target}-{recipe}" if len(recipe_names) > 1 else f"{model}-{target}"
        if options["name"] is not None:
            name = f"{options['name']}-{name}" if len(variants) > 1 else options["name"]
        settings = get_settings(options, recipes[recipe])
        config = TrainConfig(
            model, target, fold, recipe=recipe, repeat=repeat, init=digest, **settings
        )
        configs[resolve_child(options["runs"], name) / config.run_name] = config
    return Grid(configs, {name: recipes[name] for name in recipe_names}, initial)
