// Cost aggregation for the Match operator: message passing in both directions of one axis, in a single kernel.
//
// The two warps of a block start from opposite ends of the same scanlines. Each stores its messages along the first
// half of its path. Along the second half, it adds its messages to those that the other warp stored. A step before the
// start of a scanline has a jump penalty of 0, which gives a message of 0, so scanlines of different lengths can run in
// one warp without divergence.
#pragma once

#include "packed_labels.cuh"
#include "scanline.cuh"

namespace {

// The inputs and outputs of one axis in one iteration. Volumes are [pixel count, stride]. Optional ones may be null.
struct SweepBuffers {
  const uint8_t* costs;
  // Optional, defaulting to `costs`. A message is added to `source - previous_messages` before it is sent on.
  const uint16_t* source;
  const uint16_t* previous_messages;  // optional: the sum of this axis's two messages in the previous iteration
  const uint16_t* previous_reverse;   // optional: that iteration's reverse messages alone, for reweighting
  const uint16_t* partial_total;      // optional, defaulting to `costs`: what ISGMR adds the messages to for `total`
  // The messages that each warp stores for the other. With reweighting, it ends as the next `previous_reverse`.
  void* exchange;
  uint16_t* axis_messages;     // optional output: the next iteration's `previous_messages`
  uint16_t* total;             // output: the beliefs, including this axis's messages
  LabelSelection* selections;  // optional output [pixel count], written instead of `total`
  const PackedEdge* edges;     // [pixel count]
  int stride, label_count;
  bool is_sequential, is_reweighted;
};

// Selects at compile time which volumes a kernel reads. kGeneral supports every schedule, and the others a single
// iteration without reweighting. The Bytes modes store messages as uint8, which is enough for 8 or more directions.
enum class SweepMode { kFirstAxis, kFirstAxisBytes, kIsgmrBytes, kTrwp, kGeneral };

// Larger label counts are rare. They always use kGeneral, which shortens the compilation.
constexpr int kMaxSpecializedLabels = 128;

// What a warp does at each position: store its message, add both messages to `total`, or select the best label.
enum class SweepPhase { kStore, kAccumulate, kSelect };

// Propagates `message` along the positions [first, stop) of `line`.
template <typename Tiling, SweepMode Mode, SweepPhase Phase>
__device__ __forceinline__ void sweep_positions(const SweepBuffers& buffers, const Scanline& line, int first, int stop,
                                                LabelVector<Tiling::kPairCount>& message) {
  constexpr int K = Tiling::kPairCount;
  constexpr bool kIsGeneral = Mode == SweepMode::kGeneral, kIsStorePhase = Phase == SweepPhase::kStore;
  constexpr bool kReadsCosts = Mode != SweepMode::kTrwp;
  constexpr bool kHasByteMessages = Mode == SweepMode::kFirstAxisBytes || Mode == SweepMode::kIsgmrBytes;
  const bool has_source = kIsGeneral ? buffers.source != nullptr : Mode == SweepMode::kTrwp;
  const bool has_partial_total =
      !kIsStorePhase && (kIsGeneral ? buffers.partial_total != nullptr : Mode == SweepMode::kIsgmrBytes);
  // The number of steps to prefetch. It falls as a step's inputs need more registers.
  constexpr int kBatchSize = (K == 1 ? 8 : K == 8 ? 2 : 4) / (kIsGeneral ? 2 : 1);
  using Message = std::conditional_t<kHasByteMessages, ByteLabelVector<K>, LabelVector<K>>;
  struct Inputs {
    ByteLabelVector<K> costs;
    LabelVector<K> source, previous_messages, partial_total;
    Message opposite;
    PackedEdge edge;
  };

  LabelVector<K> padding;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    const int label = Tiling::get_first_label() + k;
    padding.pairs[k].bits = kPaddingCost * ((label >= buffers.label_count) | (label + K >= buffers.label_count) << 16);
  }
  const unsigned lane_stop = Tiling::get_first_label() < buffers.stride ? stop : 0;
  const unsigned edge_stop = min(stop, max(line.length - 1, 0));
  const unsigned swap_selector = line.is_reverse ? 0x1032 : 0x3210;  // swaps the rise and fall penalties
  // Indices count one lane's vectors. The largest volume has 2^31 of those, so 32 bits are enough.
  const unsigned lanes_per_pixel = buffers.stride / (2 * K), index_step = line.stride * lanes_per_pixel;
  const unsigned first_index = line.origin * lanes_per_pixel + Tiling::get_lane();
  const unsigned first_edge_index = line.get_pixel_index(!line.is_reverse);
  const auto load = [&](auto& values, const void* volume, unsigned position) {
    using Values = std::remove_reference_t<decltype(values)>;
    if (position < lane_stop) values = static_cast<const Values*>(volume)[first_index + position * index_step];
  };
  const auto store = [&](void* volume, unsigned position, auto values) {
    if (position < lane_stop) static_cast<decltype(values)*>(volume)[first_index + position * index_step] = values;
  };
  // Outside the scanline, and in lanes beyond the label range, `inputs` is left unchanged.
  const auto load_inputs = [&](Inputs& inputs, int position) {
    if (kReadsCosts) load(inputs.costs, buffers.costs, position);
    if (has_source) load(inputs.source, buffers.source, position);
    if (kIsGeneral && buffers.previous_messages) load(inputs.previous_messages, buffers.previous_messages, position);
    if (kIsGeneral && kIsStorePhase && buffers.previous_reverse)
      load(inputs.opposite, buffers.previous_reverse, position);
    if (!kIsStorePhase) load(inputs.opposite, buffers.exchange, position);
    if (has_partial_total) load(inputs.partial_total, buffers.partial_total, position);
    if (unsigned(position) < edge_stop) inputs.edge = buffers.edges[first_edge_index + position * line.stride];
  };
  const auto process_step = [&](int position, const Inputs& inputs) {
    const LabelVector<K> costs = widen(inputs.costs, padding), opposite = widen(inputs.opposite);
    LabelVector<K> base = has_source ? inputs.source : costs;
    if (kIsGeneral) base = base - inputs.previous_messages;
    const bool is_reweighted = kIsGeneral && buffers.is_reweighted;
    if (kIsStorePhase || (Phase == SweepPhase::kAccumulate && is_reweighted)) {
      Message stored;
      narrow(message, stored);
      store(buffers.exchange, position, stored);
    }
    const LabelVector<K> sum = message + opposite, belief = base + message;
    const bool adds_to_base = !kReadsCosts || (kIsGeneral && buffers.is_sequential);
    const LabelVector<K> total = (adds_to_base ? base : has_partial_total ? inputs.partial_total : costs) + sum;
    const PackedEdge edge = {HalfPair(__byte_perm(inputs.edge.rise_and_fall.bits, 0, swap_selector)), inputs.edge.jump};
    message = compute_message<Tiling>(is_reweighted ? halve_belief(belief, opposite) : belief, edge);
    if constexpr (Phase == SweepPhase::kSelect) {
      const LabelSelection selection = select_label<Tiling>(total);
      if (Tiling::get_lane() == 0 && position < stop) buffers.selections[line.get_pixel_index(position)] = selection;
    } else if constexpr (Phase == SweepPhase::kAccumulate) {
      store(buffers.total, position, total);
      if (kIsGeneral && buffers.axis_messages) store(buffers.axis_messages, position, sum);
    }
  };

