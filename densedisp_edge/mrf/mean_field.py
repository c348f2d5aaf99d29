"""Mean-field inference, a baseline in which all pixels are updated in parallel.

With U the unary costs, R the number of directions, and initially c = U, an iteration computes

    Q[i] = softmax(-c[i])
    c[i, l] = U[i, l] + (1 / R) * sum over neighbors j and labels k of w * Q[j, k] * V(k, l)
"""

from functools import partial

import numpy as np

from densedisp_edge.cpu.simd import VectorWidth, broadcast, iterate_blocks, kernel, load, store
from densedisp_edge.mrf.buffers import allocate_aligned
from densedisp_edge.mrf.grid import AXES
from densedisp_edge.mrf.problem import Problem, SolverIterator
from densedisp_edge.mrf.table_steps import find_row_min
from densedisp_edge.mrf.tables import stack_directions

SOFTMAX_CUTOFF = 60  # a label whose cost exceeds the minimum by this much has probability 0


@kernel
def _compute_probabilities(
    start: int, stop: int, costs: np.ndarray, probabilities: np.ndarray, width: VectorWidth
) -> None:
    """Fill `probabilities` [pixel, lane] with softmax(-costs), for the pixels `start` to `stop`."""
    for pixel in range(start, stop):
        min_cost, normalizer = find_row_min(costs, pixel, costs, width), 0.0
        row, output = costs[pixel], probabilities[pixel]
        for label in range(len(row)):
            output[label] = np.exp(min_cost - row[label]) if row[label] - min_cost < SOFTMAX_CUTOFF else 0
            normalizer += output[label]
        for lane in iterate_blocks(costs, width):
            store(output, (lane,), load(output, (lane,), width) / normalizer)


@kernel
def _update_costs(
    start: int,
    stop: int,
    columns: int,
    unary: np.ndarray,
    probabilities: np.ndarray,
    tables: np.ndarray,
    weights: np.ndarray,
    costs: np.ndarray,
    neighbor_sums: np.ndarray,
    nonzero_indices: np.ndarray,
    width: VectorWidth,
) -> None:
    """Fill `costs` [pixel, lane] for the pixels `start` to `stop`.

    `tables` [T * lane, lane] is V, followed by its transpose (T = 2) unless V is symmetric (T = 1). `neighbor_sums`
    and `nonzero_indices` are scratch [T * lane], and `weights` is as in `Problem`.

    The sum does not exploit a banded table. Where the unary costs are uniform, rounding breaks the ties between
    labels, and only the sequential order of summation reproduces the published energies.
    """
    rows, lane_count = len(costs) // columns, costs.shape[1]
    for pixel in range(start, stop):
        y, x = divmod(pixel, columns)
        neighbor_sums[:] = 0
        for direction in range(2 * len(weights)):
            axis, is_reverse = divmod(direction, 2)
            dy, dx = AXES[axis]
            neighbor_y, neighbor_x = (y + dy, x + dx) if is_reverse else (y - dy, x - dx)
            if 0 <= neighbor_y < rows and 0 <= neighbor_x < columns:
                neighbor, offset = neighbor_y * columns + neighbor_x, is_reverse * (len(neighbor_sums) - lane_count)
                weight = (weights[axis, neighbor if is_reverse else pixel] if weights.size else 1) / (2 * len(weights))
                for lane in iterate_blocks(costs, width):
                    term = load(probabilities, (neighbor, lane), width) * weight
                    store(neighbor_sums, (offset + lane,), load(neighbor_sums, (offset + lane,), width) + term)
        nonzero_count = 0
        for k in range(len(neighbor_sums)):
            nonzero_indices[nonzero_count] = k
            nonzero_count += neighbor_sums[k] != 0
        for lane in iterate_blocks(costs, width):
            expected_cost = broadcast(costs, 0, width)
            for k in nonzero_indices[:nonzero_count]:
                expected_cost = expected_cost + load(tables, (k, lane), width) * neighbor_sums[k]
            store(costs, (pixel, lane), load(unary, (pixel, lane), width) + expected_cost)


def run_iterations(problem: Problem) -> SolverIterator:
    """Run mean-field inference."""
    unary, width, lane_count = problem.costs, problem.table.width, problem.costs.shape[1]
    probabilities, costs = problem.allocate_volume(), problem.allocate_volume()
    table_count = 1 if np.array_equal(problem.pairwise, problem.pairwise.T) else 2
    tables = np.zeros((table_count, lane_count, lane_count), unary.dtype)
    tables[:, : len(problem.pairwise)] = stack_directions(problem.pairwise, lane_count)[:table_count]

    def update_probabilities(input_costs: np.ndarray, worker: int, start: int, stop: int) -> None:
        _compute_probabilities(start, stop, input_costs, probabilities, width)

    def update_costs(worker: int, start: int, stop: int) -> None:
        _update_costs(
            start, stop, problem.shape[2], unary, probabilities, tables.reshape(-1, lane_count), problem.weights, costs,
            allocate_aligned(unary.dtype, table_count * lane_count),
            allocate_aligned(np.uint32, table_count * lane_count), width,
        )  # fmt: skip

    for iteration in range(problem.schedule.iterations):
        problem.thread_pool.run_partitioned(len(costs), partial(update_probabilities, costs if iteration else unary))
        problem.thread_pool.run_partitioned(len(costs), update_costs)
        yield lambda: costs
