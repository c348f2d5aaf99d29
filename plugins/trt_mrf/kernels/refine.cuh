// The operators that follow the head: Refine, Upsample and ConfidenceFilter.
#pragma once

#include "constants.cuh"
#include "device_utility.cuh"

namespace {

// Approximates exp(logit) by max(0, 1 + logit / n) ** n, with n = 2 ** WEIGHT_SQUARINGS.
__device__ float compute_weight(float logit) {
  float weight = fmaxf(1 + logit / (1 << WEIGHT_SQUARINGS), 0);
#pragma unroll
  for (int squaring = 0; squaring < WEIGHT_SQUARINGS; ++squaring) weight *= weight;
  return weight;
}

// One mixing round: replaces each disparity with a convex combination of itself and four neighbors at `dilation`.
// `residual`, which may be null, is added first. `logits` has one plane for each neighbor: left, right, up, down.
__global__ void mix_neighbors_kernel(DdeSize grid_size, const float* __restrict__ disparity,
                                     const float* __restrict__ residual, const float* __restrict__ logits,
                                     float* __restrict__ mixed_disparity, int dilation) {
  const ThreadPixel cell(grid_size);
  if (cell.is_outside) return;
  const auto load_disparity = [&](int dy, int dx) {
    const size_t index = get_clamped_index(grid_size, cell.y + dy, cell.x + dx);
    return disparity[index] + (residual ? RESIDUAL_UNIT * residual[index] : 0);
  };
  const float center = load_disparity(0, 0);
  const float neighbors[] = {load_disparity(0, -dilation), load_disparity(0, dilation), load_disparity(-dilation, 0),
                             load_disparity(dilation, 0)};
  float weighted_difference = 0, weight_sum = 1;
#pragma unroll
  for (int neighbor = 0; neighbor < 4; ++neighbor) {
    const float weight = compute_weight(logits[neighbor * count_pixels(grid_size) + cell.index]);
    weighted_difference += weight * (neighbors[neighbor] - center);
    weight_sum += weight;
  }
  mixed_disparity[cell.index] = center + weighted_difference / weight_sum;
}

// Computes each pixel as a convex combination of its cell and the nearest horizontal and vertical neighbors. The
// variance of that combination lowers the confidence.
__global__ void convex_upsample_kernel(DdeSize size, const float* __restrict__ coarse_disparity,
                                       const float* __restrict__ logits, float* __restrict__ disparity,
                                       float* __restrict__ confidence, DdeSize grid_size, float max_disparity) {
  const ThreadPixel pixel(size);
  if (pixel.is_outside) return;
  const int y = pixel.y / 2, x = pixel.x / 2;
  const int row_parity = pixel.y % 2, column_parity = pixel.x % 2, phase = 2 * row_parity + column_parity;
  const size_t cell = get_clamped_index(grid_size, y, x);
  const auto load_weight = [&](int channel) {
    return compute_weight(logits[channel * count_pixels(grid_size) + cell]);
  };
  const float center = 2 * coarse_disparity[cell], confidence_odds = load_weight(CONFIDENCE_CHANNEL);
  const float horizontal_difference =
      2 * coarse_disparity[get_clamped_index(grid_size, y, x + 2 * column_parity - 1)] - center;
  const float vertical_difference =
      2 * coarse_disparity[get_clamped_index(grid_size, y + 2 * row_parity - 1, x)] - center;
  const float horizontal_weight = load_weight(UPSAMPLING_CHANNEL + phase);
  const float vertical_weight = load_weight(UPSAMPLING_CHANNEL + 4 + phase);
  const float weight_sum = 1 + horizontal_weight + vertical_weight;
  const float shift = (horizontal_weight * horizontal_difference + vertical_weight * vertical_difference) / weight_sum;
  const float variance = (horizontal_weight * horizontal_difference * horizontal_difference +
                          vertical_weight * vertical_difference * vertical_difference) /
                             weight_sum -
                         shift * shift;
  const float fine_disparity = disparity[pixel.index] = fminf(fmaxf(center + shift, 0), max_disparity);
  confidence[pixel.index] = fine_disparity > max_disparity - RANGE_END_MARGIN
                                ? 0
                                : confidence_odds / (confidence_odds + 1 + variance * variance);
}

__global__ void nearest_upsample_kernel(DdeSize size, const float* __restrict__ half_disparity,
                                        const float* __restrict__ half_confidence, float* __restrict__ disparity,
                                        float* __restrict__ confidence) {
  const ThreadPixel pixel(size);
  if (pixel.is_outside) return;
  const size_t cell = size_t(pixel.y / 2) * divide_up(size.columns, 2) + pixel.x / 2;
  disparity[pixel.index] = 2 * half_disparity[cell];
  confidence[pixel.index] = half_confidence[cell];
}

__global__ void filter_confidence_kernel(DdeSize size, const float* __restrict__ disparity,
                                         const float* __restrict__ confidence, float* __restrict__ disparity_copy,
                                         float* __restrict__ filtered_confidence) {
  const ThreadPixel pixel(size);
  if (pixel.is_outside) return;
  const float center = disparity_copy[pixel.index] = disparity[pixel.index];
  // Tests along (dy, dx) for a flying pixel between two surfaces, or for a pixel beside a nearer occlusion edge.
  const auto is_unreliable = [&](int dy, int dx) {
    const auto load_neighbor = [&](int steps) {
      return disparity[get_clamped_index(size, pixel.y + steps * dy, pixel.x + steps * dx)];
    };
    const float rise = fmaxf(load_neighbor(-1), load_neighbor(1)) - center;
    const float fall = center - fminf(load_neighbor(-1), load_neighbor(1));
    const bool is_flying_pixel =
        fminf(rise, fall) > FLYING_PIXEL_MIN_GAP &&
        fabsf(load_neighbor(2) - load_neighbor(-2)) < FLYING_PIXEL_MAX_SPAN_RATIO * (rise + fall);
    return is_flying_pixel || rise - fall > OCCLUSION_EDGE_MIN_STEP;
  };
  const float masked_confidence =
      is_unreliable(FILTER_RADIUS, 0) || is_unreliable(0, FILTER_RADIUS) ? 0 : confidence[pixel.index];
  filtered_confidence[pixel.index] =
      masked_confidence / (masked_confidence + (1 - masked_confidence) / FILTERED_ODDS_GAIN);
}

}  // namespace

