"""Static allocation of tensors in one float32 arena. Memory is reused as early as possible, to stay in the cache."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from densedisp_edge.cpu.simd import CACHE_LINE_BYTES
from densedisp_edge.runtime.backends.cpu.convolution.kernel import CHANNEL_BLOCK, EXPORT, MARGIN, TILE_WIDTH
from densedisp_edge.runtime.backends.cpu.convolution.schedule import ScheduledSegment, Step, TensorKey, get_export_key

CACHE_LINE_FLOATS = CACHE_LINE_BYTES // 4


class TensorLayout(NamedTuple):
    """A tensor's position in the arena, in floats. The fields are those of the kernel's TENSOR_DTYPE."""

    offset: int
    row_stride: int
    channel_stride: int
    ring_rows: int
    row_count: int


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _compute_channel_stride(column_count: int) -> int:
    """Return an odd number of cache lines, so that channels do not map to the same cache sets."""
    return _round_up(_round_up(column_count, TILE_WIDTH) + 2 * MARGIN, CACHE_LINE_FLOATS) | CACHE_LINE_FLOATS


class ArenaLayout:
    """A first-fit allocation of every tensor of `segments`.

    Attributes:
        size: The length of the arena, in floats.
        tensors: The layouts for each thread. Ring buffers are private to a thread, and full tensors are shared.
    """

    def __init__(self, segments: Sequence[ScheduledSegment], thread_count: int) -> None:
        passes = [steps for segment in segments for steps in segment.passes]
        # A tile may extend past the last row, and rows outside the image read zeros from the start of the arena.
        max_stride = _compute_channel_stride(max(step.shape[2] for steps in passes for step in steps))
        self.size = self._guard_size = _round_up(max_stride + 2 * TILE_WIDTH + CACHE_LINE_FLOATS, CACHE_LINE_FLOATS)
        self._allocations: list[tuple[int, int, int]] = []  # start, stop, and the index of the last pass to use it
        self.tensors: list[dict[TensorKey, TensorLayout]] = [{} for _ in range(thread_count)]
        pass_counts = list(accumulate(len(segment.passes) for segment in segments))
        last_use = {key: index for index, steps in enumerate(passes) for step in steps for key in step.input_halos}
        last_use |= {
            get_export_key(name): pass_counts[index + lifetime] - 1
            for index, segment in enumerate(segments)
            for name, lifetime in segment.export_lifetimes.items()
        }
        for pass_index, steps in enumerate(passes):
            self._allocations = [allocation for allocation in self._allocations if allocation[2] >= pass_index]
            for step in steps:
                last_pass = last_use.get(step.output, pass_index)
                is_shared = last_pass > pass_index or step.kind == EXPORT
                shared_layout = self._allocate_tensor(step, step.shape[1], last_pass) if is_shared else None
                for layouts in self.tensors:
                    layouts[step.output] = shared_layout or self._allocate_tensor(step, step.ring_rows, pass_index)

    def _allocate_tensor(self, step: Step, ring_rows: int, last_pass: int) -> TensorLayout:
        channel_count, height, width = step.shape
        if step.kind == EXPORT:
            offset = self._allocate(channel_count * height * width, last_pass)
            return TensorLayout(offset, width, height * width, height, height)
        row_stride = _round_up(channel_count, CHANNEL_BLOCK) * _compute_channel_stride(width)
        offset = self._allocate(ring_rows * row_stride, last_pass) + MARGIN
        return TensorLayout(offset, row_stride, _compute_channel_stride(width), ring_rows, height)

    def _allocate(self, size: int, last_pass: int) -> int:
        start, size = self._guard_size, _round_up(size, CACHE_LINE_FLOATS)
        for other_start, other_stop, _ in sorted(self._allocations):
            if start + size <= other_start:
                break
            start = other_stop
        self._allocations.append((start, start + size, last_pass))
        self.size = max(self.size, start + size + self._guard_size)
        return start
