"""The step of the Match operator, which is SGM's with per-edge penalties, and its transpose.

Each edge has three penalties: P_up and P_down for a label change of +1 and -1 along the axis, which generalize SGM's
P1, and P_jump for any change, which is SGM's P2. From a belief h, the message along the axis is

    m[l] = min(h[l], h[l - 1] + P_up, h[l + 1] + P_down, min(h) + P_jump) - min(h)

Against the axis, P_up and P_down are swapped. All values are integers, stored as int16 for inference and as float32
for training. The vector width must span the label axis.
"""

from typing import NamedTuple

import numpy as np

from densedisp_edge.cpu.simd import (
    Vector,
    VectorWidth,
    broadcast,
    convert_indices,
    find_first_true,
    lane_indices,
    load,
    minimum,
    reduce_min,
    reduce_sum,
    shift_lanes_down,
    shift_lanes_up,
    shift_right,
    store,
    where,
)
from densedisp_edge.mrf.constants import PENALTIES_PER_AXIS
from densedisp_edge.mrf.sweep import Backpointers, EdgeBatch, Wavefront, locate_edge, prefetch_backpointers

INFINITE_BELIEF = 16384  # for an out-of-range label; adding a penalty to it does not overflow int16
# The transition codes in `Backpointers.sources`. The lowest code wins a tie.
SAME_LABEL, FROM_LOWER, FROM_HIGHER, FROM_ARGMIN = range(4)


class PenaltyStep(NamedTuple):
    """The forward step for one axis."""

    penalties: np.ndarray  # [3, pixel]: P_up, P_down and P_jump

    def reweight_belief(self, belief: Vector, opposite: Vector) -> Vector:
        """Return the reweighted belief, rounded down so that int16 and float32 give the same result."""
        return shift_right(belief + opposite, 1) - opposite

    def compute_messages(
        self, wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers | None, width: VectorWidth
    ) -> None:
        """Compute the message of each active scanline, and record its transitions unless `backpointers` is None."""
        direction = np.uintp(edges.is_reverse)
        if len(edges.line_starts):
            for plane in range(PENALTIES_PER_AXIS):
                locate_edge(self.penalties[plane], edges, 0)  # only for its prefetch
        for line in range(len(edges.line_starts)):
            edge = np.uintp(edges.line_starts[np.uintp(line)] + edges.pixel_offset)
            belief = load(wavefront.beliefs, (line,), width)
            from_lower = shift_lanes_up(belief, INFINITE_BELIEF) + self.penalties[direction, edge]
            from_higher = (
                shift_lanes_down(belief, INFINITE_BELIEF) + self.penalties[np.uintp(not edges.is_reverse), edge]
            )
            min_belief = reduce_min(belief)
            message = minimum(minimum(belief, minimum(from_lower, from_higher)) - min_belief, self.penalties[2, edge])
            store(wavefront.messages, (line,), message)
            if backpointers is not None:
                min_cost = message + min_belief
                code = where(min_cost == from_higher, FROM_HIGHER, broadcast(wavefront.beliefs, FROM_ARGMIN, width))
                code = where(min_cost == belief, SAME_LABEL, where(min_cost == from_lower, FROM_LOWER, code))
                store(
                    backpointers.sources,
                    (direction, edges.visit_index + line),
                    convert_indices(code, backpointers.sources),
                )
                backpointers.argmins[direction, edges.visit_index + line] = find_first_true(belief == min_belief)


class PenaltyGradientStep(NamedTuple):
    """The transpose of `PenaltyStep`, in float32."""

    penalties_grad: np.ndarray  # [3, pixel]; accumulated
    rho: float

    def reweight_belief(self, belief: Vector, opposite: Vector) -> Vector:
        """Return the transpose of the reweighting. `compute_messages` applies the factor `rho`."""
        return belief - opposite

    def compute_messages(
        self, wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers, width: VectorWidth
    ) -> None:
        """Map the gradient of each message, in `wavefront.beliefs`, to that of its belief, in `wavefront.messages`."""
        direction = np.uintp(not edges.is_reverse)  # of the original message; its gradient travels the opposite way
        for line in range(len(edges.line_starts)):
            prefetch_backpointers(backpointers, direction, edges, line)
            edge, grad = edges.line_starts[line] + edges.pixel_offset, load(wavefront.beliefs, (line,), width)
            code = convert_indices(
                load(backpointers.sources, (direction, edges.visit_index + line), width), wavefront.beliefs
            )
            lower_grad, higher_grad = where(code == FROM_LOWER, grad, 0), where(code == FROM_HIGHER, grad, 0)
            self.penalties_grad[direction, edge] += reduce_sum(lower_grad)
            self.penalties_grad[np.uintp(edges.is_reverse), edge] += reduce_sum(higher_grad)
            self.penalties_grad[2, edge] += reduce_sum(where(code == FROM_ARGMIN, grad, 0))
            # A jump adds min(h) and the normalization subtracts it, so a jump contributes no gradient to h.
            belief_grad = (
                where(code == SAME_LABEL, grad, 0) + shift_lanes_down(lower_grad, 0) + shift_lanes_up(higher_grad, 0)
            )
            is_argmin = (
                lane_indices(wavefront.beliefs, width) == backpointers.argmins[direction, edges.visit_index + line]
            )
            argmin_grad = where(is_argmin, broadcast(wavefront.beliefs, reduce_sum(belief_grad), width), 0)
            store(wavefront.messages, (line,), (belief_grad - argmin_grad) * self.rho)
