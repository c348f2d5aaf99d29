"""The axes of a pixel grid, and the scanlines along each.

Pixels are numbered in raster order through a batch of images. An edge runs from its first pixel (y, x) to its second
pixel (y + dy, x + dx), and per-edge values are stored at the second pixel.
"""

from typing import NamedTuple

import numpy as np

# (dy, dx). Messages pass along and against each axis, so R directions are the first R / 2 axes.
AXES = ((0, 1), (1, 0), (1, 1), (1, -1), (1, 2), (2, 1), (2, -1), (1, -2))

GridShape = tuple[int, int, int]  # batch size, rows, columns


class Scanlines(NamedTuple):
    """The scanlines of one axis, sorted by descending length and then in raster order. The arrays are int64."""

    starts: np.ndarray  # [line]: index of the first pixel
    lengths: np.ndarray  # [line]: number of pixels
    visit_offsets: np.ndarray  # [line + 1]: exclusive prefix sum of `lengths`, followed by the total
    pixel_stride: int  # index difference between consecutive pixels of a scanline


def get_edge_slices(axis: int, rows: int, columns: int) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
    """Return the image regions of the first pixels and of the second pixels of the edges along `AXES[axis]`."""
    dy, dx = AXES[axis]
    height, width = max(rows - dy, 0), max(columns - abs(dx), 0)
    first_x, second_x = max(-dx, 0), max(dx, 0)
    return np.s_[:height, first_x : first_x + width], np.s_[dy : dy + height, second_x : second_x + width]


def build_scanlines(shape: GridShape, axis: int) -> Scanlines:
    """Return the scanlines along `AXES[axis]` of all images in a batch."""
    (batch_size, rows, columns), (dy, dx) = shape, AXES[axis]
    is_start = np.ones((rows, columns), bool)
    is_start[get_edge_slices(axis, rows, columns)[1]] = False
    y, x = np.nonzero(is_start)
    border_distances = (rows - 1 - y, dy), (x if dx < 0 else columns - 1 - x, dx)
    max_lengths = [distance // abs(step) + 1 for distance, step in border_distances if step]
    starts = (np.arange(batch_size)[:, None] * rows * columns + y * columns + x).ravel()
    lengths = np.tile(np.min(max_lengths, 0), batch_size)
    order = np.argsort(-lengths, kind="stable")
    return Scanlines(starts[order], lengths[order], np.r_[0, lengths[order].cumsum()], dy * columns + dx)


def partition_scanlines(scanlines: Scanlines, group_size: int, partition_count: int) -> list[int]:
    """Split the scanlines into ranges of whole groups with about equal numbers of pixels.

    Returns:
        `partition_count + 1` ascending scanline indices. Partition `i` is `range(bounds[i], bounds[i + 1])`.
    """
    offsets, line_count = scanlines.visit_offsets, len(scanlines.starts)
    first_groups = np.searchsorted(offsets[::group_size], np.arange(partition_count) * offsets[-1] / partition_count)
    return [*np.minimum(first_groups * group_size, line_count).tolist(), line_count]
