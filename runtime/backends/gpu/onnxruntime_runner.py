"""The `cuda` backend: convolution segments in onnxruntime-gpu, between this project's kernels on the same stream."""

from functools import partial
from typing import Any

from onnx import TensorProto, ValueInfoProto, helper

from densedisp_edge import tracing
from densedisp_edge.errors import SetupError
from densedisp_edge.export.executor import get_onnxruntime_error
from densedisp_edge.graph.model_file import OPSET, Model
from densedisp_edge.graph.shape_inference import ConvolutionSegment, GraphPlan, OperatorNode
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.context import ExecutionContext
from densedisp_edge.runtime.backends.gpu.driver import CudaGraph, Gpu, Launch, capture_lock
from densedisp_edge.runtime.backends.gpu.stepwise import Step, StepwiseRunner

PROVIDER, DEVICE_TYPE = "CUDAExecutionProvider", "cuda"
INSTALL_HINT = (
    "Uninstall onnxruntime and onnxruntime-gpu, then install onnxruntime-gpu for this CUDA version, with cuDNN."
)


def _serialize_segment(plan: GraphPlan, segment: ConvolutionSegment, inputs: list[str], outputs: list[str]) -> bytes:
    """Return an ONNX model that contains only `segment`."""

    def declare_tensors(names: list[str]) -> list[ValueInfoProto]:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, *plan.shapes[name])) for name in names]

    used_names = {name for node in segment.nodes for name in node.input}
    weights = [tensor for tensor in plan.graph.initializer if tensor.name in used_names]
    graph = helper.make_graph(segment.nodes, "convolutions", declare_tensors(inputs), declare_tensors(outputs), weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", OPSET)]).SerializeToString()


class _SessionLaunch:
    """A launch that runs a serialized `model` in onnxruntime. `arrays` are its inputs and then its outputs."""

    def __init__(self, context: ExecutionContext, api: Any, model: bytes, *arrays: DeviceArray) -> None:
        options, self._run_options = api.SessionOptions(), api.RunOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        provider = PROVIDER, {"user_compute_stream": str(context.stream.handle), "enable_cuda_graph": "1"}
        self._session = session = api.InferenceSession(model, options, [provider])
        if PROVIDER not in session.get_providers():  # onnxruntime falls back to the CPU without an error
            raise SetupError(f"onnxruntime could not start its CUDA provider. {INSTALL_HINT}")
        self._binding, self._bound_arrays = session.io_binding(), arrays
        for index, (tensor, array) in enumerate(zip(session.get_inputs() + session.get_outputs(), arrays, strict=True)):
            bind = self._binding.bind_input if index < len(session.get_inputs()) else self._binding.bind_output
            bind(tensor.name, DEVICE_TYPE, 0, array.dtype.type, (1, *array.shape), array.pointer)

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding, self._run_options)


class OnnxRuntimeRunner(StepwiseRunner):
    """Runs each convolution segment in its own onnxruntime session.

    A session replays its own CUDA graph, so the network cannot be one graph. Each custom operator gets one instead.
    """

    def __init__(self, gpu: Gpu, model: Model) -> None:
        if import_error := get_onnxruntime_error():
            raise SetupError(f"{import_error} The cuda backend needs onnxruntime-gpu for this CUDA version.")
        try:
            import onnxruntime

            providers = onnxruntime.get_available_providers()
        except AttributeError as error:  # uninstalling one of the two packages removes the other's files
            raise SetupError(f"onnxruntime cannot be imported ({error}). {INSTALL_HINT}") from error
        if PROVIDER not in providers:
            raise SetupError(f"This onnxruntime has no CUDA provider. {INSTALL_HINT}")
        if hasattr(onnxruntime, "preload_dlls"):  # added in 1.21; without it, pip's cuDNN is not found
            onnxruntime.preload_dlls()
        super().__init__(gpu, model)
        self._api, self.version = onnxruntime, onnxruntime.__version__

    def bind_operator(self, context: ExecutionContext, node: OperatorNode, *arrays: DeviceArray) -> Launch:
        """Return the launch of `node` as a CUDA graph."""
        return CudaGraph(context.stream, super().bind_operator(context, node, *arrays))

    def capture_graph(self, context: ExecutionContext, launch: Launch) -> Launch:
        """Run `launch` once, so that the sessions capture their graphs, and return it under the capture lock."""

        def launch_with_lock() -> None:
            with capture_lock:  # onnxruntime captures again in each new thread
                launch()

        launch_with_lock()
        return launch_with_lock

    def list_steps(self, context: ExecutionContext, segment: ConvolutionSegment) -> list[Step]:
        """Return one step for the whole of `segment`."""
        produced = [layer.output for layer in segment.layers]
        inputs = list(dict.fromkeys(name for layer in segment.layers for name in layer.inputs if name not in produced))
        read_outside = {name for node in context.plan.graph.node if node not in segment.nodes for name in node.input}
        outputs = [name for name in produced if name in read_outside]
        subnetworks = " and ".join(dict.fromkeys(layer.name.partition(".")[0] for layer in segment.layers))
        stage = tracing.get_stage(segment.layers[0].name)[0], f"{subnetworks}, in onnxruntime"
        model = _serialize_segment(context.plan, segment, inputs, outputs)
        return [Step(inputs, outputs, partial(_SessionLaunch, context, self._api, model), stage)]
