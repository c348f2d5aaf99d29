"""The network of the `edge` search space, as one torch module."""

import torch
from torch import Tensor
from torch.nn import functional

from densedisp_edge.genotype import EdgeGenotype
from densedisp_edge.mrf import constants
from densedisp_edge.nn.confidence_filter import ConfidenceFilter
from densedisp_edge.nn.hourglass import Conv, Hourglass
from densedisp_edge.nn.match import Match
from densedisp_edge.nn.prepare import Prepare
from densedisp_edge.nn.refine import Refine
from densedisp_edge.nn.resample import Downsample, Upsample
from densedisp_edge.nn.stored_module import StoredModule

INITIAL_PENALTY_LOGITS = (-2.5, -2.5, 0.0)  # of one axis; they give SGM's typical P1, P1 and P2


class _CoarseMatcher(StoredModule):
    """Matches at half the grid's size. Its cues show depth discontinuities to the penalty network."""

    def __init__(self, genotype: EdgeGenotype) -> None:
        super().__init__()
        hidden_channels, directions = genotype.features.widths[0], genotype.mrf.directions
        self.features = Conv(hidden_channels, genotype.channels, 3, stride=2, gain=2.0)
        self.penalties = Conv(hidden_channels, constants.count_penalty_channels(directions), 3, stride=2, gain=0.1)
        self.penalties.bias.data.copy_(torch.tensor(INITIAL_PENALTY_LOGITS * (directions // 2)))
        self.match = Match(genotype.mrf, level=1)

    def forward(self, left: Tensor, right: Tensor, label_count: int) -> tuple[Tensor, list[Tensor]]:
        """Match hidden features [N,C,H,W], and return the upsampled cues [N,8,H,W] and a list of the beliefs."""
        penalty_fractions = torch.sigmoid(self.penalties(left))
        _, cues, beliefs = self.match(self.features(left), self.features(right), penalty_fractions, label_count)
        return functional.interpolate(cues, scale_factor=2.0), [beliefs]


class EdgeNetwork(StoredModule):
    """Siamese features, MRF matching with predicted penalties, and learned refinement. See docs/pipeline.md."""

    def __init__(self, genotype: EdgeGenotype) -> None:
        super().__init__()
        # The order of construction determines both the seeded initial weights and the order of `state_dict()`.
        self.genotype = genotype
        self.downsample, self.upsample = Downsample(), Upsample()
        self.confidence_filter = ConfidenceFilter()
        self.prepare = Prepare(genotype.color)
        self.match = Match(genotype.mrf)
        self.refine = Refine(genotype.dilations)
        self.features = Hourglass(genotype.features, genotype.plane_count, genotype.channels, gain=2.0)
        self.penalty_network = Hourglass(
            genotype.penalty_network,
            input_channels=genotype.features.widths[0],
            output_channels=constants.count_penalty_channels(genotype.mrf.directions),
            auxiliary_channels=len(constants.CUES) if genotype.scales > 1 else 0,
            gain=0.1,
        )
        self.head = Hourglass(
            genotype.head,
            input_channels=len(constants.CUES),
            output_channels=self.refine.logit_channels,
            auxiliary_channels=genotype.penalty_network.widths[0],
            gain=0.1,
        )
        self.coarse_matcher = _CoarseMatcher(genotype) if genotype.scales > 1 else None
        self._initialize_weights()

    @torch.no_grad()
    def _initialize_weights(self) -> None:
        """Start near classical matching: zero-mean filters, typical P1 and P2, light smoothing, linear upsampling."""
        entry_filters = self.features.entry.get_filters()
        entry_filters[:, 4:] *= 0.25
        entry_filters[:, :4] -= entry_filters[:, :4].mean((1, 2, 3), keepdim=True)
        self.penalty_network.exit.bias.copy_(torch.tensor(INITIAL_PENALTY_LOGITS * (self.genotype.mrf.directions // 2)))
        self.head.exit.bias[constants.UPSAMPLING_CHANNEL : constants.MIXING_CHANNEL] = -0.7
        for index, dilation in enumerate(self.genotype.dilations):
            self.head.exit.bias.narrow(0, constants.MIXING_CHANNEL + 4 * index, 4).fill_(-(dilation**0.6))

    def forward(self, left: Tensor, right: Tensor, label_count: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Estimate the disparity of the left view. The ONNX exporter traces this method.

        Args:
            left: The rectified left images [N,3,H,W], as float BGR in 0..255.
            right: The right images, in the same format.
            label_count: The number of labels at the finest scale, from `compute_label_count`.

        Returns:
            The disparity in pixels [N,H,W], the confidence in 0..1 [N,H,W], and the beliefs [N,h,w,labels] of each
            scale, finest first.
        """
        full_size_image = left
        if self.genotype.downsamples_input:
            left, right = self.downsample(left), self.downsample(right)
        left_planes, right_planes = self.prepare(left), self.prepare(right)
        left_features, left_hidden = self.features(left_planes)
        right_features, right_hidden = self.features(right_planes)
        coarse_cues, coarse_beliefs = (
            self.coarse_matcher(left_hidden, right_hidden, label_count) if self.coarse_matcher else (None, [])
        )
        penalty_logits, context = self.penalty_network(left_hidden, coarse_cues)
        disparity, cues, beliefs = self.match(left_features, right_features, torch.sigmoid(penalty_logits), label_count)
        logits, _ = self.head(cues, context)
        disparity, confidence = self.refine(disparity, logits, left, label_count)
        if self.genotype.downsamples_input:
            disparity, confidence = self.upsample(disparity, confidence, full_size_image)
        disparity, confidence = self.confidence_filter(disparity, confidence)
        return disparity, confidence, [beliefs, *coarse_beliefs]
