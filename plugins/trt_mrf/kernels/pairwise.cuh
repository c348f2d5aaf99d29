// The pairwise terms of sweep.cuh. Each computes one thread's label of a min-sum message, and its own gradient.
//
// A term provides:
//   Edge, load_edge       the values of one edge, among them `max_message`, at which a normalized message is truncated
//   halve                 the multiplication by rho = 0.5
//   minimize              the minimum over the sender's labels of belief plus pairwise cost
//   accumulate_gradient   the gradient of one step
//   flush_gradient        the gradient that remains in registers after the last step
#pragma once

#include "constants.cuh"
#include "scanline.cuh"

namespace {

// The arguments of dde_sweep and dde_sweep_backward with the same names.
struct PairwiseArrays {
  const float *edges, *table;
  float *edges_grad, *table_grad;
};

// A running minimum and the label that it came from. On a tie the earlier candidate is retained.
struct Argmin {
  float value;
  int source_label;

  __device__ void update(float candidate_value, int candidate_label) {
    if (candidate_value < value) source_label = candidate_label;
    value = fminf(value, candidate_value);
  }
};

// An element of `minima`: the first label at which an unnormalized message is lowest, and that label's source.
struct MessageMinimum {
  int label, source_label;

  __device__ explicit MessageMinimum(int packed) : label(packed >> 8), source_label(packed & 0xff) {}
};

// The Match operator's term: integer penalties for a label to rise by one, to fall by one, or to jump. Ties prefer an
// unchanged label, and then follow that order.
struct PenaltyTerm {
  static constexpr int kMaxLabels = DDE_MAX_SWEEP_LABELS, kPrefetchSteps = 3;
  struct Edge {
    float rise, fall, max_message;  // the last is the jump penalty
  };
  PairwiseArrays arrays;
  size_t rise_offset, fall_offset, jump_offset;

  __device__ PenaltyTerm(PairwiseArrays arrays, DdeVolumeShape shape, const Scanline& line) : arrays(arrays) {
    const size_t plane_size = count_pixels({shape.rows, shape.columns});
    const size_t sample_offset = line.sample_index * PENALTIES_PER_AXIS * plane_size;
    // A rise along the axis is a fall in the reverse direction.
    rise_offset = sample_offset + line.is_reverse * plane_size;
    fall_offset = sample_offset + !line.is_reverse * plane_size;
    jump_offset = sample_offset + 2 * plane_size;
  }

  __device__ Edge load_edge(int edge_index) const {
    return {arrays.edges[rise_offset + edge_index], arrays.edges[fall_offset + edge_index],
            arrays.edges[jump_offset + edge_index]};
  }

  __device__ static float halve(float sum) { return floorf(0.5f * sum); }

  __device__ Argmin minimize(const float* beliefs, Edge edge) const {
    const int label = threadIdx.x;
    Argmin best = {beliefs[label], label};
    if (label > 0) best.update(beliefs[label - 1] + edge.rise, label - 1);
    if (label + 1 < int(blockDim.x)) best.update(beliefs[label + 1] + edge.fall, label + 1);
    return best;
  }

  // The minimum that normalizes a message is a belief without a penalty, so its gradient (the last parameter) is
  // unused.
  __device__ void accumulate_gradient(int edge_index, Edge edge, int source_label, MessageMinimum minimum, float grad,
                                      float) {
    const int change = int(threadIdx.x) - source_label;
    const float step_penalty = change > 0 ? edge.rise : edge.fall;
    const bool is_step = abs(change) == 1 && (source_label != minimum.source_label || step_penalty <= edge.max_message);
    const float rise_grad = reduce_warp_sum(is_step && change > 0 ? grad : 0);
    const float fall_grad = reduce_warp_sum(is_step && change < 0 ? grad : 0);
    const float jump_grad = reduce_warp_sum(change && !is_step ? grad : 0);
    if (threadIdx.x % kWarpSize) return;
    atomicAdd(arrays.edges_grad + rise_offset + edge_index, rise_grad);
    atomicAdd(arrays.edges_grad + fall_offset + edge_index, fall_grad);
    atomicAdd(arrays.edges_grad + jump_offset + edge_index, jump_grad);
  }

