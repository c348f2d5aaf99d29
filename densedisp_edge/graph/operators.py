"""Schemas of the custom ONNX operators. The exporter and each backend key their implementations by these.

To add an operator, define its schema here and list it in `SCHEMAS`. Then add a torch module in `nn/`, a function body
in `export/onnx_functions/`, a row in `export/onnx_exporter.py` and a row in the operator table of each backend.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx

from densedisp_edge import tracing
from densedisp_edge.genotype import PATCH_SIZE, EdgeGenotype, PaperGenotype, compute_downsampled_size
from densedisp_edge.graph.layers import Shape
from densedisp_edge.mrf.constants import CUES, MIXING_CHANNEL, NEIGHBOR_OFFSETS, count_penalty_channels
from densedisp_edge.mrf.flops import count_correlation_flops, count_message_flops

LABELS_ATTRIBUTE = "labels"  # the label count of a node, which `Model.specialize` rewrites
LEVEL_ATTRIBUTE = "level"  # the pyramid level of a node
_MRF_ATTRIBUTES = ("method", "iterations", "rho", "directions")


class Flops(NamedTuple):
    """Operations per frame. A multiply-add counts as two, and per-pixel work such as an activation is excluded."""

    convolution: int = 0
    correlation: int = 0
    message_passing: int = 0

    @property
    def total(self) -> int:
        """The sum of all categories."""
        return sum(self)


class OperatorContext:
    """The dimensions from which a schema computes the shapes and FLOPs of one node.

    Attributes:
        genotype: The genotype of the model, which belongs to the schema's search space.
        image: The shape (height, width, 3) of an input image.
        half_image: The shape of that image after `DOWNSAMPLE`.
        network_image: The shape of the image that the network receives, which is one of the two above.
        grid: The (height, width) of the matching grid at the node's pyramid level.
        cost_volume: The (width, height, label count) of the cost volume at that level.
        label_count: The label count at that level.
    """

    def __init__(self, genotype: Any, size: tuple[int, int], finest_label_count: int, level: int = 0) -> None:
        """Compute the dimensions for images of `size` (width, height), at pyramid `level` (0 is the finest)."""
        width, height = size
        self.genotype = genotype
        self.image = (height, width, 3)
        self.half_image = (compute_downsampled_size(height), compute_downsampled_size(width), 3)
        self.network_image = self.half_image if genotype.downsamples_input else self.image
        self.grid = (genotype.compute_grid_size(height) >> level, genotype.compute_grid_size(width) >> level)
        self.label_count = compute_downsampled_size(finest_label_count, level)
        self.cost_volume = (self.grid[1], self.grid[0], self.label_count)


@dataclass(frozen=True, eq=False)
class OperatorSchema:
    """The backend-independent definition of a custom operator.

    Model files store `op_type`, `version`, `input_names` and `attribute_names`, so those must never change.

    Attributes:
        op_type: The ONNX operator type, which is also the stage name in latency reports.
        stage_group: The group of that stage.
        input_names: The formal inputs of the operator's ONNX function.
        output_count: The number of outputs.
        infer_shapes: Returns the input shapes and the output shapes, without the batch axis.
        attribute_names: The ONNX attributes that a node may have.
        count_flops: Returns the FLOPs of one node.
        space: The search space whose genotypes may use the operator.
        version: The version of the custom domain that introduced the operator.
    """

    op_type: str
    stage_group: str
    input_names: tuple[str, ...]
    output_count: int
    infer_shapes: Callable[[OperatorContext], tuple[list[Shape], list[Shape]]]
    attribute_names: tuple[str, ...] = ()
    count_flops: Callable[[OperatorContext], Flops] = lambda context: Flops()
    space: str = EdgeGenotype.space
    version: int = 1

    @property
    def stage(self) -> tracing.Stage:
        """The stage to which a latency report attributes the operator."""
        return self.stage_group, self.op_type


def get_pyramid_level(node: onnx.NodeProto) -> int:
    """Return 1 if `node` runs at half the finest grid's size and label count, else 0."""
    return int(any(attribute.name == LEVEL_ATTRIBUTE and attribute.i for attribute in node.attribute))


