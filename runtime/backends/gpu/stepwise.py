"""The base of the runners that execute a network step by step, with custom operators in this project's kernels."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from densedisp_edge import tracing
from densedisp_edge.errors import SetupError
from densedisp_edge.graph.model_file import Model
from densedisp_edge.graph.shape_inference import ConvolutionSegment, GraphPlan, OperatorNode
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.context import CompiledNetwork, ExecutionContext
from densedisp_edge.runtime.backends.gpu.driver import CudaGraph, Gpu, Launch, run_launches
from densedisp_edge.runtime.backends.gpu.operators import OPERATORS
from densedisp_edge.trt_mrf.bindings import CHANNELS_PER_GROUP
from densedisp_edge.trt_mrf.build import get_cached_library


class Step(NamedTuple):
    """One unit of a network's work, before its tensors are allocated.

    Attributes:
        bind: Returns the launch, given the arrays of `inputs` and then those of `outputs`.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    bind: Callable[..., Launch]
    stage: tracing.Stage


def _bind_steps(context: ExecutionContext, steps: Sequence[Step], grouped_tensors: set[str]) -> Iterator[Launch]:
    """Yield each step's launch and timing event. A tensor reuses the buffer of a dead tensor of the same shape."""
    tensors, free_buffers = dict(context.io_tensors), defaultdict[tuple[int, ...], list[DeviceArray]](list)
    last_readers = {name: step for step in steps for name in step.inputs}
    for step in steps:
        for name in (name for name in step.outputs if name not in tensors):
            shape, dtype = context.plan.shapes[name], "float32"
            if name in grouped_tensors:
                shape, dtype = (-(-shape[0] // CHANNELS_PER_GROUP), *shape[1:], CHANNELS_PER_GROUP), "float16"
            tensors[name] = free_buffers[shape].pop() if free_buffers[shape] else DeviceArray.empty(shape, dtype)
        yield step.bind(*(tensors[name] for name in (*step.inputs, *step.outputs)))
        yield context.add_timing_event(step.stage)
        for name in dict.fromkeys((*step.inputs, *step.outputs)):
            if last_readers.get(name, step) is step and name not in context.io_tensors:
                free_buffers[tensors[name].shape].append(tensors[name])


class StepwiseRunner(ABC):
    """A `Runner` whose subclass implements the convolutions, in `list_steps`."""

    version, precision = "", "fp16"  # cuDNN's TF32 has the same mantissa as float16

    def __init__(self, gpu: Gpu, model: Model) -> None:
        self.library_path = get_cached_library(gpu.architecture)

    def bind_operator(self, context: ExecutionContext, node: OperatorNode, *arrays: DeviceArray) -> Launch:
        """Return the launch of `node`, given its inputs and then its outputs, or raise SetupError if it has none."""
        if node.schema not in OPERATORS:
            raise SetupError(f"The operator {node.schema.op_type} has no GPU implementation. Use the cpu backend.")
        return OPERATORS[node.schema](context, node, *arrays)

    @staticmethod
    def find_grouped_tensors(plan: GraphPlan) -> set[str]:
        """Return the tensors to store as float16 [C/8,H,W,8]. The others are float32 [C,H,W]."""
        return set()

    @abstractmethod
    def list_steps(self, context: ExecutionContext, segment: ConvolutionSegment) -> list[Step]:
        """Return the steps that compute `segment`, the convolutions between two custom operators."""

    def capture_graph(self, context: ExecutionContext, launch: Launch) -> Launch:
        """Return a launch that replays `launch`, the whole network, with less host overhead."""
        return CudaGraph(context.stream, launch)

    def compile_network(self, context: ExecutionContext, cached_engine: bytes | None) -> CompiledNetwork:
        """Allocate the network's tensors, bind its steps and capture them. There is no engine to cache."""
        steps: list[Step] = []
        for part in context.plan.parts:
            if isinstance(part, OperatorNode):
                steps.append(
                    Step(part.inputs, part.outputs, partial(self.bind_operator, context, part), part.schema.stage)
                )
            else:
                steps += self.list_steps(context, part)
        launches = list(_bind_steps(context, steps, self.find_grouped_tensors(context.plan)))
        capture = partial(self.capture_graph, context, partial(run_launches, launches))
        return CompiledNetwork(capture(), capture)
