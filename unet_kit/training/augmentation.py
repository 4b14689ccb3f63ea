"""Data augmentation for the `tuned` recipe, applied to a whole batch on its device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from data import SIZE

MEAN_INTENSITY = 85  # the value that encodes z = 0; see pipelines.build_cube


def sample_uniform(batch: Tensor, *shape: int) -> Tensor:
    """Sample (N, *shape) values from -1 to 1, with the length and device of `batch`."""
    return torch.empty(len(batch), *shape, device=batch.device).uniform_(-1, 1)


def upsample_field(control_points: Tensor, size: int) -> Tensor:
    """Interpolate bilinearly: (N, C, n, n) -> (N, C, size, size)."""
    # Two matrix products are several times faster than a 2-D F.interpolate.
    identity = torch.eye(control_points.shape[-1], device=control_points.device)
    weights = F.interpolate(identity[None], size, mode="linear", align_corners=True)[0]
    return weights.T @ control_points @ weights


def get_blur_matrix(batch: Tensor, kernel_size: int) -> Tensor:
    """Return a box filter as a matrix. M @ x blurs vertically, and x @ M horizontally."""
    indices = torch.arange(batch.shape[-1], device=batch.device)
    distances = (indices[:, None] - indices).abs()
    return (distances <= kernel_size // 2) / kernel_size


def sample_affine_matrices(batch: Tensor, field_of_view: float) -> Tensor:
    """Sample rotations, scalings and flips, (N, 2, 2), that cover `field_of_view` of a slice."""
    angle = sample_uniform(batch) * math.radians(20)
    cos = angle.cos()
    sin = angle.sin()
    rotation = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)

    isotropic = 0.2 * sample_uniform(batch, 1, 1)
    anisotropic = 0.1 * sample_uniform(batch, 1, 2)
    scale = field_of_view * torch.exp(isotropic + anisotropic)
    flip = sample_uniform(batch, 1, 2).sign()
    return rotation * scale * flip


def apply_spatial_transform(slices: Tensor, centres: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Apply one affine transform, elastic deformation and crop to both the image and its labels."""
    field_of_view = size / SIZE
    matrices = sample_affine_matrices(slices, field_of_view)
    shift = centres + 0.6 * field_of_view * sample_uniform(slices, 2)
    shift = shift.clamp(field_of_view - 1.1, 1.1 - field_of_view)  # stay mostly inside the slice
    point_count = size // 16
    deformation = upsample_field(0.04 * sample_uniform(slices, 2, point_count, point_count), size)

    # The sampling grid holds each output pixel's (x, y) in its slice, from -1 to 1.
    coordinates = (torch.arange(size, device=slices.device) + 0.5) * 2 / size - 1
    identity = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"))
    grid = matrices @ identity.flatten(1) + shift[..., None]
    grid = grid.view_as(deformation) + deformation
    grid = grid.movedim(1, 3)  # (N, size, size, 2)

    images = F.grid_sample(slices[:, :4], grid, align_corners=False)
    labels = F.grid_sample(slices[:, 4:], grid, mode="nearest", align_corners=False)
    return images, labels[:, 0]


def apply_copy_paste(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Blend the previous sample's tumour into the healthy tissue of 35% of the samples."""
    source_images = images.roll(1, dims=0)
    source_labels = labels.roll(1, dims=0)
    is_selected = sample_uniform(images, 1, 1) > 0.3
    is_healthy = (labels == 0) & (images[:, 0] > 0)
    mask = is_selected & is_healthy & (source_labels > 0)

    blur = get_blur_matrix(images, 3)
    opacity = blur @ mask[:, None].float() @ blur
    opacity *= 0.8 + 0.2 * sample_uniform(images, 1, 1, 1)
    blended = torch.lerp(images, source_images, opacity)
    blended *= images.sign()  # the background stays zero
    return blended, torch.where(mask, source_labels, labels)


def apply_intensity_transform(images: Tensor, bias_strength: float = 0.5) -> Tensor:
    """Give each sequence a random blur, gamma, contrast, brightness, bias field and noise."""
    size = images.shape[-1]

    def sample_per_sequence() -> Tensor:
        return sample_uniform(images, 4, 1, 1)

    # Clinical scans often have thick slices, which blur one axis.
    blur = get_blur_matrix(images, 5)
    x = torch.lerp(images, blur @ images, (sample_per_sequence() > 0.7).float())
    x.lerp_(x @ blur, (sample_per_sequence() > 0.7).float())

    gamma = torch.exp(0.3 * sample_per_sequence())
    contrast = torch.exp(0.3 * sample_per_sequence())
    brightness = 0.3 * sample_per_sequence()
    bias_field = bias_strength * sample_uniform(images, 4, 3, 3)
    noise_level = 0.3 * sample_per_sequence().clamp(min=0)

    x /= MEAN_INTENSITY
    x **= gamma
    x -= 1  # x is now z / 4
    x *= contrast
    x += upsample_field((brightness + bias_field) / 4, size)
    x.addcmul_(noise_level / 4, sample_uniform(images, 4, size, size))
    x += 1
    x *= MEAN_INTENSITY
    x.clamp_(min=1)
    x *= images.sign()  # the background stays zero

    # Simulate partial coverage: in 5% of the sequences, erase where a smooth field is positive.
    is_partial = sample_per_sequence() > 0.9
    corners = is_partial * sample_uniform(images, 4, 2, 2)
    x *= 1 - upsample_field(corners, size).sign().relu()
    return x
