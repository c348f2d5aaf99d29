"""The Argmax operator on a CPU: winner-takes-all on inner products, with an optional MRF and median filter."""

from functools import partial

import cv2
import numpy as np

from densedisp_edge import tracing
from densedisp_edge.cpu.simd import VectorWidth, broadcast, get_vector_width, kernel, load, store
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.genotype import PaperGenotype
from densedisp_edge.mrf import constants
from densedisp_edge.mrf.constants import MAX_COST, SCORE_GAIN
from densedisp_edge.mrf.correlation import PADDING_COST
from densedisp_edge.mrf.matcher import LabelSolver
from densedisp_edge.mrf.sweep import Volume

LABEL_BLOCK = 32  # labels whose inner products are accumulated in registers


@kernel
def _score_rows(
    left: np.ndarray,
    right: np.ndarray,
    label_count: int,
    costs: np.ndarray,
    right_labels: np.ndarray,
    row_scratch: np.ndarray,
    label_scratch: np.ndarray,
    width: VectorWidth,
    thread_index: int,
    start: int,
    stop: int,
) -> None:
    """Fill the left view's `costs` [pixel, label] and the right view's best labels for rows `start` to `stop`."""
    channel_count, _, column_count = left.shape
    left_row, scores = row_scratch[thread_index, :channel_count], row_scratch[thread_index, -1]
    # The right view's rows are stored mirrored, which makes a pixel's candidates contiguous and in label order.
    right_row = row_scratch[thread_index, channel_count:-2]
    right_best_scores, right_best_labels = row_scratch[thread_index, -2], label_scratch[thread_index]
    for y in range(start, stop):
        right_best_scores[:] = -np.inf
        for channel in range(channel_count):
            for x in range(column_count):
                left_row[channel, x] = left[channel, y, x]
            for x in range(right_row.shape[1]):
                right_row[channel, x] = right[channel, y, max(column_count - 1 - x, 0)]
        for x in range(column_count):
            first_column, pixel_costs = column_count - 1 - x, costs[y * column_count + x]
            best_score = np.float32(-np.inf)
            for first_label in range(0, label_count, LABEL_BLOCK):
                products = broadcast(scores, 0, width)
                for channel in range(channel_count):
                    products = (
                        products + load(right_row, (channel, first_column + first_label), width) * left_row[channel, x]
                    )
                store(scores, (first_label,), products)
            best_scores, best_labels = right_best_scores[first_column:], right_best_labels[first_column:]
            for label in range(label_count):
                best_labels[label] = label if scores[label] > best_scores[label] else best_labels[label]
                best_scores[label] = max(best_scores[label], scores[label])
            for label in range(label_count):
                best_score = max(best_score, scores[label])
            for label in range(label_count):
                pixel_costs[label] = min(
                    np.ceil(np.float32(SCORE_GAIN) * (best_score - scores[label])), np.float32(MAX_COST)
                )
            for label in range(label_count, pixel_costs.size):
                pixel_costs[label] = PADDING_COST
        for x in range(column_count):
            right_labels[y, x] = right_best_labels[column_count - 1 - x]


def _apply_median_filter(label: np.ndarray) -> np.ndarray:
    """Filter in slices of 255 labels: OpenCV's wide median takes only bytes, and a median commutes with clipping."""
    parts = (np.clip(label - lowest_label, 0, 255).astype(np.uint8) for lowest_label in range(0, label.max() + 1, 255))
    return np.array([cv2.medianBlur(part, constants.MEDIAN_WINDOW) for part in parts], np.intp).sum(0)


class Argmax:
    """Maps left and right features [C,H,W] to new float32 disparity and confidence arrays of `shape` [H,W].

    The confidence is the local fraction of pixels that pass a left-right consistency check.
    """

    def __init__(self, shape: tuple[int, ...], label_count: int, genotype: PaperGenotype, pool: ThreadPool) -> None:
        self._label_count, self._genotype, self._pool = label_count, genotype, pool
        self._right_labels = np.empty(shape[:2], np.int32)
        length = shape[1] + label_count + LABEL_BLOCK
        self._scratch = (
            np.empty((pool.count, 2 * genotype.channels + 2, length), np.float32),
            np.zeros((pool.count, length), np.int32),
        )
        self._solver = LabelSolver(shape[0], shape[1], label_count, genotype.mrf, pool)
        if genes := genotype.mrf:
            penalty_fractions = np.array(constants.FIXED_PENALTIES * (genes.directions // 2), np.float32)
            self._solver.penalties[:] = np.rint(penalty_fractions * constants.get_max_penalty(genes.directions))[
                :, None, None
            ]

    def __call__(self, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (rows, column_count), costs = self._right_labels.shape, self._solver.costs
        score_rows = partial(
            _score_rows,
            left,
            right,
            self._label_count,
            costs,
            self._right_labels,
            *self._scratch,
            get_vector_width(LABEL_BLOCK),
        )
        self._pool.run_partitioned(rows, score_rows)
        tracing.end_stage(tracing.CORRELATION, "inner products")
        label = self._solver(Volume(costs))[:, 0] if self._genotype.mrf else costs.argmin(1)
        label = label.reshape(rows, column_count)
        if self._genotype.median:
            label = _apply_median_filter(label)
        column_indices = np.arange(column_count)
        right_view_labels = np.take_along_axis(self._right_labels, np.maximum(column_indices - label, 0), 1)
        is_inside = label <= np.minimum(column_indices - 1, self._label_count - constants.RANGE_END_MARGIN)
        is_consistent = ((abs(right_view_labels - label) <= 1) & is_inside).astype(np.float32)
        window = (constants.AGREEMENT_WINDOW,) * 2
        return label.astype(np.float32), is_consistent * cv2.blur(
            is_consistent, window, borderType=cv2.BORDER_REPLICATE
        )
