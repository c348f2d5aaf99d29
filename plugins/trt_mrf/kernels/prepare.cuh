// The operators that read an image: Prepare and Downsample.
#pragma once

#include "tensor_layout.cuh"

namespace {

constexpr int kReductionThreads = 256, kReductionBlocks = 64;

struct alignas(16) Moments {
  unsigned long long sum, square_sum;

  __device__ Moments reduce_over_warp() const { return {reduce_warp_sum(sum), reduce_warp_sum(square_sum)}; }
};
static_assert(kReductionBlocks * sizeof(Moments) == DDE_PREPARE_WORKSPACE_BYTES);

// Sums the image's bytes and their squares. Each block stores a partial result, so the workspace needs no clearing.
// A thread's 32-bit sums do not overflow up to 300 megapixels.
__global__ void compute_moments_kernel(const uint8_t* __restrict__ image, size_t byte_count, Moments* block_moments) {
  __shared__ Moments warp_moments[kReductionThreads / kWarpSize];
  unsigned sum = 0, square_sum = 0;
  const auto accumulate = [&](unsigned packed_bytes) {
    sum = __dp4a(packed_bytes, 0x01010101u, sum);
    square_sum = __dp4a(packed_bytes, packed_bytes, square_sum);
  };
  const size_t thread_index = blockIdx.x * kReductionThreads + threadIdx.x;
#pragma unroll 16
  for (size_t word_index = thread_index; word_index < byte_count / 4;
       word_index += kReductionBlocks * kReductionThreads)
    accumulate(reinterpret_cast<const unsigned*>(image)[word_index]);
  if (thread_index < byte_count % 4) accumulate(image[byte_count - 1 - thread_index]);
  Moments moments = Moments{sum, square_sum}.reduce_over_warp();
  if (threadIdx.x % kWarpSize == 0) warp_moments[threadIdx.x / kWarpSize] = moments;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  moments = (threadIdx.x < kReductionThreads / kWarpSize ? warp_moments[threadIdx.x] : Moments{}).reduce_over_warp();
  if (threadIdx.x == 0) block_moments[blockIdx.x] = moments;
}

// A thread converts one 2x2 block of pixels. Each thread block first reduces `block_moments` to the mean and the gain.
__global__ void normalize_planes_kernel(DdeSize grid_size, const uint8_t* __restrict__ image,
                                        const Moments* block_moments, double inverse_byte_count, void* planes,
                                        DdeSize image_size, int plane_count, int layout) {
  __shared__ float mean, gain;
  if (threadIdx.y == 0) {
    static_assert(kReductionBlocks == 2 * kWarpSize);
    const Moments first = block_moments[threadIdx.x], second = block_moments[kWarpSize + threadIdx.x];
    const Moments total = Moments{first.sum + second.sum, first.square_sum + second.square_sum}.reduce_over_warp();
    if (threadIdx.x == 0) {
      // In float32, cancellation would lose the variance of a nearly uniform image.
      const double exact_mean = total.sum * inverse_byte_count;
      const float variance = total.square_sum * inverse_byte_count - exact_mean * exact_mean;
      mean = exact_mean;
      gain = 1 / (sqrtf(fmaxf(variance, 0)) + CONTRAST_EPSILON);
    }
  }
  __syncthreads();
  const ThreadPixel cell(grid_size);
  if (cell.is_outside) return;
  float values[DDE_CHANNELS_PER_GROUP] = {};
  int blue_chroma = 0, red_chroma = 0;
#pragma unroll
  for (int phase = 0; phase < 4; ++phase) {
    const uint8_t* bgr = image + 3 * get_clamped_index(image_size, 2 * cell.y + phase / 2, 2 * cell.x + phase % 2);
    values[phase] = (0.25f * (bgr[0] + 2 * bgr[1] + bgr[2]) - mean) * gain;
    blue_chroma += bgr[0] - bgr[1];
    red_chroma += bgr[2] - bgr[1];
  }
  if (plane_count > 4) {
    values[4] = 0.25f * blue_chroma * gain;
    values[5] = 0.25f * red_chroma * gain;
  }
  store_channels(values, plane_count, planes, layout, cell.index, count_pixels(grid_size));
}

__global__ void downsample_kernel(DdeSize half_size, const uint8_t* __restrict__ image,
                                  uint8_t* __restrict__ half_image, DdeSize full_size) {
  const ThreadPixel cell(half_size);
  if (cell.is_outside) return;
  for (int channel = 0; channel < 3; ++channel) {
    int sum = 2;  // rounds the mean to nearest
    for (int phase = 0; phase < 4; ++phase)
      sum += image[3 * get_clamped_index(full_size, 2 * cell.y + phase / 2, 2 * cell.x + phase % 2) + channel];
    half_image[3 * cell.index + channel] = sum / 4;
  }
}

}  // namespace

int dde_prepare(const uint8_t* image, void* planes, void* workspace, DdeSize image_size, DdeSize grid_size,
                int plane_count, int layout, void* stream) {
  auto* block_moments = static_cast<Moments*>(workspace);
  const size_t byte_count = 3 * count_pixels(image_size);
  if (int error = launch_kernel(compute_moments_kernel, kReductionBlocks, kReductionThreads, stream, image, byte_count,
                                block_moments))
    return error;
  return launch_per_pixel(normalize_planes_kernel, grid_size, 1, stream, image, block_moments, 1.0 / byte_count, planes,
                          image_size, plane_count, layout);
}

int dde_downsample(const uint8_t* image, uint8_t* half_image, DdeSize full_size, void* stream) {
  const DdeSize half_size = {divide_up(full_size.rows, 2), divide_up(full_size.columns, 2)};
  return launch_per_pixel(downsample_kernel, half_size, 1, stream, image, half_image, full_size);
}
