"""A pool that reuses the memory of garbage-collected result arrays.

Newly allocated memory costs a page fault for every 4 kB, which can add up to a fifth of a frame's latency.
"""

import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

MAX_FREE_BUFFERS = 4


class BufferPool:
    """Allocate arrays of one shape and dtype, reusing the memory of those that are no longer referenced.

    Args:
        shape: Shape of each array.
        dtype: Element type of each array.
        max_free_buffers: Maximum number of unreferenced buffers to retain.
        allocator: Allocator with the signature of `np.empty(shape, dtype)`, for example one for page-locked memory.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: type,
        max_free_buffers: int = MAX_FREE_BUFFERS,
        allocator: Callable[..., np.ndarray] = np.empty,
    ) -> None:
        self._shape, self._dtype, self._allocate = shape, dtype, allocator
        self._free_buffers: deque[np.ndarray] = deque(maxlen=max_free_buffers)

    def acquire(self) -> np.ndarray:
        """Return an uninitialized array. Its buffer returns to the pool when it and all its views are collected."""
        try:
            buffer = self._free_buffers.pop()
        except IndexError:
            buffer = self._allocate(self._shape, self._dtype)
        # The memoryview ends NumPy's chain of bases, so every view references `base` rather than `buffer`.
        base: np.ndarray = np.frombuffer(buffer.data, self._dtype)
        weakref.finalize(base, self._free_buffers.append, buffer)
        return base.reshape(self._shape)
