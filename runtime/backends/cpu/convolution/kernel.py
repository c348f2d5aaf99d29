"""The kernel that interprets a table of steps, row by row.

All tensors lie in one arena as [row, channel, margin + width + margin], with zeros in the margins as padding. Vectors
run along a row, so layers with few channels waste no lanes.
"""

from typing import Any

import numpy as np

from densedisp_edge.cpu.atomics import atomic_increment, read_clock_ticks, wait_until
from densedisp_edge.cpu.simd import (
    NATIVE_FLOAT_LANES,
    Vector,
    VectorWidth,
    broadcast,
    inlined,
    kernel,
    lane_indices,
    load,
    load_doubled,
    load_even,
    maximum,
    minimum,
    multiply_add,
    store,
    where,
)
from densedisp_edge.graph.layers import MAX_PADDING, RELU, SIGMOID

CHANNEL_BLOCK = 4  # output channels that are accumulated together
TILE_WIDTH = 3 * NATIVE_FLOAT_LANES  # columns; a block's accumulators fill 12 of the 16 or 32 vector registers
MARGIN = MAX_PADDING
CONVOLVE, DEPTHWISE, IMPORT, EXPORT = range(4)

# A tensor in the arena, in floats. A ring buffer holds only the last `ring_rows` of its `row_count` rows.
TENSOR_DTYPE = np.dtype([(name, "i8") for name in ("offset", "row_stride", "channel_stride", "ring_rows", "row_count")])
_STEP_INTEGERS = (
    *("kind", "output_channels", "width", "input_channels", "kernel_size", "stride", "dilation", "padding"),
    *("activation", "weight_offset"),
    "addend_scale",  # 0 without an addend, 1 for one of the output's size, 2 for one that is upsampled
    *("lead", "lag"),  # as in `schedule.Step`
)
STEP_DTYPE = np.dtype(
    [*((name, "i8") for name in _STEP_INTEGERS), *((name, TENSOR_DTYPE) for name in ("source", "addend", "target"))]
)
# One thread's part of a pass. It starts once `prerequisite_count` bands have finished.
BAND_DTYPE = np.dtype(
    [(name, "i8") for name in ("first_step", "stop_step", "start", "stop", "prerequisite_count", "input_index")]
)
CLAIMED_BANDS, FINISHED_BANDS = 0, 16  # indices of two counters, on separate cache lines


@inlined
def _get_row_offset(tensor: Any, y: int) -> int:
    return tensor.offset + y % tensor.ring_rows * tensor.row_stride


@inlined
def _compute_tap_offsets(step: Any, y: int, tap_offsets: np.ndarray) -> int:
    """Fill `tap_offsets` with the arena offset of each filter tap's input for output row `y`, and return their count.

    Taps outside the image point to the row of zeros at the start of the arena.
    """
    count, source = 0, step.source
    for kernel_y in range(step.kernel_size):
        row = y * step.stride + kernel_y * step.dilation - step.padding
        first, channel_stride = (
            (_get_row_offset(source, row), source.channel_stride) if 0 <= row < source.row_count else (MARGIN, 0)
        )
        for channel in range(step.input_channels):
            for kernel_x in range(step.kernel_size):
                tap_offsets[np.uintp(count)] = (
                    first + channel * channel_stride + kernel_x * step.dilation - step.padding
                )
                count += 1
    return count


@inlined
def _sigmoid(values: Vector) -> Vector:
    """Approximate exp(-x) as the 32nd power of a Taylor polynomial of exp(-x / 32), and return 1 / (1 + exp(-x))."""
    exponent = minimum(maximum(values, -16), 16) * (-1 / 32)
    power = 1 + exponent * (1 / 6)
    for order in range(5, 0, -1):
        power = 1 + power * exponent * (1 / order)
    for _ in range(5):
        power = power * power
    return 1 / (1 + power)


