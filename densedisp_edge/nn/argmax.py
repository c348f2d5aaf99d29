"""The Argmax operator in torch: winner-take-all over inner products, with an optional MRF and median filter."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from densedisp_edge.genotype import PaperGenotype
from densedisp_edge.mrf import constants
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.nn import functions


def _apply_box_filter(values: Tensor, window_size: int) -> Tensor:
    padded = functional.pad(values.float(), (window_size // 2,) * 4, mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, (window_size, 1), 1), (1, window_size), 1)


class Argmax(nn.Module):
    """Selects integer disparities, and derives their confidence from a left-right consistency check."""

    def __init__(self, genotype: PaperGenotype) -> None:
        super().__init__()
        self.mrf, self.median = genotype.mrf, genotype.median

    @torch.no_grad()
    def forward(self, left: Tensor, right: Tensor, label_count: int) -> tuple[Tensor, Tensor]:
        """Match features [N,C,H,W], and return the disparity in pixels and the confidence, both [N,H,W].

        A match beyond the border of a view uses the border column.
        """
        batch_size, _, height, width = left.shape
        columns, labels = torch.arange(width, device=left.device), torch.arange(label_count, device=left.device)
        products = left.permute(0, 2, 3, 1) @ right.transpose(1, 2)

        def gather_scores(row_products: Tensor, sign: int) -> Tensor:
            matched_columns = (columns[:, None] + sign * labels).clamp(0, width - 1)
            return row_products.gather(-1, matched_columns.expand(batch_size, height, -1, -1))

        scores, right_label = gather_scores(products, -1), gather_scores(products.mT, 1).argmax(-1)
        costs = (constants.SCORE_GAIN * (scores.amax(-1, keepdim=True) - scores)).ceil().clamp(max=constants.MAX_COST)
        if self.mrf:
            fractions = costs.new_tensor(constants.FIXED_PENALTIES * (self.mrf.directions // 2))[:, None, None]
            penalties = (fractions * constants.get_max_penalty(self.mrf.directions)).round()
            costs = functions.pass_messages(
                costs, penalties.repeat(batch_size, 1, height, width), Schedule.from_genes(self.mrf)
            )
        label = costs.argmin(-1)
        if self.median:  # the median is the number of thresholds that more than half of the window exceeds
            label = (_apply_box_filter(label[:, None] > labels[:, None, None], constants.MEDIAN_WINDOW) > 0.5).sum(1)
        is_consistent = (right_label.gather(-1, (columns - label).clamp(min=0)) - label).abs() <= 1
        is_consistent &= label <= (columns - 1).clamp(max=label_count - constants.RANGE_END_MARGIN)
        return label.float(), is_consistent * _apply_box_filter(is_consistent, constants.AGREEMENT_WINDOW)
