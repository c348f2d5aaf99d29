"""The `tensorrt` backend: the whole network as one engine, with the Match operator as a plugin."""

import logging
import re
from typing import Any

from densedisp_edge import tracing
from densedisp_edge.errors import SetupError
from densedisp_edge.export import tensorrt_builder
from densedisp_edge.export.quantization import convert_precision
from densedisp_edge.export.tensorrt_graph import build_tensorrt_graph
from densedisp_edge.genotype import EdgeGenotype
from densedisp_edge.graph.model_file import Model
from densedisp_edge.graph.operators import SCHEMAS
from densedisp_edge.runtime.backends.gpu.context import CompiledNetwork, ExecutionContext
from densedisp_edge.runtime.backends.gpu.driver import CudaGraph, Gpu, Launch, run_launches
from densedisp_edge.runtime.backends.gpu.engine_cache import get_timing_cache_path
from densedisp_edge.trt_mrf.build import get_cached_library

logger = logging.getLogger(__name__)


def _create_profiler(api: Any, context: ExecutionContext, stage_ms: dict[tracing.Stage, float]) -> Any:
    """Return an IProfiler that adds each layer's time to `stage_ms`. Layers are named after the nodes they fuse."""
    stages = {op_type: schema.stage for op_type, schema in SCHEMAS.items()} | {
        node.name: tracing.get_stage(node.input[1].removesuffix(".weight"))
        for node in context.plan.graph.node
        if node.op_type == "Conv"
    }

    class Profiler(api.IProfiler):
        def report_layer_time(self, layer_name: str, milliseconds: float) -> None:
            match = re.search("|".join([*SCHEMAS, r"Conv_\d+"]), layer_name)
            stage = stages.get(match[0]) if match else None
            stage_ms[stage or (tracing.TRANSFERS, "TensorRT's other layers")] += milliseconds

    return Profiler()


class _EngineLaunch:
    """A launch that runs a deserialized engine on the tensors of `context`."""

    def __init__(self, tensorrt: tensorrt_builder.TensorRtBuilder, context: ExecutionContext, engine: bytes) -> None:
        self._tensorrt, self._context = tensorrt, context
        runtime = tensorrt.api.Runtime(tensorrt.logger)
        cuda_engine = runtime.deserialize_cuda_engine(engine)
        # Each of these must outlive the one before it.
        self._execution: Any = None if cuda_engine is None else cuda_engine.create_execution_context()
        self._cuda_engine, self._runtime = cuda_engine, runtime
        if self._execution is None or not all(
            self._execution.set_tensor_address(name, array.pointer) for name, array in context.io_tensors.items()
        ):
            raise tensorrt.create_error("open the engine")

    def __call__(self) -> None:
        if not self._execution.execute_async_v3(self._context.stream.handle):
            raise self._tensorrt.create_error("run the engine")

    def create_timed_launch(self) -> Launch:
        """Attach a profiler, and return a launch outside any CUDA graph, so that TensorRT can time its layers."""
        event = self._context.add_timing_event((tracing.MESSAGE_PASSING, "the engine"))
        self._execution.profiler = self._profiler = _create_profiler(
            self._tensorrt.api, self._context, event.substage_ms
        )
        return lambda: run_launches((self, event))


class TensorRtRunner:
    """A `Runner` that builds, or loads from the cache, one TensorRT engine for each image size."""

    def __init__(self, gpu: Gpu, model: Model) -> None:
        self._tensorrt = tensorrt_builder.load_tensorrt()
        self.version, self.precision = self._tensorrt.version, model.precision or "fp16"
        self._uses_plugin = isinstance(model.genotype, EdgeGenotype)
        self.library_path = get_cached_library(gpu.architecture, with_plugin=self._uses_plugin)
        if self._uses_plugin:
            self._tensorrt.load_plugin(self.library_path)

    def _load_engine(self, context: ExecutionContext, engine: bytes) -> CompiledNetwork:
        launch = _EngineLaunch(self._tensorrt, context, engine)
        # Without the plugin, message passing is an ONNX loop, which a CUDA graph cannot capture.
        return CompiledNetwork(
            CudaGraph(context.stream, launch) if self._uses_plugin else launch, launch.create_timed_launch, engine
        )

    def compile_network(self, context: ExecutionContext, cached_engine: bytes | None) -> CompiledNetwork:
        """Load `cached_engine`, or build a new engine if it is None or TensorRT rejects it."""
        if cached_engine is not None:
            try:
                return self._load_engine(context, cached_engine)
            except SetupError as error:
                logger.warning(f"The cached engine is unusable. {error}")
        height, width = context.image_shape
        logger.warning(
            f"Building the {self.precision} engine of {context.model.name} for {width}x{height}. It may take minutes."
        )
        graph = build_tensorrt_graph(convert_precision(context.model, self.precision))
        engine = self._tensorrt.build_engine(graph, get_timing_cache_path(context.stream.gpu, self.version))
        return self._load_engine(context, engine)
