"""Arrays in device memory, which are exchanged with other libraries through the CUDA Array Interface."""

import math
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from densedisp_edge.cpu.buffer_pool import MAX_FREE_BUFFERS
from densedisp_edge.errors import InputError
from densedisp_edge.runtime.backends.gpu.driver import CudaStream, get_gpu


@dataclass(eq=False)
class DeviceArray:
    """An array in device memory. `torch.as_tensor(array, device="cuda")` and `cupy.asarray(array)` do not copy it.

    Attributes:
        pointer: The device address of the first element.
        owner: The object that owns the memory, if this array is a view.
        strides: In bytes, or None for a C-contiguous array.
    """

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype
    owner: object = None
    strides: tuple[int, ...] | None = None

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: Any = np.float32) -> "DeviceArray":
        """Allocate an uninitialized array, which is freed when it is garbage-collected."""
        gpu, dtype = get_gpu(), np.dtype(dtype)
        array = cls(int(gpu.call("cuMemAlloc", max(math.prod(shape) * dtype.itemsize, 1))), shape, dtype)
        gpu.register_finalizer(array, "cuMemFree", array.pointer)
        return array

    @classmethod
    def from_host(cls, values: np.ndarray, stream: CudaStream) -> "DeviceArray":
        """Copy `values` to a new array on `stream`, and wait for the copy."""
        array, values = cls.empty(values.shape, values.dtype), np.ascontiguousarray(values)
        if values.size:
            stream.upload(array.pointer, values)
            stream.synchronize()
        return array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self.strides,
            "data": (self.pointer, False),
            "stream": None,
            "version": 3,
        }

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise InputError("This array is on the GPU. Copy it with .numpy(), or wrap it with torch or CuPy.")

    def data_ptr(self) -> int:
        """Return the device address, as `torch.Tensor.data_ptr` does."""
        return self.pointer

    def numpy(self) -> np.ndarray:
        """Return a copy in host memory, with the same strides."""
        extents = np.subtract(self.shape, 1) * self.strides if self.strides else np.zeros(1, int)
        start = int(extents.clip(max=0).sum())  # negative strides reach below `pointer`
        span = np.abs(extents).sum() // self.dtype.itemsize + 1 if self.strides else math.prod(self.shape)
        gpu, values = get_gpu(), np.empty(span, self.dtype)
        with gpu.activate():
            stream = CudaStream(gpu)
            stream.download(values, self.pointer + start)
            stream.synchronize()
        return np.ndarray(self.shape, self.dtype, values, -start, self.strides)


def as_device_array(image: Any) -> Any:
    """Return a `DeviceArray` view of an object with `__cuda_array_interface__`, and any other object unchanged."""
    if (interface := getattr(image, "__cuda_array_interface__", None)) is None:
        return image
    if interface.get("mask") is not None:
        raise InputError("An image's __cuda_array_interface__ has a mask, which is not supported. Fill its pixels.")
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    return DeviceArray(int(interface["data"][0]), shape, dtype, image, interface.get("strides"))


class DeviceBufferPool:
    """Reuses device buffers of `byte_count` bytes, because an allocation stalls the whole GPU."""

    def __init__(self, byte_count: int) -> None:
        self._byte_count, self._free_buffers = byte_count, deque[DeviceArray](maxlen=MAX_FREE_BUFFERS)

    def acquire(self) -> DeviceArray:
        """Return a uint8 buffer. It goes back to the pool when it and all its views are garbage-collected."""
        buffer = self._free_buffers.pop() if self._free_buffers else DeviceArray.empty((self._byte_count,), np.uint8)
        view = DeviceArray(buffer.pointer, buffer.shape, buffer.dtype)
        weakref.finalize(view, self._free_buffers.append, buffer)
        return view
