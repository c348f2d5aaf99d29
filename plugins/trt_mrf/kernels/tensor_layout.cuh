// Stores a pixel's channels in either tensor layout of dde_mrf.h.
#pragma once

#include "packed_labels.cuh"

namespace {

// Stores the first `channel_count` of `values`. DDE_HALF_GROUPS stores all of them, so the others must be 0.
__device__ void store_channels(const float (&values)[DDE_CHANNELS_PER_GROUP], int channel_count, void* tensor,
                               int layout, size_t pixel_index, size_t pixel_count) {
  if (layout == DDE_HALF_GROUPS) {
    LabelVector<DDE_CHANNELS_PER_GROUP / 2> group;
#pragma unroll
    for (int k = 0; k < DDE_CHANNELS_PER_GROUP; k += 2)
      group.pairs[k / 2] = __floats2half2_rn(values[k], values[k + 1]);
    static_cast<decltype(group)*>(tensor)[pixel_index] = group;
    return;
  }
#pragma unroll
  for (int channel = 0; channel < DDE_CHANNELS_PER_GROUP; ++channel)
    if (channel < channel_count) static_cast<float*>(tensor)[channel * pixel_count + pixel_index] = values[channel];
}

}  // namespace
