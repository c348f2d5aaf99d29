"""The confidence filter operator (stored type `Sift`) in torch."""

import torch
from torch import Tensor, nn

from densedisp_edge.mrf import constants


def _find_unreliable_pixels(disparity: Tensor, axis: int) -> Tensor:
    """Return the mask of flying pixels and occlusion edges along `axis`."""
    indices = torch.arange(disparity.shape[axis], device=disparity.device)
    far_before, before, after, far_after = (
        disparity.index_select(axis, (indices + step * constants.FILTER_RADIUS).clamp(0, len(indices) - 1))
        for step in (-2, -1, 1, 2)
    )
    near_gap, far_gap = torch.maximum(before, after) - disparity, disparity - torch.minimum(before, after)
    is_step = (far_after - far_before).abs() < constants.FLYING_PIXEL_MAX_SPAN_RATIO * (near_gap + far_gap)
    is_flying = (torch.minimum(near_gap, far_gap) > constants.FLYING_PIXEL_MIN_GAP) & is_step
    return is_flying | (near_gap - far_gap > constants.OCCLUSION_EDGE_MIN_STEP)


class ConfidenceFilter(nn.Module):
    """Zeroes the confidence of flying pixels and of the background next to an occlusion edge."""

    def forward(self, disparity: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unchanged disparity in pixels and the filtered confidence, all [N,H,W].

        In training mode this is the identity, so that the head also learns a low confidence for such pixels.
        """
        if self.training:
            return disparity, confidence
        is_unreliable = _find_unreliable_pixels(disparity, 1) | _find_unreliable_pixels(disparity, 2)
        filtered = confidence.masked_fill(is_unreliable, 0)
        return disparity, filtered / (filtered + (1 - filtered) / constants.FILTERED_ODDS_GAIN)