@inlined
def _store_tile(
    arena: np.ndarray, step: Any, row_offsets: tuple[int, int], channel: int, x: int, sums: Vector, tile: VectorWidth
) -> None:
    """Apply the addend and the activation, and store. `row_offsets` are those of the addend and the target."""
    addend, target = (
        row_offsets[0] + channel * step.addend.channel_stride,
        row_offsets[1] + channel * step.target.channel_stride,
    )
    if step.addend_scale == 1:
        sums = sums + load(arena, (addend + x,), tile)
    elif step.addend_scale == 2:
        sums = sums + load_doubled(arena, (addend + (x >> 1),), tile)
    if step.activation == RELU:
        sums = maximum(sums, 0)
    elif step.activation == SIGMOID:
        sums = _sigmoid(sums)
    # Two threads may write the same halo row concurrently, so only final values may be stored in it.
    if x + TILE_WIDTH > step.width:
        sums = where(lane_indices(arena, tile) < step.width - x, sums, 0)
    store(arena, (target + x,), sums)


@inlined
def _accumulate_tap(
    sums: tuple[Vector, ...], values: Vector, weights: np.ndarray, weight_index: int
) -> tuple[Vector, ...]:
    return (
        multiply_add(values, weights[np.uintp(weight_index)], sums[0]),
        multiply_add(values, weights[np.uintp(weight_index + 1)], sums[1]),
        multiply_add(values, weights[np.uintp(weight_index + 2)], sums[2]),
        multiply_add(values, weights[np.uintp(weight_index + 3)], sums[3]),
    )


@inlined
def _convolve(
    arena: np.ndarray,
    weights: np.ndarray,
    step: Any,
    row_offsets: tuple[int, int],
    tap_offsets: np.ndarray,
    tile: VectorWidth,
) -> None:
    """Compute one output row. A channel block's weights are [1 + tap, CHANNEL_BLOCK], with the biases first."""
    zero = broadcast(arena, 0, tile)
    for x in range(0, step.width, TILE_WIDTH):
        weight_index = step.weight_offset
        for first in range(0, step.output_channels, CHANNEL_BLOCK):
            sums = _accumulate_tap((zero, zero, zero, zero), zero + 1, weights, weight_index)
            weight_index += CHANNEL_BLOCK
            if step.stride == 1:
                for tap in range(len(tap_offsets)):
                    sums = _accumulate_tap(
                        sums, load(arena, (tap_offsets[tap] + x,), tile), weights, weight_index + CHANNEL_BLOCK * tap
                    )
            else:
                for tap in range(len(tap_offsets)):
                    sums = _accumulate_tap(
                        sums,
                        load_even(arena, (tap_offsets[tap] + 2 * x,), tile),
                        weights,
                        weight_index + CHANNEL_BLOCK * tap,
                    )
            weight_index += CHANNEL_BLOCK * len(tap_offsets)
            _store_tile(arena, step, row_offsets, first, x, sums[0], tile)
            _store_tile(arena, step, row_offsets, first + 1, x, sums[1], tile)
            _store_tile(arena, step, row_offsets, first + 2, x, sums[2], tile)
            _store_tile(arena, step, row_offsets, first + 3, x, sums[3], tile)


@inlined
def _convolve_depthwise(
    arena: np.ndarray,
    weights: np.ndarray,
    step: Any,
    row_offsets: tuple[int, int],
    tap_offsets: np.ndarray,
    tile: VectorWidth,
) -> None:
    """Compute one output row. A channel's weights are its bias, then one for each tap."""
    for channel in range(step.output_channels):
        channel_weights = weights[step.weight_offset + channel * (1 + len(tap_offsets)) :]
        for x in range(0, step.width, TILE_WIDTH):
            sums = broadcast(arena, channel_weights[0], tile)
            for tap in range(len(tap_offsets)):
                sums = multiply_add(load(arena, (tap_offsets[tap] + x,), tile), channel_weights[tap + 1], sums)
            _store_tile(arena, step, row_offsets, channel, x, sums, tile)
        for tap in range(len(tap_offsets)):
            tap_offsets[tap] += step.source.channel_stride * (
                tap_offsets[tap] >= step.source.offset - MARGIN
            )  # not the zero row


