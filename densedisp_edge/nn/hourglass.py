"""The hourglass: the small U-Net that implements the features, the penalty network and the head."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from densedisp_edge.genotype import HourglassGenes
from densedisp_edge.nn.stored_module import StoredModule


class Conv(StoredModule):
    """A convolution with `same` padding, whose weight is stored as a matrix, the form that Muon optimizes.

    The initial weights are He-normal, multiplied by `gain`.
    """

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.groups, self.dilation = kernel_size, stride, groups, dilation
        self.padding = kernel_size // 2 * dilation
        fan_in = input_channels // groups * kernel_size**2
        self.weight = nn.Parameter(torch.randn(output_channels, fan_in) * gain * (2 / fan_in) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(output_channels))

    def get_filters(self) -> Tensor:
        """Return a view of the weight as [output channels, input channels per group, kernel size, kernel size]."""
        return self.weight.view(len(self.weight), self.kernel_size, self.kernel_size, -1).permute(0, 3, 1, 2)

    def forward(self, planes: Tensor) -> Tensor:
        """Convolve `planes` [N,C,H,W]."""
        return functional.conv2d(
            planes, self.get_filters(), self.bias, self.stride, self.padding, self.dilation, self.groups
        )


def _create_block(genes: HourglassGenes) -> nn.Module:
    """Create the convolutions of one residual block."""
    channels = genes.widths[-1]
    if genes.separable:
        depthwise = Conv(channels, channels, 3, groups=channels, dilation=genes.dilation, gain=0.7)
        return nn.Sequential(depthwise, Conv(channels, channels, 1, gain=0.7))
    return Conv(channels, channels, 3, dilation=genes.dilation, gain=0.5)


class Hourglass(StoredModule):
    """A U-Net with residual blocks at its coarsest level. `graph/cost.py` lists its convolutions for FLOP counts.

    Args:
        genes: The widths, blocks and kernel sizes.
        input_channels: The channel count of the input.
        output_channels: The channel count of the output.
        auxiliary_channels: The channel count of an optional second input, added through a 1x1 convolution.
        gain: The factor on the initial weights of the last convolution.
    """

    def __init__(
        self,
        genes: HourglassGenes,
        input_channels: int,
        output_channels: int,
        *,
        auxiliary_channels: int = 0,
        gain: float,
    ) -> None:
        super().__init__()
        widths, width_pairs = genes.widths, list(pairwise(genes.widths))
        self.entry = Conv(input_channels, widths[0], genes.entry_kernel)
        self.auxiliary = Conv(auxiliary_channels, widths[0], 1, gain=0.5) if auxiliary_channels else None
        self.down = nn.ModuleList(Conv(fine, coarse, 3, stride=2) for fine, coarse in width_pairs)
        self.blocks = nn.ModuleList(_create_block(genes) for _ in range(genes.blocks))
        self.up = nn.ModuleList(Conv(coarse, fine, 1, gain=0.5) for fine, coarse in width_pairs)
        # A 3x3 convolution at the finest level would cost as much as those of all coarser levels together.
        self.merge = nn.ModuleList(Conv(fine, fine, 3 if level else 1) for level, fine in enumerate(widths[:-1]))
        self.exit = Conv(widths[0], output_channels, genes.exit_kernel, gain=gain)

    def forward(self, planes: Tensor, auxiliary_planes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the output and the last hidden features, which have `widths[0]` channels. All are [N,C,H,W]."""
        planes = self.entry(planes)
        levels = [torch.relu(planes if self.auxiliary is None else planes + self.auxiliary(auxiliary_planes))]
        for down in self.down:
            levels.append(torch.relu(down(levels[-1])))
        planes = levels.pop()
        for block in self.blocks:
            planes = torch.relu(block(planes) + planes)
        for up, merge in zip(reversed(self.up), reversed(self.merge), strict=True):
            planes = torch.relu(merge(levels.pop()) + functional.interpolate(up(planes), scale_factor=2.0))
        return self.exit(planes), planes
