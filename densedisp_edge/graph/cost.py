"""The arithmetic cost of one frame, computed from a genotype alone.

A search evaluates hundreds of genotypes per proposal, so nothing here builds a network or a graph. Tests compare the
convolutions that are listed here with those of the torch network and of the exported graph.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from densedisp_edge.genotype import PATCH_SIZE, EdgeGenotype, Genotype, HourglassGenes, compute_label_count
from densedisp_edge.graph.operators import LEVEL_ATTRIBUTE, SCHEMAS, Flops, OperatorContext, count_refine_channels
from densedisp_edge.mrf.constants import CUES, count_penalty_channels


class Convolution(NamedTuple):
    """The dimensions of one execution of a convolution."""

    input_channels: int  # per group, so 1 for a depthwise convolution
    output_channels: int
    kernel_size: int
    pixel_count: int  # of the output

    @property
    def multiply_adds(self) -> int:
        """The number of multiply-add operations."""
        return self.input_channels * self.output_channels * self.kernel_size**2 * self.pixel_count


def _iterate_hourglass_convolutions(
    genes: HourglassGenes, input_channels: int, output_channels: int, auxiliary_channels: int, pixel_count: int
) -> Iterator[Convolution]:
    """Yield the convolutions of an `nn.hourglass.Hourglass` whose finest level has `pixel_count` pixels."""
    widths, pixel_counts = genes.widths, [pixel_count // 4**level for level in range(len(genes.widths))]
    yield Convolution(input_channels, widths[0], genes.entry_kernel, pixel_count)
    if auxiliary_channels:
        yield Convolution(auxiliary_channels, widths[0], 1, pixel_count)
    yield Convolution(widths[0], output_channels, genes.exit_kernel, pixel_count)
    for _ in range(genes.blocks):
        yield Convolution(1 if genes.separable else widths[-1], widths[-1], 3, pixel_counts[-1])
        if genes.separable:
            yield Convolution(widths[-1], widths[-1], 1, pixel_counts[-1])
    for level, (fine_width, coarse_width) in enumerate(pairwise(widths)):
        yield Convolution(fine_width, coarse_width, 3, pixel_counts[level + 1])
        yield Convolution(coarse_width, fine_width, 1, pixel_counts[level + 1])
        yield Convolution(fine_width, fine_width, 3 if level else 1, pixel_counts[level])


def list_convolutions(genotype: Genotype, size: tuple[int, int]) -> list[Convolution]:
    """List the convolutions of one frame of `size` (width, height). Those of the features appear once per view."""
    width, height = map(genotype.compute_grid_size, size)
    convolutions = []
    if not isinstance(genotype, EdgeGenotype):
        input_channels, border = 3, PATCH_SIZE - 1
        for gene in (gene for gene in genotype.nodes if gene.is_conv):
            border -= gene.size_reduction
            pixel_count = (width + border) * (height + border)
            convolutions += [Convolution(input_channels, gene.filters, gene.kernel, pixel_count)] * 2
            input_channels = gene.filters
        return convolutions
    hidden_channels, penalty_channels = genotype.features.widths[0], count_penalty_channels(genotype.mrf.directions)
    for hourglass in (
        (genotype.features, genotype.plane_count, genotype.channels, 0),
        (genotype.features, genotype.plane_count, genotype.channels, 0),
        (genotype.penalty_network, hidden_channels, penalty_channels, len(CUES) if genotype.scales > 1 else 0),
        (genotype.head, len(CUES), count_refine_channels(genotype.dilations), genotype.penalty_network.widths[0]),
    ):
        convolutions += _iterate_hourglass_convolutions(*hourglass, width * height)
    if genotype.scales > 1:
        for output_channels in (genotype.channels, genotype.channels, penalty_channels):
            convolutions.append(Convolution(hidden_channels, output_channels, 3, width * height // 4))
    return convolutions


def _create_level_contexts(genotype: Genotype, size: tuple[int, int], max_disparity: int) -> list[OperatorContext]:
    label_count = compute_label_count(max_disparity, genotype.stride)
    return [OperatorContext(genotype, size, label_count, level) for level in range(genotype.scales)]


def list_cost_volumes(genotype: Genotype, size: tuple[int, int], max_disparity: int) -> list[tuple[int, int, int]]:
    """List the (width, height, label count) of the cost volume at each scale, finest first."""
    return [context.cost_volume for context in _create_level_contexts(genotype, size, max_disparity)]


def count_flops(genotype: Genotype, size: tuple[int, int], max_disparity: int) -> Flops:
    """Count the FLOPs of one frame of `size` (width, height) with a disparity range of `max_disparity` pixels.

    Each operator of the genotype's search space counts once, or once per scale if it has a level attribute.
    """
    contexts = _create_level_contexts(genotype, size, max_disparity)
    operator_flops = [
        schema.count_flops(context)
        for schema in SCHEMAS.values()
        if schema.space == genotype.space
        for context in (contexts if LEVEL_ATTRIBUTE in schema.attribute_names else contexts[:1])
    ]
    multiply_adds = sum(convolution.multiply_adds for convolution in list_convolutions(genotype, size))
    return Flops(*map(sum, zip(Flops(convolution=2 * multiply_adds), *operator_flops, strict=True)))
