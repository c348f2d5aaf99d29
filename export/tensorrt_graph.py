"""Rewriting a model of fixed size for TensorRT: one operator stays as a plugin, and the others are inlined.

Up to version 10.6, TensorRT silently prefers a function to a plugin of the same name, so the result has no functions.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from densedisp_edge.export.onnx_builder import declare_float_tensors
from densedisp_edge.genotype import compute_label_count
from densedisp_edge.graph import operators
from densedisp_edge.graph.layers import Shape, read_attributes, read_weights
from densedisp_edge.graph.model_file import DOMAIN, INPUT_NAMES, OPSET, Model
from densedisp_edge.graph.shape_inference import GraphPlan

PLUGIN_SCHEMA = operators.MATCH  # the operator that the library in plugins/trt_mrf implements as a TensorRT plugin


def find_plugin_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that need the plugin, in a graph from `build_tensorrt_graph`."""
    return [node for node in graph.node if node.domain == DOMAIN]


def _replace_uint8_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield `nodes` with float32 instead of uint8 tensors, which TensorRT allows only as the input of a Cast."""
    float_names = {name: f"{name}/float" for name in INPUT_NAMES}
    for name, float_name in float_names.items():
        yield helper.make_node("Cast", [name], [float_name], float_name, to=TensorProto.FLOAT)
    for node in nodes:
        node.input[:] = [float_names.get(name, name) for name in node.input]
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.UINT8:
            node.attribute[0].i = TensorProto.FLOAT
        yield node


def _add_dummy_scan_states(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield `nodes` with a dummy state in each Scan that has none, as TensorRT's parser fails on a stateless Scan."""
    for node in nodes:
        if node.op_type == "Scan" and read_attributes(node)["num_scan_inputs"] == len(node.input):
            initial_state, state, next_state, final_state = (f"{node.name}/state{index}" for index in range(4))
            yield helper.make_node("Constant", [], [initial_state], value_floats=[0.0])
            body, declarations = read_attributes(node)["body"], declare_float_tensors([state, next_state], 1)
            body.node.append(helper.make_node("Neg", [state], [next_state], next_state))
            body.input.insert(0, declarations[0])
            body.output.insert(0, declarations[1])
            node.input.insert(0, initial_state)
            node.output.insert(0, final_state)
        yield node


def _iterate_input_names(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """Yield the names of the tensors that `nodes` and their subgraphs read."""
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _iterate_input_names(attribute.g.node)


class _ConstantFolding:
    """Evaluates every node that depends only on the image size, as TensorRT's shape arithmetic is incomplete."""

    def __init__(self, graph: onnx.GraphProto, shapes: Mapping[str, Shape]) -> None:
        """Prepare to fold `graph`. `shapes` has the output shapes of its plugin nodes."""
        self._shapes = shapes
        self.types = {image.name: image.type for image in graph.input}
        self.constants: dict[str, onnx.TensorProto] = {}
        for name, array in read_weights(graph).items():
            self._add_constant(name, array)

    def _add_constant(self, name: str, array: np.ndarray) -> None:
        tensor = self.constants[name] = numpy_helper.from_array(array, name)
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, array.shape)

    def _infer_output_types(self, node: onnx.NodeProto) -> Mapping[str, onnx.TypeProto]:
        if node.domain == DOMAIN:
            return {
                name: helper.make_tensor_type_proto(TensorProto.FLOAT, [1, *self._shapes[name]]) for name in node.output
            }
        # Inference runs on a graph of this one node, so that a Scan's body can read tensors of the outer scope.
        names = set(_iterate_input_names([node])) & self.types.keys()
        inputs = [helper.make_value_info(name, self.types[name]) for name in names - self.constants.keys()]
        graph = helper.make_graph(
            [node], "", inputs, [], [self.constants[name] for name in names & self.constants.keys()]
        )
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        return {value.name: value.type for value in shape_inference.infer_shapes(proto).graph.value_info}

    def try_fold_node(self, node: onnx.NodeProto) -> bool:
        """Record the outputs of `node` as constants and return True, or record only their types and return False."""
        constants = {name: self.constants.get(name) for name in node.input if name}
        if node.op_type == "Shape":
            shape = [axis.dim_value for axis in self.types[node.input[0]].tensor_type.shape.dim]
            inputs = {node.input[0]: np.broadcast_to(np.float32(0), shape)}
        elif node.op_type != "QuantizeLinear" and node.domain != DOMAIN and all(constants.values()):
            inputs = {name: numpy_helper.to_array(tensor) for name, tensor in constants.items() if tensor}
        else:
            self.types |= self._infer_output_types(node)
            return False
        for name, output in zip(node.output, ReferenceEvaluator(node).run(None, inputs), strict=True):
            self._add_constant(name, np.asarray(output))
        return True


def build_tensorrt_graph(model: Model, *, with_plugin: bool = True) -> onnx.ModelProto:
    """Return the graph from which TensorRT builds an engine.

    Args:
        model: A model that is specialized to an image size.
        with_plugin: If False, the plugin's operator is inlined too, as loops that any TensorRT builds but runs slowly.

    Raises:
        ModelError: The graph is damaged or has an unknown operator.
    """
    assert model.size
    plan = GraphPlan(model, (*model.size[::-1], 3), compute_label_count(model.max_disparity, model.genotype.stride))
    plugin_functions = [(DOMAIN, PLUGIN_SCHEMA.op_type)] if with_plugin else []
    proto = inliner.inline_selected_functions(model.proto, plugin_functions, exclude=True)
    folding = _ConstantFolding(graph := proto.graph, plan.shapes)
    rewritten_nodes = _add_dummy_scan_states(_replace_uint8_tensors(copy.deepcopy(graph).node))
    nodes = [node for node in rewritten_nodes if not folding.try_fold_node(node)]
    del graph.node[:], graph.initializer[:], graph.value_info[:], proto.functions[:], proto.metadata_props[:]
    graph.node.extend(nodes)
    graph.initializer.extend(
        folding.constants[name] for name in sorted(folding.constants.keys() & _iterate_input_names(nodes))
    )
    for node in find_plugin_nodes(graph):
        graph.value_info.extend(helper.make_value_info(name, folding.types[name]) for name in node.output)
        node.attribute.append(helper.make_attribute("plugin_namespace", DOMAIN))
        node.attribute.append(helper.make_attribute("plugin_version", str(PLUGIN_SCHEMA.version)))
    return proto
