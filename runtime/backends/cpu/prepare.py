"""The Prepare and Standardize operators on a CPU, which turn a BGR image into standardized planes."""

import numpy as np

from densedisp_edge.cpu.simd import inlined, kernel
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.genotype import PATCH_SIZE, compute_grid_size
from densedisp_edge.mrf.constants import CONTRAST_EPSILON

PIXEL_NANOSECONDS = 0.4


@kernel
def _sum_pixels(image: np.ndarray) -> tuple[int, int]:
    """Return the sum and the sum of squares of a uint8 `image` [H, 3 * W]."""
    total = sum_of_squares = 0
    for y in range(len(image)):
        row = image[y]
        row_total, row_sum_of_squares = (
            np.uint32(0),
            np.uint32(0),
        )  # 32 bits hold a row of limits.MAX_IMAGE_DIMENSION pixels
        for x in range(row.size):
            value = np.uint32(row[x])
            row_total = np.uint32(row_total + value)
            row_sum_of_squares = np.uint32(row_sum_of_squares + np.uint32(value * value))
        total += int(row_total)
        sum_of_squares += int(row_sum_of_squares)
    return total, sum_of_squares


@inlined
def _convert_row(row: np.ndarray, channels: np.ndarray) -> None:
    """Convert interleaved BGR to B + 2G + R, B - G and R - G. The last pixel is repeated as padding."""
    width = row.size // 3
    gray, blue, red = channels[0], channels[1], channels[2]
    for x in range(width):
        b, g, r = np.int16(row[3 * x]), np.int16(row[3 * x + 1]), np.int16(row[3 * x + 2])
        gray[x], blue[x], red[x] = b + g + g + r, b - g, r - g
    for x in range(width, gray.size):
        gray[x], blue[x], red[x] = gray[width - 1], blue[width - 1], red[width - 1]


@kernel
def _fill_planes(
    start: int, stop: int, image: np.ndarray, mean: float, gain: float, scratch: np.ndarray, planes: np.ndarray
) -> None:
    """Write rows `start` to `stop` of `planes`: the four gray pixels of each 2x2 cell, then any chroma planes."""
    scale, offset = np.float32(gain / 4), np.float32(mean * gain)
    for y in range(start, stop):
        for row_parity in range(2):
            _convert_row(image[min(2 * y + row_parity, len(image) - 1)], scratch[row_parity])
            gray, even, odd = scratch[row_parity, 0], planes[2 * row_parity, y], planes[2 * row_parity + 1, y]
            for x in range(even.size):
                even[x] = np.float32(gray[2 * x]) * scale - offset
                odd[x] = np.float32(gray[2 * x + 1]) * scale - offset
        for channel in range(4, len(planes)):
            upper, lower, chroma = scratch[0, channel - 3], scratch[1, channel - 3], planes[channel, y]
            for x in range(chroma.size):
                cell = np.int16(upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1])
                chroma[x] = np.float32(cell) * scale


def _compute_statistics(image: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return `image` as [H, 3 * W], its mean, and the gain that standardizes it."""
    rows = image.reshape(len(image), -1)
    rows.flags.writeable = False  # so that one specialization serves writable and read-only images
    total, sum_of_squares = _sum_pixels(rows)
    mean = total / image.size
    return rows, mean, 1 / (max(sum_of_squares / image.size - mean**2, 0) ** 0.5 + CONTRAST_EPSILON)


def standardize_image(image: np.ndarray) -> tuple[np.ndarray]:
    """Standardize a uint8 BGR `image` [H,W,3] for the paper's networks.

    Returns:
        One float32 array [3,H,W] with a zero border of PATCH_SIZE // 2, which the valid convolutions remove.
    """
    _, mean, gain = _compute_statistics(image)
    planes = (image.transpose(2, 0, 1) - np.float32(mean)) * np.float32(gain)
    return (np.pad(planes, ((0, 0), (PATCH_SIZE // 2,) * 2, (PATCH_SIZE // 2,) * 2)),)


class Prepare:
    """Converts uint8 BGR images of `shape` [H,W,3] to float32 planes [plane_count, grid height, grid width].

    Each call overwrites the previous output.
    """

    def __init__(self, shape: tuple[int, ...], plane_count: int, pool: ThreadPool) -> None:
        rows, columns = compute_grid_size(shape[0]), compute_grid_size(shape[1])
        self._pool = pool.limit_for_duration(PIXEL_NANOSECONDS * shape[0] * shape[1])
        self._planes = np.empty((plane_count, rows, columns), np.float32)
        self._scratch = np.empty((pool.count, 2, 3, 2 * columns), np.int16)

    def __call__(self, image: np.ndarray) -> tuple[np.ndarray]:
        rows, mean, gain = _compute_statistics(image)
        self._pool.run_partitioned(
            self._planes.shape[1],
            lambda thread_index, start, stop: _fill_planes(
                start, stop, rows, mean, gain, self._scratch[thread_index], self._planes
            ),
        )
        return (self._planes,)
