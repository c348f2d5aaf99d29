// The Match operator: quantization, cost volume, aggregation along each axis, sub-pixel disparity and cues.
#pragma once

#include "path_aggregation.cuh"
#include "tensor_layout.cuh"

namespace {

constexpr Axis kAxes[] = {{0, 1}, {1, 0}, {1, 1}, {1, -1}, {1, 2}, {2, 1}, {2, -1}, {1, -2}};
constexpr int kMaxAxes = 8;
constexpr int kChannelsPerWord = 4;  // int8 channels in the operand of one dp4a
constexpr int kLabelsPerChunk = 16;  // the most that one lane holds; a volume's stride is a multiple of it
constexpr int kRowThreads = 256;
constexpr int kLatencyBoundRowsPerMultiprocessor = 4;

// Scales one pixel's feature vector to the length FEATURE_SCALE, and stores it as int8 [C/4,H,W,4].
__device__ void quantize_features(const float* features, int* packed_features, int channel_count, size_t plane_size) {
  float squared_length = FEATURE_EPSILON;
  for (int c = 0; c < channel_count; ++c) squared_length += features[c * plane_size] * features[c * plane_size];
  const float gain = FEATURE_SCALE / sqrtf(squared_length);
  for (int first = 0; first < channel_count; first += kChannelsPerWord) {
    unsigned bytes = 0;
    for (int c = first; c < min(first + kChannelsPerWord, channel_count); ++c)
      bytes |= (__float2int_rn(features[c * plane_size] * gain) & 0xffu) << 8 * (c - first);
    packed_features[first / kChannelsPerWord * plane_size] = bytes;
  }
}

// blockIdx.z selects the input: 0 the left features, 1 the right features, and 2 + axis the penalties of that axis.
__global__ void quantize_inputs_kernel(DdeSize size, const float* left, const float* right, const float* penalties,
                                       int* packed_left, int* packed_right, PackedEdge* edges,
                                       DdeMatchParameters parameters) {
  const ThreadPixel pixel(size);
  if (pixel.is_outside) return;
  const size_t plane_size = count_pixels(size), pixel_index = pixel.index;
  if (blockIdx.z == 0)
    return quantize_features(left + pixel_index, packed_left + pixel_index, parameters.channel_count, plane_size);
  if (blockIdx.z == 1)
    return quantize_features(right + pixel_index, packed_right + pixel_index, parameters.channel_count, plane_size);
  const int axis = blockIdx.z - 2;
  const auto quantize_penalty = [&](int penalty_index) {
    const float fraction =
        __saturatef(penalties[(PENALTIES_PER_AXIS * axis + penalty_index) * plane_size + pixel_index]);
    return unsigned(__float2int_rn(fraction * (MESSAGE_BUDGET / parameters.direction_count)));
  };
  edges[axis * plane_size + pixel_index] = {HalfPair(quantize_penalty(0) | quantize_penalty(1) << 16),
                                            HalfPair(quantize_penalty(2) * kBothHalves)};
}

// A thread computes one chunk of kLabelsPerChunk costs, so `chunk_grid` has one column for each chunk of each pixel in
// a row. Labels that pad the range get 0.
template <int PairCount>
__global__ void compute_cost_volume_kernel(DdeSize chunk_grid, const int* __restrict__ left,
                                           const int* __restrict__ right, uint8_t* __restrict__ costs,
                                           DdeMatchParameters parameters) {
  const ThreadPixel chunk(chunk_grid);
  if (chunk.is_outside) return;
  const int chunks_per_pixel = divide_up(parameters.label_count, kLabelsPerChunk);
  const int x = chunk.x / chunks_per_pixel, first = chunk.x % chunks_per_pixel * kLabelsPerChunk;
  ByteLabelVector<kLabelsPerChunk / 2> packed = {};
  // Only chunks that cross the image's left border or the end of the range pay for bounds checks.
  const auto correlate_chunk = [&](auto boundary_tag) {
    constexpr bool has_boundary = decltype(boundary_tag)::value;
    int dot_products[kLabelsPerChunk] = {};
    for (int word = 0; word * kChannelsPerWord < parameters.channel_count; ++word) {
      const size_t offset = (size_t(word) * parameters.rows + chunk.y) * parameters.columns + x;
      const int left_feature = left[offset], *right_features = right + offset - first;
#pragma unroll
      for (int k = 0; k < kLabelsPerChunk; ++k)
        if (!has_boundary || first + k <= x)
          dot_products[k] = __dp4a(left_feature, right_features[-k], dot_products[k]);
    }
#pragma unroll
    for (int k = 0; k < kLabelsPerChunk; ++k) {
      const int index = get_storage_index(k, PairCount);
      const int cost = compute_matching_cost(dot_products[k], has_boundary && first + k > x);
      if (!has_boundary || first + k < parameters.label_count)
        packed.words[index / 4] += unsigned(cost) << 8 * (index % 4);
    }
  };
  if (first + kLabelsPerChunk <= min(x + 1, parameters.label_count))
    correlate_chunk(std::false_type());
  else
    correlate_chunk(std::true_type());
  reinterpret_cast<decltype(packed)*>(costs)[chunk.index] = packed;
}

// Returns the sub-pixel offset in labels, by equiangular interpolation of the best belief and its two neighbors.
__device__ float compute_subpixel_offset(LabelSelection selection, int label_count) {
  if (selection.label == 0 || selection.label == label_count - 1) return 0;
  return float(selection.below - selection.above) / (2 * max(int(selection.below), int(selection.above)) + 2);
}

// Compresses a label difference to the range of +-1 / STEP_SOFTNESS.
__device__ float compress_step(float step) { return step / (1 + STEP_SOFTNESS * fabsf(step)); }

// Computes the sub-pixel disparity and the cues, in the order of CUES in mrf/constants.py. A block processes one row.
__global__ void __launch_bounds__(kRowThreads)
    compute_cues_kernel(const LabelSelection* __restrict__ selections, const uint8_t* __restrict__ costs,
                        float* __restrict__ disparity, void* cues, DdeMatchParameters parameters, int cue_layout,
                        int stride, int pair_count) {
  // The highest label that maps to each pixel of the right view. A pixel with a lower label there is occluded.
  __shared__ int max_right_label[DDE_MAX_MATCH_EXTENT];
  const size_t row_offset = size_t(blockIdx.x) * parameters.columns;
  const size_t plane_size = size_t(parameters.rows) * parameters.columns;
  for (int x = threadIdx.x; x < parameters.columns; x += kRowThreads) max_right_label[x] = 0;
  __syncthreads();
  for (int x = threadIdx.x; x < parameters.columns; x += kRowThreads) {
    const int label = selections[row_offset + x].label;
    if (x > label) atomicMax(max_right_label + x - label, label);
  }
  __syncthreads();
  const auto get_disparity = [&](size_t pixel_index) {
    return selections[pixel_index].label + compute_subpixel_offset(selections[pixel_index], parameters.label_count);
  };
  for (int x = threadIdx.x; x < parameters.columns; x += kRowThreads) {
    const size_t pixel_index = row_offset + x;
    const LabelSelection selection = selections[pixel_index];
    const auto get_cost = [&](int step) {
      const int label = min(max(selection.label + step, 0), parameters.label_count - 1);
      return costs[pixel_index * stride + get_storage_index(label, pair_count)] / COST_UNIT;
    };
    const float center = get_disparity(pixel_index);
    const float values[DDE_CUE_COUNT] = {
        selection.margin / MARGIN_UNIT,
        get_cost(0),
        get_cost(-1) - get_cost(1),
        get_cost(-1) + get_cost(1) - 2 * get_cost(0),
        compute_subpixel_offset(selection, parameters.label_count),
        x > selection.label ? compress_step(max_right_label[x - selection.label] - selection.label) : -1,
        x > 0 ? compress_step(center - get_disparity(pixel_index - 1)) : 0,
        blockIdx.x > 0 ? compress_step(center - get_disparity(pixel_index - parameters.columns)) : 0};
    disparity[pixel_index] = center;
    store_channels(values, DDE_CUE_COUNT, cues, cue_layout, pixel_index, plane_size);
  }
}

// Partitions the workspace. One iteration needs three volumes; further iterations also store each axis's messages.
// With a null `start`, `end` is the workspace's size.
struct MatchWorkspace {
  int stride;
  int *left, *right;
  PackedEdge* edges;
  LabelSelection* selections;
  uint8_t* costs;
  uint16_t *totals[2], *exchanges[kMaxAxes], *axis_messages[kMaxAxes] = {};
  uintptr_t end;

