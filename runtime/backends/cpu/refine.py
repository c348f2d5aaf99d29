"""The Refine operator on a CPU: rounds of weighted averaging with neighbors, then convex upsampling.

Coarse maps have a replicated margin on the left and the right, so that a shifted load needs no bounds check.
"""

from functools import partial

import numpy as np

from densedisp_edge.cpu.buffer_pool import BufferPool
from densedisp_edge.cpu.simd import (
    Vector,
    VectorWidth,
    get_vector_width,
    inlined,
    interleave,
    kernel,
    load,
    maximum,
    minimum,
    store,
    where,
)
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.genotype import STRIDE, compute_grid_size
from densedisp_edge.mrf.constants import (
    CONFIDENCE_CHANNEL,
    MIXING_CHANNEL,
    RANGE_END_MARGIN,
    RESIDUAL_CHANNEL,
    RESIDUAL_UNIT,
    UPSAMPLING_CHANNEL,
    WEIGHT_POWER,
    WEIGHT_SQUARINGS,
)

LANE_COUNT = 8  # divides every width of the matching grid
MARGIN = 32  # the largest dilation that a genotype may have
CELL_NANOSECONDS = (1.3, 5)  # estimates for one mixing round, and for upsampling


@inlined
def _load_weight(logits: np.ndarray, channel: int, y: int, x: int, width: VectorWidth) -> Vector:
    """Return `max(0, 1 + logit / n) ** n`, an approximation of `exp(logit)`."""
    weight = maximum(load(logits, (channel, y, x), width) * (1 / WEIGHT_POWER) + 1, 0)
    for _ in range(WEIGHT_SQUARINGS):
        weight = weight * weight
    return weight


@inlined
def _replicate_border(row: np.ndarray) -> None:
    for x in range(MARGIN):
        row[x], row[row.size - 1 - x] = row[MARGIN], row[row.size - 1 - MARGIN]


@inlined
def _load_neighbors(source: np.ndarray, y: int, x: int, dilation: int, width: VectorWidth) -> tuple[Vector, ...]:
    """Return the center's disparity, then the differences to its left, right, upper and lower neighbors."""
    column = x + MARGIN
    center = load(source, (y, column), width)
    return (
        center,
        load(source, (y, column - dilation), width) - center,
        load(source, (y, column + dilation), width) - center,
        load(source, (max(y - dilation, 0), column), width) - center,
        load(source, (min(y + dilation, len(source) - 1), column), width) - center,
    )


@kernel
def _add_residual(coarse: np.ndarray, logits: np.ndarray, target: np.ndarray, width: VectorWidth) -> None:
    for y in range(len(coarse)):
        for x in range(0, coarse.shape[1], LANE_COUNT):
            residual = load(logits, (RESIDUAL_CHANNEL, y, x), width) * RESIDUAL_UNIT
            store(target, (y, x + MARGIN), (load(coarse, (y, x), width) + residual) * STRIDE)
        _replicate_border(target[y])


@kernel
def _mix_rows(
    source: np.ndarray,
    logits: np.ndarray,
    dilation: int,
    target: np.ndarray,
    width: VectorWidth,
    _: int,
    start: int,
    stop: int,
) -> None:
    for y in range(start, stop):
        for x in range(0, logits.shape[2], LANE_COUNT):
            center, left, right, up, down = _load_neighbors(source, y, x, dilation, width)
            left_weight, right_weight = _load_weight(logits, 0, y, x, width), _load_weight(logits, 1, y, x, width)
            up_weight, down_weight = _load_weight(logits, 2, y, x, width), _load_weight(logits, 3, y, x, width)
            weighted_sum = left_weight * left + right_weight * right + up_weight * up + down_weight * down
            store(
                target,
                (y, x + MARGIN),
                center + weighted_sum / (left_weight + right_weight + up_weight + down_weight + 1),
            )
        _replicate_border(target[y])