  __device__ void flush_gradient() {}
};

// The general solver's term: an arbitrary table, times each edge's weight. A thread caches its column of the table in
// `CachedRows` registers. With 0, it reads the column from global memory at each step.
template <int CachedRows>
struct TableTerm {
  static constexpr int kMaxLabels = CachedRows ? CachedRows : DDE_MAX_SWEEP_LABELS;
  static constexpr int kPrefetchSteps = CachedRows == 32 ? 3 : 1;  // with more labels, one step hides a load's latency
  struct Edge {
    float weight, max_message;
  };
  PairwiseArrays arrays;
  size_t sample_offset;
  int label_count, label;
  float column[CachedRows ? CachedRows : 1], diagonal_grad = 0;

  __device__ TableTerm(PairwiseArrays arrays, DdeVolumeShape shape, const Scanline& line)
      : arrays(arrays),
        sample_offset(line.sample_index * count_pixels({shape.rows, shape.columns})),
        label_count(shape.label_count),
        label(min(int(threadIdx.x), shape.label_count - 1)) {
#pragma unroll
    for (int k = 0; k < CachedRows; ++k) column[k] = k < label_count ? arrays.table[k * label_count + label] : 0;
  }

  __device__ Edge load_edge(int edge_index) const {
    return {arrays.edges ? arrays.edges[sample_offset + edge_index] : 1, INFINITY};
  }

  __device__ static float halve(float sum) { return 0.5f * sum; }

  __device__ Argmin minimize(const float* beliefs, Edge edge) const {
    if constexpr (CachedRows == 0) {
      Argmin best = {INFINITY, 0};
#pragma unroll 8
      for (int k = 0; k < label_count; ++k)
        best.update(fmaf(arrays.table[k * label_count + label], edge.weight, beliefs[k]), k);
      return best;
    } else {
      // Independent dependency chains let consecutive comparisons overlap.
      constexpr int kChainCount = 4, kChainLength = CachedRows / kChainCount;
      Argmin best[kChainCount];
#pragma unroll
      for (int chain = 0; chain < kChainCount; ++chain) {
        best[chain] = {INFINITY, 0};
#pragma unroll
        for (int k = chain * kChainLength; k < (chain + 1) * kChainLength; ++k)
          best[chain].update(fmaf(column[k], edge.weight, beliefs[k]), k);
        if (chain) best[0].update(best[chain].value, best[chain].source_label);
      }
      return best[0];
    }
  }

  // `warp_grad` is the warp's sum of `grad`, and so minus its part of the gradient of the normalizing minimum. Most
  // labels are their own source, so the diagonal's gradient accumulates in a register.
  __device__ void accumulate_gradient(int edge_index, Edge edge, int source_label, MessageMinimum minimum, float grad,
                                      float warp_grad) {
    const int entry = source_label * label_count + label;
    const int minimum_entry = minimum.source_label * label_count + minimum.label;
    if (source_label == label)
      diagonal_grad += edge.weight * grad;
    else if (grad != 0)
      atomicAdd(arrays.table_grad + entry, edge.weight * grad);
    const float weight_grad = arrays.edges_grad ? reduce_warp_sum(grad * arrays.table[entry]) : 0;
    if (threadIdx.x % kWarpSize) return;
    atomicAdd(arrays.table_grad + minimum_entry, -edge.weight * warp_grad);
    if (arrays.edges_grad)
      atomicAdd(arrays.edges_grad + sample_offset + edge_index, weight_grad - warp_grad * arrays.table[minimum_entry]);
  }

  __device__ void flush_gradient() { atomicAdd(arrays.table_grad + label * (label_count + 1), diagonal_grad); }
};

}  // namespace
