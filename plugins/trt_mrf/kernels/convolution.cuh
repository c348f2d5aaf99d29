// A convolution on tensor cores, fused with its bias, skip connection, activation and a following 1x1 convolution.
//
// One mma.m16n8k8 instruction maps 8 input channels of 16 adjacent pixels to 8 output channels. In DDE_HALF_GROUPS its
// fragments are contiguous, so they load directly from global memory, and a result can be the next input fragment.
#pragma once

#include "tensor_layout.cuh"

namespace {

constexpr int kFragmentColumns = 16, kPixelsPerLane = 2;
constexpr int kRowsPerWarp = 2, kWarpsPerBlock = 4;
constexpr int kLanesPerPixel = DDE_CHANNELS_PER_GROUP / 2;

// Lane l holds channels 2 * (l % 4) and the next, of the pixels l / 4 and l / 4 + 8.
struct InputFragment {
  unsigned pairs[kPixelsPerLane];
};

// The same distribution over lanes as InputFragment, in float32.
struct AccumulatorFragment {
  float values[2 * kPixelsPerLane];
};

// Adds input x weights to `sum`. In `weights`, lane l holds the input channels 2 * (l % 4) and the next, for the output
// channel l / 4. Without nvcc, the emulator supplies the instruction.
__device__ __forceinline__ void multiply_accumulate(AccumulatorFragment& sum, InputFragment input, unsigned weights) {
#if !defined(__CUDACC__)
  mma_m16n8k8(sum.values, input.pairs, weights);
#elif __CUDA_ARCH__ >= 750
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(sum.values[0]), "+f"(sum.values[1]), "+f"(sum.values[2]), "+f"(sum.values[3])
      : "r"(input.pairs[0]), "r"(input.pairs[1]), "r"(weights));
#else
  __trap();
#endif
}

__device__ AccumulatorFragment load_bias(const float* bias, int group) {
  const float* pair = bias + group * DDE_CHANNELS_PER_GROUP + threadIdx.x % kLanesPerPixel * 2;
  return {{pair[0], pair[1], pair[0], pair[1]}};
}

__device__ __forceinline__ AccumulatorFragment apply_activation(AccumulatorFragment sum, int activation) {
  if (activation == DDE_RELU)
    for (float& value : sum.values) value = fmaxf(value, 0);
  if (activation == DDE_SIGMOID)
    for (float& value : sum.values) value = __fdividef(1, 1 + __expf(-value));
  return sum;
}

__device__ InputFragment round_to_halves(const AccumulatorFragment& sum) {
  return {{HalfPair(__floats2half2_rn(sum.values[0], sum.values[1])).bits,
           HalfPair(__floats2half2_rn(sum.values[2], sum.values[3])).bits}};
}

// Loads a fragment with zero padding. `x` is the column of this lane's first pixel, and `x + step` that of its second.
__device__ __forceinline__ InputFragment load_operand(const unsigned* __restrict__ group, DdeSize size, int y, int x,
                                                      int step) {
  InputFragment operand;
#pragma unroll
  for (int pixel_slot = 0; pixel_slot < kPixelsPerLane; ++pixel_slot, x += step) {
    const bool is_inside = unsigned(x) < unsigned(size.columns) && unsigned(y) < unsigned(size.rows);
    operand.pairs[pixel_slot] = is_inside ? group[(y * size.columns + x) * kLanesPerPixel] : 0;
  }
  return operand;
}

// Stores a fragment of the channel group `group` in `output.layout`. `x` is the column of this lane's first pixel.
__device__ __forceinline__ void store_result(const AccumulatorFragment& sum, DdeConvolutionOutput output, DdeSize size,
                                             int group, int y, int x) {
  const int pair = threadIdx.x % kLanesPerPixel, channel = group * DDE_CHANNELS_PER_GROUP + 2 * pair;
#pragma unroll
  for (int pixel_slot = 0; pixel_slot < kPixelsPerLane; ++pixel_slot, x += kFragmentColumns / kPixelsPerLane) {
    if (y >= size.rows || x >= size.columns) continue;
    const int pixel = y * size.columns + x;
    if (output.layout == DDE_HALF_GROUPS) {
      unsigned* pairs = static_cast<unsigned*>(output.data) + group * count_pixels(size) * kLanesPerPixel + pair;
      pairs[pixel * kLanesPerPixel] = round_to_halves(sum).pairs[pixel_slot];
    } else {
      float* plane = static_cast<float*>(output.data) + channel * count_pixels(size);
      if (channel < output.channel_count) plane[pixel] = sum.values[2 * pixel_slot];
      if (channel + 1 < output.channel_count) plane[count_pixels(size) + pixel] = sum.values[2 * pixel_slot + 1];
    }
  }
}