@inlined
def _upsample_pixel(
    logits: np.ndarray, phase: int, y: int, x: int, horizontal: Vector, vertical: Vector, width: VectorWidth
) -> tuple[Vector, Vector]:
    """Return the offset from the cell's disparity, and the confidence, of pixel `phase` (0 to 3) of a 2x2 cell."""
    horizontal_weight = _load_weight(logits, UPSAMPLING_CHANNEL + phase, y, x, width)
    vertical_weight = _load_weight(logits, UPSAMPLING_CHANNEL + 4 + phase, y, x, width)
    normalizer = 1 / (horizontal_weight + vertical_weight + 1)
    shift = (horizontal_weight * horizontal + vertical_weight * vertical) * normalizer
    variance = (
        horizontal_weight * horizontal * horizontal + vertical_weight * vertical * vertical
    ) * normalizer - shift * shift
    confidence_odds = _load_weight(logits, CONFIDENCE_CHANNEL, y, x, width)
    return shift, confidence_odds / (confidence_odds + 1 + variance * variance)


@kernel
def _upsample_rows(
    source: np.ndarray,
    logits: np.ndarray,
    max_disparity: int,
    disparity: np.ndarray,
    confidence: np.ndarray,
    tail_buffers: np.ndarray,
    width: VectorWidth,
    thread_index: int,
    start: int,
    stop: int,
) -> None:
    """Write output rows `start` to `stop`. A last vector that overhangs the row passes through `tail_buffers`."""
    column_count, tail = disparity.shape[1], tail_buffers[thread_index]
    for row in range(start, stop):
        y, is_lower_row = row // 2, row % 2
        for x in range(0, (column_count + 1) // 2, LANE_COUNT):
            center, left, right, up, down = _load_neighbors(source, y, x, 1, width)
            vertical = down if is_lower_row else up
            even, even_confidence = _upsample_pixel(logits, 2 * is_lower_row, y, x, left, vertical, width)
            odd, odd_confidence = _upsample_pixel(logits, 2 * is_lower_row + 1, y, x, right, vertical, width)
            fine_disparity = minimum(maximum(interleave(center + even, center + odd), 0), max_disparity)
            fine_confidence = where(
                fine_disparity > max_disparity - RANGE_END_MARGIN, 0, interleave(even_confidence, odd_confidence)
            )
            if 2 * (x + LANE_COUNT) <= column_count:
                store(disparity, (row, 2 * x), fine_disparity)
                store(confidence, (row, 2 * x), fine_confidence)
            else:
                store(tail, (0,), fine_disparity)
                store(tail, (1,), fine_confidence)
                for column in range(2 * x, column_count):
                    disparity[row, column], confidence[row, column] = tail[0, column - 2 * x], tail[1, column - 2 * x]


class Refine:
    """Computes float32 disparity and confidence of `shape` [H,W], as new arrays on each call.

    A call takes the coarse disparity in labels [1,h,w], the head's logits [C,h,w], and the image, for its height.
    """

    def __init__(self, shape: tuple[int, ...], dilations: tuple[int, ...], label_count: int, pool: ThreadPool) -> None:
        row_count, column_count = map(compute_grid_size, shape[:2])
        self._output_buffers = BufferPool(shape[:2], np.float32)
        self._dilations, self._max_disparity = dilations, STRIDE * label_count
        self._mixing_pool, self._upsampling_pool = (
            pool.limit_for_duration(nanoseconds * row_count * column_count) for nanoseconds in CELL_NANOSECONDS
        )
        self._maps = np.empty((2, row_count, column_count + 2 * MARGIN), np.float32)
        self._tail_buffers = np.empty((pool.count, 2, 2 * LANE_COUNT), np.float32)

    def __call__(self, coarse: np.ndarray, logits: np.ndarray, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        source, target = self._maps
        width = get_vector_width(LANE_COUNT)
        _add_residual(coarse[0], logits, source, width)
        for index, dilation in enumerate(self._dilations):
            weights = logits[MIXING_CHANNEL + 4 * index :]
            self._mixing_pool.run_partitioned(len(source), partial(_mix_rows, source, weights, dilation, target, width))
            source, target = target, source
        outputs = self._output_buffers.acquire(), self._output_buffers.acquire()
        self._upsampling_pool.run_partitioned(
            len(image),
            partial(_upsample_rows, source, logits, self._max_disparity, *outputs, self._tail_buffers, width),
        )
        return outputs
