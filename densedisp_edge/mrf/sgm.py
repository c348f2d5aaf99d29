"""Iterated semi-global matching (SGM), a baseline in which each iteration's output is the next iteration's costs.

For each direction, the path cost A is 0 at the first pixel of a scanline. With j the predecessor of pixel i,

    A[i] = t - min(t),   where t[l] = C[i, l] + min over k of (A[j, k] + w * V(k, l))

An iteration replaces the costs C, initially the unary costs, by the sum of A over all directions.
"""

from functools import partial

import numpy as np

from densedisp_edge.cpu.simd import VectorWidth, iterate_blocks, kernel, load, store, where
from densedisp_edge.mrf.buffers import compute_group_size
from densedisp_edge.mrf.grid import Scanlines, build_scanlines, partition_scanlines
from densedisp_edge.mrf.problem import Problem, SolverIterator
from densedisp_edge.mrf.sweep import (
    EdgeBatch,
    Step,
    Wavefront,
    compute_messages,
    count_active_lines,
    load_with_prefetch,
)
from densedisp_edge.mrf.table_steps import find_row_min

# Each iteration multiplies the costs by the number of directions, and the labels have converged after this many.
MAX_SGM_ITERATIONS = 10


@kernel
def _aggregate_direction(
    scanlines: Scanlines,
    start_line: int,
    stop_line: int,
    is_reverse: bool,
    label_count: int,
    costs: np.ndarray,
    output: np.ndarray,
    step: Step,
    wavefront: Wavefront,
    width: VectorWidth,
) -> None:
    """Add one direction's path costs to `output` [pixel, lane], for a range of scanlines.

    At the first pixel of a scanline the path costs are 0, but a forbidden label's output is set to infinity.
    """
    beliefs, messages = wavefront.beliefs, wavefront.messages
    stride = -scanlines.pixel_stride if is_reverse else scanlines.pixel_stride
    for group_start in range(start_line, stop_line, len(messages)):
        group_stop = min(group_start + len(messages), stop_line)
        starts, lengths = scanlines.starts[group_start:group_stop], scanlines.lengths[group_start:group_stop]
        active_count = 0
        for step_index in range(lengths[0]):
            position = lengths[0] - 1 - step_index if is_reverse else step_index
            active_count = count_active_lines(lengths, position, active_count)
            for line in range(active_count):
                pixel = starts[line] + position * scanlines.pixel_stride
                if position == (lengths[line] - 1 if is_reverse else 0):
                    beliefs[line, :label_count], beliefs[line, label_count : costs.shape[1]] = 0, np.inf
                    for lane in iterate_blocks(costs, width):
                        cost = load(costs, (pixel, lane), width)
                        store(output, (pixel, lane), where(cost == np.inf, cost, load(output, (pixel, lane), width)))
                    continue
                for lane in iterate_blocks(costs, width):
                    store(
                        beliefs,
                        (line, lane),
                        load_with_prefetch(costs, pixel, stride, lane, width) + load(messages, (line, lane), width),
                    )
                min_belief = find_row_min(beliefs, line, costs, width)
                for lane in iterate_blocks(costs, width):
                    path_cost = load(beliefs, (line, lane), width) - min_belief
                    store(beliefs, (line, lane), path_cost)
                    store(output, (pixel, lane), load_with_prefetch(output, pixel, stride, lane, width) + path_cost)
            edge_position = position + (not is_reverse)  # of the next edge's second pixel
            edge_count = count_active_lines(lengths, edge_position, active_count) if edge_position else 0
            compute_messages(
                step,
                wavefront,
                EdgeBatch(starts[:edge_count], edge_position * scanlines.pixel_stride, is_reverse, 0, stride),
                None,
                width,
            )


def run_iterations(problem: Problem) -> SolverIterator:
    """Run iterated SGM, for at most MAX_SGM_ITERATIONS iterations."""
    costs, schedule, thread_pool = problem.costs, problem.schedule, problem.thread_pool
    volumes = problem.allocate_volume(), problem.allocate_volume()
    group_size = compute_group_size(costs.shape[1], costs.dtype)
    wavefronts = [problem.allocate_wavefront(group_size) for _ in range(thread_pool.count)]
    axis_scanlines = [build_scanlines(problem.shape, axis) for axis in range(schedule.axes)]

    def get_costs() -> np.ndarray:
        return costs

    def aggregate_partition(axis: int, worker: int, partition: int) -> None:
        start, stop = partition_scanlines(axis_scanlines[axis], group_size, thread_pool.count)[
            partition : partition + 2
        ]
        for is_reverse in (False, True):
            _aggregate_direction(
                axis_scanlines[axis], start, stop, is_reverse, len(problem.pairwise), costs, output,
                problem.steps[axis], wavefronts[worker], problem.table.width,
            )  # fmt: skip

    def clear_output(worker: int, start: int, stop: int) -> None:
        output[start:stop] = 0

    for iteration in range(min(schedule.iterations, MAX_SGM_ITERATIONS)):
        output = volumes[iteration % 2]
        thread_pool.run_partitioned(len(output), clear_output)
        for axis in range(schedule.axes):
            thread_pool.run_tasks(thread_pool.count, partial(aggregate_partition, axis))
        costs = output
        yield get_costs
