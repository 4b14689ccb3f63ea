"""Train the paper's networks (§2.4), then score each on its held-out patients.

    python train.py --model inception --target structures --fold 2    # a minute, on phantoms
    python train.py --recipe tuned --model unet --width 8 --target regions --minutes 5  # laptop
    python train.py --init included --minutes 5             # fine-tune on your own patients
    python train.py --model all --target all --fold all     # the paper's 40 runs
    torchrun --nproc-per-node 4 train.py --model all --target all --fold all    # one run per GPU

After an interruption, the same command resumes from the last complete epoch.

The paper trains four variants: two networks, each on two targets. Each variant is trained ten
times from He initialisation, with a different tenth of the data held out (data.split).
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

import data
import evaluate
from loss import paper_loss
from unet_kit.dataset.slices import SliceDataset
from unet_kit.fast.optimize import compile_for_gpu, optimize_for_training
from unet_kit.inference import pipelines
from unet_kit.inference.config import TrainConfig
from unet_kit.training import flags, planning, ranks, source
from unet_kit.training.grid import build_grid
from unet_kit.training.recipe import Recipe
from unet_kit.training.run import Run
from unet_kit.training.tuned import LONG, TUNED
from unet_kit.training.validation import select_validation_rows, validate_model
from unet_kit.utils import cli, logger
from unet_kit.utils.devices import configure_process, get_compute_dtype, select_devices
from unet_kit.utils.files import lock_directory


def select_all_slices(slices: SliceDataset, rows: np.ndarray, config: TrainConfig) -> np.ndarray:
    """An epoch visits each training slice once."""
    return rows


def get_batch(
    images: Tensor, labels: Tensor, rows: Tensor, config: TrainConfig, progress: float
) -> tuple[Tensor, Tensor]:
    """The paper has no data augmentation."""
    return images[rows], labels[rows]


def step_decay(config: TrainConfig, progress: float) -> float:
    """The learning rate drops every ten epochs, by the factor 1/e of the first author's code."""
    epoch = int(progress * config.epochs + 1e-9)  # the 1e-9 keeps 29.999... from being epoch 29
    return config.lr * math.exp(-(epoch // 10))


PAPER = Recipe(
    width=32,  # filters in the first block
    epochs=100,
    batch_size=64,
    lr=1e-4,
    weight_decay=0,
    bias_background=True,  # not in the paper, which has no background channel
    validation_fraction=0.1,
    pipeline=pipelines.SLICES,  # the five steps of data.py
    select_samples=select_all_slices,
    get_batch=get_batch,
    compute_loss=paper_loss,  # -log Dice, Equation 3
    get_lr=step_decay,
)

# The choices of --recipe. To add one: "mine": replace(PAPER, compute_loss=my_loss),
RECIPES = {
    "paper": PAPER,
    "demo": replace(PAPER, width=8, epochs=6, batch_size=4, lr=3e-3),  # for a minute on a CPU
    "tuned": TUNED,  # not from the paper; it uses none of the three functions above
    "long": LONG,  # a variant of `tuned`, which trained the included weights
}


def shuffle_batches(samples: Tensor, step_count: int, batch_size: int) -> tuple[Tensor, ...]:
    """Shuffle the samples, and split them into the batches of one epoch."""
    order = torch.randperm(len(samples), device=samples.device)
    # The last batch wraps around to full size: Dice and BatchNorm are noisy on a few slices.
    indices = torch.arange(step_count * batch_size, device=samples.device) % len(samples)
    return samples[order[indices]].split(batch_size)


def build_optimizer(model: nn.Module, config: TrainConfig, recipe: Recipe) -> torch.optim.Optimizer:
    """With the paper's weight decay of 0, AdamW is Adam."""
    return torch.optim.AdamW(
        model.parameters(), config.lr, weight_decay=recipe.weight_decay, fused=True
    )


def train(
    run: Run, recipe: Recipe, slices: SliceDataset, devices: list[torch.device], fuse: bool = True
) -> None:
    """Train one run, which is one variant on one fold, to its end."""
    config = run.config
    device = devices[0]

    # All slices stay on the device as uint8, so a step never waits for a data loader.
    images = torch.from_numpy(slices.images).to(device)
    labels = torch.from_numpy(slices.labels).to(device)
    samples = torch.from_numpy(recipe.select_samples(slices, run.rows, config)).to(device)
    validation_rows = select_validation_rows(slices, run.rows, recipe.validation_fraction)
    x_validation = data.normalise(images[validation_rows], run.mean, run.std)
    y_validation = labels[validation_rows]

    model = run.build_model(recipe.bias_background).to(device)  # new, resumed or from --init
    net = optimize_for_training(model, devices, fuse)  # mixed precision; `net = model` works too
    if len(devices) > 1:
        # The paper uses four GPUs. Each gets a share of the batch, and the logits are gathered on
        # the first, so that the loss still sums over the whole batch.
        net = nn.DataParallel(net, devices)
    forward = compile_for_gpu(net, devices, slice_count=len(run.rows) * config.epochs)

    optimizer = build_optimizer(model, config, recipe)
    # Older GPUs compute in float16, where small gradients underflow unless the loss is scaled up.
    # With any other dtype the scaler does nothing.
    scaler = torch.GradScaler(device.type, enabled=get_compute_dtype(device) == torch.float16)
    run.restore_state(optimizer, scaler)

    for epoch in range(run.start_epoch, run.end_epoch):
        # Seed the RNG from (run_seed, epoch), so that a resumed run matches an uninterrupted one.
        torch.manual_seed(hash((config.run_seed, epoch)))
        run.timer.restart()
        for batch_indices in shuffle_batches(samples, run.steps_per_epoch, config.batch_size):
            # x is (N, 4, H, W), y is (N, H, W), and the logits are (N, classes, H, W).
            x, y = recipe.get_batch(images, labels, batch_indices, config, run.progress)
            logits = forward(data.normalise(x, run.mean, run.std))
            loss = recipe.compute_loss(logits, y)

            scaler.scale(loss).backward()
            optimizer.param_groups[0]["lr"] = recipe.get_lr(config, run.progress)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

            run.record_step(loss)
            if run.progress >= 1:  # --minutes can end a run within an epoch
                break

        metrics = validate_model(net, x_validation, y_validation, recipe, config.batch_size)
        run.save_checkpoint(model, optimizer, scaler, metrics)
        if run.progress >= 1:
            break


def main() -> None:
    args = flags.build_parser(__doc__, RECIPES).parse_args()
    source_files = source.read_source()
    data_directory = data.resolve_directory(args.data)
    if data_directory is None:
        logger.info("There is no slices/, so this trains on synthetic phantoms. See convert.py.")
    grid = build_grid(vars(args), RECIPES, default_recipe="paper" if data_directory else "demo")
    devices = select_devices(args.device)
    configure_process(devices[0])

    cohort = data.find_patients(data_directory)
    logger.info(f"Reading {len(cohort)} patients; recipe {', '.join(grid.recipes)}; {devices[0]}")
    datasets = {}  # each is loaded once, for all the runs
    for pipeline in {recipe.pipeline for recipe in grid.recipes.values()}:
        datasets[pipeline.name] = data.load(cohort, pipeline.preprocess)
    queue = ranks.select_share(planning.plan_runs(grid, datasets, build_optimizer, args.runs))

    for directory in list(queue):
        with lock_directory(directory):
            # Read the directory again, since another command may have used it after planning.
            checkpoint = planning.resume_or_start(
                directory, queue.pop(directory), load_weights=True
            )
            slices = datasets[checkpoint.view]
            run = Run(directory, checkpoint, slices, grid.initial, len(queue))
            if run.start_epoch == 0:
                source.write_source(source_files, directory)
            if run.progress < 1:
                logger.info(f"{directory}: training from epoch {run.start_epoch + 1}")
                train(run, RECIPES[run.config.recipe], slices, devices, fuse=not args.no_fusion)
            # The last epoch is the one scored, so the held-out fold selects nothing.
            evaluate.score_run(
                directory, run.checkpoint, cohort, slices, devices[0], defer_paper=True
            )
    ranks.wait_for_all()


if __name__ == "__main__":
    cli.run_command(main)
