"""The interface between `GpuBackend` and the runners, which execute the network."""

from collections.abc import Callable
from ctypes import CDLL
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from densedisp_edge.genotype import compute_label_count
from densedisp_edge.graph.model_file import INPUT_NAMES, OUTPUT_NAMES, Model
from densedisp_edge.graph.shape_inference import GraphPlan
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.driver import CudaStream, Launch
from densedisp_edge.runtime.backends.gpu.timing_events import TimingEvent
from densedisp_edge.tracing import Stage
from densedisp_edge.trt_mrf.bindings import KernelLaunch


class ExecutionContext:
    """A model at one image size and disparity range, with the stream and the buffers on which it runs.

    Attributes:
        library: The kernel library, from `load_library`.
        image_shape: The (height, width) of the images.
        io_tensors: The network's inputs, uint8 [H,W,3], and outputs, float32 [H,W], at fixed addresses.
        timing_events: The events that end the network's stages, in launch order.
    """

    def __init__(self, model: Model, stream: CudaStream, library: CDLL) -> None:
        assert model.size
        self.model, self.stream, self.library, self.image_shape = model, stream, library, model.size[::-1]
        bgr_shape = (*self.image_shape, 3)
        self.plan = GraphPlan(model, bgr_shape, compute_label_count(model.max_disparity, model.genotype.stride))
        self.io_tensors = {name: DeviceArray.empty(bgr_shape, np.uint8) for name in INPUT_NAMES} | {
            name: DeviceArray.empty(self.image_shape) for name in OUTPUT_NAMES
        }
        self.timing_events: list[TimingEvent] = []

    def add_timing_event(self, stage: Stage) -> TimingEvent:
        """Return a new event that ends `stage`. Events must be launched in the order in which they are added."""
        self.timing_events.append(event := TimingEvent(self.stream, stage))
        return event

    def bind_kernel(self, name: str, *arguments: object) -> KernelLaunch:
        """Return the launch of the C function dde_`name` on this context's stream."""
        return KernelLaunch(self.library, name, *arguments, stream=self.stream.handle)


class CompiledNetwork(NamedTuple):
    """A network that is bound to an `ExecutionContext`.

    Attributes:
        launch: Computes the context's outputs from its inputs.
        create_timed_launch: Returns the same launch with timing events. It is called while the stream is timed.
        engine: The serialized engine for the cache, or b"" if the runner has none.
    """

    launch: Launch
    create_timed_launch: Callable[[], Launch]
    engine: bytes = b""


class Runner(Protocol):
    """Executes networks with one library. It is constructed from `(gpu, model)`, which raises SetupError if it cannot.

    Attributes:
        version: That library's version, which is part of the cache key.
        precision: The key of the parity tolerance that the runner must meet.
        library_path: The kernel library to load.
    """

    version: str
    precision: str
    library_path: Path

    def compile_network(self, context: ExecutionContext, cached_engine: bytes | None) -> CompiledNetwork:
        """Bind the network to `context`, using `cached_engine` from an earlier call if there is one."""
