"""The ConfidenceFilter operator on a CPU."""

import numpy as np

from densedisp_edge.cpu.simd import inlined, kernel
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.mrf.constants import (
    FILTER_RADIUS,
    FILTERED_ODDS_GAIN,
    FLYING_PIXEL_MAX_SPAN_RATIO,
    FLYING_PIXEL_MIN_GAP,
    OCCLUSION_EDGE_MIN_STEP,
)

PIXEL_NANOSECONDS = 0.7


@inlined
def _filter_row(center: np.ndarray, neighbors: tuple[np.ndarray, ...], confidence: np.ndarray) -> None:
    """Zero the confidence of flying pixels and of pixels just behind an edge. `neighbors` are at -2, -1, 1, 2 radii."""
    far_before, before, after, far_after = neighbors
    for x in range(center.size):
        rise, fall = max(before[x], after[x]) - center[x], center[x] - min(before[x], after[x])
        is_step_edge = abs(far_after[x] - far_before[x]) < np.float32(FLYING_PIXEL_MAX_SPAN_RATIO) * (rise + fall)
        is_flying_pixel = (min(rise, fall) > np.float32(FLYING_PIXEL_MIN_GAP)) & is_step_edge
        confidence[x] *= np.float32(not (is_flying_pixel | (rise - fall > np.float32(OCCLUSION_EDGE_MIN_STEP))))


@kernel
def _filter_rows(disparity: np.ndarray, confidence: np.ndarray, padded_row: np.ndarray, start: int, stop: int) -> None:
    """Filter rows `start` to `stop` horizontally and vertically, then rescale the odds of the remaining pixels."""
    last_row, radius = len(disparity) - 1, FILTER_RADIUS
    for y in range(start, stop):
        row, interior = disparity[y], padded_row[2 * radius :]
        for x in range(row.size):
            interior[x] = row[x]
        for x in range(2 * radius):
            padded_row[x], interior[row.size + x] = row[0], row[row.size - 1]
        _filter_row(
            row, (padded_row, padded_row[radius:], padded_row[3 * radius :], padded_row[4 * radius :]), confidence[y]
        )
        above = disparity[max(y - 2 * radius, 0)], disparity[max(y - radius, 0)]
        below = disparity[min(y + radius, last_row)], disparity[min(y + 2 * radius, last_row)]
        _filter_row(row, above + below, confidence[y])
        row_confidence = confidence[y]
        for x in range(row_confidence.size):
            row_confidence[x] /= row_confidence[x] + (np.float32(1) - row_confidence[x]) * np.float32(
                1 / FILTERED_ODDS_GAIN
            )


class ConfidenceFilter:
    """Filters float32 maps of `shape` [H,W]. A call returns its arguments, with the confidence modified in place."""

    def __init__(self, shape: tuple[int, ...], pool: ThreadPool) -> None:
        self._pool = pool.limit_for_duration(PIXEL_NANOSECONDS * shape[0] * shape[1])
        self._padded_rows = np.empty((pool.count, shape[1] + 4 * FILTER_RADIUS + 16), np.float32)

    def __call__(self, disparity: np.ndarray, confidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._pool.run_partitioned(
            len(disparity),
            lambda thread_index, *rows: _filter_rows(disparity, confidence, self._padded_rows[thread_index], *rows),
        )
        return disparity, confidence
