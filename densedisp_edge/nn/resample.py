"""The resampling operators in torch, which enclose a network of stride 4."""

from torch import Tensor, nn
from torch.nn import functional


class Downsample(nn.Module):
    """The operator that halves the size of an image (stored type `Shrink`)."""

    def forward(self, image: Tensor) -> Tensor:
        """Return the rounded mean of each 2x2 cell of `image` [N,3,H,W]. An odd size replicates the border."""
        padded = functional.pad(image, (0, image.shape[3] % 2, 0, image.shape[2] % 2), mode="replicate")
        return (functional.avg_pool2d(padded, 2) + 0.5).floor()


class Upsample(nn.Module):
    """The operator that doubles the size of the results (stored type `Enlarge`)."""

    def forward(self, disparity: Tensor, confidence: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the doubled disparity and the confidence [N,H,W], at the size of `image` [N,3,H,W].

        Interpolation is by nearest neighbor, because a blend of two surfaces would be a flying pixel.
        """

        def upsample_map(values: Tensor) -> Tensor:
            return functional.interpolate(values[:, None], scale_factor=2.0)[:, 0, : image.shape[2], : image.shape[3]]

        return upsample_map(2 * disparity), upsample_map(confidence)
