"""The `native` backend: this project's kernels only, with float16 convolutions on tensor cores."""

from collections import Counter
from functools import partial

from densedisp_edge import tracing
from densedisp_edge.errors import SetupError
from densedisp_edge.graph.layers import Layer
from densedisp_edge.graph.model_file import INPUT_NAMES, OUTPUT_NAMES, Model
from densedisp_edge.graph.shape_inference import ConvolutionSegment, GraphPlan, OperatorNode
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.context import ExecutionContext
from densedisp_edge.runtime.backends.gpu.driver import Gpu, Launch
from densedisp_edge.runtime.backends.gpu.fusion import FusedConvolution, fuse_layers, pack_parameters
from densedisp_edge.runtime.backends.gpu.operators import HALF_GROUP_PRODUCERS, get_layout
from densedisp_edge.runtime.backends.gpu.stepwise import Step, StepwiseRunner
from densedisp_edge.trt_mrf.bindings import Convolution, ConvolutionOutput, Size

MIN_ARCHITECTURE = 75  # the first with the mma.m16n8k8 instruction


def _list_layer_inputs(plan: GraphPlan) -> list[str]:
    return [
        name
        for part in plan.parts
        if isinstance(part, ConvolutionSegment)
        for layer in part.layers
        for name in layer.inputs
    ]


def _list_operator_inputs(plan: GraphPlan) -> list[str]:
    """Return the tensors that custom operators read, and the graph's outputs, which postprocessing reads."""
    return [name for part in plan.parts if isinstance(part, OperatorNode) for name in part.inputs] + list(OUTPUT_NAMES)


def fuse_segment(plan: GraphPlan, segment: ConvolutionSegment) -> list[FusedConvolution]:
    """Return the fused convolutions of one segment of `plan`."""
    return fuse_layers(segment.layers, Counter(_list_layer_inputs(plan) + _list_operator_inputs(plan)), plan.shapes)


def bind_convolution(context: ExecutionContext, convolution: FusedConvolution, *arrays: DeviceArray) -> Launch:
    """Upload the weights of `convolution` and return its launch. `arrays` are its inputs and then its outputs."""
    layer = convolution.layer
    tensors = dict(zip((*layer.inputs, *convolution.outputs), arrays, strict=True))
    weights, bias = (DeviceArray.from_host(values, context.stream) for values in pack_parameters(convolution))

    def describe_output(producer: Layer) -> ConvolutionOutput:
        array = tensors.get(producer.output)
        return ConvolutionOutput(
            array and array.pointer, producer.shape[0], producer.activation, get_layout(array) if array else 0
        )

    source, skip = tensors[layer.source], tensors[layer.addend] if layer.addend else None
    launch = context.bind_kernel(
        "convolve",
        Convolution(
            source=source.pointer,
            skip=skip and skip.pointer,
            weights=weights.pointer,
            bias=bias.pointer,
            output=describe_output(layer),
            projection=describe_output(convolution.projection) if convolution.projection else ConvolutionOutput(),
            output_size=Size(*layer.shape[1:]),
            source_size=Size(*source.shape[1:3]),
            source_group_count=source.shape[0] if layer.filters.size else 0,
            kernel_size=layer.filters.shape[2],
            stride=layer.stride,
            dilation=layer.dilation,
            padding=layer.padding,
            skip_group_count=skip.shape[0] if skip else 0,
            skip_shift=layer.is_addend_upsampled,
        ),
    )
    launch.resources += [*arrays, weights, bias]  # the structure has only their addresses
    return launch


class NativeRunner(StepwiseRunner):
    """Runs each fused convolution with `dde_convolve`."""

    def __init__(self, gpu: Gpu, model: Model) -> None:
        if gpu.architecture < MIN_ARCHITECTURE:
            raise SetupError(
                f"The native backend needs compute capability {MIN_ARCHITECTURE / 10} or later, and {gpu.name} has "
                f"{gpu.architecture / 10}. Use the auto backend, which selects one that works."
            )
        super().__init__(gpu, model)

    @staticmethod
    def find_grouped_tensors(plan: GraphPlan) -> set[str]:
        """Return the tensors that convolutions read. Raise SetupError if an operator needs one of them as planes."""
        grouped, planar = set(_list_layer_inputs(plan)), {*_list_operator_inputs(plan), *INPUT_NAMES}
        for node in (part for part in plan.parts if isinstance(part, OperatorNode)):
            planar.update(node.outputs[:-1] if node.schema in HALF_GROUP_PRODUCERS else node.outputs)
        if conflicts := grouped & planar:
            raise SetupError(f"The native backend cannot convolve the tensor {min(conflicts)}. Use the cpu backend.")
        return grouped

    def list_steps(self, context: ExecutionContext, segment: ConvolutionSegment) -> list[Step]:
        """Return one step for each fused convolution."""
        return [
            Step(
                fused.layer.inputs,
                fused.outputs,
                partial(bind_convolution, context, fused),
                tracing.get_stage(fused.name),
            )
            for fused in fuse_segment(context.plan, segment)
        ]