  MatchWorkspace(DdeMatchParameters parameters, void* start) : end(uintptr_t(start)) {
    const size_t pixel_count = count_pixels({parameters.rows, parameters.columns});
    const size_t word_count = divide_up(parameters.channel_count, kChannelsPerWord);
    const bool is_iterated = parameters.iteration_count > 1;
    stride = divide_up(parameters.label_count, kLabelsPerChunk) * kLabelsPerChunk;
    left = allocate<int>(word_count * pixel_count);
    right = allocate<int>(word_count * pixel_count);
    edges = allocate<PackedEdge>(parameters.direction_count / 2 * pixel_count);
    selections = allocate<LabelSelection>(pixel_count);
    costs = allocate<uint8_t>(pixel_count * stride);
    totals[0] = allocate<uint16_t>(pixel_count * stride);
    totals[1] = is_iterated && !parameters.is_sequential ? allocate<uint16_t>(pixel_count * stride) : totals[0];
    for (int axis = 0; axis < parameters.direction_count / 2; ++axis) {
      exchanges[axis] = axis == 0 || (is_iterated && parameters.is_reweighted)
                            ? allocate<uint16_t>(pixel_count * stride)
                            : exchanges[0];
      if (is_iterated) axis_messages[axis] = allocate<uint16_t>(pixel_count * stride);
    }
  }

