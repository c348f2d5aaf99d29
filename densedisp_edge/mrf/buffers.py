"""Allocation of the kernels' working memory, and an estimate of its size."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from densedisp_edge.cpu.buffer_pool import BufferPool
from densedisp_edge.cpu.simd import CACHE_LINE_BYTES
from densedisp_edge.mrf.grid import AXES, GridShape
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.mrf.sweep import Backpointers, Wavefront

WAVEFRONT_BYTES = 512  # target size of the beliefs of one scanline group
MIN_GROUP_SIZE = 4
MAX_POOLED_BYTES = 128 << 20  # limit for the one freed volume that is retained for the next call


@lru_cache(1)
def _get_buffer_pool(byte_count: int) -> BufferPool:
    return BufferPool((byte_count,), np.uint8, max_free_buffers=1)


def allocate_aligned(
    dtype: DTypeLike, *shape: int, initial: ArrayLike | None = None, use_pool: bool = False
) -> np.ndarray:
    """Return an array that starts on a cache line and has no cache line in common with another array.

    Args:
        dtype: Element type.
        shape: Length of each axis.
        initial: A scalar or array to copy into it. By default it is uninitialized.
        use_pool: Whether to reuse the last freed array of the same size, up to `MAX_POOLED_BYTES`.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    capacity = byte_count + 2 * CACHE_LINE_BYTES
    buffer = (
        _get_buffer_pool(capacity).acquire()
        if use_pool and byte_count <= MAX_POOLED_BYTES
        else np.empty(capacity, np.uint8)
    )
    array = buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][:byte_count].view(dtype).reshape(shape)
    if initial is not None:
        array[:] = initial
    return array


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return value + -value % multiple


def compute_group_size(lane_count: int, dtype: DTypeLike) -> int:
    """Return the number of scanlines that a sweep advances in lockstep."""
    return max(WAVEFRONT_BYTES // (lane_count * np.dtype(dtype).itemsize), MIN_GROUP_SIZE)


def allocate_wavefront(dtype: DTypeLike, line_count: int, lane_count: int, margin: int = 0) -> Wavefront:
    """Return a wavefront whose rows of beliefs have at least `margin` infinite elements before and after them."""
    margin = round_up(margin, 16)
    padded_beliefs = allocate_aligned(dtype, line_count + 1, margin + lane_count, initial=np.inf if margin else None)
    return Wavefront(
        beliefs=padded_beliefs[:line_count, margin:],
        messages=allocate_aligned(dtype, line_count, lane_count),
        scratch=allocate_aligned(dtype, lane_count),
    )


def allocate_backpointers(shape: GridShape, lane_count: int, schedule: Schedule) -> Backpointers:
    """Return uninitialized backpointers for all sweeps of `schedule`, with the leading axes [iteration, axis]."""
    dtype = np.min_scalar_type(lane_count - 1)
    step_shape = schedule.iterations, schedule.axes, 2, math.prod(shape)
    return Backpointers(allocate_aligned(dtype, *step_shape, lane_count), allocate_aligned(dtype, *step_shape))


def count_message_volumes(schedule: Schedule) -> tuple[int, int]:
    """Return how many volumes store per-axis message sums, and how many reverse messages, between iterations."""
    sum_count = schedule.axes - 1 if schedule.is_sequential else schedule.axes
    return (sum_count, schedule.axes if schedule.is_reweighted else 0) if schedule.iterations > 1 else (0, 0)


def count_scratch_rows(shape: GridShape, lane_count: int, dtype: DTypeLike, schedule: Schedule) -> int:
    """Return the rows of one thread's scratch array: one for each pixel of a group, and at least one for each axis."""
    return max(min(compute_group_size(lane_count, dtype) * max(shape[1:]), math.prod(shape)), schedule.axes)


def estimate_working_bytes(
    shape: GridShape,
    lane_count: int,
    dtype: np.dtype,
    schedule: Schedule,
    thread_count: int,
    volume_count: int,
    stores_backpointers: bool,
) -> int:
    """Estimate the peak memory of a solver that allocates `volume_count` volumes [pixel, lane] of `dtype`.

    The estimate includes the scratch rows that are written, the backpointers, and the small arrays that have an entry
    for each pixel or scanline.
    """
    (batch_size, rows, columns), pixel_count = shape, math.prod(shape)
    scratch_rows = min(
        thread_count * count_scratch_rows(shape, lane_count, dtype, schedule), schedule.axes * pixel_count
    )
    recorded_steps = schedule.iterations * schedule.axes * 2 * pixel_count if stores_backpointers else 0
    line_count = batch_size * sum(
        min(dy * columns + abs(dx) * rows, rows * columns) for dy, dx in AXES[: schedule.axes]
    )
    return (
        (volume_count * pixel_count + scratch_rows) * lane_count * dtype.itemsize
        + recorded_steps * (lane_count + 1) * np.min_scalar_type(lane_count - 1).itemsize
        + pixel_count * (48 + 8 * schedule.axes)
        + line_count * 32
    )
