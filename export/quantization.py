"""Converting a graph's convolutions to fp16, and those of its features to int8. Custom operators stay in float32."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from densedisp_edge.errors import InputError, ModelError
from densedisp_edge.export.executor import create_executor
from densedisp_edge.graph import weight_names
from densedisp_edge.graph.layers import read_weights
from densedisp_edge.graph.model_file import DOMAIN, INPUT_NAMES, Model

INT8_MAX = 127
RANGE_QUANTILE = 0.9999  # of an activation's magnitudes; larger values saturate
MIN_RANGE = 1e-6


def _is_feature_convolution(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" and node.input[1].startswith(weight_names.FEATURES)


def measure_activation_ranges(model: Model, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Measure the input magnitude of each convolution that int8 quantization applies to.

    These are the feature convolutions except the first and the last, at which 8 bits would lose the faint texture
    of nearly textureless surfaces.

    Args:
        model: The model, in any precision.
        pairs: The calibration images, as left and right uint8 BGR arrays [H,W,3] of any size.

    Returns:
        The ranges by the name of each convolution's filters, which both views share.

    Raises:
        ModelError: The features have fewer than three convolutions.
    """
    proto = copy.deepcopy(model.convert_to_float32().proto)
    nodes = list(filter(_is_feature_convolution, proto.graph.node))
    nodes = [node for node in nodes if node.input[1] not in (nodes[0].input[1], nodes[-1].input[1])]
    if not nodes:
        raise ModelError(f"The features of {model.name} have no inner layer to quantize to int8. Use fp16.")
    layer_inputs = [(node.input[0], node.input[1]) for node in nodes]
    del proto.graph.node[list(proto.graph.node).index(nodes[-1]) :], proto.graph.output[:]
    tensor_names = list(dict(layer_inputs))
    proto.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in tensor_names)
    for image in proto.graph.input:
        image.type.tensor_type.ClearField("shape")
    execute_graph = create_executor(proto)
    ranges = {filters_name: MIN_RANGE for _, filters_name in layer_inputs}
    for views in pairs:
        tensors = execute_graph({name: view[None] for name, view in zip(INPUT_NAMES, views, strict=True)})
        for input_name, filters_name in layer_inputs:
            magnitude = np.quantile(np.abs(tensors[tensor_names.index(input_name)]), RANGE_QUANTILE)
            ranges[filters_name] = max(ranges[filters_name], float(magnitude))
    return ranges


class _PrecisionConverter:
    """Rewrites float32 nodes in topological order, inserting Cast and quantization nodes where they are needed."""

    def __init__(self, weights: dict[str, np.ndarray], ranges: Mapping[str, float]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights, self._ranges = weights, ranges
        self._fp16_tensors: set[str] = set()
        self._converted_tensors: set[str] = set()

    def _add_conversion(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        """Append a node unless `output` exists already, and return `output`."""
        if output not in self._converted_tensors:
            self._converted_tensors.add(output)
            self.nodes.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def _cast_tensor(self, name: str, to_fp16: bool) -> str:
        """Return the name of the fp16 or float32 version of the tensor `name`."""
        if (name in self._fp16_tensors) == to_fp16:
            return name
        data_type, suffix = (TensorProto.FLOAT16, "half") if to_fp16 else (TensorProto.FLOAT, "float")
        return self._add_conversion("Cast", [name], f"{name}/{suffix}", to=data_type)

    def _quantize_tensor(self, name: str, magnitude: np.ndarray, scope: str) -> str:
        """Append a symmetric Q/DQ pair, as TensorRT requires. `magnitude` is a scalar, or has one value per filter."""
        scale, zero_point = f"{scope}/scale", f"{scope}/zero"
        self.weights[scale] = np.asarray(np.maximum(magnitude, MIN_RANGE) / INT8_MAX, np.float32)
        self.weights[zero_point] = np.zeros(magnitude.shape, np.int8)
        axis = {"axis": 0} if magnitude.ndim else {}
        integers = self._add_conversion("QuantizeLinear", [name, scale, zero_point], f"{name}/int8/{scope}", **axis)
        return self._add_conversion(
            "DequantizeLinear", [integers, scale, zero_point], f"{name}/rounded/{scope}", **axis
        )

    def add_node(self, node: onnx.NodeProto) -> None:
        """Append `node`, and redirect its inputs in place."""
        if node.domain == DOMAIN:
            node.input[:] = [self._cast_tensor(name, to_fp16=False) for name in node.input]
        elif self._ranges and _is_feature_convolution(node):
            source, filters, _ = node.input
            # TensorRT fuses a Q/DQ pair into one layer, so each view needs its own pair on the shared filters.
            if filters in self._ranges:
                node.input[0] = self._quantize_tensor(source, np.array(self._ranges[filters]), f"{filters}/input")
                node.input[1] = self._quantize_tensor(filters, np.abs(self.weights[filters]).max((1, 2, 3)), node.name)
        elif node.op_type == "Conv":
            node.input[0] = self._cast_tensor(node.input[0], to_fp16=True)
            self.weights |= {name: self.weights[name].astype(np.float16) for name in node.input[1:]}
            self._fp16_tensors.update(node.output)
        elif node.input:  # an elementwise node or a Resize takes the type of its first input
            is_fp16 = node.input[0] in self._fp16_tensors
            if node.op_type == "Add":
                node.input[1] = self._cast_tensor(node.input[1], is_fp16)
            self._fp16_tensors.update(node.output if is_fp16 else ())
        self.nodes.append(node)


def convert_precision(model: Model, precision: str, ranges: Mapping[str, float] | None = None) -> Model:
    """Return `model` in another precision.

    Args:
        model: The model, in any precision.
        precision: "fp32", "fp16" or "int8". In an int8 model, the penalty network and the head are in fp16.
        ranges: The result of `measure_activation_ranges`. int8 requires it, unless `model` is int8 already.

    Raises:
        InputError: `ranges` is missing for int8, or is passed for fp16.
        ModelError: A weight exceeds the range of fp16.
    """
    if precision == model.precision and not ranges:
        return model
    model = model.convert_to_float32()
    weights = read_weights(model.proto.graph)
    if precision == "fp32":
        return model.replace_graph(list(model.proto.graph.node), weights, precision)
    if any(np.abs(array).max() > np.finfo(np.float16).max for array in weights.values()):
        raise ModelError(f"{model.name} has weights that are too large for fp16. Export it with --precision fp32.")
    if bool(ranges) != (precision == "int8"):
        raise InputError(f"ranges is required for int8 and only for int8, but precision is {precision!r}.")
    converter = _PrecisionConverter(weights, ranges or {})
    for node in copy.deepcopy(model.proto.graph).node:
        converter.add_node(node)
    return model.replace_graph(converter.nodes, converter.weights, precision)
