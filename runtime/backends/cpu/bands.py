"""Matching a large frame in overlapping bands of rows, so that memory use stays bounded."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

CONTEXT_ROWS = 48  # on each side of a seam; they are matched, and their results are discarded
MIN_BAND_HEIGHT = 4 * CONTEXT_ROWS


class Band(NamedTuple):
    """The `height` input rows from `top`, of which the frame's rows `output_rows` go into the result."""

    top: int
    height: int
    output_rows: slice


def split_into_bands(row_count: int, max_height: int) -> list[Band]:
    """Return the fewest bands of equal height, at most `max_height` or MIN_BAND_HEIGHT, that cover `row_count` rows."""
    max_height = max(max_height, MIN_BAND_HEIGHT)
    if row_count <= max_height:
        return [Band(0, row_count, slice(0, row_count))]
    band_count = -(-(row_count - 2 * CONTEXT_ROWS) // (max_height - 2 * CONTEXT_ROWS))
    height = -(-(row_count - 2 * CONTEXT_ROWS) // band_count) + 2 * CONTEXT_ROWS
    tops = [(row_count - height) * index // (band_count - 1) for index in range(band_count)]
    seams = [0, *((upper_top + height + lower_top) // 2 for upper_top, lower_top in pairwise(tops)), row_count]
    return [Band(top, height, slice(*bounds)) for top, bounds in zip(tops, pairwise(seams), strict=True)]


def run_in_bands(
    run_network: Callable[..., list[np.ndarray]], bands: Sequence[Band], left: np.ndarray, right: np.ndarray
) -> list[np.ndarray]:
    """Call `run_network(left, right)` on each band, and return the stitched float32 disparity and confidence [H,W]."""
    if len(bands) == 1:
        return run_network(left, right)
    outputs = [np.empty(left.shape[:2], np.float32) for _ in range(2)]
    for top, height, output_rows in bands:
        band_outputs = run_network(left[top : top + height], right[top : top + height])
        for output, band_output in zip(outputs, band_outputs, strict=True):
            output[output_rows] = band_output[output_rows.start - top : output_rows.stop - top]
    return outputs