  // All lanes run the same number of steps. kStore puts the surplus steps before the start of a scanline, so that
  // `message` ends as the message into position `stop`.
  int step_count = divide_up(-reduce_warp_min(first - stop), kBatchSize) * kBatchSize;
  int position = kIsStorePhase ? stop - step_count : first;
  Inputs prefetched[kBatchSize];
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    prefetched[i] = {};
    prefetched[i].source = prefetched[i].partial_total = padding;
    load_inputs(prefetched[i], position + i);
  }
#pragma unroll 1
  for (; step_count > 0; step_count -= kBatchSize, position += kBatchSize)
    process_and_prefetch(prefetched, position, load_inputs, process_step);
}

// threadIdx.y is 0 in the forward warp and 1 in the reverse warp.
template <typename Tiling, SweepMode Mode>
__global__ void __launch_bounds__(2 * kWarpSize) aggregate_axis_kernel(SweepBuffers buffers, DdeSize size, Axis axis) {
  Scanline line(size, axis, threadIdx.y, blockIdx.x * Tiling::kLinesPerWarp + threadIdx.x / Tiling::kLaneCount);
  if (line.sample_index > 0) line.length = 0;  // lanes beyond the last scanline
  // With reweighting, the reverse direction needs every forward message, so the forward warp stores all of its path.
  const int forward_stop = buffers.is_reweighted ? line.length : line.length / 2;
  const int handover_position = line.is_reverse ? line.length - forward_stop : forward_stop;
  LabelVector<Tiling::kPairCount> message = broadcast_labels<Tiling::kPairCount>(0);
  sweep_positions<Tiling, Mode, SweepPhase::kStore>(buffers, line, 0, handover_position, message);
  __syncthreads();
  if (Mode != SweepMode::kFirstAxis && Mode != SweepMode::kFirstAxisBytes && buffers.selections)
    sweep_positions<Tiling, Mode, SweepPhase::kSelect>(buffers, line, handover_position, line.length, message);
  else
    sweep_positions<Tiling, Mode, SweepPhase::kAccumulate>(buffers, line, handover_position, line.length, message);
}

template <typename Tiling>
int launch_axis_aggregation(SweepMode mode, const SweepBuffers& buffers, DdeSize size, Axis axis, void* stream) {
  auto kernel = aggregate_axis_kernel<Tiling, SweepMode::kGeneral>;
  if constexpr (2 * Tiling::kLaneCount * Tiling::kPairCount <= kMaxSpecializedLabels) {
    if (mode == SweepMode::kFirstAxis) kernel = aggregate_axis_kernel<Tiling, SweepMode::kFirstAxis>;
    if (mode == SweepMode::kFirstAxisBytes) kernel = aggregate_axis_kernel<Tiling, SweepMode::kFirstAxisBytes>;
    if (mode == SweepMode::kIsgmrBytes) kernel = aggregate_axis_kernel<Tiling, SweepMode::kIsgmrBytes>;
    if (mode == SweepMode::kTrwp) kernel = aggregate_axis_kernel<Tiling, SweepMode::kTrwp>;
  }
  const int block_count = divide_up(ScanlineStarts(size, axis).count, Tiling::kLinesPerWarp);
  return launch_kernel(kernel, block_count, dim3(kWarpSize, 2), stream, buffers, size, axis);
}

}  // namespace
