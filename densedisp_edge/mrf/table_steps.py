"""Steps for a pairwise table V [L, L] with edge weights w, in float32 or float64.

Each step computes the min-sum message from a belief h:

    m[l] = t[l] - min(t),   where t[l] = min over k of (h[k] + w * V(k, l))

`DenseStep` takes O(L^2) operations for any table, `BandedStep` O(L * band width), and `LinearStep` O(L). Against the
axis, V is transposed, so each table has a leading direction axis: 0 along the axis and 1 against it. Each step also
tracks the minimizing k; if `backpointers` is None, the compiler eliminates that code. Padding lanes have infinite
beliefs, so they are never the minimizer.
"""

from typing import Any, NamedTuple

import numpy as np

from densedisp_edge.cpu.simd import (
    Vector,
    VectorWidth,
    broadcast,
    convert_indices,
    create_permutation,
    extract_lane,
    get_vector_width,
    inlined,
    iterate_blocks,
    lane_indices,
    load,
    minimum,
    multiply_add,
    reduce_min,
    store,
    where,
)
from densedisp_edge.mrf.sweep import Backpointers, EdgeBatch, Wavefront, locate_edge

MinAndArgmin = tuple[Vector, Vector]  # running minima, and their source labels as floats

WIDTH_8 = get_vector_width(8, False)
# For runs of 2, 4 and 8 lanes: the nearest lane in the other half of each lane's run.
_SCAN_SOURCE_LANES = [1, 0, 3, 2, 5, 4, 7, 6], [2, 2, 1, 1, 6, 6, 5, 5], [4, 4, 4, 4, 3, 3, 3, 3]
_permute_in_2, _permute_in_4, _permute_in_8 = map(create_permutation, _SCAN_SOURCE_LANES)


@inlined
def load_edge_weight(weights: np.ndarray, edges: EdgeBatch, line: int) -> Any:
    """Return the weight of a scanline's edge from `weights` [pixel], or 1 if `weights` is empty."""
    return weights[locate_edge(weights, edges, line)] if weights.size else weights.dtype.type(1)


@inlined
def find_row_min(array: np.ndarray, row: int, reference: np.ndarray, width: VectorWidth) -> Any:
    """Return the minimum of `array[row]`, over as many lanes as the last axis of `reference` has."""
    minima = broadcast(array, np.inf, width)
    for lane in iterate_blocks(reference, width):
        minima = minimum(minima, load(array, (row, lane), width))
    return reduce_min(minima)


@inlined
def find_first_label(array: np.ndarray, row: int, value: Any, reference: np.ndarray, width: VectorWidth) -> Any:
    """Return, as a float, the lowest lane at which `array[row]` equals `value`. `reference` gives the lane count."""
    labels = broadcast(array, np.inf, width)
    for lane in iterate_blocks(reference, width):
        labels = minimum(
            labels, where(load(array, (row, lane), width) == value, lane_indices(array, width) + lane, np.inf)
        )
    return reduce_min(labels)


@inlined
def _update_min(best: MinAndArgmin, candidate: Vector, source_label: Any) -> MinAndArgmin:
    """Replace the lanes of `best` in which `candidate` is strictly lower."""
    is_lower = candidate < best[0]
    return minimum(candidate, best[0]), where(is_lower, source_label, best[1])


@inlined
def _store_message(
    best: MinAndArgmin, wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers | None, line: int, lane: int
) -> None:
    store(wavefront.messages, (line, lane), best[0])
    if backpointers is not None:
        store(
            backpointers.sources,
            (np.uintp(edges.is_reverse), edges.visit_index + line, lane),
            convert_indices(best[1], backpointers.sources),
        )


@inlined
def _normalize_messages(
    wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers | None, width: VectorWidth
) -> None:
    """Subtract each message's minimum, and record its label."""
    messages = wavefront.messages
    for line in range(len(edges.line_starts)):
        min_value = find_row_min(messages, line, messages, width)
        if backpointers is not None:
            backpointers.argmins[np.uintp(edges.is_reverse), edges.visit_index + line] = find_first_label(
                messages, line, min_value, messages, width
            )
        for lane in iterate_blocks(messages, width):
            store(messages, (line, lane), load(messages, (line, lane), width) - min_value)


