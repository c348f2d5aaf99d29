"""The network of the `paper` search space in torch: DenseDisp's Siamese network."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from densedisp_edge.genotype import PATCH_SIZE, LayerGene, PaperGenotype
from densedisp_edge.nn.argmax import Argmax
from densedisp_edge.nn.hourglass import Conv
from densedisp_edge.nn.prepare import standardize_image
from densedisp_edge.nn.stored_module import StoredModule

# The initial scale of the last batch norm. At 1, AdaGrad spends its large first steps on reducing the scores' spread.
INITIAL_OUTPUT_GAIN = 0.2


class Standardize(nn.Module):
    """The standardization operator (stored type `Standardise`)."""

    def forward(self, image: Tensor) -> Tensor:
        """Standardize `image` [N,3,H,W], and add the zero border that the valid convolutions remove."""
        return functional.pad(standardize_image(image), (PATCH_SIZE // 2,) * 4)


class ConvNorm(StoredModule):
    """The optional convolution and the batch norm of one `LayerGene`."""

    def __init__(self, gene: LayerGene, input_channels: int) -> None:
        super().__init__()
        padding = gene.kernel // 2 if gene.op == "same" else 0
        self.conv = (
            nn.Conv2d(input_channels, gene.filters, gene.kernel, padding=padding, bias=False) if gene.is_conv else None
        )
        self.norm = nn.BatchNorm2d(gene.filters or input_channels)

    def forward(self, planes: Tensor, widths: list[int] | None = None) -> Tensor:
        """Apply the layer to `planes` [N,C,H,W], which may hold several views of `widths` columns side by side.

        Such views are convolved separately but share the batch statistics, as they share the running ones later.
        """
        if self.conv:
            planes = torch.cat([*map(self.conv, planes.split(widths, 3))], 3) if widths else self.conv(planes)
        return self.norm(planes)

    @torch.no_grad()
    def fold_batch_norm(self) -> Conv:
        """Return the single convolution that equals this layer in evaluation mode."""
        norm, channels = self.norm, self.norm.num_features
        scale = norm.weight / (norm.get_buffer("running_var") + norm.eps).sqrt()
        with torch.device("meta"):
            if self.conv:
                folded = Conv(self.conv.in_channels, channels, self.conv.kernel_size[0])
                folded.padding = int(self.conv.padding[0])
            else:
                folded = Conv(channels, channels, 1, groups=channels)
        weight = self.conv.weight.permute(0, 2, 3, 1).flatten(1) if self.conv else 1
        folded.weight = nn.Parameter(scale[:, None] * weight)
        folded.bias = nn.Parameter(norm.bias - scale * norm.get_buffer("running_mean"))
        return folded


class FeatureStack(StoredModule):
    """The chain of layers that both views share. It omits `none` nodes and appends a batch norm."""

    def __init__(self, genes: tuple[LayerGene, ...]) -> None:
        super().__init__()
        self.genes = [*(gene for gene in genes if gene.op != "none"), LayerGene("norm")]
        layers, channels = [], 3
        for gene in self.genes:
            layers.append(ConvNorm(gene, channels))
            channels = gene.filters or channels
        nn.init.constant_(layers[-1].norm.weight, INITIAL_OUTPUT_GAIN)
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, planes: Tensor) -> Tensor:
        """Map a standardized image [N,3,H+36,W+36] to features [N,C,H,W]."""
        for gene, layer in zip(self.genes, self.layers, strict=True):
            planes = torch.relu(layer(planes)) if gene.is_conv else layer(planes)
        return planes

    def forward_jointly(self, *views: Tensor) -> tuple[Tensor, ...]:
        """Return the float32 features of `views`, which may differ in width, with shared batch statistics."""
        planes = torch.cat(views, 3).contiguous(memory_format=torch.channels_last)
        widths = [view.shape[3] for view in views]
        for gene, layer in zip(self.genes, self.layers, strict=True):
            planes = layer(planes, widths).relu_() if gene.is_conv else layer(planes)
            widths = [width - gene.size_reduction for width in widths]
        return planes.float().split(widths, 3)


class PaperNetwork(StoredModule):
    """Siamese features at full size, followed by the Argmax operator."""

    def __init__(self, genotype: PaperGenotype) -> None:
        super().__init__()
        self.genotype = genotype
        self.standardize = Standardize()
        self.features = FeatureStack(genotype.nodes)
        self.argmax = Argmax(genotype)

    def forward(self, left: Tensor, right: Tensor, label_count: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Estimate the disparity, as `EdgeNetwork.forward` does. The list of beliefs is empty."""
        left_planes, right_planes = self.standardize(left), self.standardize(right)
        disparity, confidence = self.argmax(self.features(left_planes), self.features(right_planes), label_count)
        return disparity, confidence, []

    def compute_scores(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the inner products [N,H,W,D] of each left feature vector with its D candidates, for training.

        Args:
            left: Standardized crops [N,3,H+36,W+36].
            right: Standardized crops that are D - 1 columns wider.
        """
        with torch.autocast("cpu", torch.bfloat16, enabled=self.training and torch.cpu._is_avx512_bf16_supported()):
            left, right = self.features.forward_jointly(left, right)
        left_width, right_width = left.shape[3], right.shape[3]
        products = left.permute(0, 2, 3, 1) @ right.transpose(1, 2)
        # Reshaping to rows that are one element longer shifts row x left by x, which aligns the diagonal band.
        skewed = functional.pad(products.flatten(2), (0, left_width)).unflatten(2, (left_width, right_width + 1))
        return skewed[..., : right_width - left_width + 1]