int dde_refine(const float* coarse_disparity, const float* logits, float* disparity, float* confidence,
               float* workspace, DdeSize image_size, DdeSize grid_size, const int* dilations, int round_count,
               int label_count, void* stream) {
  if (round_count < 1) return cudaErrorInvalidValue;
  for (int round = 0; round < round_count; ++round) {
    const float* residual = round ? nullptr : logits + RESIDUAL_CHANNEL * count_pixels(grid_size);
    const float* round_logits = logits + (MIXING_CHANNEL + 4 * round) * count_pixels(grid_size);
    float* mixed_disparity = workspace + round % 2 * count_pixels(grid_size);
    if (int error = launch_per_pixel(mix_neighbors_kernel, grid_size, 1, stream, coarse_disparity, residual,
                                     round_logits, mixed_disparity, dilations[round]))
      return error;
    coarse_disparity = mixed_disparity;
  }
  return launch_per_pixel(convex_upsample_kernel, image_size, 1, stream, coarse_disparity, logits, disparity,
                          confidence, grid_size, 2.0f * label_count);
}

int dde_upsample(const float* half_disparity, const float* half_confidence, float* disparity, float* confidence,
                 DdeSize full_size, void* stream) {
  return launch_per_pixel(nearest_upsample_kernel, full_size, 1, stream, half_disparity, half_confidence, disparity,
                          confidence);
}

int dde_filter_confidence(const float* disparity, const float* confidence, float* disparity_copy,
                          float* filtered_confidence, DdeSize size, void* stream) {
  return launch_per_pixel(filter_confidence_kernel, size, 1, stream, disparity, confidence, disparity_copy,
                          filtered_confidence);
}