@inlined
def _copy_row(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for x in range(count):
        target[x] = source[x]


@inlined
def _run_band(
    steps: np.ndarray,
    start: int,
    stop: int,
    input_tensor: np.ndarray,
    arena: np.ndarray,
    weights: np.ndarray,
    tap_offsets: np.ndarray,
    step_ticks: np.ndarray,
    tile: VectorWidth,
    margin: VectorWidth,
) -> None:
    """Compute rows `start` to `stop` of each step, with the halo rows that they need. `input_tensor` is [C,H,W]."""
    first, now = start, read_clock_ticks() if len(step_ticks) else 0
    for step in steps:
        first = min(first, start - step.lag - step.lead)
    for current_row in range(first, stop):
        for index, step in enumerate(steps):
            y = current_row + step.lead
            if not max(start - step.lag, 0) <= y < step.target.row_count:
                continue
            target, channel_stride = _get_row_offset(step.target, y), step.target.channel_stride
            if step.kind == EXPORT:
                source = _get_row_offset(step.source, y)
                for channel in range(step.output_channels):
                    _copy_row(
                        arena[source + channel * step.source.channel_stride :],
                        arena[target + channel * channel_stride :],
                        step.width,
                    )
            elif step.kind == IMPORT:
                for channel in range(step.output_channels):
                    _copy_row(input_tensor[channel, y], arena[target + channel * channel_stride :], step.width)
            else:
                row_offsets = _get_row_offset(step.addend, y // max(step.addend_scale, 1)), target
                row_taps = tap_offsets[: _compute_tap_offsets(step, y, tap_offsets)]
                if step.kind == DEPTHWISE:
                    _convolve_depthwise(arena, weights, step, row_offsets, row_taps, tile)
                else:
                    _convolve(arena, weights, step, row_offsets, row_taps, tile)
            for channel in range(0 if step.kind == EXPORT else step.output_channels):
                store(arena, (target + channel * channel_stride - MARGIN,), broadcast(arena, 0, margin))
                store(arena, (target + channel * channel_stride + step.width,), broadcast(arena, 0, margin))
            if len(step_ticks):
                previous, now = now, read_clock_ticks()
                step_ticks[index] += now - previous


@kernel
def run_bands(
    bands: np.ndarray,
    counters: np.ndarray,
    steps: np.ndarray,
    inputs: tuple[np.ndarray, np.ndarray],
    arena: np.ndarray,
    weights: np.ndarray,
    tap_offsets: np.ndarray,
    step_ticks: np.ndarray,
    tile: VectorWidth,
    margin: VectorWidth,
) -> None:
    """Claim and compute `bands` in order until none is left. Every thread of the pool calls this.

    A thread waits only for bands that another has claimed, so any number of threads completes the work.

    Args:
        bands: BAND_DTYPE records.
        counters: Zeroed int64 values that the threads share, indexed by CLAIMED_BANDS and FINISHED_BANDS.
        steps: This thread's STEP_DTYPE records.
        inputs: The float32 [C,H,W] tensors that IMPORT steps copy.
        tap_offsets: This thread's int64 scratch space.
        step_ticks: Accumulates each step's clock ticks. Empty disables timing.
        tile, margin: The vector widths TILE_WIDTH and MARGIN.
    """
    index = atomic_increment(counters, CLAIMED_BANDS)
    while index < len(bands):
        band = bands[index]
        wait_until(counters, FINISHED_BANDS, band.prerequisite_count)
        band_steps, band_ticks = steps[band.first_step : band.stop_step], step_ticks[band.first_step : band.stop_step]
        _run_band(
            band_steps,
            band.start,
            band.stop,
            inputs[band.input_index],
            arena,
            weights,
            tap_offsets,
            band_ticks,
            tile,
            margin,
        )
        atomic_increment(counters, FINISHED_BANDS)
        index = atomic_increment(counters, CLAIMED_BANDS)
