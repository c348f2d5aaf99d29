"""Adapting ONNX's NumPy reference evaluator, which lacks a reverse Scan and has three operators that do not scale."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper
from onnx.inliner import inline_local_functions
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from densedisp_edge.export.onnx_builder import GraphBuilder

INPUT_DIRECTIONS, OUTPUT_DIRECTIONS = "scan_input_directions", "scan_output_directions"
MIN_OPSET = 19  # of the evaluator's DequantizeLinear; no operator's result differs between opsets 18 and 19


def _get_windows(planes: np.ndarray, kernel_shape: Sequence[int], attributes: Mapping[str, Any]) -> np.ndarray:
    """Return the windows [N,C,H,W,*kernel_shape] of `planes`, for the pads, strides and dilations in `attributes`."""
    top, left, bottom, right = attributes.get("pads") or (0, 0, 0, 0)
    stride_y, stride_x = attributes.get("strides") or (1, 1)
    dilation_y, dilation_x = attributes.get("dilations") or (1, 1)
    padded = np.pad(planes, ((0, 0), (0, 0), (top, bottom), (left, right)))
    extent = (kernel_shape[0] - 1) * dilation_y + 1, (kernel_shape[1] - 1) * dilation_x + 1
    return sliding_window_view(padded, extent, (2, 3))[:, :, ::stride_y, ::stride_x, ::dilation_y, ::dilation_x]


class Conv(OpRun):
    """A convolution that sums tap by tap in float32. The built-in im2col needs tens of GB for a 31x31 kernel."""

    def _run(self, *inputs: np.ndarray, **attributes: Any) -> tuple[np.ndarray]:
        planes, filters, *bias = (tensor.astype(np.float32) for tensor in inputs)
        windows, group_count = _get_windows(planes, filters.shape[2:], attributes), attributes["group"]
        batch_size, _, height, width = windows.shape[:4]
        filters = filters.reshape(group_count, -1, *filters.shape[1:])
        sums = sum(
            filters[..., y, x].copy() @ windows[..., y, x].reshape(batch_size, group_count, -1, height * width)
            for y, x in np.ndindex(windows.shape[4:])
        )
        output = np.reshape(sums, (batch_size, -1, height, width)) + (bias[0][:, None, None] if bias else 0)
        return (output.astype(inputs[0].dtype),)


class AveragePool(OpRun):
    """A vectorized average pool without padding. The built-in one loops over every output element in Python."""

    def _run(self, *inputs: np.ndarray, **attributes: Any) -> tuple[np.ndarray]:
        return (_get_windows(inputs[0], attributes["kernel_shape"], attributes).mean((4, 5)),)


class GatherElements(OpRun):
    """A gather for any axis length.

    Up to onnx 1.23, the last release for Python 3.10, the built-in one fails on an axis longer than `np.choose` allows.
    """

    def _run(self, *inputs: np.ndarray, **attributes: Any) -> tuple[np.ndarray]:
        return (np.take_along_axis(inputs[0], inputs[1], attributes["axis"]),)


def _append_reversal(graph: GraphBuilder, source_name: str, output_name: str) -> None:
    graph.Slice(*graph.get_values(source_name), [-1], [np.iinfo(np.int64).min], [0], [-1], outputs=[output_name])


def _append_forward_scan(graph: GraphBuilder, scan: onnx.NodeProto) -> None:
    """Append `scan` as a forward Scan, with each reverse input and output flipped along axis 0."""
    directions = {}
    for attribute in list(scan.attribute):
        if attribute.name in (INPUT_DIRECTIONS, OUTPUT_DIRECTIONS):
            values = helper.get_attribute_value(attribute)
            # Sequences follow the state variables, so they are indexed from the end.
            directions[attribute.name] = [index for index, is_reverse in enumerate(values, -len(values)) if is_reverse]
            scan.attribute.remove(attribute)
    for index in directions.get(INPUT_DIRECTIONS, ()):
        source_name, scan.input[index] = scan.input[index], f"{scan.output[0]}/input{index}"
        _append_reversal(graph, source_name, scan.input[index])
    graph.nodes.append(scan)
    for index in directions.get(OUTPUT_DIRECTIONS, ()):
        output_name, scan.output[index] = scan.output[index], f"{scan.output[index]}/reversed"
        _append_reversal(graph, scan.output[index], output_name)


def create_evaluator(proto: onnx.ModelProto) -> ReferenceEvaluator:
    """Return an evaluator of `proto`, which is left unchanged."""
    proto, graph = inline_local_functions(proto), GraphBuilder("Reversal/")
    for opset in proto.opset_import:
        if not opset.domain:
            opset.version = max(opset.version, MIN_OPSET)
    for node in proto.graph.node:
        if node.op_type == "Scan":
            _append_forward_scan(graph, node)
        else:
            graph.nodes.append(node)
    forward_graph = helper.make_graph(
        graph.nodes, proto.graph.name, proto.graph.input, proto.graph.output, proto.graph.initializer
    )
    forward_proto = helper.make_model(forward_graph, opset_imports=proto.opset_import)
    return ReferenceEvaluator(forward_proto, new_ops=[AveragePool, Conv, GatherElements])
