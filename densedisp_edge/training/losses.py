"""The training losses: of the MRF's beliefs, the final disparity and the confidence, and the paper's patch loss."""

import torch
from torch import Tensor
from torch.nn import functional

BELIEF_TEMPERATURE = 40.0  # of the softmax that converts beliefs to label probabilities
LABEL_SIGMA = 0.7  # in labels: the standard deviation of the Gaussian target around the ground truth
OCCLUDED_WEIGHT = 0.25  # of pixels that the right view does not see
# The confidence is trained as the probability that the error is within either of these tolerances.
ABSOLUTE_TOLERANCE_PX, RELATIVE_TOLERANCE = 2.0, 0.05
CONFIDENCE_WEIGHT = 0.7
PATCH_TARGET = (0.05, 0.2, 0.5, 0.2, 0.05)  # the paper's target distribution, centered on the true position
PATCH_TARGET_RADIUS = len(PATCH_TARGET) // 2
PATCH_TOLERANCE_PX = 3


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + 1)


def _compute_label_loss(beliefs: Tensor, truth: Tensor, weights: Tensor, stride: int) -> Tensor:
    """Return the loss of `beliefs` [N,h,w,L] on every second row and column, as neighbors' beliefs are nearly equal."""
    target, weights = truth[:, :: 2 * stride, :: 2 * stride] / stride, weights[:, :: 2 * stride, :: 2 * stride]
    rows, columns = (2 * torch.arange(length, device=truth.device) for length in target.shape[1:])
    subsampled = beliefs.flatten(1, 2).index_select(1, (rows[:, None] * beliefs.shape[2] + columns).flatten())
    log_probabilities = functional.log_softmax(subsampled * (-1 / BELIEF_TEMPERATURE), -1)
    window = target.round()[..., None] + torch.arange(-1, 2, device=truth.device)
    in_window = log_probabilities.unflatten(1, target.shape[1:]).gather(
        -1, window.long().clamp(0, beliefs.shape[-1] - 1)
    )
    log_likelihood = torch.logsumexp(in_window - 0.5 * ((window - target[..., None]) / LABEL_SIGMA) ** 2, -1)
    # The outer logarithm keeps outliers, such as the pixels of a wire, from dominating the loss.
    return _compute_weighted_mean(torch.log(2 - log_likelihood), weights) * 2


def compute_stereo_loss(
    outputs: tuple[Tensor, Tensor, list[Tensor]], truth: Tensor, visible: Tensor, is_unmatchable: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    """Compute the loss of an `edge` network on one batch.

    Args:
        outputs: The network's disparity [N,H,W], confidence [N,H,W] and beliefs [N,h,w,L] of each scale, finest first.
        truth: The ground-truth disparity [N,H,W] in pixels, NaN where unknown.
        visible: A bool mask [N,H,W] of the pixels that both views see.
        is_unmatchable: A bool mask [N] of the pairs whose confidence should be zero everywhere.
        stride: The image pixels per cell and per label of the finest matching grid.

    Returns:
        The scalar loss, and the fraction of visible pixels whose error exceeds `ABSOLUTE_TOLERANCE_PX`.
    """
    disparity, confidence, beliefs = outputs
    is_unmatchable = is_unmatchable[:, None, None]
    has_confidence_target = truth.isfinite() | is_unmatchable
    is_in_range = (truth <= stride * (beliefs[0].shape[-1] - 1)) & ~is_unmatchable
    visible, truth = visible & is_in_range, torch.where(is_in_range, truth, 0)
    weights = torch.where(visible, 1, OCCLUDED_WEIGHT) * is_in_range
    error = (disparity - truth).abs()
    is_correct = visible & (error <= (RELATIVE_TOLERANCE * truth).clamp(min=ABSOLUTE_TOLERANCE_PX))
    cross_entropy = -torch.log(torch.where(is_correct, confidence, 1 - confidence) + 1e-4)
    loss = (
        sum(
            _compute_label_loss(level_beliefs, truth, weights, stride << level) / 2**level
            for level, level_beliefs in enumerate(beliefs)
        )
        + 2 * _compute_weighted_mean(torch.log1p(error), weights)
        + CONFIDENCE_WEIGHT * _compute_weighted_mean(cross_entropy, has_confidence_target)
    )
    return loss, _compute_weighted_mean(error.detach() > ABSOLUTE_TOLERANCE_PX, visible)


def compute_patch_loss(scores: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the paper's cross-entropy against `PATCH_TARGET`.

    Args:
        scores: The inner products [N,H,W,D] of each left feature vector with D right feature vectors.
        positions: The true index [N,H,W] into the last axis of `scores`, negative where unknown.

    Returns:
        The scalar loss, and the fraction of known vectors whose best score is over `PATCH_TOLERANCE_PX` from the truth.
    """
    is_known = positions >= 0
    scores, positions = scores[is_known], positions[is_known]
    window = positions[:, None] + torch.arange(-PATCH_TARGET_RADIUS, PATCH_TARGET_RADIUS + 1, device=positions.device)
    losses = -functional.log_softmax(scores, -1).gather(-1, window) @ scores.new_tensor(PATCH_TARGET)
    is_bad = (scores.argmax(-1) - positions).abs() > PATCH_TOLERANCE_PX
    return losses.sum() / max(len(losses), 1), is_bad.sum() / max(len(losses), 1)
