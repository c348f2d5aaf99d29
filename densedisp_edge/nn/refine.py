"""The Refine operator in torch."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from densedisp_edge.genotype import STRIDE
from densedisp_edge.graph.operators import count_refine_channels
from densedisp_edge.mrf import constants

MAX_LOGIT = 1024.0  # the weighted sums overflow at about twice this value
EXCESS_LOGIT_GRADIENT = 1e-4  # about ten times the contribution of one pixel to the loss


def _clamp_logits(logits: Tensor) -> Tensor:
    """Clamp `logits`, and add a gradient that reduces those above `MAX_LOGIT`, as sparse ground truth does not."""
    clamped = logits.clamp(max=MAX_LOGIT)
    logits.register_hook(partial(torch.add, other=logits.detach() > MAX_LOGIT, alpha=EXCESS_LOGIT_GRADIENT))
    return clamped


def _compute_neighbor_differences(disparity: Tensor, dilation: int) -> list[Tensor]:
    """Return the left, right, upper and lower neighbor minus `disparity`, with a replicated border."""
    height, width = disparity.shape[2:]
    padded = functional.pad(disparity, (dilation,) * 4, mode="replicate")
    return [
        padded.narrow(2, dilation * (1 + dy), height).narrow(3, dilation * (1 + dx), width) - disparity
        for dy, dx in constants.NEIGHBOR_OFFSETS
    ]


class Refine(nn.Module):
    """Adds a residual, mixes each disparity with four neighbors per dilation, and applies convex upsampling."""

    def __init__(self, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.dilations = dilations
        self.logit_channels = count_refine_channels(dilations)

    def forward(self, disparity: Tensor, logits: Tensor, image: Tensor, label_count: int) -> tuple[Tensor, Tensor]:
        """Refine and upsample the disparity of the matching grid.

        Args:
            disparity: The disparity in labels [N,1,h,w].
            logits: The head's output [N,channels,h,w].
            image: An image [N,3,H,W], of which only the size is used.
            label_count: The number of labels.

        Returns:
            The disparity in pixels and the confidence in 0..1, both [N,H,W].
        """
        if self.training and logits.requires_grad:
            logits = _clamp_logits(logits)
        residual, logits = logits.contiguous().split([1, self.logit_channels - 1], 1)
        weights = torch.relu(1 + logits / constants.WEIGHT_POWER)
        for _ in range(constants.WEIGHT_SQUARINGS):
            weights = weights * weights
        odds, weights_x, weights_y, *mixing_weights = weights.split([1, 4, 4] + [4] * len(self.dilations), 1)

        disparity = disparity + constants.RESIDUAL_UNIT * residual
        for dilation, weight in zip(self.dilations, mixing_weights, strict=True):
            update = (weight * torch.cat(_compute_neighbor_differences(disparity, dilation), 1)).sum(1, keepdim=True)
            disparity = disparity + update / (1 + weight.sum(1, keepdim=True))

        disparity = STRIDE * disparity
        left, right, up, down = _compute_neighbor_differences(disparity, 1)
        differences_x, differences_y = torch.cat([left, right, left, right], 1), torch.cat([up, up, down, down], 1)
        weight_sum = 1 + weights_x + weights_y
        shift = (weights_x * differences_x + weights_y * differences_y) / weight_sum
        variance = (weights_x * differences_x.square() + weights_y * differences_y.square()) / weight_sum
        variance = variance - shift.square()
        # A high variance means that the pixel interpolates between two surfaces and lies on neither.
        confidence = odds / (odds + 1 + variance.detach().square())
        disparity = (disparity + shift).clamp(0, STRIDE * label_count)
        confidence = torch.where(disparity > STRIDE * label_count - constants.RANGE_END_MARGIN, 0.0, confidence)
        outputs = functional.pixel_shuffle(torch.cat([disparity, confidence], 1), STRIDE)
        return outputs[:, :, : image.shape[2], : image.shape[3]].unbind(1)  # type: ignore[return-value]
