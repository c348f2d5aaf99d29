"""The transpose of the steps in `table_steps`, computed from the backpointers alone.

Let g be the gradient of a message, p[l] the source label of its entry l, and q the label of its minimum. Then

    a = g, with sum(g) subtracted from a[q]              (the transpose of the normalization)
    dh[p[l]] += rho * a[l]        dV(p[l], l) += w * a[l]        dw += a[l] * V(p[l], l)

This is a scatter-add. For most labels, p[l] is either l or the jump source p[q], and those two cases are vectorized.
The remaining labels are compacted into a list and processed as scalars.
"""

from typing import NamedTuple

import numpy as np

from densedisp_edge.cpu.simd import (
    Vector,
    VectorWidth,
    broadcast,
    convert_indices,
    extract_lane,
    get_vector_width,
    inlined,
    iterate_blocks,
    lane_indices,
    load,
    multiply_add,
    reduce_sum,
    store,
    to_bitmask,
    where,
)
from densedisp_edge.mrf.sweep import Backpointers, EdgeBatch, Wavefront, locate_edge, prefetch_backpointers
from densedisp_edge.mrf.table_steps import WIDTH_8, load_edge_weight

_WIDTH_1, _WIDTH_4 = get_vector_width(1), get_vector_width(4)
# Lookup tables indexed by a byte: its bits, the indices of its set bits followed by the others, and its popcount.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SET_BIT_INDICES = np.argsort(1 - _BITS, axis=1, kind="stable").astype(np.uint16)
_POPCOUNTS = _BITS.sum(1).astype(np.uint8)


@inlined
def _accumulate_scaled(array: np.ndarray, index: int, values: Vector, factor: float, width: VectorWidth) -> None:
    store(array, (index,), multiply_add(values, factor, load(array, (index,), width)))


@inlined
def _list_set_bits(bitmap: np.ndarray, indices: np.ndarray, padding_index: int) -> int:
    """Write the indices of the set bits, then `padding_index` four times, and return the number of set bits.

    There is no data-dependent branch to mispredict.
    """
    count = 0
    for byte_index in range(len(bitmap)):
        store(indices, (count,), load(_SET_BIT_INDICES, (bitmap[byte_index],), WIDTH_8) + 8 * byte_index)
        count += _POPCOUNTS[bitmap[byte_index]]
    store(indices, (count,), broadcast(indices, padding_index, _WIDTH_4))
    return count


class TableGradientStep(NamedTuple):
    """The gradient step for one axis and partition, for any form of table.

    `table[direction]` is a flattened array [L + 1, lane]: V(k, l), followed by a row for its diagonal V(l, l).
    """

    table: np.ndarray  # [direction, (L + 1) * lane]
    weights: np.ndarray  # [pixel], or empty
    table_grad: np.ndarray  # like `table`; accumulated
    weights_grad: np.ndarray  # like `weights`; accumulated
    rho: float
    scatter_bitmap: np.ndarray  # scratch, uint8 [lane / 8]: the labels that need the scalar path
    scatter_labels: np.ndarray  # scratch, uint16 [lane + 8]: the same labels as a list

    def reweight_belief(self, belief: Vector, opposite: Vector) -> Vector:
        """Return the transpose of the reweighting. `compute_messages` applies the factor `rho`."""
        return belief - opposite

    def compute_messages(
        self, wavefront: Wavefront, edges: EdgeBatch, backpointers: Backpointers, width: VectorWidth
    ) -> None:
        """Map the gradient of each message, in `wavefront.beliefs`, to that of its belief, in `wavefront.messages`."""
        direction = np.uintp(not edges.is_reverse)  # of the original message; its gradient travels the opposite way
        table, table_grad, lane_count = self.table[direction], self.table_grad[direction], wavefront.messages.shape[1]
        diagonal_offset = len(table) - lane_count
        for line in range(len(edges.line_starts)):
            prefetch_backpointers(backpointers, direction, edges, line)
            visit, weight = np.uintp(edges.visit_index + line), load_edge_weight(self.weights, edges, line)
            message_grad, belief_grad = wavefront.beliefs[line], wavefront.messages[line]
            sources, argmin = backpointers.sources[direction, visit], backpointers.argmins[direction, visit]
            jump_source, any_bits, labels = sources[argmin], 0, lane_indices(table, WIDTH_8)
            jump_offset = np.intp(jump_source) * lane_count

            # The labels whose source is the label itself or the jump source.
            grad_sums = jump_sums = weight_sums = broadcast(table, 0, WIDTH_8)
            for lane in iterate_blocks(belief_grad, WIDTH_8):
                grad, source = (
                    load(message_grad, (lane,), WIDTH_8),
                    convert_indices(load(sources, (lane,), WIDTH_8), table),
                )
                diagonal_grad = where(source == labels, grad, 0)
                jump_grad = where(source == jump_source, grad - diagonal_grad, 0)
                store(belief_grad, (lane,), diagonal_grad * self.rho)
                grad_sums, jump_sums, labels = grad_sums + grad, jump_sums + jump_grad, labels + 8
                _accumulate_scaled(table_grad, diagonal_offset + lane, diagonal_grad, weight, WIDTH_8)
                _accumulate_scaled(table_grad, jump_offset + lane, jump_grad, weight, WIDTH_8)
                jump_terms = jump_grad * load(table, (jump_offset + lane,), WIDTH_8)
                weight_sums = weight_sums + multiply_add(
                    diagonal_grad, load(table, (diagonal_offset + lane,), WIDTH_8), jump_terms
                )
                bits = to_bitmask(grad - diagonal_grad != jump_grad)
                self.scatter_bitmap[np.uintp(lane >> 3)] = bits
                any_bits |= bits

            # The normalization.
            grad_sum, argmin_entry = reduce_sum(grad_sums), np.uintp(jump_offset + argmin)
            belief_grad[jump_source] += (reduce_sum(jump_sums) - grad_sum) * self.rho
            table_grad[argmin_entry] -= grad_sum * weight
            weight_grad = broadcast(table, reduce_sum(weight_sums) - grad_sum * table[argmin_entry], _WIDTH_1)

            # The remaining labels. `argmin` has been processed, so with a zero gradient it can pad the list.
            message_grad[argmin] = 0
            for start in range(
                0, _list_set_bits(self.scatter_bitmap, self.scatter_labels, argmin) if any_bits else 0, 4
            ):
                # Four indices are loaded first, so that these loads need not wait for the stores below.
                packed_labels = load(self.scatter_labels, (start,), _WIDTH_4)
                targets = (
                    extract_lane(packed_labels, 0),
                    extract_lane(packed_labels, 1),
                    extract_lane(packed_labels, 2),
                    extract_lane(packed_labels, 3),
                )
                target_sources = sources[targets[0]], sources[targets[1]], sources[targets[2]], sources[targets[3]]
                for index in range(4):
                    label_grad = load(message_grad, (targets[index],), _WIDTH_1)
                    entry = np.intp(target_sources[index]) * lane_count + targets[index]
                    _accumulate_scaled(belief_grad, target_sources[index], label_grad, self.rho, _WIDTH_1)
                    _accumulate_scaled(table_grad, entry, label_grad, weight, _WIDTH_1)
                    weight_grad = multiply_add(label_grad, load(table, (entry,), _WIDTH_1), weight_grad)
            if self.weights_grad.size:
                self.weights_grad[locate_edge(self.weights_grad, edges, line)] += extract_lane(weight_grad, 0)
