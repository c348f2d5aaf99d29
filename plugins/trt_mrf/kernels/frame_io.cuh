// Preprocessing, from captured pixels to rectified BGR, and postprocessing, from the network's outputs to a result.
#pragma once

#include "constants.cuh"
#include "device_utility.cuh"

namespace {

struct PairStatistics {
  unsigned views_differ;
  int overflow_counts[2][8];  // [view, n]: the number of samples that do not fit in 8 + n bits
};
static_assert(sizeof(PairStatistics) <= DDE_PAIR_STATISTICS_BYTES);

__device__ int load_sample(const DdeInputImage& view, int y, int x, int channel) {
  const auto* address = static_cast<const uint8_t*>(view.pixels) + y * view.row_stride + x * view.pixel_stride +
                        channel * view.channel_stride;
  return view.is_16_bit ? *reinterpret_cast<const uint16_t*>(address) : *address;
}

// Adds one 16-bit view's sampled values to its eight `overflow_counts`.
__global__ void count_overflows_kernel(DdeSize sample_grid, DdeInputImage view, int* overflow_counts) {
  const ThreadPixel sample(sample_grid);
  unsigned long long packed_counts = 0;  // eight one-byte counters, so that one reduction sums them all
  for (int channel = 0; channel < (view.channel_stride ? 3 : 1) && !sample.is_outside; ++channel) {
    const int value = load_sample(view, sample.y * view.sample_step, sample.x * view.sample_step, channel);
    for (int extra_bits = 0; extra_bits < 8; ++extra_bits)
      packed_counts += (value >> 8 >> extra_bits ? 1ull : 0) << 8 * extra_bits;
  }
  packed_counts = reduce_warp_sum(packed_counts);
  const int warp_count = threadIdx.x < 8 ? packed_counts >> 8 * threadIdx.x & 0xff : 0;
  if (warp_count) atomicAdd(overflow_counts + threadIdx.x, warp_count);
}

// Loads a sample. A 16-bit sample is multiplied by `scale` and saturated to 255.
__device__ int load_as_uint8(const DdeInputImage& view, float scale, int y, int x, int channel) {
  const int value = load_sample(view, y, x, channel);
  return view.is_16_bit ? min(__float2int_rn(value * scale), 255) : value;
}

// Writes one pixel of `image` by bilinear interpolation. Samples outside `view` are 0.
__device__ void rectify_pixel(const DdeInputImage& view, float scale, DdeSize size, const ThreadPixel& pixel,
                              uint8_t* image) {
  uint8_t* bgr = image + 3 * pixel.index;
  if (!view.rectification_map) {
    for (int channel = 0; channel < 3; ++channel) bgr[channel] = load_as_uint8(view, scale, pixel.y, pixel.x, channel);
    return;
  }
  const float source_x = view.rectification_map[2 * pixel.index],
              source_y = view.rectification_map[2 * pixel.index + 1];
  const float left = floorf(source_x), top = floorf(source_y);
  float sums[3] = {};
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const float x = left + corner % 2, y = top + corner / 2;
    const float weight = (1 - fabsf(source_x - x)) * (1 - fabsf(source_y - y));
    if (!(x >= 0 && x < size.columns && y >= 0 && y < size.rows)) continue;
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) sums[channel] += weight * load_as_uint8(view, scale, y, x, channel);
  }
#pragma unroll
  for (int channel = 0; channel < 3; ++channel) bgr[channel] = __float2int_rn(sums[channel]);
}

// Rectifies both views at their common bit depth, and records in `statistics` whether they differ.
__global__ void rectify_kernel(DdeSize size, DdeInputImage left, DdeInputImage right, uint8_t* left_image,
                               uint8_t* right_image, PairStatistics* statistics) {
  const ThreadPixel pixel(size);
  int bit_depth = 8;
  for (int extra_bits = 0; extra_bits < 8 && (left.is_16_bit || right.is_16_bit); ++extra_bits)
    bit_depth += statistics->overflow_counts[0][extra_bits] > left.max_outlier_count ||
                 statistics->overflow_counts[1][extra_bits] > right.max_outlier_count;
  const float scale = 255.0f / ((1 << bit_depth) - 1);
  bool pixels_differ = false;
  if (!pixel.is_outside) {
    for (int c = 0; c < 3; ++c)
      pixels_differ |=
          load_as_uint8(left, scale, pixel.y, pixel.x, c) != load_as_uint8(right, scale, pixel.y, pixel.x, c);
    rectify_pixel(left, scale, size, pixel, left_image);
    rectify_pixel(right, scale, size, pixel, right_image);
  }
  if (__syncthreads_or(pixels_differ) && threadIdx.x + threadIdx.y == 0) atomicMax(&statistics->views_differ, 1u);
}