// A warp computes `GroupCount` groups of output channels for kRowsPerWarp x kFragmentColumns pixels. With a
// `KernelSize` of 0, it reads the kernel size from `layer`.
template <int KernelSize, int GroupCount>
__global__ void __launch_bounds__(kWarpSize* kWarpsPerBlock, KernelSize ? 0 : 4)
    convolution_kernel(DdeConvolution layer) {
  const int first_row = (blockIdx.y * kWarpsPerBlock + threadIdx.y) * kRowsPerWarp;
  if (first_row >= layer.output_size.rows) return;
  const int x = blockIdx.x * kFragmentColumns + threadIdx.x / kLanesPerPixel, pair = threadIdx.x % kLanesPerPixel;
  const int kernel_size = KernelSize ? KernelSize : layer.kernel_size, first_group = blockIdx.z * GroupCount;
  const int group_count = gridDim.z * GroupCount, second_pixel_offset = kFragmentColumns / kPixelsPerLane;
  const auto* __restrict__ weights =
      static_cast<const unsigned*>(layer.weights) + first_group * kWarpSize + threadIdx.x;

  AccumulatorFragment sums[kRowsPerWarp][GroupCount];
#pragma unroll
  for (int group = 0; group < GroupCount; ++group)
#pragma unroll
    for (int row = 0; row < kRowsPerWarp; ++row) sums[row][group] = load_bias(layer.bias, first_group + group);
  const auto accumulate_tap = [&](auto load_row) {
#pragma unroll
    for (int row = 0; row < kRowsPerWarp; ++row) {
      const InputFragment input = load_row(first_row + row);
#pragma unroll
      for (int group = 0; group < GroupCount; ++group)
        multiply_accumulate(sums[row][group], input, weights[group * kWarpSize]);
    }
    weights += group_count * kWarpSize;
  };

  // The main convolution.
  const unsigned* source = static_cast<const unsigned*>(layer.source) + pair;
#pragma unroll(KernelSize == 1 ? 2 : 1)
  for (int group = 0; group < layer.source_group_count;
       ++group, source += count_pixels(layer.source_size) * kLanesPerPixel) {
#pragma unroll(KernelSize ? KernelSize : 1)
    for (int tap_y = 0; tap_y < kernel_size; ++tap_y)
#pragma unroll(KernelSize ? KernelSize : 1)
      for (int tap_x = 0; tap_x < kernel_size; ++tap_x)
        accumulate_tap([&](int y) {
          return load_operand(source, layer.source_size, y * layer.stride + tap_y * layer.dilation - layer.padding,
                              x * layer.stride + tap_x * layer.dilation - layer.padding,
                              second_pixel_offset * layer.stride);
        });
  }

  // The skip connection, as a 1x1 convolution.
  const int shift = layer.skip_shift;
  const DdeSize skip_size = {layer.output_size.rows >> shift, layer.output_size.columns >> shift};
  const unsigned* skip = static_cast<const unsigned*>(layer.skip) + pair;
#pragma unroll 2
  for (int group = 0; group < layer.skip_group_count; ++group, skip += count_pixels(skip_size) * kLanesPerPixel)
    accumulate_tap(
        [&](int y) { return load_operand(skip, skip_size, y >> shift, x >> shift, second_pixel_offset >> shift); });

  // The activation, and then the projection, which reads it from registers.
  InputFragment activations[kRowsPerWarp][GroupCount];
#pragma unroll
  for (int row = 0; row < kRowsPerWarp; ++row)
#pragma unroll
    for (int group = 0; group < GroupCount; ++group) {
      const AccumulatorFragment result = apply_activation(sums[row][group], layer.output.activation);
      if (layer.output.data)
        store_result(result, layer.output, layer.output_size, first_group + group, first_row + row, x);
      activations[row][group] = round_to_halves(result);
    }
#pragma unroll 1
  for (int projection_group = 0; projection_group * DDE_CHANNELS_PER_GROUP < layer.projection.channel_count;
       ++projection_group) {
#pragma unroll
    for (int row = 0; row < kRowsPerWarp; ++row) {
      AccumulatorFragment sum = load_bias(layer.bias, GroupCount + projection_group);
#pragma unroll
      for (int group = 0; group < GroupCount; ++group)
        multiply_accumulate(sum, activations[row][group], weights[group * kWarpSize]);
      store_result(apply_activation(sum, layer.projection.activation), layer.projection, layer.output_size,
                   projection_group, first_row + row, x);
    }
    weights += GroupCount * kWarpSize;
  }
}

// Launches the kernel whose group count is the largest divisor of `group_count` that is at most `GroupCount`.
template <int GroupCount>
int launch_convolution(const DdeConvolution& layer, int group_count, void* stream) {
  if constexpr (GroupCount > 1)
    if (group_count % GroupCount) return launch_convolution<GroupCount - 1>(layer, group_count, stream);
  if (layer.projection.channel_count && group_count != GroupCount) return cudaErrorInvalidValue;
  const auto kernel = layer.kernel_size == 1   ? convolution_kernel<1, GroupCount>
                      : layer.kernel_size == 3 ? convolution_kernel<3, GroupCount>
                                               : convolution_kernel<0, GroupCount>;
  const dim3 grid(divide_up(layer.output_size.columns, kFragmentColumns),
                  divide_up(layer.output_size.rows, kRowsPerWarp * kWarpsPerBlock), group_count / GroupCount);
  return launch_kernel(kernel, grid, dim3(kWarpSize, kWarpsPerBlock), stream, layer);
}

}  // namespace

int dde_convolve(DdeConvolution layer, void* stream) {
  if (layer.output_size.rows < 1 || layer.output_size.columns < 1 || layer.output.channel_count < 1)
    return cudaErrorInvalidValue;
  const int group_count = divide_up(layer.output.channel_count, DDE_CHANNELS_PER_GROUP);
  return launch_convolution<DDE_MAX_PROJECTED_GROUPS>(layer, group_count, stream);
}
