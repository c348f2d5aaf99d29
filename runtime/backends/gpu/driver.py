"""Device 0 through NVIDIA's driver API: its context, memory, streams and CUDA graphs.

All work uses the primary context, which torch, CuPy, TensorRT and onnxruntime use too.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from densedisp_edge.errors import InputError, SetupError
from densedisp_edge.forking import get_fork_depth
from densedisp_edge.runtime.gpu_probe import probe_gpu

Launch = Callable[[], None]  # enqueues work on a stream, without waiting for it

capture_lock = threading.RLock()  # synchronizing the context would invalidate another thread's stream capture


def run_launches(launches: Iterable[Launch]) -> None:
    """Call each launch in order. With `functools.partial`, it combines several launches into one."""
    for launch in launches:
        launch()


class Gpu:
    """Device 0 and its primary context. Use `get_gpu` to obtain it.

    Attributes:
        api: The module `cuda.bindings.driver`.
        architecture: The compute capability, such as 87 for 8.7.
        cuda_version: The latest CUDA version that the driver supports, such as 12060 for 12.6.
    """

    def __init__(self, api: Any) -> None:
        self.api, self.name, self._fork_depth = api, probe_gpu().name, get_fork_depth()
        self.call("cuInit", 0)
        device = self.call("cuDeviceGet", 0)
        major, minor, self.multiprocessor_count = (
            self.call("cuDeviceGetAttribute", getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.architecture, self.cuda_version = 10 * major + minor, self.call("cuDriverGetVersion")
        self.context = self.call("cuDevicePrimaryCtxRetain", device)

    def call(self, function_name: str, *arguments: Any) -> Any:
        """Call a function of the driver API, and return its first output, if any. Raise SetupError if it fails."""
        status, *outputs = getattr(self.api, function_name)(*arguments)
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise SetupError(
                "The GPU is out of memory. Use smaller images or a smaller max_disparity, or close other programs."
            )
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise SetupError(f"{function_name} failed on the GPU ({status.name}). Run `dde doctor`.")
        return outputs[0] if outputs else None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the context current, as all other GPU work requires, and restore the thread's previous one on exit."""
        if get_fork_depth() != self._fork_depth:
            raise SetupError(
                "CUDA was initialized before this process was forked, and cannot be used in it. Start the process "
                "with multiprocessing.get_context('spawn'), or fork before creating any Stereo."
            )
        self.call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def register_finalizer(self, owner: object, destructor_name: str, handle: Any) -> None:
        """Call the driver function `destructor_name` on `handle` when `owner` is garbage-collected."""

        def destroy_handle() -> None:
            with suppress(SetupError), self.activate():
                self.call(destructor_name, handle)

        weakref.finalize(owner, destroy_handle).atexit = False

    def allocate_pinned(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Return an uninitialized array in page-locked host memory, which the GPU can copy asynchronously."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        memory = (ctypes.c_uint8 * byte_count).from_address(address := int(self.call("cuMemAllocHost", byte_count)))
        self.register_finalizer(memory, "cuMemFreeHost", address)
        return np.frombuffer(memory, dtype).reshape(shape)

    def check_image_pointer(self, pointer: int) -> None:
        """Raise InputError unless the memory at `pointer` is on this device and accessible from this context."""
        attribute = self.api.CUpointer_attribute
        status, ordinal = self.api.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)
        if status != self.api.CUresult.CUDA_SUCCESS or ordinal != 0:
            raise InputError(
                f"The image at {pointer:#x} is not on the first GPU. Move it, or select the GPU with "
                "CUDA_VISIBLE_DEVICES."
            )
        # Memory from a stream-ordered pool has no context.
        status, context = self.api.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_CONTEXT, pointer)
        if status == self.api.CUresult.CUDA_SUCCESS and int(context) not in (0, int(self.context)):
            raise InputError(
                f"The image at {pointer:#x} is not in the primary CUDA context. With PyCUDA, import "
                "pycuda.autoprimaryctx."
            )

    def synchronize(self) -> None:
        """Wait for the work of every stream."""
        with capture_lock:
            self.call("cuCtxSynchronize")


class CudaStream:
    """A non-blocking CUDA stream.

    Attributes:
        is_timed: Whether the stream's `TimingEvent` launches record their events.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.is_timed = gpu, False
        self.handle = int(gpu.call("cuStreamCreate", int(gpu.api.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        gpu.register_finalizer(self, "cuStreamDestroy", self.handle)

    def upload(self, pointer: int, source: np.ndarray) -> None:
        """Enqueue a copy of the contiguous array `source` to the device address `pointer`."""
        self.gpu.call("cuMemcpyHtoDAsync", pointer, source.ctypes.data, source.nbytes, self.handle)

    def download(self, target: np.ndarray, pointer: int) -> None:
        """Enqueue a copy from the device address `pointer` that fills the contiguous array `target`."""
        self.gpu.call("cuMemcpyDtoHAsync", target.ctypes.data, pointer, target.nbytes, self.handle)

    def synchronize(self) -> None:
        """Wait for the stream's work."""
        self.gpu.call("cuStreamSynchronize", self.handle)


class CudaGraph:
    """A launch that replays the work which `launch` enqueues on `stream`, as one CUDA graph.

    `launch` runs once before the capture, because libraries allocate memory on their first run.
    """

    def __init__(self, stream: CudaStream, launch: Launch) -> None:
        gpu = stream.gpu
        self._stream, self._captured_launch = stream, launch  # the launch owns the memory that the graph uses
        launch()
        stream.synchronize()
        with capture_lock:
            gpu.call("cuStreamBeginCapture", stream.handle, gpu.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                launch()
            finally:
                graph = gpu.call("cuStreamEndCapture", stream.handle)
        self._executable = gpu.call("cuGraphInstantiate", graph, 0)
        gpu.call("cuGraphDestroy", graph)
        gpu.register_finalizer(self, "cuGraphExecDestroy", self._executable)

    def __call__(self) -> None:
        """Enqueue the graph."""
        self._stream.gpu.call("cuGraphLaunch", self._executable, self._stream.handle)


@cache
def get_gpu() -> Gpu:
    """Return the process's `Gpu`. Raise SetupError if the driver, a device or cuda-bindings is missing."""
    if probe_gpu().error_message:
        raise SetupError(probe_gpu().error_message)
    try:
        from cuda.bindings import driver

        return Gpu(driver)
    except ImportError as error:
        raise SetupError(
            "A GPU needs cuda-bindings of its CUDA version: pip install 'cuda-bindings==12.*' on JetPack 6, and "
            "elsewhere the 'gpu' extra."
        ) from error
    except RuntimeError as error:  # the bindings call a function that an older driver lacks
        raise SetupError(
            f"cuda-bindings is incompatible with the driver ({error}). Install the release for its CUDA version."
        ) from error
