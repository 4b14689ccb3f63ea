"""The state of one run, for the loop in train.py: its progress, its log and its checkpoints."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import data
from unet_kit.dataset.slices import SliceDataset
from unet_kit.inference.checkpoint import Checkpoint, EpochRecord
from unet_kit.inference.config import MAX_EPOCHS
from unet_kit.training import finetuning
from unet_kit.training.timing import ProgressLogger, TrainingTimer
from unet_kit.utils.errors import UserError
from unet_kit.utils.files import write_csv


def get_training_rows(checkpoint: Checkpoint, slices: SliceDataset) -> np.ndarray:
    """Use the stored patient list, so that a run resumes with the split that it started with."""
    config = checkpoint.settings
    if config.split == "slices":
        return data.split(slices, config.fold, config.folds, config.seed, "slices")[0]
    return np.flatnonzero(np.isin(slices.owners, checkpoint.train_patients))


def copy_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Copy the tensors, so that they can be written while training continues."""
    return {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in state.items()
    }


class Run:
    def __init__(
        self,
        directory: Path,
        checkpoint: Checkpoint,
        slices: SliceDataset,
        initial: Checkpoint | None = None,
        queued_run_count: int = 0,
    ) -> None:
        """Continue from `checkpoint`. `initial` is the checkpoint of --init."""
        self.directory = directory
        self.initial = initial
        self.config = checkpoint.settings
        self.rows = get_training_rows(checkpoint, slices)
        self.steps_per_epoch = math.ceil(len(self.rows) / self.config.batch_size)
        self.start_epoch = len(checkpoint.log)
        self.end_epoch = MAX_EPOCHS if self.config.minutes else self.config.epochs

        self.mean, self.std = checkpoint.mean, checkpoint.std
        if math.isnan(self.mean):
            self.mean, self.std = data.statistics(slices.images, self.rows)
        self.checkpoint = replace(checkpoint, mean=self.mean, std=self.std)
        self.checkpoint.set_identities(slices.identities)  # an older format lacks some hashes

        self.losses: list[Tensor] = []  # of this epoch, kept on the device to avoid a GPU sync
        self.timer = TrainingTimer(checkpoint.log[-1].seconds if checkpoint.log else 0)
        self.progress_logger = ProgressLogger(queued_run_count)
        self.writer = ThreadPoolExecutor(1)
        self.pending_write: Future[None] | None = None

    @property
    def progress(self) -> float:
        """From 0 to 1: by steps, or by training time if --minutes is set."""
        if self.config.minutes:
            return min(self.timer.seconds / 60 / self.config.minutes, 1.0)
        epochs = len(self.checkpoint.log) + len(self.losses) / self.steps_per_epoch
        return epochs / self.config.epochs

    def build_model(self, bias_background: bool) -> nn.Module:
        """Build the network to train: new, resumed, or from --init."""
        model = self.checkpoint.build_model(bias_background and self.config.target == "structures")
        if self.initial:
            finetuning.freeze_batch_norm(model)
        return model

    def restore_state(self, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler) -> None:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": self.checkpoint.optimizer})
        # Fused Adam needs a weight and its moments in the same memory layout, and the run may have
        # started on a device with another layout.
        for weight, state in optimizer.state.items():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == weight.shape:
                    state[name] = torch.empty_like(weight).copy_(value)
        if self.checkpoint.scaler:
            scaler.load_state_dict(self.checkpoint.scaler)

    def record_step(self, loss: Tensor) -> None:
        """Advance `progress`, and log it every few seconds."""
        self.losses.append(loss.detach())
        self.timer.record_step()
        seconds = self.timer.seconds
        if self.progress_logger.record_step(seconds, self.progress, self.config.batch_size):
            log = self.checkpoint.log
            text = f"{self.directory}: epoch {len(log) + 1}, loss {self.get_mean_loss():.3f}"
            if log and log[-1].held_out_wt is not None:
                dice = log[-1].held_out_wt, log[-1].held_out_tc, log[-1].held_out_et
                text += ", held-out Dice " + " / ".join(f"{value:.2f}" for value in dice)
            self.progress_logger.log_progress(seconds, self.progress, text)

    def get_mean_loss(self) -> float:
        loss = torch.stack(self.losses).mean().item()
        if not math.isfinite(loss):
            self.wait_for_write()
            raise self.build_divergence_error()
        return loss

    def build_divergence_error(self) -> UserError:
        reason = "the loss is not finite. The last valid checkpoint is kept"
        return UserError(f"{self.directory}: {reason}. Try a lower --lr, with another --name.")

    def save_checkpoint(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler,
        metrics: dict[str, float],
    ) -> None:
        """End an epoch. The files are written on a thread while the next epoch trains."""
        log = self.checkpoint.log
        duration = self.timer.seconds - (log[-1].seconds if log else 0)
        record = EpochRecord(
            epoch=len(log) + 1,
            loss=self.get_mean_loss(),
            lr=optimizer.param_groups[0]["lr"],
            slices_per_s=len(self.losses) * self.config.batch_size / duration,
            seconds=self.timer.seconds,
            **metrics,
        )
        is_finished = self.progress >= 1
        optimizer_state = {} if is_finished else optimizer.state_dict()["state"]
        self.checkpoint = replace(
            self.checkpoint,
            done=self.progress,
            log=[*log, record],
            weights=copy_to_cpu(model.state_dict()),
            optimizer={index: copy_to_cpu(state) for index, state in optimizer_state.items()},
            scaler=scaler.state_dict(),
        )
        if self.initial and is_finished:
            self.checkpoint.weights = finetuning.interpolate_weights(self.initial, self.checkpoint)
        self.losses = []

        self.wait_for_write()
        self.pending_write = self.writer.submit(self.write_files, self.checkpoint)
        if is_finished:
            self.wait_for_write()

    def wait_for_write(self) -> None:
        if self.pending_write:
            self.pending_write.result()

    def write_files(self, checkpoint: Checkpoint) -> None:
        if not all(np.isfinite(tensor.numpy()).all() for tensor in checkpoint.weights.values()):
            raise self.build_divergence_error()
        # The log comes first: a run that is interrupted in between rewrites that epoch's row.
        write_csv(self.directory / "log.csv", [record._asdict() for record in checkpoint.log])
        checkpoint.save(self.directory / "checkpoint.pt")
