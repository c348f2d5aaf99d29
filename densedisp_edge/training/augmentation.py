"""Augmentation that imitates real rigs: exposure mismatch, blur, noise, vertical error, grayscale, a blocked lens."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GRAYSCALE_PROBABILITY = 0.35
UNMATCHABLE_PROBABILITY = 0.03
MISALIGNMENT_PROBABILITY = 0.06


class DistortionRanges(NamedTuple):
    """The ranges from which each pair draws its standard deviations, log-uniformly."""

    noise: tuple[float, float]  # gray levels
    vertical_error: tuple[float, float]  # pixels
    exposure_mismatch: tuple[float, float]  # natural logarithm of the gain


TRAINING_DISTORTIONS = DistortionRanges(noise=(0.4, 7), vertical_error=(0.05, 0.45), exposure_mismatch=(0.03, 0.5))


class _RandomSampler:
    """Draws tensors of shape [N, *shape, 1, ...], which broadcast over views [N,2,3,H,W]."""

    def __init__(self, views: Tensor, generator: torch.Generator) -> None:
        self._pair_count, self._options = len(views), {"generator": generator, "device": views.device}

    def _pad_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self._pair_count, *shape, *[1] * (4 - len(shape)))

    def normal(self, *shape: int) -> Tensor:
        """Draw from the standard normal distribution."""
        return torch.randn(self._pad_shape(shape), **self._options)  # type: ignore[call-overload]

    def uniform(self) -> Tensor:
        """Draw one value in [0, 1) for each pair."""
        return torch.rand(self._pad_shape(()), **self._options)  # type: ignore[call-overload]

    def log_uniform(self, low: float, high: float) -> Tensor:
        """Draw one value in [low, high) for each pair, uniformly in its logarithm."""
        return low * torch.exp(self.uniform() * math.log(high / low))


def _vary_exposure(views: Tensor, rng: _RandomSampler, ranges: DistortionRanges) -> Tensor:
    """Apply gamma, gain and smooth shading, each of which differs between the two views."""
    pair_count, _, _, height, width = views.shape
    mismatch = rng.log_uniform(*ranges.exposure_mismatch)
    gamma = torch.exp(0.2 * rng.normal() + 0.25 * mismatch * rng.normal(2))
    log_gain = 0.3 * rng.normal() + 0.08 * rng.normal(1, 3) + mismatch * (rng.normal(2) + 0.2 * rng.normal(2, 3))
    log_shading = (0.25 * mismatch * rng.normal(2, 1, 3, 4)).flatten(0, 1)
    log_shading = functional.interpolate(log_shading, (height, width), mode="bilinear", align_corners=True)
    return (views / 255) ** gamma * (255 * log_gain.exp()) * log_shading.exp().unflatten(0, (pair_count, 2))


def _add_vertical_error(views: Tensor, rng: _RandomSampler, ranges: DistortionRanges) -> Tensor:
    """Shift each view vertically by up to one pixel. The shift is linear in x, as with a slight roll."""
    x = torch.linspace(-1, 1, views.shape[-1], device=views.device)
    shift = (rng.log_uniform(*ranges.vertical_error) * (rng.normal(2) + 0.6 * rng.normal(2) * x)).clamp(-1, 1)
    above = torch.cat([views[..., :1, :], views[..., :-1, :]], -2)
    below = torch.cat([views[..., 1:, :], views[..., -1:, :]], -2)
    return torch.lerp(views, torch.where(shift > 0, below, above), shift.abs())


def _misalign_rows(views: Tensor, rng: _RandomSampler) -> Tensor:
    """Shift some right views by 1 to 6 rows, so that the confidence learns to detect a decalibrated rig."""
    height = views.shape[-2]
    offset = rng.log_uniform(1, 6).round() * rng.normal().sign() * (rng.uniform() < MISALIGNMENT_PROBABILITY)
    source_rows = (torch.arange(height, device=views.device)[:, None] + offset.long()).clamp(0, height - 1)
    left, right = views.chunk(2, 1)
    return torch.cat([left, right.gather(-2, source_rows.expand_as(right))], 1)


def _blur_or_sharpen(views: Tensor, amount: Tensor) -> Tensor:
    """Blend with a 3x3 box blur. A positive `amount` blurs, and a negative `amount` sharpens."""
    padded = functional.pad(views.flatten(0, 1), (1, 1, 1, 1), mode="replicate")
    blurred = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    blurred = (blurred[..., :-2, :] + blurred[..., 1:-1, :] + blurred[..., 2:, :]) / 9
    return torch.lerp(views, blurred.view_as(views), amount)


def augment_pairs(
    views: Tensor, generator: torch.Generator, ranges: DistortionRanges = TRAINING_DISTORTIONS
) -> tuple[Tensor, Tensor]:
    """Apply random photometric and geometric distortions to a batch of stereo pairs.

    Args:
        views: uint8 BGR [N,2,H,W,3], the left view first.
        generator: The source of randomness, on the device of `views`.
        ranges: The strengths of the distortions.

    Returns:
        The views as float32 [N,2,3,H,W] with integer values from 0 to 255, and a bool mask [N] of the unmatchable
        pairs, in which one view was replaced by an unrelated or nearly black image.
    """
    rng = _RandomSampler(views, generator)
    views = views.permute(0, 1, 4, 2, 3).to(torch.float32, memory_format=torch.contiguous_format)

    is_unmatchable = rng.uniform() < UNMATCHABLE_PROBABILITY
    unrelated_view = views[:, 1:].roll(1, 0).flip(-2, -1) * torch.where(rng.uniform() < 0.5, 1, 0.05 * rng.uniform())
    is_replaced = is_unmatchable & ((rng.uniform() < 0.7) == torch.arange(2, device=views.device).view(2, 1, 1, 1))
    views = _misalign_rows(torch.where(is_replaced, unrelated_view, views), rng)
    views = _add_vertical_error(_vary_exposure(views, rng, ranges), rng, ranges)

    views = torch.addcmul(views, rng.normal(*views.shape[1:]), rng.log_uniform(*ranges.noise))
    views = _blur_or_sharpen(views, (rng.uniform() * 1.2 - 0.5 + 0.15 * rng.normal(2)).clamp(max=0.9)).clamp(0, 255)
    saturation = torch.where(rng.uniform() < GRAYSCALE_PROBABILITY, 0, 0.4 + 0.8 * rng.uniform())
    views = torch.lerp(views.mean(2, keepdim=True), views, saturation)
    return views.round().clamp(0, 255), is_unmatchable.flatten()
