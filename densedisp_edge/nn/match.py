"""The Match operator in torch: correlation, message passing, label selection and the cues for refinement."""

import torch
from torch import Tensor, nn

from densedisp_edge.genotype import MrfGenes, compute_downsampled_size
from densedisp_edge.mrf import constants
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.nn import functions


def _quantize_features(features: Tensor) -> Tensor:
    squared_norm = features.square().sum(1, keepdim=True) + constants.FEATURE_EPSILON
    return functions.round_straight_through(features * (constants.FEATURE_SCALE / squared_norm.sqrt()))


def _apply_softsign(difference: Tensor) -> Tensor:
    return difference / (1 + constants.STEP_SOFTNESS * difference.abs())


def _compute_step_cue(disparity: Tensor, axis: int) -> Tensor:
    """Return the bounded backward difference of `disparity` along `axis`."""
    return _apply_softsign(disparity.diff(dim=axis, prepend=disparity.narrow(axis, 0, 1)))


def _compute_occlusion_cue(label: Tensor) -> Tensor:
    """Return the bounded gap to the highest label that maps to the same right pixel, or -1 at the left border."""
    right_column = (torch.arange(label.shape[-1], device=label.device) - label).clamp(min=0)
    max_label = torch.zeros_like(label).scatter_reduce(-1, right_column, label, "amax")
    return torch.where(right_column > 0, _apply_softsign((max_label.gather(-1, right_column) - label).float()), -1.0)


class Match(nn.Module):
    """Integer stereo matching on an MRF, with straight-through gradients at each rounding.

    Args:
        genes: The message-passing algorithm.
        level: The pyramid level. Each level halves the grid's size and the label count.
    """

    def __init__(self, genes: MrfGenes, level: int = 0) -> None:
        super().__init__()
        self.genes, self.level = genes, level

    def compute_beliefs(self, costs: Tensor, penalties: Tensor) -> Tensor:
        """Return the beliefs [N,H,W,L]: `costs` plus the messages under integer `penalties` [N,3*axes,H,W]."""
        return functions.pass_messages(costs, penalties, Schedule.from_genes(self.genes))

    def forward(
        self, left: Tensor, right: Tensor, penalty_fractions: Tensor, finest_label_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Match the features of two views.

        Args:
            left: The left features [N,C,H,W].
            right: The right features [N,C,H,W].
            penalty_fractions: The edge penalties [N,3*axes,H,W], as fractions of the maximum penalty.
            finest_label_count: The label count at level 0.

        Returns:
            The disparity in labels [N,1,H,W], the cues [N,8,H,W] in the order of `CUES`, and the beliefs [N,H,W,L],
            which only the training loss uses.
        """
        label_count = compute_downsampled_size(finest_label_count, self.level)
        costs = functions.correlate(_quantize_features(left), _quantize_features(right), label_count)
        penalties = functions.round_straight_through(
            penalty_fractions.clamp(0, 1) * constants.get_max_penalty(self.genes.directions)
        )
        beliefs = self.compute_beliefs(costs, penalties)
        label = beliefs.detach().argmin(-1)
        window = (label[..., None] + torch.arange(-1, 2, device=label.device)).clamp(0, label_count - 1)
        # Equiangular sub-pixel interpolation.
        lower_belief, min_belief, upper_belief = beliefs.gather(-1, window).unbind(-1)
        offset = (lower_belief - upper_belief) / (2 * (torch.maximum(lower_belief, upper_belief) - min_belief) + 2)
        offset = torch.where((label > 0) & (label < label_count - 1), offset, 0.0)
        disparity = label + offset

        margin = beliefs.detach().scatter(-1, window, torch.inf).amin(-1) - min_belief.detach()
        lower_cost, cost, upper_cost = (costs.gather(-1, window) / constants.COST_UNIT).unbind(-1)
        cues = {
            "margin": margin.clamp(max=constants.MAX_MARGIN) / constants.MARGIN_UNIT,
            "cost": cost,
            "slope": lower_cost - upper_cost,
            "curvature": lower_cost + upper_cost - 2 * cost,
            "offset": offset,
            "hidden": _compute_occlusion_cue(label),
            "step_x": _compute_step_cue(disparity, 2),
            "step_y": _compute_step_cue(disparity, 1),
        }
        stacked_cues = torch.stack([cues[name] for name in constants.CUES], -1)
        return disparity[:, None], stacked_cues.permute(0, 3, 1, 2), beliefs