  // Reserves `count` elements, padded to a multiple of 256 bytes.
  template <typename Element>
  Element* allocate(size_t count) {
    const uintptr_t start = end;
    end += (count * sizeof(Element) + 255) / 256 * 256;
    return reinterpret_cast<Element*>(start);
  }
};

// Assigns the volumes of one axis in one iteration. Integer subtraction is exact, so an axis recovers the other axes'
// messages by subtracting its previous messages from the total.
SweepBuffers get_sweep_buffers(const MatchWorkspace& workspace, DdeMatchParameters parameters, int iteration,
                               int axis) {
  const bool is_first = iteration == 0, is_last = iteration == parameters.iteration_count - 1;
  SweepBuffers buffers = {};
  buffers.costs = workspace.costs;
  buffers.total = workspace.totals[iteration % 2];
  if (parameters.is_sequential) {
    buffers.source = is_first && axis == 0 ? nullptr : buffers.total;
  } else {
    buffers.source = is_first ? nullptr : workspace.totals[1 - iteration % 2];
    buffers.partial_total = axis > 0 ? buffers.total : nullptr;
  }
  buffers.exchange = workspace.exchanges[axis];
  buffers.previous_messages = is_first ? nullptr : workspace.axis_messages[axis];
  buffers.previous_reverse = is_first || !parameters.is_reweighted ? nullptr : workspace.exchanges[axis];
  buffers.axis_messages = is_last ? nullptr : workspace.axis_messages[axis];
  buffers.selections = is_last && axis == parameters.direction_count / 2 - 1 ? workspace.selections : nullptr;
  buffers.edges = workspace.edges + axis * count_pixels({parameters.rows, parameters.columns});
  buffers.stride = workspace.stride;
  buffers.label_count = parameters.label_count;
  buffers.is_sequential = parameters.is_sequential;
  buffers.is_reweighted = parameters.is_reweighted;
  return buffers;
}

SweepMode select_sweep_mode(DdeMatchParameters parameters, const SweepBuffers& buffers) {
  if (parameters.iteration_count > 1 || parameters.is_reweighted) return SweepMode::kGeneral;
  if (buffers.source) return SweepMode::kTrwp;
  const bool fits_bytes = MESSAGE_BUDGET / parameters.direction_count <= UINT8_MAX;
  if (buffers.partial_total) return fits_bytes ? SweepMode::kIsgmrBytes : SweepMode::kGeneral;
  return fits_bytes ? SweepMode::kFirstAxisBytes : SweepMode::kFirstAxis;
}

// Calls `function` with the LaneTiling for `parameters`. Several scanlines in each warp minimize the instruction count.
// One scanline in each warp minimizes a step's latency, which dominates if the rows cannot fill the multiprocessors.
template <typename Function>
int dispatch_tiling(DdeMatchParameters parameters, int multiprocessor_count, Function function) {
  const bool is_latency_bound = parameters.rows <= kLatencyBoundRowsPerMultiprocessor * multiprocessor_count;
  if (parameters.label_count <= 64)
    return is_latency_bound ? function(LaneTiling<32, 1>()) : function(LaneTiling<8, 4>());
  if (parameters.label_count <= 128) return function(LaneTiling<16, 4>());
  return parameters.label_count <= 256 ? function(LaneTiling<32, 4>()) : function(LaneTiling<32, 8>());
}

bool is_supported(DdeMatchParameters parameters) {
  const auto is_in_range = [](int count, int max_count) { return count >= 1 && count <= max_count; };
  return is_in_range(parameters.channel_count, DDE_MAX_MATCH_CHANNELS) &&
         is_in_range(parameters.rows, DDE_MAX_MATCH_EXTENT) && is_in_range(parameters.columns, DDE_MAX_MATCH_EXTENT) &&
         is_in_range(parameters.label_count, DDE_MAX_MATCH_LABELS) &&
         (parameters.direction_count == 4 || parameters.direction_count == 8 || parameters.direction_count == 16) &&
         parameters.iteration_count >= 1 && (parameters.is_sequential || !parameters.is_reweighted);
}

}  // namespace

