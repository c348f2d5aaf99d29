"""Exporting a torch network as an ONNX graph of dynamic size. The topology is traced, so only torch defines it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import fx, nn

from densedisp_edge import __version__
from densedisp_edge.errors import ModelError
from densedisp_edge.export.onnx_builder import GraphBuilder, Value
from densedisp_edge.export.onnx_functions import edge, paper
from densedisp_edge.genotype import Genotype, MrfGenes, compute_downsampled_size, compute_label_count
from densedisp_edge.graph import model_file, operators, weight_names
from densedisp_edge.nn.argmax import Argmax
from densedisp_edge.nn.confidence_filter import ConfidenceFilter
from densedisp_edge.nn.hourglass import Conv
from densedisp_edge.nn.match import Match
from densedisp_edge.nn.network import Network
from densedisp_edge.nn.paper import ConvNorm, Standardize
from densedisp_edge.nn.prepare import Prepare
from densedisp_edge.nn.refine import Refine
from densedisp_edge.nn.resample import Downsample, Upsample


class OperatorExport(NamedTuple):
    """How one type of torch module is exported.

    Attributes:
        schema: The operator that the module implements.
        build_body: Takes a builder, the genotype and the schema's inputs, and returns the ONNX function's outputs.
        get_attributes: Takes the module and the arguments that follow the schema's inputs in its call. Returns the
            values of `schema.attribute_names`, with None for an omitted attribute.
    """

    schema: operators.OperatorSchema
    build_body: Callable[..., list[Value]]
    get_attributes: Callable[..., tuple[Any, ...]] = lambda module: ()


def _get_mrf_attributes(genes: MrfGenes | None) -> tuple[Any, ...]:
    return (genes.method, genes.iterations, genes.rho, genes.directions) if genes else (None,) * 4


# A file stores the functions that it uses in this order.
OPERATOR_EXPORTS: dict[type, OperatorExport] = {
    Prepare: OperatorExport(operators.PREPARE, edge.build_prepare, lambda module: (int(module.color),)),
    Match: OperatorExport(
        operators.MATCH,
        edge.build_match,
        lambda module, label_count: (
            compute_downsampled_size(label_count, module.level),
            module.level,
            *_get_mrf_attributes(module.genes),
        ),
    ),
    Refine: OperatorExport(
        operators.REFINE, edge.build_refine, lambda module, label_count: (label_count, module.dilations)
    ),
    ConfidenceFilter: OperatorExport(operators.CONFIDENCE_FILTER, edge.build_confidence_filter),
    Downsample: OperatorExport(operators.DOWNSAMPLE, edge.build_downsample),
    Upsample: OperatorExport(operators.UPSAMPLE, edge.build_upsample),
    Standardize: OperatorExport(operators.STANDARDIZE, paper.build_standardize),
    Argmax: OperatorExport(
        operators.ARGMAX,
        paper.build_argmax,
        lambda module, label_count: (label_count, int(module.median), *_get_mrf_attributes(module.mrf)),
    ),
}
_OP_TYPE_BY_FUNCTION = {operator.add: "Add", torch.relu: "Relu", torch.sigmoid: "Sigmoid"}


def _create_unknown_operator_error(name: str) -> ModelError:
    return ModelError(
        f"The network calls the unknown operator '{name}', so it cannot be exported. "
        "Implement it as a module, and add that to OPERATOR_EXPORTS in export/onnx_exporter.py."
    )


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Trace only into containers, so that an unknown module is reported by its own name."""
        return type(m) in OPERATOR_EXPORTS or isinstance(m, ConvNorm) or not list(m.children())


