"""The `torch` backend: convolutions in cuDNN and custom operators in this project's kernels, in one CUDA graph."""

import math
from functools import partial
from typing import Any

from densedisp_edge import tracing
from densedisp_edge.errors import SetupError
from densedisp_edge.graph.layers import RELU, SIGMOID, Layer
from densedisp_edge.graph.model_file import Model
from densedisp_edge.graph.shape_inference import ConvolutionSegment
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.context import ExecutionContext
from densedisp_edge.runtime.backends.gpu.driver import Gpu, Launch, capture_lock
from densedisp_edge.runtime.backends.gpu.stepwise import Step, StepwiseRunner


class _LayerLaunch:
    """A launch that computes `layer` with torch. `arrays` are its inputs and then its output."""

    def __init__(self, context: ExecutionContext, torch: Any, layer: Layer, *arrays: DeviceArray) -> None:
        self._torch, self._layer = torch, layer
        weights = [DeviceArray.from_host(values.astype("f4"), context.stream) for values in (layer.filters, layer.bias)]
        self._arrays = [*weights, *arrays]  # these own the memory of the tensors
        self._filters, self._bias, *tensors = (torch.as_tensor(array, device="cuda:0") for array in self._arrays)
        self._source, *self._addends, self._output = (tensor[None] for tensor in tensors)

    def __call__(self) -> None:
        torch, layer, functional = self._torch, self._layer, self._torch.nn.functional
        geometry = layer.stride, layer.padding, layer.dilation, layer.shape[0] if layer.is_depthwise else 1
        total = (
            functional.conv2d(self._source, self._filters, self._bias, *geometry)
            if layer.filters.size
            else self._output.zero_()  # a layer without filters only upsamples its addend
        )
        for addend in self._addends:
            total += functional.interpolate(addend, scale_factor=2.0) if layer.is_addend_upsampled else addend
        if layer.activation == SIGMOID:
            torch.sigmoid(total, out=self._output)
        else:
            torch.clamp(total, min=0 if layer.activation == RELU else -math.inf, out=self._output)


class _TorchGraph:
    """A `CudaGraph` that torch captures, so that its allocator reserves the memory of the graph's temporaries."""

    def __init__(self, context: ExecutionContext, torch: Any, launch: Launch) -> None:
        self._cuda, self._captured_launch = torch.cuda, launch  # the launch owns the memory that the graph uses
        self._stream, self._graph = torch.cuda.ExternalStream(context.stream.handle, "cuda:0"), torch.cuda.CUDAGraph()
        cudnn = torch.backends.cudnn  # cudnn.flags() raises in a program that has set fp32_precision
        with torch.cuda.stream(self._stream), capture_lock:
            was_benchmarking, cudnn.benchmark = cudnn.benchmark, True
            try:
                launch()
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="relaxed"):
                    launch()
            finally:
                cudnn.benchmark = was_benchmarking

    def __call__(self) -> None:
        with self._cuda.stream(self._stream):
            self._graph.replay()


class TorchRunner(StepwiseRunner):
    """Runs each layer with torch, in float32 or TF32."""

    def __init__(self, gpu: Gpu, model: Model) -> None:
        try:
            import torch
        except (ImportError, OSError) as error:
            raise SetupError(f"torch cannot be imported ({error}). Install a CUDA build of it.") from error
        if not torch.cuda.is_available():
            raise SetupError(f"torch {torch.__version__} finds no GPU. Install a build for this CUDA version.")
        super().__init__(gpu, model)
        self._torch, self.version = torch, str(torch.__version__)

    def list_steps(self, context: ExecutionContext, segment: ConvolutionSegment) -> list[Step]:
        """Return one step for each layer."""
        return [
            Step(
                layer.inputs,
                [layer.output],
                partial(_LayerLaunch, context, self._torch, layer),
                tracing.get_stage(layer.name),
            )
            for layer in segment.layers
        ]

    def capture_graph(self, context: ExecutionContext, launch: Launch) -> Launch:
        """Capture `launch` through torch."""
        return _TorchGraph(context, self._torch, launch)
