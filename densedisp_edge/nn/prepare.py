"""The Prepare operator in torch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from densedisp_edge.genotype import ALIGNMENT, STRIDE
from densedisp_edge.mrf.constants import CONTRAST_EPSILON


def standardize_image(image: Tensor) -> Tensor:
    """Subtract the mean of each image of `image` [N,3,H,W], and divide by its regularized standard deviation."""
    centered = image - image.mean((1, 2, 3), keepdim=True)
    return centered / (centered.square().mean((1, 2, 3), keepdim=True).sqrt() + CONTRAST_EPSILON)


class Prepare(nn.Module):
    """Standardizes an image, pads it to a multiple of `ALIGNMENT`, and rearranges each 2x2 cell into channels."""

    def __init__(self, color: bool) -> None:
        super().__init__()
        self.color = color

    def forward(self, image: Tensor) -> Tensor:
        """Map BGR in 0..255 [N,3,H,W] to each cell's four gray pixels and, with `color`, its mean B-G and R-G."""
        padding = (0, -image.shape[3] % ALIGNMENT, 0, -image.shape[2] % ALIGNMENT)
        image = functional.pad(standardize_image(image), padding, mode="replicate")
        green = image[:, 1:2]
        chroma = image[:, ::2] - green
        gray = functional.pixel_unshuffle(green + chroma.sum(1, keepdim=True) / 4, STRIDE)
        planes = torch.cat([gray, functional.avg_pool2d(chroma, STRIDE)], 1) if self.color else gray
        return planes.contiguous(memory_format=torch.channels_last)
