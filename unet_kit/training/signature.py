"""The parts of a run's signature that only training needs. See inference/signature.py."""

import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

import data
import unet_inception
from loss import CLASSES
from unet_kit.dataset.slices import SliceDataset
from unet_kit.inference import signature
from unet_kit.inference.checkpoint import Signature
from unet_kit.inference.config import TrainConfig
from unet_kit.inference.signature import make_noise, sample_values, use_fixed_seeds
from unet_kit.training.recipe import Recipe

type BuildOptimizer = Callable[[nn.Module, TrainConfig, Recipe], torch.optim.Optimizer]


def get_norms(tensors: list[Tensor | None]) -> Tensor:
    """An unused parameter's gradient is None, which counts as zero."""
    norms = torch.zeros(len(tensors))
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            norms[index] = tensor.detach().double().norm()
    return norms


@use_fixed_seeds()
def probe_generators() -> list[Tensor]:
    """Record the libraries' random streams, to tell an upgrade from an edit."""
    numpy_values = np.random.default_rng(0).choice(1000, 16)
    return [torch.rand(16), torch.randn(16), sample_values(numpy_values)]


@use_fixed_seeds()
def probe_initialisation(config: TrainConfig, recipe: Recipe, width: int) -> list[Tensor]:
    bias_background = recipe.bias_background and config.target == "structures"
    model = unet_inception.build_model(config.model, CLASSES[config.target], width, bias_background)
    return [get_norms(list(model.parameters()))]


@use_fixed_seeds()
def probe_gradient(model: nn.Module, x: Tensor) -> list[Tensor]:
    logits = model.train()(x)
    logits.backward(make_noise(*logits.shape, seed=1).to(logits.dtype))
    gradients = get_norms([parameter.grad for parameter in model.parameters()])
    running_statistics = get_norms(list(model.buffers()))

    # The generators' next values reveal dropout and other random layers, even if they did nothing.
    next_values = torch.tensor([torch.rand(()), np.random.random(), random.random()])
    return [gradients, running_statistics, next_values]


def probe_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the size of the update from fixed gradients, which vary to exercise the moments."""
    parameters = list(model.parameters())
    initial = [parameter.detach().clone() for parameter in parameters]
    for scale in (1, -0.1, 0.01, 0):
        for parameter, value in zip(parameters, initial, strict=True):
            parameter.grad = scale * torch.cos(3 * value)
        optimizer.step()

    updates = [new - old for new, old in zip(parameters, initial, strict=True)]
    return [get_norms(list(updates))]


@use_fixed_seeds()
def probe_batches(config: TrainConfig, recipe: Recipe, slices: SliceDataset) -> list[Tensor]:
    """Record the sampling and the augmentation at twelve points of the schedule."""
    rows = np.arange(len(slices.images))
    samples = torch.from_numpy(recipe.select_samples(slices, rows, config))
    images = torch.from_numpy(slices.images)
    labels = torch.from_numpy(slices.labels)

    inputs = []
    targets = []
    for progress in np.linspace(0, 0.99, 12).tolist():
        batch = samples[torch.randint(len(samples), [config.batch_size])]
        x, y = recipe.get_batch(images, labels, batch, config, progress)
        inputs.append(sample_values(x))
        targets.append(sample_values(y))

    mean_and_std = torch.tensor(data.statistics(slices.images, rows[::16]))
    arrays = samples, mean_and_std, torch.cat(inputs), torch.cat(targets)
    return [sample_values(array) for array in arrays]


@use_fixed_seeds()
def probe_loss(config: TrainConfig, recipe: Recipe) -> list[Tensor]:
    """Record the loss and its gradient, on a batch with tumour and on one without."""
    label = signature.make_probe_patient().label
    labels = torch.tensor(label[1:3, 8:40, :32])
    noise = make_noise(2, CLASSES[config.target], 32, 32).float()
    logits = (4 * noise - 2).requires_grad_()

    losses = torch.stack([recipe.compute_loss(logits, y) for y in (labels, 0 * labels)])
    losses.sum().backward()
    assert logits.grad is not None
    return [sample_values(losses), sample_values(logits.grad)]


def compute_signature(
    config: TrainConfig, recipe: Recipe, build_optimizer: BuildOptimizer
) -> Signature:
    # Fix the settings that the config already records, so that only the code makes a difference.
    config = replace(config, seed=0, repeat=1, epochs=100, batch_size=3, lr=1e-3, minutes=None)
    config = replace(config, fold=None, split="patients")
    with use_fixed_seeds():
        images, labels = recipe.pipeline.preprocess(signature.make_probe_patient())
        slices = SliceDataset(images, labels, np.full(len(images), "probe"), {}, ["probe"])
    with use_fixed_seeds():
        model, x, logits = signature.build_probe_network(config.model, config.target, config.width)
    probe_width = config.width if x.shape[-1] == data.SIZE else signature.PROBE_WIDTH
    learning_rates = [recipe.get_lr(config, step / 199) for step in range(199)]
    return {
        "generators": probe_generators(),
        "preprocessing": signature.probe_preprocessing(images, labels),
        "network output": signature.probe_output(logits),
        "gradient": probe_gradient(model, x),
        "initialisation": probe_initialisation(config, recipe, probe_width),
        "batch": probe_batches(config, recipe, slices),
        "loss": probe_loss(config, recipe),
        "schedule": [torch.tensor(learning_rates)],
        "optimizer": probe_optimizer(model, build_optimizer(model, config, recipe)),
    }
