// Message passing along one direction in float32, and its gradient from the recorded backpointers.
//
// A block processes one scanline, with one thread for each label. `Term` is a pairwise term from pairwise.cuh.
#pragma once

#include "pairwise.cuh"

namespace {

constexpr int kBackwardPrefetchSteps = 3;

struct Backpointers {
  uint8_t* source_labels;  // [N,H,W,L]
  uint16_t* minima;        // [N,H,W], each a packed MessageMinimum
};

// Maps a position on the block's scanline to indices into arrays of the whole batch.
struct VolumeIndexer {
  Scanline line;
  size_t sample_offset;
  int label_count;
  bool has_label;  // false in the threads that pad the block to whole warps

  __device__ VolumeIndexer(DdeVolumeShape shape, DdeSweepDirection direction)
      : line({shape.rows, shape.columns}, {direction.dy, direction.dx}, direction.is_reverse, blockIdx.x),
        sample_offset(line.sample_index * count_pixels({shape.rows, shape.columns})),
        label_count(shape.label_count),
        has_label(int(threadIdx.x) < shape.label_count) {}

  // Returns an index into [N,H,W].
  __device__ size_t get_pixel_index(int position) const { return sample_offset + line.get_pixel_index(position); }

  // Returns the index of this thread's label in [N,H,W,L].
  __device__ size_t get_index(int position) const { return get_pixel_index(position) * label_count + threadIdx.x; }
};

// Maps a float's bits to an int that sorts in the same order. It is its own inverse.
__device__ int to_sortable_bits(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// Returns the block's minimum value. With `RecordsBackpointers`, its `source_label` is a packed MessageMinimum.
template <bool RecordsBackpointers>
__device__ __forceinline__ Argmin reduce_block_min(Argmin local) {
  __shared__ Argmin warp_minima[DDE_MAX_SWEEP_LABELS / kWarpSize];
  const int minimum_bits = reduce_warp_min(to_sortable_bits(__float_as_int(local.value)));
  Argmin minimum = {__int_as_float(to_sortable_bits(minimum_bits)), 0};
  if (RecordsBackpointers)
    minimum.source_label =
        reduce_warp_min(local.value == minimum.value ? threadIdx.x << 8 | local.source_label : 0xffff);
  if (threadIdx.x % kWarpSize == 0) warp_minima[threadIdx.x / kWarpSize] = minimum;
  __syncthreads();
  minimum = warp_minima[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp)
    minimum.update(warp_minima[warp].value, warp_minima[warp].source_label);
  return minimum;
}

template <typename Term, bool RecordsBackpointers>
__global__ void __launch_bounds__(Term::kMaxLabels, 1)
    sweep_kernel(const float* __restrict__ base, const float* __restrict__ opposite, PairwiseArrays pairwise,
                 float* __restrict__ messages, Backpointers backpointers, DdeVolumeShape shape,
                 DdeSweepDirection direction) {
  __shared__ __align__(16) float beliefs[Term::kMaxLabels];
  struct Inputs {
    float base, opposite;
    typename Term::Edge edge;
  };
  const VolumeIndexer indexer(shape, direction);
  const Term term(pairwise, shape, indexer.line);
  const auto load_inputs = [&](int position) {
    return Inputs{indexer.has_label ? base[indexer.get_index(position)] : INFINITY,
                  indexer.has_label && opposite ? opposite[indexer.get_index(position)] : 0,
                  term.load_edge(indexer.line.get_edge_index(position))};
  };
  float message = 0;
  if (indexer.has_label) messages[indexer.get_index(0)] = 0;
  const auto send_message = [&](int position, const Inputs& inputs) {
    const float belief = inputs.base + message;
    beliefs[threadIdx.x] = direction.is_reweighted ? Term::halve(belief + inputs.opposite) - inputs.opposite : belief;
    __syncthreads();
    Argmin best = term.minimize(beliefs, inputs.edge);
    if (!indexer.has_label) best.value = INFINITY;
    const Argmin minimum = reduce_block_min<RecordsBackpointers>(best);
    best.value -= minimum.value;
    best.update(inputs.edge.max_message, MessageMinimum(minimum.source_label).source_label);
    if (!indexer.has_label) return;
    messages[indexer.get_index(position + 1)] = message = best.value;
    if (RecordsBackpointers) backpointers.source_labels[indexer.get_index(position)] = best.source_label;
    if (RecordsBackpointers && threadIdx.x == 0)
      backpointers.minima[indexer.get_pixel_index(position)] = minimum.source_label;
  };
  run_prefetched_loop<Term::kPrefetchSteps>(0, indexer.line.length - 1, load_inputs, send_message);
}

// Traverses the scanline backward. Each step scatters a message's gradient to the labels that it came from.
template <typename Term>
__global__ void __launch_bounds__(DDE_MAX_SWEEP_LABELS)
    sweep_backward_kernel(const float* __restrict__ messages_grad, PairwiseArrays pairwise,
                          const uint8_t* __restrict__ source_labels, const uint16_t* __restrict__ minima,
                          float* __restrict__ base_grad, DdeVolumeShape shape, DdeSweepDirection direction) {
  __shared__ float scattered_grads[2][DDE_MAX_SWEEP_LABELS];  // double-buffered, so that a step needs one barrier
  struct Inputs {
    float grad;
    int source_label, packed_minimum;
    typename Term::Edge edge;
  };
  const VolumeIndexer indexer(shape, direction);
  const int label = threadIdx.x, last_position = indexer.line.length - 1;
  Term term(pairwise, shape, indexer.line);
  const auto load_inputs = [&](int step) {
    const int position = last_position - 1 - step;
    return Inputs{indexer.has_label ? messages_grad[indexer.get_index(position + 1)] : 0,
                  indexer.has_label ? source_labels[indexer.get_index(position)] : 0,
                  minima[indexer.get_pixel_index(position)], term.load_edge(indexer.line.get_edge_index(position))};
  };
  float belief_grad = scattered_grads[0][label] = scattered_grads[1][label] = 0;
  if (indexer.has_label) base_grad[indexer.get_index(last_position)] = 0;
  __syncthreads();
  run_prefetched_loop<kBackwardPrefetchSteps>(0, last_position, load_inputs, [&](int step, const Inputs& inputs) {
    const int position = last_position - 1 - step;
    const MessageMinimum minimum(inputs.packed_minimum);
    const float grad = inputs.grad + belief_grad;
    const bool is_unchanged = inputs.source_label == label;
    const bool is_from_minimum = !is_unchanged && inputs.source_label == minimum.source_label;
    float* sums = scattered_grads[step % 2];
    // Many labels have the minimum's source. Reducing them first avoids contention for its address.
    const float warp_grad = reduce_warp_sum(grad), minimum_grad = reduce_warp_sum(is_from_minimum ? grad : 0);
    if (label % kWarpSize == 0) atomicAdd(sums + minimum.source_label, minimum_grad - warp_grad);
    if (indexer.has_label && !is_unchanged && !is_from_minimum) atomicAdd(sums + inputs.source_label, grad);
    term.accumulate_gradient(indexer.line.get_edge_index(position), inputs.edge, inputs.source_label, minimum, grad,
                             warp_grad);
    __syncthreads();
    belief_grad = (sums[label] + (is_unchanged ? grad : 0)) * (direction.is_reweighted ? 0.5f : 1);
    sums[label] = 0;
    if (indexer.has_label) base_grad[indexer.get_index(position)] = belief_grad;
  });
  term.flush_gradient();
}

template <bool RecordsBackpointers>
auto select_sweep_kernel(bool has_table, int label_count) {
  if (!has_table) return sweep_kernel<PenaltyTerm, RecordsBackpointers>;
  if (label_count <= 32) return sweep_kernel<TableTerm<32>, RecordsBackpointers>;
  if (label_count <= 64) return sweep_kernel<TableTerm<64>, RecordsBackpointers>;
  if (label_count <= 96) return sweep_kernel<TableTerm<96>, RecordsBackpointers>;
  if (label_count <= 128) return sweep_kernel<TableTerm<128>, RecordsBackpointers>;
  return sweep_kernel<TableTerm<0>, RecordsBackpointers>;
}

// Enqueues kernel(arguments..., shape, direction) with one block for each scanline of the batch.
template <typename Kernel, typename... Arguments>
int launch_per_scanline(Kernel kernel, DdeVolumeShape shape, DdeSweepDirection direction, void* stream,
                        Arguments... arguments) {
  const bool is_valid_axis = direction.dy > 0 || (direction.dy == 0 && direction.dx == 1);
  const bool is_empty = shape.batch_size < 1 || shape.rows < 1 || shape.columns < 1 || shape.label_count < 1;
  if (!is_valid_axis || is_empty || shape.label_count > DDE_MAX_SWEEP_LABELS) return cudaErrorInvalidValue;
  const ScanlineStarts starts({shape.rows, shape.columns}, {direction.dy, direction.dx});
  const int thread_count = divide_up(shape.label_count, kWarpSize) * kWarpSize;
  return launch_kernel(kernel, shape.batch_size * starts.count, thread_count, stream, arguments..., shape, direction);
}

}  // namespace

int dde_sweep(const float* base, const float* opposite, const float* edges, const float* table, float* messages,
              uint8_t* source_labels, uint16_t* minima, DdeVolumeShape shape, DdeSweepDirection direction,
              void* stream) {
  const auto kernel = source_labels ? select_sweep_kernel<true>(table, shape.label_count)
                                    : select_sweep_kernel<false>(table, shape.label_count);
  const PairwiseArrays pairwise = {edges, table, nullptr, nullptr};
  return launch_per_scanline(kernel, shape, direction, stream, base, opposite, pairwise, messages,
                             Backpointers{source_labels, minima});
}

int dde_sweep_backward(const float* messages_grad, const float* edges, const float* table, const uint8_t* source_labels,
                       const uint16_t* minima, float* base_grad, float* edges_grad, float* table_grad,
                       DdeVolumeShape shape, DdeSweepDirection direction, void* stream) {
  const auto kernel = table ? sweep_backward_kernel<TableTerm<0>> : sweep_backward_kernel<PenaltyTerm>;
  const PairwiseArrays pairwise = {edges, table, edges_grad, table_grad};
  return launch_per_scanline(kernel, shape, direction, stream, messages_grad, pairwise, source_labels, minima,
                             base_grad);
}
