"""Winner-takes-all label selection, sub-pixel interpolation, and the cues for the refinement head.

The last sweep reduces each pixel's beliefs to a *winner record* of four int16 values:

    0  the label with the lowest belief; the lowest label on a tie
    1  the margin: the lowest belief two or more labels away, minus the winner's; at most MAX_MARGIN
    2  the belief of label - 1, minus the winner's; 0 if the winner is the first or last label
    3  the same for label + 1

A row of records is flattened to [4 * W], so field f of pixel x is `winners[4 * x + f]`.
"""

from typing import NamedTuple

import numpy as np

from densedisp_edge.cpu.simd import (
    Vector,
    VectorWidth,
    extract_lane,
    find_first_true,
    inlined,
    kernel,
    lane_indices,
    maximum,
    reduce_min,
    store,
    where,
)
from densedisp_edge.mrf.constants import COST_UNIT, CUES, MARGIN_UNIT, MAX_MARGIN, STEP_SOFTNESS
from densedisp_edge.mrf.correlation import compute_pixel_costs
from densedisp_edge.mrf.penalty_steps import INFINITE_BELIEF

MARGIN, COST, SLOPE, CURVATURE, OFFSET, OCCLUSION, STEP_X, STEP_Y = range(len(CUES))


class WinnerTakesAllSink(NamedTuple):
    """The sink of the last sweep, which stores winner records instead of beliefs."""

    winners: np.ndarray  # int16 [pixel, 4]
    label_count: int

    def write_beliefs(self, pixel: int, stride: int, lane: int, beliefs: Vector, width: VectorWidth) -> None:
        """Store the winner record of `pixel`. `beliefs` spans the label axis."""
        min_belief = reduce_min(beliefs)
        label = find_first_true(beliefs == min_belief)
        distance = lane_indices(self.winners, width) - label
        second_min = reduce_min(where(maximum(distance, 0 - distance) > 1, beliefs, INFINITE_BELIEF))
        is_interior, record = 0 < label < self.label_count - 1, self.winners[np.uintp(pixel)]
        record[0] = label
        record[1] = min(second_min - min_belief, MAX_MARGIN)
        record[2] = extract_lane(beliefs, label - is_interior) - min_belief
        record[3] = extract_lane(beliefs, label + is_interior) - min_belief


@inlined
def _compute_subpixel_offset(winners: np.ndarray, x: int) -> np.float32:
    """Return the offset in labels by equiangular interpolation. The added 2 avoids division by zero."""
    lower, upper = np.float32(winners[4 * x + 2]), np.float32(winners[4 * x + 3])
    return (lower - upper) / (np.float32(2) * max(lower, upper) + np.float32(2))


@inlined
def _apply_softsign(difference: np.float32) -> np.float32:
    return difference / (np.float32(1) + np.float32(STEP_SOFTNESS) * abs(difference))


@inlined
def _compute_disparity_cues(winners: np.ndarray, y: int, disparity: np.ndarray, cues: np.ndarray) -> None:
    """Fill row `y` of `disparity` and of the offset, margin, step_x and step_y cues."""
    row_winners, upper_winners, row = winners[y], winners[max(y - 1, 0)], disparity[y]
    offset, margin, step_x, step_y = cues[OFFSET, y], cues[MARGIN, y], cues[STEP_X, y], cues[STEP_Y, y]
    for x in range(row.size):
        offset[x] = _compute_subpixel_offset(row_winners, x)
        row[x] = np.float32(row_winners[4 * x]) + offset[x]
        margin[x] = np.float32(row_winners[4 * x + 1]) * np.float32(1 / MARGIN_UNIT)
    for x in range(row.size):
        # The upper row's disparity is recomputed, because that row may belong to another thread.
        step_y[x] = _apply_softsign(
            row[x] - (np.float32(upper_winners[4 * x]) + _compute_subpixel_offset(upper_winners, x))
        )
    step_x[0] = 0
    for x in range(row.size - 1):
        step_x[x + 1] = _apply_softsign(row[x + 1] - row[x])


@inlined
def _compute_occlusion_cue(winners: np.ndarray, z_buffer: np.ndarray, occlusion: np.ndarray) -> None:
    """Fill one row of the occlusion cue, by projecting the labels into the right view."""
    for x in range(occlusion.size):
        # Of the left pixels that project to one right pixel, the last has the highest label.
        z_buffer[np.uintp(max(x - winners[4 * x], 0))] = winners[4 * x]
    for x in range(occlusion.size):
        occlusion[x] = z_buffer[np.uintp(max(x - winners[4 * x], 0))] - winners[4 * x]
    for x in range(occlusion.size):
        occlusion[x] = _apply_softsign(occlusion[x]) if np.int32(x) > winners[4 * x] else np.float32(-1)


@inlined
def _compute_cost_cues(winners: np.ndarray, windows: np.ndarray, label_count: int, cues: np.ndarray, y: int) -> None:
    """Fill row `y` of the cost, slope and curvature cues. `windows` has 4 costs a pixel, from max(label - 1, 0) on."""
    cost, slope, curvature, scale = (cues[COST, y], cues[SLOPE, y], cues[CURVATURE, y], np.float32(1 / COST_UNIT))
    for x in range(cost.size):
        label, lower = winners[4 * x], np.float32(windows[4 * x]) * scale
        second, third = np.float32(windows[4 * x + 1]) * scale, np.float32(windows[4 * x + 2]) * scale
        center, upper = (second, third) if label > 0 else (lower, second)
        upper = upper if label < label_count - 1 else center
        cost[x], slope[x], curvature[x] = center, lower - upper, lower + upper - center - center


@kernel
def compute_disparity_and_cues(
    start_row: int,
    stop_row: int,
    winners: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    label_count: int,
    scratch: np.ndarray,
    disparity: np.ndarray,
    cues: np.ndarray,
    window_width: VectorWidth,
) -> None:
    """Compute the outputs of the Match operator for a range of rows.

    With c the pixel's matching costs divided by COST_UNIT, and l its label, the cues are:

        margin          the winner's margin, divided by MARGIN_UNIT
        cost            c[l]
        slope           c[l - 1] - c[l + 1], with the indices clamped to the label range
        curvature       c[l - 1] + c[l + 1] - 2 * c[l]
        offset          the sub-pixel offset
        hidden          softsign of the highest label that projects to the same right pixel, minus l; -1 if x <= l
        step_x, step_y  softsign of the disparity minus that of the left or the upper neighbor

    Args:
        start_row: First row to compute.
        stop_row: End of the range of rows, exclusive.
        winners: Winner records, int16 [H, 4 * W].
        left: Quantized features, int16 [H, C, W]. The costs are recomputed, as the sweeps may have overwritten them.
        right: Quantized features, mirrored and padded.
        label_count: Number of labels, without padding.
        scratch: int16 [4 * W].
        disparity: Output in labels, float32 [H, W].
        cues: Output, float32 [8, H, W].
        window_width: A vector width of 4 lanes.
    """
    for y in range(start_row, stop_row):
        row_winners = winners[y]
        _compute_disparity_cues(winners, y, disparity, cues)
        _compute_occlusion_cue(row_winners, scratch, cues[OCCLUSION, y])
        for x in range(disparity.shape[1]):
            store(
                scratch,
                (4 * x,),
                compute_pixel_costs(left, right, np.uintp(y), x, max(row_winners[4 * x] - 1, 0), window_width),
            )
        _compute_cost_cues(row_winners, scratch, label_count, cues, y)
