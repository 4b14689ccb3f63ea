"""The paper's two networks (§2.2, Figure 1): one encoder-decoder, with two types of block.

    python unet_inception.py        # prints each network's parameter count and feature shapes

Shapes are (N, C, H, W): slices in the batch, channels, height, width.
This file needs only torch, so you can copy it into another project. unet_kit/fast/ has a fused
implementation of both networks, which is used only while their layers and `forward` are unedited.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def unit(channels: int, filters: int, size: int) -> nn.Sequential:
    """Convolution, BatchNorm, ReLU: (N, channels, H, W) -> (N, filters, H, W)."""
    return nn.Sequential(
        # No bias: BatchNorm subtracts the mean, which would cancel it, and then adds its own.
        nn.Conv2d(channels, filters, size, padding=size // 2, bias=False),
        nn.BatchNorm2d(filters),
        nn.ReLU(inplace=True),
    )


class Inception(nn.Module):
    """Four parallel branches, concatenated: (N, channels, H, W) -> (N, 4 * filters, H, W).

    The branches have different receptive fields, and the next block learns how to weight them.
    The 1x1 convolutions first reduce the input to `filters` channels, which keeps the 3x3s cheap.
    Two 3x3s in sequence have a 5x5 receptive field, with 18 weights instead of 25.
    """

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.one = unit(channels, filters, 1)
        self.three = nn.Sequential(unit(channels, filters, 1), unit(filters, filters, 3))
        self.five = nn.Sequential(
            unit(channels, filters, 1), unit(filters, filters, 3), unit(filters, filters, 3)
        )
        self.pooled = nn.Sequential(
            nn.MaxPool2d(3, stride=1, padding=1), unit(channels, filters, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.one(x), self.three(x), self.five(x), self.pooled(x)], dim=1)


class U(nn.Module):
    """The U shape: (N, in_channels, H, W) -> logits (N, classes, H, W). 16 must divide H and W.

    The encoder (`down`) trades resolution for context, down to the bottleneck (`bottom`). The
    decoder (`up`) restores the resolution, and skip connections supply the detail lost in pooling.

    `block(channels, filters)` builds one block, whose output has `growth * filters` channels.
    """

    def __init__(
        self,
        block: Callable[[int, int], nn.Module],
        growth: int,
        in_channels: int,
        classes: int,
        width: int,
    ) -> None:
        super().__init__()
        filter_counts = [width, 2 * width, 4 * width, 8 * width]  # doubled as the image halves
        channels = in_channels

        self.down = nn.ModuleList()
        for filters in filter_counts:
            self.down.append(block(channels, filters))
            channels = growth * filters

        self.bottom = block(channels, 16 * width)
        channels = growth * 16 * width

        self.up = nn.ModuleList()
        for filters in reversed(filter_counts):
            self.up.append(block(channels, filters))
            channels = 2 * growth * filters  # the block's output, plus a skip of the same size

        self.head = nn.Conv2d(channels, classes, 1)
        self.pool = nn.MaxPool2d(2)

        # He initialisation (§2.4): a variance of 2 / fan_in preserves the scale through ReLUs.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        # The shapes are the Inception U-Net's at width 32, as in Figure 1, written C x H x W.
        skips = []
        for block in self.down:
            x = block(x)  # 128x128x128, 256x64x64, 512x32x32, 1024x16x16
            skips.append(x)
            x = self.pool(x)

        x = self.bottom(x)  # 2048x8x8

        for block in self.up:
            # As in the figure, the block comes before the upsampling, on a quarter of the pixels.
            x = F.interpolate(block(x), scale_factor=2, mode="nearest")
            x = torch.cat([x, skips.pop()], dim=1)  # 2048x16x16, 1024x32x32, 512x64x64, 256x128x128

        return self.head(x)  # logits: loss.py applies the softmax or sigmoid


class UNet(U):
    """The baseline, whose block is one 3x3 unit. 3.5 M parameters at width 32."""

    def __init__(self, in_channels: int = 4, classes: int = 4, width: int = 32) -> None:
        super().__init__(
            lambda channels, filters: unit(channels, filters, 3), 1, in_channels, classes, width
        )


class InceptionUNet(U):
    """The paper's proposal. 18.1 M parameters at width 32: as many as a U-Net of width 72."""

    def __init__(self, in_channels: int = 4, classes: int = 4, width: int = 32) -> None:
        super().__init__(Inception, 4, in_channels, classes, width)


# The choices of --model. An entry is called with `classes` and `width`, and returns any nn.Module.
MODELS: dict[str, Callable[..., nn.Module]] = {"unet": UNet, "inception": InceptionUNet}


def build_model(name: str, classes: int, width: int, bias_background: bool = False) -> nn.Module:
    """Build a network from MODELS. With `bias_background`, channel 0 starts near 95% everywhere.

    Channel 0 is the background, which Equation 3 never rewards. Without this initialisation, a
    tumour class that starts as the most likely one on healthy brain often stays so.
    """
    model = MODELS[name](classes=classes, width=width)
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    for head in convolutions[-1:]:
        if bias_background and head.out_channels == classes and head.bias is not None:
            head.weight.data *= 0.1
            head.bias.data[0] = 4
    return model


if __name__ == "__main__":

    def print_shapes(block: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        print(f"  {list(inputs[0].shape[1:])} -> {list(output.shape[1:])}")

    for name, model_class in MODELS.items():
        model = model_class()
        print(f"{name}: {sum(p.numel() for p in model.parameters()):,} parameters")
        if isinstance(model, U):
            for block in [*model.down, model.bottom, *model.up, model.head]:
                block.register_forward_hook(print_shapes)
        model(torch.zeros(1, 4, 128, 128))
