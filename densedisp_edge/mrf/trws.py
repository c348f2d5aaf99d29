"""Sequential tree-reweighted message passing (TRW-S, Kolmogorov), a baseline on the 4-connected grid.

An iteration visits the pixels in raster order and sends messages right and down, and then visits them in reverse order
and sends messages left and up. The message from pixel i in direction d is the step of `table_steps` applied to

    h = (U[i] + sum of the four messages at i) / 2 - (the message at i in the direction opposite to d)

A pixel depends only on its left and upper neighbors. The pixels of an anti-diagonal therefore form one wavefront, and
the tiles of an anti-diagonal run on different threads, with the same result as raster order.
"""

from functools import partial
from itertools import product

import numpy as np

from densedisp_edge.cpu.simd import VectorWidth, iterate_blocks, kernel, load, store
from densedisp_edge.mrf.buffers import allocate_aligned
from densedisp_edge.mrf.problem import Problem, SolverIterator
from densedisp_edge.mrf.sweep import EdgeBatch, Step, Wavefront, compute_messages
from densedisp_edge.mrf.table_steps import find_first_label, find_row_min
from densedisp_edge.mrf.tables import stack_directions

STRIP_HEIGHT = 8  # rows in one wavefront
MIN_TILE_SIZE = 64  # pixels
TILES_PER_THREAD = 4  # along the shorter dimension of the grid


@kernel
def _update_tile(
    top: int,
    left: int,
    tile_size: int,
    columns: int,
    is_reverse: bool,
    unary: np.ndarray,
    messages: np.ndarray,
    steps: tuple[Step, Step],
    wavefront: Wavefront,
    edge_pixels: np.ndarray,
    width: VectorWidth,
) -> None:
    """Send the messages of one square tile.

    `messages` is [receiving pixel, direction, lane], with the directions right, left, down and up. `edge_pixels` is
    int64 scratch [STRIP_HEIGHT]. If `is_reverse`, `top` and `left` count from the bottom right corner of the grid.
    """
    rows, sign = len(unary) // columns, -1 if is_reverse else 1
    bottom, right = min(top + tile_size, rows), min(left + tile_size, columns)
    for strip_top in range(top, bottom, STRIP_HEIGHT):
        for diagonal in range(strip_top + left, min(strip_top + STRIP_HEIGHT, bottom) + right - 1):  # y + x
            for axis in range(2):
                edge_count, stride = 0, columns if axis else 1
                for y in range(
                    max(strip_top, diagonal - right + 1), min(strip_top + STRIP_HEIGHT, bottom, diagonal - left + 1)
                ):
                    if y == rows - 1 if axis else diagonal - y == columns - 1:  # no neighbor along this axis
                        continue
                    pixel = (len(unary) - 1) * is_reverse + sign * (y * columns + diagonal - y)
                    for lane in iterate_blocks(unary, width):
                        belief = load(unary, (pixel, lane), width)
                        for direction in range(4):
                            belief = belief + load(messages, (pixel, direction, lane), width)
                        opposite = load(messages, (pixel, 2 * axis + (not is_reverse), lane), width)
                        store(wavefront.beliefs, (edge_count, lane), belief * 0.5 - opposite)
                    edge_pixels[edge_count] = pixel + stride * (not is_reverse)
                    edge_count += 1
                compute_messages(
                    steps[axis], wavefront, EdgeBatch(edge_pixels[:edge_count], 0, is_reverse, 0, 0), None, width
                )
                for line in range(edge_count):
                    for lane in iterate_blocks(unary, width):
                        index = edge_pixels[line] - stride * is_reverse, 2 * axis + is_reverse, lane
                        store(messages, index, load(wavefront.messages, (line, lane), width))


@kernel
def _decode_labels(
    columns: int,
    unary: np.ndarray,
    messages: np.ndarray,
    table: np.ndarray,
    weights: np.ndarray,
    costs: np.ndarray,
    labels: np.ndarray,
    width: VectorWidth,
) -> None:
    """Fill `costs` [pixel, lane] and `labels` [pixel] in raster order.

    A pixel's costs are its unary costs, the messages from its right and lower neighbors, and the pairwise costs of the
    labels that its left and upper neighbors have already received.
    """
    for pixel in range(len(unary)):
        for lane in iterate_blocks(unary, width):
            cost = load(unary, (pixel, lane), width) + load(messages, (pixel, 1, lane), width)
            cost = cost + load(messages, (pixel, 3, lane), width)
            for axis in range(2):
                if pixel >= columns if axis else pixel % columns > 0:
                    row = load(table, (labels[pixel - (columns if axis else 1)], lane), width)
                    cost = cost + (row * weights[axis, pixel] if weights.size else row)
            store(costs, (pixel, lane), cost)
        labels[pixel] = find_first_label(costs, pixel, find_row_min(costs, pixel, costs, width), costs, width)


def run_iterations(problem: Problem) -> SolverIterator:
    """Run TRW-S."""
    unary, width, thread_pool = problem.costs, problem.table.width, problem.thread_pool
    (_, rows, columns), (pixel_count, lane_count) = problem.shape, unary.shape
    messages, costs = np.zeros((pixel_count, 4, lane_count), unary.dtype), problem.allocate_volume()

    scratch = [
        (problem.allocate_wavefront(STRIP_HEIGHT), allocate_aligned(np.int64, STRIP_HEIGHT))
        for _ in range(thread_pool.count)
    ]
    tile_size = max(min(rows, columns) // (TILES_PER_THREAD * thread_pool.count), MIN_TILE_SIZE)
    corners_by_diagonal: dict[int, list[tuple[int, int]]] = {}
    for corner in product(range(0, rows, tile_size), range(0, columns, tile_size)):
        corners_by_diagonal.setdefault(sum(corner), []).append(corner)

    def update_tile(corners: list[tuple[int, int]], is_reverse: bool, worker: int, index: int) -> None:
        _update_tile(
            *corners[index], tile_size, columns, is_reverse, unary, messages, problem.steps, *scratch[worker], width
        )

    def decode_costs() -> np.ndarray:
        table, labels = stack_directions(problem.pairwise, lane_count)[0].copy(), np.empty(pixel_count, np.int64)
        _decode_labels(columns, unary, messages, table, problem.weights, costs, labels, width)
        return costs

    for _ in range(problem.schedule.iterations):
        for is_reverse, (_, corners) in product((False, True), sorted(corners_by_diagonal.items())):
            thread_pool.run_tasks(len(corners), partial(update_tile, corners, is_reverse))
        yield decode_costs
