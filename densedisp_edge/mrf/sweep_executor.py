"""In-place execution of an ISGMR or TRWP schedule on the CPU: which volumes each sweep reads and writes.

With U the costs and M[a] the sum of the two messages along axis a, the output is U + sum of M[a]. The sweep of axis a
starts from this base, where M' is from the previous iteration and is 0 in the first:

    ISGMR:  U + sum of M'[b] over b != a
    TRWP:   U + sum of M[b] over b < a + sum of M'[b] over b > a

Each sweep adds its M[a] to the output volume, which therefore holds TRWP's first two terms. The sum over M' is
precomputed between iterations, and reaches the kernel as `SweepBuffers.other_messages`. A single iteration needs no
volume other than its output.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from densedisp_edge import tracing
from densedisp_edge.cpu.simd import VectorWidth, broadcast, iterate_blocks, kernel, load, store
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.mrf.buffers import (
    allocate_aligned,
    allocate_wavefront,
    compute_group_size,
    count_message_volumes,
    count_scratch_rows,
)
from densedisp_edge.mrf.grid import AXES, GridShape, build_scanlines, partition_scanlines
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.mrf.sweep import Backpointers, Step, SweepBuffers, Volume, sweep

PARTITION_BYTES = 4 << 20  # of a volume; each partition is one task, and Ctrl-C is handled between tasks
MAX_PARTITIONS_PER_THREAD = 16

# Profile reports store the stage names that contain these.
AXIS_NAMES = ("rows", "columns", *(f"the diagonal {axis}" for axis in AXES[2:]))


@kernel
def _sum_other_axes(start: int, stop: int, messages: np.ndarray, prefix_sums: np.ndarray, width: VectorWidth) -> None:
    """Replace each `messages[axis]` [pixel, lane] by the sum over the other axes, for the pixels `start` to `stop`.

    It adds a prefix sum and a suffix sum, because subtracting from the total would lose precision. `prefix_sums` is
    scratch [axis, lane].
    """
    for pixel in range(start, stop):
        for lane in iterate_blocks(messages, width):
            running_sum = broadcast(messages, 0, width)
            for axis in range(len(messages)):
                store(prefix_sums, (axis,), running_sum)
                running_sum = running_sum + load(messages, (axis, pixel, lane), width)
            running_sum = broadcast(messages, 0, width)
            for axis in range(len(messages) - 1, -1, -1):
                message = load(messages, (axis, pixel, lane), width)
                store(messages, (axis, pixel, lane), running_sum + load(prefix_sums, (axis,), width))
                running_sum = running_sum + message


class SweepExecutor:
    """Run the sweeps of a schedule on a thread pool, with working memory that is allocated once.

    All volumes that the methods take are C-contiguous [pixel, lane] arrays of `dtype`.

    Args:
        shape: Batch size, rows and columns of the grid.
        lane_count: Number of labels, including padding.
        dtype: int16, float32 or float64.
        width: Vector width; `lane_count` is a multiple of it.
        schedule: The order of the sweeps.
        thread_pool: Threads among which the scanlines are partitioned.
        margin: Number of lanes that the step reads beyond each end of a belief.
    """

    def __init__(
        self,
        shape: GridShape,
        lane_count: int,
        dtype: np.dtype | type,
        width: VectorWidth,
        schedule: Schedule,
        thread_pool: ThreadPool,
        margin: int = 0,
    ) -> None:
        self._schedule, self._width, self._thread_pool = schedule, width, thread_pool
        self._needs_buffers = not schedule.is_sequential or schedule.iterations > 1 or schedule.is_reweighted
        self._scanlines = [build_scanlines(shape, axis) for axis in range(schedule.axes)]
        self._group_size = compute_group_size(lane_count, dtype)
        pixel_count, thread_count = shape[0] * shape[1] * shape[2], thread_pool.count
        self._axis_messages, self._reverse_messages = (
            allocate_aligned(dtype, count, pixel_count, lane_count) for count in count_message_volumes(schedule)
        )
        self._empty = allocate_aligned(dtype, 0, lane_count)
        self._wavefronts = [
            allocate_wavefront(dtype, self._group_size, lane_count, margin) for _ in range(thread_count)
        ]
        self._scratch = [
            allocate_aligned(dtype, count_scratch_rows(shape, lane_count, dtype, schedule), lane_count)
            for _ in range(thread_count)
        ]
        partitions_per_thread = pixel_count * lane_count * self._empty.itemsize // (PARTITION_BYTES * thread_count) + 1
        self._bounds = self._partition_axes(thread_count * min(partitions_per_thread, MAX_PARTITIONS_PER_THREAD))

    def run_forward(
        self,
        costs: np.ndarray,
        beliefs: np.ndarray,
        steps: Sequence[Step],
        backpointers: Backpointers | None = None,
        *,
        first_source: Any = None,
        last_sink: Any = None,
        iterations: Sequence[int] | None = None,
    ) -> None:
        """Run the schedule, and write the costs plus all messages to `beliefs`.

        Args:
            costs: The unary costs.
            beliefs: The output. It may be `costs` itself for a single iteration of TRWP.
            steps: One step for each axis.
            backpointers: Receives the argmins of every sweep, unless None.
            first_source: Replaces the source of the first sweep, and must fill `costs`.
            last_sink: Replaces the sink of the last sweep, which leaves `beliefs` incomplete.
            iterations: Consecutive indices of the iterations to run, resuming the previous call. By default all.
        """
        for iteration in iterations or range(self._schedule.iterations):
            for axis, buffers in enumerate(self._prepare_buffers(iteration)):
                source, buffers = self._configure_accumulation(beliefs if axis else costs, costs, buffers)
                if first_source and (iteration, axis) == (0, 0):
                    source = first_source
                is_last = (iteration, axis) == (self._schedule.iterations - 1, self._schedule.axes - 1)
                sink = last_sink if last_sink and is_last else Volume(beliefs)
                sweep_backpointers = (
                    Backpointers(*(array[iteration, axis] for array in backpointers)) if backpointers else None
                )
                self._run_sweep(
                    axis, self._bounds[axis], source, sink, buffers, lambda axis, _: steps[axis], sweep_backpointers
                )
                if isinstance(source, Volume):
                    tracing.end_stage(tracing.MESSAGE_PASSING, f"along {AXIS_NAMES[axis]}")
                else:
                    tracing.end_stage(
                        tracing.CORRELATION, f"correlation, fused with the messages along {AXIS_NAMES[axis]}"
                    )

    def run_backward(
        self,
        beliefs_grad: np.ndarray,
        costs_grad: np.ndarray,
        get_step: Callable[[int, int], Step],
        backpointers: Backpointers,
        partition_count: int | None = None,
    ) -> None:
        """Backpropagate through `run_forward`, by running its schedule on gradients with the axes in reverse order.

        Args:
            beliefs_grad: Gradient of the loss with respect to `beliefs`.
            costs_grad: Receives the gradient with respect to `costs`.
            get_step: `get_step(axis, partition)` returns the gradient step for one task.
            backpointers: As recorded by `run_forward`.
            partition_count: Fixes the number of tasks for each axis. A step that accumulates a separate sum for each
                partition then gives results that are independent of the number of threads.
        """
        schedule = self._schedule
        bounds = self._partition_axes(partition_count) if partition_count else self._bounds
        running_sum = (
            allocate_aligned(beliefs_grad.dtype, *beliefs_grad.shape)
            if schedule.is_sequential and schedule.iterations > 1
            else self._empty
        )
        for iteration in range(schedule.iterations):  # 0 transposes the last iteration of the forward pass
            for sweep_index, buffers in enumerate(self._prepare_buffers(iteration)):
                axis, output = schedule.axes - 1 - sweep_index, costs_grad
                if iteration == 0:
                    partial_sum = costs_grad if sweep_index else beliefs_grad
                    source, buffers = self._configure_accumulation(partial_sum, beliefs_grad, buffers)
                # Earlier iterations affect the output only through later ones, so `beliefs_grad` is not an input.
                elif not schedule.is_sequential:
                    source = Volume(buffers.other_messages)
                    buffers = buffers._replace(other_messages=self._empty, sink_addend=costs_grad)
                elif sweep_index == 0:
                    source, output = Volume(buffers.other_messages), running_sum
                    buffers = buffers._replace(other_messages=self._empty)
                elif axis:
                    source, output, buffers = (
                        Volume(running_sum),
                        running_sum,
                        buffers._replace(sink_addend=running_sum),
                    )
                else:
                    source, buffers = Volume(running_sum), buffers._replace(sink_addend=costs_grad, adds_base=True)
                sweep_backpointers = Backpointers(*(array[-1 - iteration, axis] for array in backpointers))
                self._run_sweep(axis, bounds[axis], source, Volume(output), buffers, get_step, sweep_backpointers)

    def _partition_axes(self, partition_count: int) -> list[list[int]]:
        return [partition_scanlines(scanlines, self._group_size, partition_count) for scanlines in self._scanlines]

    def _configure_accumulation(
        self, partial_sum: np.ndarray, costs: np.ndarray, buffers: SweepBuffers
    ) -> tuple[Volume, SweepBuffers]:
        """Return the source and buffers of a sweep whose sink receives `partial_sum` plus the sweep's messages."""
        source = partial_sum if self._schedule.is_sequential else costs
        # If the base equals `partial_sum`, the kernel already has it in registers.
        is_base = source is partial_sum and not buffers.other_messages.size
        return Volume(source), buffers._replace(adds_base=True) if is_base else buffers._replace(
            sink_addend=partial_sum
        )

    def _prepare_buffers(self, iteration: int) -> Iterator[SweepBuffers]:
        """Yield, for each sweep of an iteration, its inputs from the previous iteration and outputs for the next."""
        schedule, empty = self._schedule, self._empty
        has_previous, has_next = iteration > 0, iteration < schedule.iterations - 1
        if has_previous:
            self._combine_axis_messages()
        for sweep_index in range(schedule.axes):
            # TRWP recomputes the first axis before any sweep reads it, so its messages are not stored.
            output_index = sweep_index - 1 if schedule.is_sequential else sweep_index
            reverse_messages = self._reverse_messages[sweep_index] if len(self._reverse_messages) else empty
            yield SweepBuffers(
                other_messages=(
                    self._axis_messages[sweep_index]
                    if has_previous and sweep_index < len(self._axis_messages)
                    else empty
                ),
                sink_addend=empty,
                adds_base=False,
                axis_messages=self._axis_messages[output_index] if has_next and output_index >= 0 else empty,
                is_reweighted=schedule.is_reweighted,
                reverse_input=reverse_messages if has_previous else empty,
                reverse_output=reverse_messages if has_next else empty,
            )

    def _combine_axis_messages(self) -> None:
        """Replace the per-axis messages by the sum over the later axes (TRWP) or over all other axes (ISGMR)."""
        messages = self._axis_messages

        def combine_pixels(worker: int, start: int, stop: int) -> None:
            if self._schedule.is_sequential:
                for index in reversed(range(len(messages) - 1)):
                    messages[index, start:stop] += messages[index + 1, start:stop]
            else:
                _sum_other_axes(start, stop, messages, self._scratch[worker], self._width)

        if self._schedule.axes > 2:
            self._thread_pool.run_partitioned(messages.shape[1], combine_pixels)
        else:
            self._axis_messages = messages[::-1]  # with two axes, each sum has a single term

    def _run_sweep(
        self,
        axis: int,
        bounds: list[int],
        source: Any,
        sink: Any,
        buffers: SweepBuffers,
        get_step: Callable[[int, int], Step],
        backpointers: Backpointers | None,
    ) -> None:
        def sweep_partition(worker: int, partition: int) -> None:
            sweep(
                self._scanlines[axis],
                bounds[partition],
                bounds[partition + 1],
                source,
                sink,
                buffers if self._needs_buffers else None,
                get_step(axis, partition),
                backpointers,
                self._wavefronts[worker],
                self._scratch[worker],
                self._width,
            )

        self._thread_pool.run_tasks(len(bounds) - 1, sweep_partition)