class DenseStep(NamedTuple):
    """The step for an arbitrary table."""

    tiles: np.ndarray  # [direction, block, k, lane in block]: V(k, l), split into blocks of l
    weights: np.ndarray  # [pixel], or empty

    def compute_messages(
        self, wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers | None, width: VectorWidth
    ) -> None:
        """Compute the messages of two scanlines at a time, because loading the table is otherwise the bottleneck."""
        line_count, beliefs = len(edges.line_starts), wavefront.beliefs
        for block, lane in enumerate(iterate_blocks(wavefront.messages, width)):
            tile = self.tiles[np.uintp(edges.is_reverse), block]
            for line in range(0, line_count, 2):
                next_line = min(line + 1, line_count - 1)
                weight, next_weight = (
                    load_edge_weight(self.weights, edges, line),
                    load_edge_weight(self.weights, edges, next_line),
                )
                source = broadcast(tile, 0, width)
                best = next_best = broadcast(tile, np.inf, width), source
                for k in range(len(tile)):
                    row = load(tile, (k,), width)
                    best = _update_min(best, multiply_add(row, weight, beliefs[np.uintp(line), np.uintp(k)]), source)
                    candidate = multiply_add(row, next_weight, beliefs[np.uintp(next_line), np.uintp(k)])
                    next_best, source = _update_min(next_best, candidate, source), source + 1
                _store_message(best, wavefront, edges, backpointers, line, lane)
                _store_message(next_best, wavefront, edges, backpointers, next_line, lane)
        _normalize_messages(wavefront, edges, backpointers, width)


class BandedStep(NamedTuple):
    """The step for a table that equals its maximum wherever |k - l| > radius. The Potts model has radius 0."""

    diagonals: np.ndarray  # [direction, tap, l]: V(l + tap - radius, l), with 2 * radius + 1 taps
    max_penalty: float
    weights: np.ndarray  # [pixel], or empty

    def compute_messages(
        self, wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers | None, width: VectorWidth
    ) -> None:
        """Minimize over the band, and over a jump from the belief's argmin that costs `max_penalty`."""
        beliefs, diagonals = wavefront.beliefs, self.diagonals[np.uintp(edges.is_reverse)]
        radius = len(diagonals) // 2
        for line in range(len(edges.line_starts)):
            weight = load_edge_weight(self.weights, edges, line)
            min_belief = find_row_min(beliefs, line, wavefront.messages, width)
            argmin = find_first_label(beliefs, line, min_belief, wavefront.messages, width)
            jump = broadcast(beliefs, self.max_penalty * weight + min_belief, width), broadcast(beliefs, argmin, width)
            for lane in iterate_blocks(wavefront.messages, width):
                best, source = jump, lane_indices(beliefs, width) + (lane - radius)
                for tap in range(len(diagonals)):
                    candidate = multiply_add(
                        load(diagonals, (tap, lane), width), weight, load(beliefs, (line, lane + tap - radius), width)
                    )
                    best, source = _update_min(best, candidate, source), source + 1
                _store_message(best, wavefront, edges, backpointers, line, lane)
        _normalize_messages(wavefront, edges, backpointers, width)


@inlined
def _load_stage_costs(
    stage_costs: np.ndarray, direction: int, first_stage: int, weight: Any
) -> tuple[Vector, Vector, Vector]:
    """Return the weighted costs of three consecutive stages."""
    return (
        load(stage_costs, (direction, first_stage), WIDTH_8) * weight,
        load(stage_costs, (direction, first_stage + 1), WIDTH_8) * weight,
        load(stage_costs, (direction, first_stage + 2), WIDTH_8) * weight,
    )


