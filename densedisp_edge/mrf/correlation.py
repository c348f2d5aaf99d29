"""The matching costs of the Match operator, and their gradient.

    cost[y, x, l] = UNCORRELATED_COST - (dot(left[y, x], right[y, x - l]) >> COST_SHIFT)

The cost is OUT_OF_VIEW_COST where x < l. Quantized features are integers, stored as int16 for inference and as float32
for training, in the layout [H, C, W]. The rows of the right view are mirrored and then zero-padded, so that the
candidates of a left pixel are contiguous and in label order: `right[y, x - l]` is at index W - 1 - x + l.
"""

from typing import NamedTuple

import numpy as np

from densedisp_edge.cpu.simd import (
    Vector,
    VectorWidth,
    broadcast,
    inlined,
    kernel,
    lane_indices,
    load,
    maximum,
    reduce_sum,
    shift_right,
    store,
    where,
)
from densedisp_edge.mrf.constants import COST_SHIFT, FEATURE_EPSILON, FEATURE_SCALE, OUT_OF_VIEW_COST, UNCORRELATED_COST

CHANNEL_UNROLL = 8
PADDING_COST = 8192  # high enough that a padding lane is never the minimum, even after reweighting


@kernel
def quantize_row(features: np.ndarray, y: int, mirror: bool, scales: np.ndarray, output: np.ndarray) -> None:
    """Scale the feature vectors of one image row to the length FEATURE_SCALE, and round them.

    Args:
        features: float32 [C, H, W].
        y: Index of the row.
        mirror: Whether to reverse the order of the columns.
        scales: Scratch, float32 [W].
        output: int16 [C, at least W].
    """
    channels, _, columns = features.shape
    for x in range(columns):
        scales[x] = FEATURE_EPSILON
    for channel in range(channels):
        values = features[channel, y]
        for x in range(columns):
            scales[x] += values[x] * values[x]
    for x in range(columns):
        scales[x] = np.float32(FEATURE_SCALE) / np.sqrt(scales[x])
    for channel in range(channels):
        values, output_row = features[channel, y], output[channel]
        if mirror:
            for x in range(columns):
                output_row[np.uintp(columns - 1 - x)] = np.int32(np.rint(values[x] * scales[x]))
        else:
            for x in range(columns):
                output_row[x] = np.int32(np.rint(values[x] * scales[x]))


@inlined
def _multiply_channel(
    left: np.ndarray, right: np.ndarray, y: int, channel: int, x: int, right_start: int, width: VectorWidth
) -> Vector:
    return load(right, (y, channel, right_start), width) * left[np.uintp(y), np.uintp(channel), np.uintp(x)]


@inlined
def compute_pixel_costs(
    left: np.ndarray, right: np.ndarray, y: int, x: int, first_label: int, width: VectorWidth
) -> Vector:
    """Return the costs of pixel (y, x) for one vector of consecutive labels, starting at `first_label`."""
    right_start = left.shape[2] - 1 - x + first_label
    dots = broadcast(left, 0, width)
    channels = left.shape[1]
    for group in range(channels // CHANNEL_UNROLL):
        for offset in range(CHANNEL_UNROLL):
            dots = dots + _multiply_channel(left, right, y, group * CHANNEL_UNROLL + offset, x, right_start, width)
    for channel in range(channels - channels % CHANNEL_UNROLL, channels):
        dots = dots + _multiply_channel(left, right, y, channel, x, right_start, width)
    is_out_of_view = lane_indices(left, width) > x - first_label
    return where(is_out_of_view, OUT_OF_VIEW_COST, UNCORRELATED_COST - shift_right(dots, COST_SHIFT))


class CorrelationSource(NamedTuple):
    """The source of a sweep along rows that computes each row's costs on demand, so that they are still in cache."""

    values: np.ndarray  # int16 [pixel, lane]: receives the costs
    left: np.ndarray  # int16 [H, C, W]
    right: np.ndarray  # int16 [H, C, at least W + lane], mirrored
    label_count: int

    def compute_costs(self, start_row: int, stop_row: int, width: VectorWidth) -> None:
        """Fill `values` for a range of image rows. The padding lanes receive PADDING_COST."""
        left, columns = self.left, self.left.shape[2]
        padding = where(lane_indices(left, width) > self.label_count - 1, broadcast(left, PADDING_COST, width), 0)
        for y in range(start_row, stop_row):
            for x in range(columns):
                store(
                    self.values,
                    (y * columns + x,),
                    maximum(compute_pixel_costs(left, self.right, y, x, 0, width), padding),
                )


@kernel
def correlate(left: np.ndarray, right: np.ndarray, costs: np.ndarray, width: VectorWidth) -> None:
    """Fill `costs` [H, W, L] from `left` [H, C, W] and the mirrored `right` [H, C, W + L]. `width` has L lanes."""
    for y in range(costs.shape[0]):
        for x in range(costs.shape[1]):
            store(costs, (y, x), compute_pixel_costs(left, right, y, x, 0, width))


@kernel
def correlate_backward(
    left: np.ndarray,
    right: np.ndarray,
    costs_grad: np.ndarray,
    left_grad: np.ndarray,
    right_grad: np.ndarray,
    width: VectorWidth,
) -> None:
    """Backpropagate through `correlate`: fill `left_grad`, and accumulate into the mirrored `right_grad`.

    Out-of-view costs need no mask, because they correspond to the zero padding of `right` and `right_grad`.
    """
    rows, channels, columns = left.shape
    for y in range(rows):
        for x in range(columns):
            dots_grad = load(costs_grad, (y, x), width) * -(0.5**COST_SHIFT)
            for channel in range(channels):
                index = (y, channel, columns - 1 - x)
                left_grad[y, channel, x] = reduce_sum(dots_grad * load(right, index, width))
                store(right_grad, index, load(right_grad, index, width) + dots_grad * left[y, channel, x])
