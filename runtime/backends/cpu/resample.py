"""The Downsample and Upsample operators on a CPU."""

import numpy as np

from densedisp_edge.cpu.buffer_pool import BufferPool
from densedisp_edge.cpu.simd import kernel
from densedisp_edge.genotype import compute_downsampled_size


@kernel
def _downsample(image: np.ndarray, column_sums: np.ndarray, coarse: np.ndarray) -> None:
    """Average 2x2 cells of interleaved BGR rows. For an odd width, `column_sums` has room to repeat the last pixel."""
    for y in range(len(coarse)):
        upper, lower, row = image[2 * y], image[min(2 * y + 1, len(image) - 1)], coarse[y]
        for x in range(upper.size):
            column_sums[x] = np.uint16(upper[x]) + np.uint16(lower[x])
        for x in range(upper.size, column_sums.size):
            column_sums[x] = column_sums[x - 3]
        for x in range(row.size // 3):
            for channel in range(3):
                row[3 * x + channel] = (
                    np.uint16(column_sums[6 * x + channel] + column_sums[6 * x + 3 + channel] + np.uint16(2)) >> 2
                )


@kernel
def _upsample(coarse: np.ndarray, gain: np.float32, fine: np.ndarray) -> None:
    for y in range(len(fine)):
        source, row = coarse[y // 2], fine[y]
        for x in range(row.size // 2):
            row[2 * x] = row[2 * x + 1] = gain * source[x]
        row[row.size - 1] = gain * source[source.size - 1]


class Downsample:
    """Halves uint8 BGR images of `shape` [H,W,3], rounding the size up. Each call overwrites the previous output."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._output = np.empty((compute_downsampled_size(shape[0]), compute_downsampled_size(shape[1]), 3), np.uint8)
        self._column_sums = np.empty(6 * compute_downsampled_size(shape[1]), np.uint16)

    def __call__(self, image: np.ndarray) -> tuple[np.ndarray]:
        rows = image.reshape(len(image), -1)
        rows.flags.writeable = False  # so that one specialization serves writable and read-only images
        _downsample(rows, self._column_sums, self._output.reshape(len(self._output), -1))
        return (self._output,)


class Upsample:
    """Upsamples disparity, which it doubles, and confidence to new arrays of `shape` [H,W], by nearest neighbor."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._output_buffers = BufferPool(shape[:2], np.float32)

    def __call__(self, disparity: np.ndarray, confidence: np.ndarray, image: np.ndarray) -> tuple[np.ndarray, ...]:
        outputs = self._output_buffers.acquire(), self._output_buffers.acquire()
        _upsample(disparity, np.float32(2), outputs[0])
        _upsample(confidence, np.float32(1), outputs[1])
        return outputs