class _Translator(fx.Interpreter):
    """Runs the traced network on ONNX values instead of tensors, which appends the equivalent ONNX nodes."""

    def __init__(self, network: Network) -> None:
        super().__init__(network, graph=_Tracer().trace(network))
        self.extra_traceback = False  # or the interpreter appends its own text to error messages
        self.builder = GraphBuilder("")
        self.initializers: dict[str, onnx.TensorProto] = {}

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        raise _create_unknown_operator_error(target)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is nn.functional.interpolate:
            return self.builder.resize_nearest(args[0], kwargs["scale_factor"])
        if target is operator.getitem:  # a module may return more outputs than its schema has, for training
            return dict(enumerate(args[0])).get(args[1])
        if target not in _OP_TYPE_BY_FUNCTION:
            raise _create_unknown_operator_error(target.__name__)
        return self.builder.add_node(_OP_TYPE_BY_FUNCTION[target], *args)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        if isinstance(module, Conv | ConvNorm):
            return self._add_convolution(
                target, module if isinstance(module, Conv) else module.fold_batch_norm(), *args
            )
        if type(module) not in OPERATOR_EXPORTS:
            raise _create_unknown_operator_error(type(module).__name__)
        schema, _, get_attributes = OPERATOR_EXPORTS[type(module)]
        input_count = len(schema.input_names)
        if len(values := get_attributes(module, *args[input_count:])) != len(schema.attribute_names):
            raise ModelError(
                f"get_attributes of {schema.op_type} in OPERATOR_EXPORTS must return one value for each of "
                f"{schema.attribute_names}, got {values}."
            )
        attributes = dict(zip(schema.attribute_names, values, strict=True))
        return self.builder.add_node(
            schema.op_type, *args[:input_count], outputs=schema.output_count, domain=model_file.DOMAIN, **attributes
        )

    def _add_convolution(self, layer_name: str, conv: Conv, planes: Value) -> Value:
        weights = {
            f"{layer_name}.{weight_names.WEIGHT}": conv.get_filters(),
            f"{layer_name}.{weight_names.BIAS}": conv.bias,
        }
        for name, tensor in weights.items():
            self.initializers[name] = numpy_helper.from_array(tensor.detach().cpu().contiguous().numpy(), name)
        return self.builder.Conv(
            planes,
            *self.builder.get_values(*weights),
            kernel_shape=[conv.kernel_size] * 2,
            strides=[conv.stride] * 2,
            dilations=[conv.dilation] * 2,
            pads=[conv.padding] * 4,
            group=conv.groups,
        )


def build_function(export: OperatorExport, genotype: Genotype) -> onnx.FunctionProto:
    """Build the model-local function with which any ONNX runtime can execute an operator of `genotype`."""
    schema, graph = export.schema, GraphBuilder(f"{export.schema.op_type}/")
    outputs = export.build_body(graph, genotype, *graph.get_values(*schema.input_names))
    return helper.make_function(
        model_file.DOMAIN,
        schema.op_type,
        schema.input_names,
        [output.name for output in outputs],
        graph.nodes,
        [helper.make_opsetid("", model_file.OPSET)],
        schema.attribute_names,
    )


def export_network(network: Network, max_disparity: int = model_file.DEFAULT_MAX_DISPARITY) -> onnx.ModelProto:
    """Export `network` as a float32 ONNX model of dynamic image size.

    Args:
        network: The network, in evaluation mode.
        max_disparity: The model's default disparity range, in pixels.

    Returns:
        A model from two uint8 BGR images [1,H,W,3] to the disparity and the confidence [1,H,W].

    Raises:
        ModelError: The network calls a module or a function that has no ONNX translation.
    """
    translator = _Translator(network)
    label_count, nodes = compute_label_count(max_disparity, network.genotype.stride), translator.builder.nodes
    translator.run(*translator.builder.get_values(*model_file.INPUT_NAMES), label_count)
    nodes[-1].output[:] = model_file.OUTPUT_NAMES
    op_types = {node.op_type for node in nodes if node.domain == model_file.DOMAIN}
    exports = [export for export in OPERATOR_EXPORTS.values() if export.schema.op_type in op_types]
    shape: list[int | str] = [1, "height", "width"]
    graph = helper.make_graph(
        nodes,
        "stereo",
        [helper.make_tensor_value_info(name, TensorProto.UINT8, [*shape, 3]) for name in model_file.INPUT_NAMES],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in model_file.OUTPUT_NAMES],
        list(translator.initializers.values()),
    )
    proto = helper.make_model(
        graph,
        ir_version=8,
        opset_imports=[
            helper.make_opsetid("", model_file.OPSET),
            helper.make_opsetid(model_file.DOMAIN, max(export.schema.version for export in exports)),
        ],
        functions=[build_function(export, network.genotype) for export in exports],
        producer_name="densedisp-edge",
        producer_version=__version__,
        doc_string="Rectified BGR images in. Out: the left view's disparity in pixels, and a confidence in 0..1.",
    )
    model_file.write_model_metadata(proto, network.genotype, max_disparity, is_exported=False)
    return proto