size_t dde_get_match_workspace_size(DdeMatchParameters parameters) {
  return is_supported(parameters) ? MatchWorkspace(parameters, nullptr).end : 0;
}

int dde_match_phase(const float* left, const float* right, const float* penalties, float* disparity, void* cues,
                    void* workspace_memory, DdeMatchParameters parameters, int cue_layout, int multiprocessor_count,
                    int phase, void* stream) {
  if (!is_supported(parameters)) return cudaErrorInvalidValue;
  const MatchWorkspace workspace(parameters, workspace_memory);
  const DdeSize size = {parameters.rows, parameters.columns};
  const DdeSize chunk_grid = {parameters.rows, parameters.columns * workspace.stride / kLabelsPerChunk};
  const int axis_count = parameters.direction_count / 2;
  return dispatch_tiling(parameters, multiprocessor_count, [&](auto tiling) -> int {
    using Tiling = decltype(tiling);
    if (phase == DDE_PHASE_CORRELATION) {
      const int error = launch_per_pixel(quantize_inputs_kernel, size, 2 + axis_count, stream, left, right, penalties,
                                         workspace.left, workspace.right, workspace.edges, parameters);
      if (error) return error;
      return launch_per_pixel(compute_cost_volume_kernel<Tiling::kPairCount>, chunk_grid, 1, stream, workspace.left,
                              workspace.right, workspace.costs, parameters);
    }
    if (phase == DDE_PHASE_CUES)
      return launch_kernel(compute_cues_kernel, parameters.rows, kRowThreads, stream, workspace.selections,
                           workspace.costs, disparity, cues, parameters, cue_layout, workspace.stride,
                           int(Tiling::kPairCount));
    for (int iteration = 0; iteration < parameters.iteration_count; ++iteration)
      for (int axis = 0; axis < axis_count; ++axis) {
        const SweepBuffers buffers = get_sweep_buffers(workspace, parameters, iteration, axis);
        if (int error = launch_axis_aggregation<Tiling>(select_sweep_mode(parameters, buffers), buffers, size,
                                                        kAxes[axis], stream))
          return error;
      }
    return cudaSuccess;
  });
}

int dde_match(const float* left, const float* right, const float* penalties, float* disparity, float* cues,
              void* workspace, DdeMatchParameters parameters, void* stream) {
  int device, multiprocessor_count;
  if (int error = cudaGetDevice(&device)) return error;
  if (int error = cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, device)) return error;
  for (int phase = DDE_PHASE_CORRELATION; phase <= DDE_PHASE_CUES; ++phase)
    if (int error = dde_match_phase(left, right, penalties, disparity, cues, workspace, parameters, DDE_FLOAT_PLANES,
                                    multiprocessor_count, phase, stream))
      return error;
  return cudaSuccess;
}
