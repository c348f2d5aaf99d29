// The cost volume in float32 for training, and its gradient. blockIdx.x selects one row of one sample.
#pragma once

#include "constants.cuh"
#include "device_utility.cuh"

namespace {

constexpr int kCorrelationThreads = 128;
constexpr int kChannelsPerThread = 8;

// A thread computes the cost of one label at one pixel.
__global__ void correlate_kernel(const float* __restrict__ left, const float* __restrict__ right,
                                 float* __restrict__ costs, DdeVolumeShape shape, int channel_count) {
  const int entry = blockIdx.y * kCorrelationThreads + threadIdx.x;
  const int x = entry / shape.label_count, label = entry % shape.label_count;
  if (x >= shape.columns) return;
  float dot_product = 0;
  for (int channel = 0; channel < channel_count; ++channel) {
    const size_t row_offset = (size_t(blockIdx.x) * channel_count + channel) * shape.columns;
    dot_product += left[row_offset + x] * right[row_offset + max(x - label, 0)];
  }
  costs[size_t(blockIdx.x) * shape.columns * shape.label_count + entry] =
      compute_matching_cost(int(dot_product), label > x);
}

// A thread gathers both views' gradients for kChannelsPerThread channels of one pixel, so it needs no atomics.
__global__ void correlate_backward_kernel(const float* __restrict__ left, const float* __restrict__ right,
                                          const float* __restrict__ costs_grad, float* __restrict__ left_grad,
                                          float* __restrict__ right_grad, DdeVolumeShape shape, int channel_count) {
  const int x = blockIdx.y * kCorrelationThreads + threadIdx.x, first_channel = blockIdx.z * kChannelsPerThread;
  if (x >= shape.columns) return;
  const size_t feature_index = (size_t(blockIdx.x) * channel_count + first_channel) * shape.columns + x;
  const float* grad = costs_grad + (size_t(blockIdx.x) * shape.columns + x) * shape.label_count;
  float left_sums[kChannelsPerThread] = {}, right_sums[kChannelsPerThread] = {};
  for (int label = 0; label < shape.label_count; ++label) {
    // Left pixel x matches right pixel x - label, and right pixel x matches left pixel x + label.
    const bool has_right_match = label <= x, has_left_match = x + label < shape.columns;
    const float grad_as_left = has_right_match ? grad[label] : 0;
    const float grad_as_right = has_left_match ? grad[label * (shape.label_count + 1)] : 0;
#pragma unroll
    for (int c = 0; c < kChannelsPerThread; ++c) {
      if (first_channel + c >= channel_count) continue;
      if (has_right_match) left_sums[c] += grad_as_left * right[feature_index + c * shape.columns - label];
      if (has_left_match) right_sums[c] += grad_as_right * left[feature_index + c * shape.columns + label];
    }
  }
  const float scale = -1.0f / (1 << COST_SHIFT);
#pragma unroll
  for (int c = 0; c < kChannelsPerThread; ++c) {
    if (first_channel + c >= channel_count) continue;
    left_grad[feature_index + c * shape.columns] = scale * left_sums[c];
    right_grad[feature_index + c * shape.columns] = scale * right_sums[c];
  }
}

}  // namespace

int dde_correlate(const float* left, const float* right, float* costs, DdeVolumeShape shape, int channel_count,
                  void* stream) {
  const dim3 grid(shape.batch_size * shape.rows, divide_up(shape.columns * shape.label_count, kCorrelationThreads));
  return launch_kernel(correlate_kernel, grid, kCorrelationThreads, stream, left, right, costs, shape, channel_count);
}

int dde_correlate_backward(const float* left, const float* right, const float* costs_grad, float* left_grad,
                           float* right_grad, DdeVolumeShape shape, int channel_count, void* stream) {
  const dim3 grid(shape.batch_size * shape.rows, divide_up(shape.columns, kCorrelationThreads),
                  divide_up(channel_count, kChannelsPerThread));
  return launch_kernel(correlate_backward_kernel, grid, kCorrelationThreads, stream, left, right, costs_grad, left_grad,
                       right_grad, shape, channel_count);
}
