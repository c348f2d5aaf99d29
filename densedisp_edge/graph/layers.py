"""Lowering standard ONNX nodes to fused convolution layers. Kernels check no bounds, so this validates every shape."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from densedisp_edge.graph import weight_names

NO_ACTIVATION, RELU, SIGMOID = range(3)
MAX_PADDING = 16
NEAREST_RESIZE = {"mode": b"nearest", "coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}

Shape = tuple[int, ...]  # without the batch axis; (channels, height, width) for a layer


@dataclass(frozen=True, eq=False)
class Layer:
    """A fused layer, which computes `output = activation(conv(source, filters) + bias + addend)`."""

    output: str
    shape: Shape  # of the output
    source: str
    filters: np.ndarray  # [output channels, input channels per group, kernel size, kernel size]; empty for a Resize
    bias: np.ndarray
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    is_depthwise: bool = False
    addend: str | None = None
    is_addend_upsampled: bool = False  # if set, the addend has half the size and is upsampled by nearest neighbor
    activation: int = NO_ACTIVATION
    name: str = weight_names.UPSAMPLING_LAYER  # a convolution has the prefix of its weights, such as head.entry

    @property
    def inputs(self) -> list[str]:
        """The names of the tensors that the layer reads."""
        return [self.source, self.addend] if self.addend else [self.source]


def read_weights(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Return the initializers of `graph` as arrays, by name."""
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def check_node(condition: object, node: onnx.NodeProto, problem: str) -> None:
    """Raise a ValueError that names `node` and states `problem`, unless `condition` is true."""
    if not condition:
        raise ValueError(f"the {node.op_type} node '{node.name}' {problem}")


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attribute values of `node` by name. A subgraph is returned by reference."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class LayerLowering:
    """Converts the standard nodes of one graph to layers, segment by segment in topological order."""

    def __init__(self, graph: onnx.GraphProto, shapes: dict[str, Shape]) -> None:
        """Prepare to lower `graph`. `shapes` is shared with the caller, which adds the outputs of custom operators."""
        self._shapes = shapes
        self._constants = read_weights(graph)
        self._consumer_counts = Counter(name for node in graph.node for name in node.input)

    def lower_nodes(self, nodes: list[onnx.NodeProto]) -> list[Layer]:
        """Return the fused layers of consecutive standard nodes, and record their output shapes.

        Raises:
            ValueError: A node's type, attributes or shapes are not among those that the exporter writes.
        """
        self._layers: dict[str, Layer] = {}
        for node in nodes:
            [output] = node.output
            check_node(output not in self._shapes, node, f"redefines the tensor '{output}'")
            if node.op_type == "Constant":
                self._constants[output] = numpy_helper.to_array(node.attribute[0].t)
                continue
            layer = self._layers[output] = replace(self._lower_node(node), output=output)
            self._shapes[output] = layer.shape
        return list(self._layers.values())

    def _lower_node(self, node: onnx.NodeProto) -> Layer:
        match node.op_type:
            case "Conv":
                return self._lower_convolution(node)
            case "Resize":
                return self._lower_resize(node)
            case "Add":
                return self._lower_addition(node)
            case "Relu" | "Sigmoid":
                activation = RELU if node.op_type == "Relu" else SIGMOID
                return replace(self._pop_producer(node, *node.input), activation=activation)
        raise ValueError(f"the node '{node.name}' has the unknown operator '{node.op_type}'")

    def _is_fusable(self, tensor_name: str) -> bool:
        """Return whether the layer that produces `tensor_name` can be fused with the tensor's only consumer."""
        producer = self._layers.get(tensor_name)
        return producer is not None and self._consumer_counts[tensor_name] == 1 and not producer.activation

    def _pop_producer(self, node: onnx.NodeProto, tensor_name: str) -> Layer:
        check_node(self._is_fusable(tensor_name), node, f"cannot be fused with the producer of '{tensor_name}'")
        return self._layers.pop(tensor_name)

    def _lower_convolution(self, node: onnx.NodeProto) -> Layer:
        source, filters_name, bias_name = node.input
        filters, bias = self._constants[filters_name], self._constants[bias_name]
        channels, *size = self._shapes[source]
        output_channels, group_channels, kernel_size, _ = filters.shape
        attributes = {"dilations": [1, 1], **read_attributes(node)}
        stride, dilation, padding = (attributes[key][0] for key in ("strides", "dilations", "pads"))
        is_depthwise = attributes["group"] != 1
        expected_attributes = {
            "kernel_shape": [kernel_size] * 2,
            "strides": [stride] * 2,
            "dilations": [dilation] * 2,
            "pads": [padding] * 4,
            "group": channels if is_depthwise else 1,
        }
        check_node(
            attributes == expected_attributes
            and stride in ((1,) if is_depthwise else (1, 2))
            and dilation > 0
            and 0 <= padding <= min(MAX_PADDING, dilation * (kernel_size // 2)),
            node,
            "has an unsupported kernel shape, stride, dilation, padding or group count",
        )
        check_node(
            ((group_channels, output_channels) == (1, channels) if is_depthwise else group_channels == channels)
            and filters.shape[3] == kernel_size
            and filters.size
            and bias.shape == (output_channels,),
            node,
            f"has filters {filters.shape} and a bias {bias.shape}, which do not fit {channels} input channels",
        )
        size = [(extent + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1 for extent in size]
        check_node(min(size) > 0, node, "has an empty output")
        # An activation would turn a non-finite value into a plausible one.
        check_node(np.isfinite(filters).all() and np.isfinite(bias).all(), node, "has weights that are not finite")
        name = filters_name.removesuffix(f".{weight_names.WEIGHT}")
        shape = (output_channels, *size)
        return Layer("", shape, source, filters, bias, stride, dilation, padding, is_depthwise, name=name)

    def _lower_resize(self, node: onnx.NodeProto) -> Layer:
        """Return a layer without filters, whose addend is the upsampled input."""
        source, _, scales = node.input
        is_supported = self._constants[scales].tolist() == [1, 1, 2, 2] and read_attributes(node) == NEAREST_RESIZE
        check_node(is_supported, node, "is not a 2x nearest-neighbor upsampling")
        channels, height, width = self._shapes[source]
        filters, bias = np.zeros((channels, 0, 1, 1)), np.zeros(channels)
        shape = (channels, 2 * height, 2 * width)
        return Layer("", shape, source, filters, bias, addend=source, is_addend_upsampled=True)

    def _lower_addition(self, node: onnx.NodeProto) -> Layer:
        augend, addend = node.input
        check_node(self._shapes[augend] == self._shapes[addend], node, "has inputs of different shapes")
        is_resized = self._is_fusable(addend) and not self._layers[addend].filters.size
        resize = self._layers.pop(addend) if is_resized else None
        if self._is_fusable(addend):  # fuse the addition into the later producer, which preserves the layer order
            augend, addend = addend, augend
        layer = self._pop_producer(node, augend)
        check_node(layer.addend is None, node, "follows a layer that already has an addend")
        return replace(layer, addend=resize.addend if resize else addend, is_addend_upsampled=is_resized)
