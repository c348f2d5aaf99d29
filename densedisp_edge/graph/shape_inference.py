"""Shape inference: a graph at one image size, as custom operators and the convolution segments between them.

No backend's kernels check bounds, so this validates every shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import onnx

from densedisp_edge.errors import DdeError, ModelError
from densedisp_edge.graph.layers import Layer, LayerLowering, Shape, check_node, read_attributes
from densedisp_edge.graph.model_file import DOMAIN, INPUT_NAMES, OUTPUT_NAMES, Model
from densedisp_edge.graph.operators import SCHEMAS, OperatorContext, OperatorSchema, get_pyramid_level


@dataclass(frozen=True)
class OperatorNode:
    """A node of a custom operator, with validated shapes that exclude the batch axis."""

    schema: OperatorSchema
    inputs: list[str]
    outputs: list[str]
    input_shapes: list[Shape]
    output_shapes: list[Shape]
    label_count: int  # the label count at the node's pyramid level
    attributes: dict[str, Any]  # the node's ONNX attributes; strings are bytes


@dataclass(frozen=True)
class ConvolutionSegment:
    """A maximal run of standard ONNX nodes, and the fused layers that are equivalent to it."""

    nodes: list[onnx.NodeProto]
    layers: list[Layer]


@contextmanager
def translate_graph_errors(model: Model) -> Iterator[None]:
    """Convert an exception that a damaged graph causes to a ModelError that names `model`."""
    try:
        yield
    except (DdeError, MemoryError):
        raise
    except Exception as error:  # a damaged graph can raise any exception type
        raise ModelError(f"{model.name} is damaged ({error}). Export or train it again.") from error


class GraphPlan:
    """The validated execution plan of a model at one image size, in float32 whatever the stored precision is.

    Attributes:
        genotype: The model's genotype.
        graph: The float32 ONNX graph.
        shapes: The shape of each tensor by name, without the batch axis.
        parts: The operator nodes and convolution segments, in execution order.
    """

    def __init__(self, model: Model, image_shape: Shape, label_count: int) -> None:
        """Plan `model` for images of `image_shape` (height, width, 3), with `label_count` labels at the finest scale.

        Raises:
            ModelError: The graph has an unknown operator, is damaged, or does not match its genotype.
        """
        self.genotype, self._model_name = model.genotype, model.name
        self._size, self._label_count = (image_shape[1], image_shape[0]), label_count
        self.shapes = dict.fromkeys(INPUT_NAMES, image_shape)
        self.parts: list[OperatorNode | ConvolutionSegment] = []
        with translate_graph_errors(model):
            self.graph = model.convert_to_float32().proto.graph
            lowering = LayerLowering(self.graph, self.shapes)
            for is_custom, group in groupby(self.graph.node, lambda node: node.domain == DOMAIN):
                nodes = list(group)
                if is_custom:
                    self.parts += map(self._infer_operator_shapes, nodes)
                else:
                    self.parts.append(ConvolutionSegment(nodes, lowering.lower_nodes(nodes)))
            if any(self.shapes[name] != image_shape[:2] for name in OUTPUT_NAMES):
                raise ValueError(f"its outputs do not have the shape {image_shape[:2]} of the image")

    def _infer_operator_shapes(self, node: onnx.NodeProto) -> OperatorNode:
        """Validate `node` against its schema, and record its output shapes."""
        if (schema := SCHEMAS.get(node.op_type)) is None:
            raise ModelError(
                f"{self._model_name} has the unknown operator {node.op_type!r}, so it is damaged or from a later "
                "version. Upgrade densedisp-edge, or export the model again."
            )
        check_node(schema.space == self.genotype.space, node, f"is not in the '{self.genotype.space}' search space")
        for attribute in node.attribute:
            check_node(attribute.name in schema.attribute_names, node, f"has the unknown attribute {attribute.name!r}")
        context = OperatorContext(self.genotype, self._size, self._label_count, get_pyramid_level(node))
        input_shapes, output_shapes = schema.infer_shapes(context)
        actual_shapes = [self.shapes[name] for name in node.input]
        check_node(actual_shapes == input_shapes, node, f"has the input shapes {actual_shapes}, not {input_shapes}")
        check_node(self.shapes.keys().isdisjoint(node.output), node, "redefines a tensor")
        self.shapes.update(zip(node.output, output_shapes, strict=True))
        return OperatorNode(
            schema,
            list(node.input),
            list(node.output),
            input_shapes,
            output_shapes,
            context.label_count,
            read_attributes(node),
        )