@inlined
def _propagate_carry(
    best: MinAndArgmin,
    carry: MinAndArgmin,
    lane_costs: Vector,
    block_cost: Vector,
    end_lane: int,
    reference: np.ndarray,
) -> tuple[MinAndArgmin, MinAndArgmin]:
    """Return a block of 8 labels updated by the `carry` from the preceding block, and the carry for the next block.

    `lane_costs` is the cost from the carry's label to each lane, and `block_cost` that across the whole block. The new
    carry does not depend on the updated block, which shortens the dependency chain. `reference` gives the dtype.
    """
    block_end = (
        broadcast(reference, extract_lane(best[0], end_lane), WIDTH_8),
        broadcast(reference, extract_lane(best[1], end_lane), WIDTH_8),
    )
    return _update_min(best, carry[0] + lane_costs, carry[1]), _update_min(block_end, carry[0] + block_cost, carry[1])


def compute_stage_offsets() -> np.ndarray:
    """Return l - k for each stage of `LinearStep` and each lane of a block, as integers [7, 8].

    Stages 0 to 2 are the scan within a block. Stages 3 and 4 lead into a block from the lower and the higher adjacent
    block, and stages 5 and 6 cross a whole block upward and downward.
    """
    lanes = np.arange(8)
    return np.stack(
        [*(lanes - sources for sources in _SCAN_SOURCE_LANES), lanes + 1, lanes - 8, np.full(8, 8), np.full(8, -8)]
    )


class LinearStep(NamedTuple):
    """The step for V(k, l) = min(slope * |l - k|, max_penalty), where the slope may depend on the sign of l - k.

    This is a one-dimensional distance transform, computed as a parallel prefix scan. Once a run of labels has been
    transformed, its best candidate for any outside label passes through its nearer end. Runs of 2, 4 and 8 lanes are
    therefore merged at their adjacent ends, and the ends of the blocks are then carried upward and downward.
    """

    stage_costs: np.ndarray  # [direction, stage, lane in block]: untruncated V at `compute_stage_offsets()`
    max_penalty: float
    weights: np.ndarray  # [pixel], or empty

    def compute_messages(
        self, wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers | None, width: VectorWidth
    ) -> None:
        """Compute the messages. Subtracting min(h) first normalizes them, because V is nonnegative and V(l, l) = 0."""
        beliefs, messages, sources = wavefront.beliefs, wavefront.messages, wavefront.scratch
        direction = np.uintp(edges.is_reverse)
        initial_carry = broadcast(beliefs, np.inf, WIDTH_8), broadcast(beliefs, 0, WIDTH_8)
        for line in range(len(edges.line_starts)):
            weight = load_edge_weight(self.weights, edges, line)
            min_belief = find_row_min(beliefs, line, messages, width)
            argmin = find_first_label(beliefs, line, min_belief, messages, width)
            costs_in_2, costs_in_4, costs_in_8 = _load_stage_costs(self.stage_costs, direction, 0, weight)
            costs_from_lower, costs_from_higher, upward_cost = _load_stage_costs(self.stage_costs, direction, 3, weight)
            carry = initial_carry
            for lane in iterate_blocks(messages, WIDTH_8):
                best = load(beliefs, (line, lane), WIDTH_8) - min_belief, lane_indices(beliefs, WIDTH_8) + lane
                best = _update_min(best, _permute_in_2(best[0]) + costs_in_2, _permute_in_2(best[1]))
                best = _update_min(best, _permute_in_4(best[0]) + costs_in_4, _permute_in_4(best[1]))
                best = _update_min(best, _permute_in_8(best[0]) + costs_in_8, _permute_in_8(best[1]))
                best, carry = _propagate_carry(best, carry, costs_from_lower, upward_cost, 7, beliefs)
                store(messages, (line, lane), best[0])
                if backpointers is not None:
                    store(sources, (lane,), best[1])
            carry, jump = initial_carry, broadcast(beliefs, self.max_penalty * weight, WIDTH_8)
            downward_cost = load(self.stage_costs, (direction, 6), WIDTH_8) * weight
            for lane in range(messages.shape[1] - 8, -1, -8):
                best = load(messages, (line, lane), WIDTH_8), load(sources, (lane,), WIDTH_8)
                best, carry = _propagate_carry(best, carry, costs_from_higher, downward_cost, 0, beliefs)
                _store_message(_update_min(best, jump, argmin), wavefront, edges, backpointers, line, lane)
            if backpointers is not None:
                backpointers.argmins[direction, edges.visit_index + line] = argmin