__global__ void postprocess_kernel(DdeSize size, const float* __restrict__ disparities,
                                   const float* __restrict__ confidences, const uint8_t* __restrict__ image,
                                   const PairStatistics* statistics, DdeCalibration calibration, float min_parallax,
                                   DdeResult result) {
  const ThreadPixel pixel(size);
  if (pixel.is_outside) return;
  const size_t index = pixel.index;
  const float disparity = result.disparity[index] = disparities[index];
  const float right_x = pixel.x - disparity + 0.5f;  // truncation rounds it to nearest
  const float parallax = disparity + calibration.disparity_offset_px;
  const float tangent_x = calibration.focal_px > 0 ? (pixel.x - calibration.center_x_px) / calibration.focal_px : 0;
  // Identical views would match perfectly at disparity 0, so they give no valid pixel.
  bool is_matchable = parallax >= min_parallax * (1 + tangent_x * tangent_x) && statistics->views_differ;
  if (is_matchable && calibration.left_valid_mask)
    is_matchable = calibration.left_valid_mask[index] && right_x >= 0 &&
                   calibration.right_valid_mask[index - pixel.x + min(int(right_x), pixel.x)];
  const float confidence = result.confidence[index] = is_matchable ? confidences[index] : 0;
  const bool is_valid = confidence >= VALID_CONFIDENCE;
  result.valid[index] = is_valid;
  for (int channel = 0; channel < 3; ++channel) result.image[3 * index + channel] = image[3 * index + channel];
  if (result.trusted_disparity) result.trusted_disparity[index] = is_valid ? disparity : NAN;
  if (!result.depth) return;
  const float depth = result.depth[index] =
      is_valid && parallax > 0 ? calibration.focal_times_baseline / parallax : NAN;
  if (!result.points) return;
  result.points[3 * index] = tangent_x * depth;
  result.points[3 * index + 1] = (pixel.y - calibration.center_y_px) / calibration.focal_px * depth;
  result.points[3 * index + 2] = depth;
}

int launch_overflow_count(DdeInputImage view, DdeSize size, int* overflow_counts, void* stream) {
  if (!view.is_16_bit) return cudaSuccess;
  if (view.sample_step < 1) return cudaErrorInvalidValue;
  const DdeSize sample_grid = {divide_up(size.rows, view.sample_step), divide_up(size.columns, view.sample_step)};
  return launch_per_pixel(count_overflows_kernel, sample_grid, 1, stream, view, overflow_counts);
}

}  // namespace

int dde_rectify(DdeInputImage left, DdeInputImage right, uint8_t* left_image, uint8_t* right_image, void* statistics,
                DdeSize size, void* stream) {
  auto* pair_statistics = static_cast<PairStatistics*>(statistics);
  if (int error = cudaMemsetAsync(pair_statistics, 0, sizeof *pair_statistics, cudaStream_t(stream))) return error;
  if (int error = launch_overflow_count(left, size, pair_statistics->overflow_counts[0], stream)) return error;
  if (int error = launch_overflow_count(right, size, pair_statistics->overflow_counts[1], stream)) return error;
  return launch_per_pixel(rectify_kernel, size, 1, stream, left, right, left_image, right_image, pair_statistics);
}

int dde_postprocess(const float* disparity, const float* confidence, const uint8_t* image, const void* statistics,
                    DdeCalibration calibration, float min_parallax, DdeResult result, DdeSize size, void* stream) {
  return launch_per_pixel(postprocess_kernel, size, 1, stream, disparity, confidence, image,
                          static_cast<const PairStatistics*>(statistics), calibration, min_parallax, result);
}