def count_refine_channels(dilations: tuple[int, ...]) -> int:
    """Return the channel count of the logits that `REFINE` takes, with one mixing round per dilation."""
    return MIXING_CHANNEL + len(NEIGHBOR_OFFSETS) * len(dilations)


def _count_matching_flops(context: OperatorContext) -> Flops:
    return Flops(
        correlation=count_correlation_flops(context.genotype.channels, *context.cost_volume),
        message_passing=count_message_flops(context.genotype.mrf, *context.cost_volume),
    )


DOWNSAMPLE = OperatorSchema(
    op_type="Shrink",
    stage_group=tracing.FEATURES,
    input_names=("image",),
    output_count=1,
    infer_shapes=lambda context: ([context.image], [context.half_image]),
)
PREPARE = OperatorSchema(
    op_type="Prepare",
    stage_group=tracing.FEATURES,
    input_names=("image",),
    output_count=1,
    infer_shapes=lambda context: ([context.network_image], [(context.genotype.plane_count, *context.grid)]),
    attribute_names=("colour",),
)
MATCH = OperatorSchema(
    op_type="Match",
    stage_group=tracing.MESSAGE_PASSING,
    input_names=("left", "right", "shares"),  # the third holds the penalties, as fractions of the maximum penalty
    output_count=2,
    infer_shapes=lambda context: (
        [
            (context.genotype.channels, *context.grid),
            (context.genotype.channels, *context.grid),
            (count_penalty_channels(context.genotype.mrf.directions), *context.grid),
        ],
        [(1, *context.grid), (len(CUES), *context.grid)],
    ),
    attribute_names=(LABELS_ATTRIBUTE, LEVEL_ATTRIBUTE, *_MRF_ATTRIBUTES),
    count_flops=_count_matching_flops,
)
REFINE = OperatorSchema(
    op_type="Refine",
    stage_group=tracing.REFINEMENT,
    input_names=("disparity", "logits", "image"),
    output_count=2,
    infer_shapes=lambda context: (
        [(1, *context.grid), (count_refine_channels(context.genotype.dilations), *context.grid), context.network_image],
        [context.network_image[:2]] * 2,
    ),
    attribute_names=(LABELS_ATTRIBUTE, "reaches"),  # the second holds the dilations
)
UPSAMPLE = OperatorSchema(
    op_type="Enlarge",
    stage_group=tracing.REFINEMENT,
    input_names=("disparity", "confidence", "image"),
    output_count=2,
    infer_shapes=lambda context: (
        [context.half_image[:2], context.half_image[:2], context.image],
        [context.image[:2]] * 2,
    ),
)
CONFIDENCE_FILTER = OperatorSchema(
    op_type="Sift",
    stage_group=tracing.REFINEMENT,
    input_names=("disparity", "confidence"),
    output_count=2,
    infer_shapes=lambda context: ([context.image[:2]] * 2, [context.image[:2]] * 2),
)
STANDARDIZE = OperatorSchema(
    op_type="Standardise",
    stage_group=tracing.FEATURES,
    input_names=("image",),
    output_count=1,
    infer_shapes=lambda context: ([context.image], [(3, *(extent + PATCH_SIZE - 1 for extent in context.grid))]),
    space=PaperGenotype.space,
)
ARGMAX = OperatorSchema(
    op_type="Argmax",
    stage_group=tracing.REFINEMENT,
    input_names=("left", "right"),
    output_count=2,
    infer_shapes=lambda context: ([(context.genotype.channels, *context.grid)] * 2, [context.grid] * 2),
    attribute_names=(LABELS_ATTRIBUTE, "median", *_MRF_ATTRIBUTES),
    count_flops=_count_matching_flops,
    space=PaperGenotype.space,
)

SCHEMAS = {
    schema.op_type: schema
    for schema in (DOWNSAMPLE, PREPARE, MATCH, REFINE, UPSAMPLE, CONFIDENCE_FILTER, STANDARDIZE, ARGMAX)
}
