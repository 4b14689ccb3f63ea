"""The PyTorch baseline: both networks as in the paper, with the best ordinary settings."""

import json
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.job import Job, Step, measure_baseline

BOTTLENECK_INDEX = 4


def build_unit(channels: int, filters: int, size: int) -> nn.Module:
    conv = nn.Conv2d(channels, filters, size, padding=size // 2, bias=False)
    norm = nn.BatchNorm2d(filters)
    return nn.Sequential(conv, norm, nn.ReLU(inplace=True))


def build_branch(channels: int, filters: int, sizes: list[int]) -> nn.Module:
    units = nn.Sequential()
    for size in sizes:
        units.append(build_unit(channels, filters, size))
        channels = filters
    return units


class Inception(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        pool = nn.MaxPool2d(3, stride=1, padding=1)
        self.branches = nn.ModuleList(
            [
                build_branch(channels, filters, [1]),
                build_branch(channels, filters, [1, 3]),
                build_branch(channels, filters, [1, 3, 3]),
                nn.Sequential(pool, build_branch(channels, filters, [1])),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        outputs = [branch(x) for branch in self.branches]
        return torch.cat(outputs, dim=1)


class PlainUNet(nn.Module):
    def __init__(self, model: str, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        channels = 4  # the sequences

        # Figure 1's nine blocks: four in the encoder, the bottleneck, and four in the decoder.
        for index, factor in enumerate([1, 2, 4, 8, 16, 8, 4, 2, 1]):
            filters = factor * width
            if model == "inception":
                self.blocks.append(Inception(channels, filters))
                channels = 4 * filters
            else:
                self.blocks.append(build_unit(channels, filters, 3))
                channels = filters
            if index > BOTTLENECK_INDEX:  # the skip connection doubles the channels
                channels *= 2

        self.head = nn.Conv2d(channels, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index < BOTTLENECK_INDEX:
                skips.append(x)
                x = F.max_pool2d(x, 2)
            elif index > BOTTLENECK_INDEX:
                x = F.interpolate(x, scale_factor=2)
                x = torch.cat([x, skips.pop()], 1)
        return self.head(x)


def log_dice_loss(g: Tensor, p: Tensor) -> Tensor:
    """Equation 3, for the ground truth g and the probabilities p."""
    p = p[:, 1:]  # without the background
    pixels = 0, 2, 3  # all axes but the classes
    overlap = (p * g).sum(pixels)
    total = (p + g).sum(pixels)
    dice = (2 * overlap + 100) / (total + 100)
    return -dice.mean().log()


def build_steps(job: Job) -> tuple[Step, Step]:
    """A training step and an inference step on one fixed batch. Both wait for their result."""
    torch.backends.cudnn.benchmark = True
    layout: dict[str, Any] = {"device": job.device, "memory_format": torch.channels_last}

    model = PlainUNet(job.model, job.width).to(**layout)
    net = torch.compile(model) if job.implementation == "compiled" else model
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    dtype = getattr(torch, job.dtype)
    use_autocast = dtype != torch.float32

    images = torch.randn(job.batch_size, 4, 128, 128).to(**layout)
    tumour = torch.rand(job.batch_size, 3, 128, 128) < 0.1
    masks = tumour.float().to(**layout)

    def predict_batch() -> Tensor:
        with torch.autocast(job.device, dtype, enabled=use_autocast):
            logits = net(images)
        return logits.float().softmax(1)

    def train_step() -> float:
        model.train()
        loss = log_dice_loss(masks, predict_batch())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def inference_step() -> float:
        model.eval()
        p = predict_batch()
        return p[0, 0, 0, 0].item()  # reading one value waits for the device

    return train_step, inference_step


if __name__ == "__main__":
    print(json.dumps(measure_baseline(Job(*json.loads(sys.argv[1])), build_steps)))
