// The costs of one pixel's labels, packed into the registers of a group of lanes, with the min-sum message and the
// winner-takes-all selection on that representation.
//
// A cost is a 16-bit integer from 0 to 2048. In that range the integer is also the bit pattern of a float16, in units
// of 2^-24, so half2 instructions add and compare two labels exactly, and a byte widens without a conversion. Packed
// integer instructions would do the same, but sm_87 emulates them.
#pragma once

#include <cuda_fp16.h>
#include <string.h>

#include "constants.cuh"
#include "device_utility.cuh"

namespace {

constexpr unsigned kBothHalves = 0x00010001u;  // multiplying by it copies a 16-bit value into both halves
// The cost of a label that pads the range: the float16 1.0, which no sum of messages changes.
constexpr unsigned kPaddingCost = 0x3c00;

// A trivially copyable __half2. The copy constructor of __half2 would split every wide load and store into words.
struct HalfPair {
  unsigned bits;

  HalfPair() = default;
  __device__ explicit HalfPair(unsigned bits) : bits(bits) {}
  __device__ HalfPair(__half2 value) { memcpy(&bits, &value, sizeof bits); }

  __device__ operator __half2() const {
    __half2 value;
    memcpy(static_cast<void*>(&value), &bits, sizeof bits);
    return value;
  }
};

// The distribution of labels over a warp. `LaneCount` lanes process one pixel, and each holds 2 * PairCount consecutive
// labels. Pair k holds the lane's labels k and k + PairCount, so that the neighboring labels of a pair form another
// pair. Volumes store labels in the same order.
template <int LaneCount, int PairCount>
struct LaneTiling {
  static constexpr int kLaneCount = LaneCount, kPairCount = PairCount, kLinesPerWarp = kWarpSize / LaneCount;

  __device__ static int get_lane() { return threadIdx.x % LaneCount; }
  __device__ static int get_first_label() { return get_lane() * 2 * PairCount; }

  // Returns the minimum of `value` over the lanes of the pixel.
  __device__ static int reduce_min(int value) {
    if constexpr (LaneCount == kWarpSize) {
      return reduce_warp_min(value);
    } else {
#pragma unroll
      for (int offset = LaneCount / 2; offset; offset /= 2)
        value = min(value, __shfl_xor_sync(kFullMask, value, offset));
      return value;
    }
  }

  // Returns the minimum of both halves over the lanes of the pixel, in both halves.
  __device__ static HalfPair reduce_min(HalfPair pair) {
    return HalfPair(unsigned(reduce_min(int(HalfPair(__hmin2(pair, __lowhigh2highlow(pair))).bits))));
  }
};

// Returns the index of `label` among the stored values of a pixel. `pair_count` is a power of two.
__host__ __device__ constexpr int get_storage_index(int label, int pair_count) {
  return (label & -2 * pair_count) + 2 * (label & (pair_count - 1)) + ((label & pair_count) != 0);
}

// One lane's costs, as K pairs.
template <int K>
struct alignas(K < 4 ? 4 * K : 16) LabelVector {
  HalfPair pairs[K];
};

// A LabelVector with each cost stored in one byte.
template <int K>
struct alignas(2 * K) ByteLabelVector {
  std::conditional_t<K == 1, uint16_t, unsigned> words[(K + 1) / 2];
};

// The penalties of one edge. `jump` has the same value in both halves.
struct alignas(8) PackedEdge {
  HalfPair rise_and_fall, jump;
};

// The label with the lowest belief. The other members are differences from that belief.
struct alignas(8) LabelSelection {
  uint16_t label;
  uint16_t margin;        // of the best label that is at least 2 away, up to MAX_MARGIN
  uint16_t below, above;  // of label - 1 and label + 1; undefined outside the range
};

template <int K>
__device__ __forceinline__ LabelVector<K> broadcast_labels(unsigned value) {
  LabelVector<K> labels;
#pragma unroll
  for (int k = 0; k < K; ++k) labels.pairs[k] = HalfPair(value * kBothHalves);
  return labels;
}

// Converts bytes to 16-bit costs, whose upper bytes come from `padding`.
template <int K>
__device__ __forceinline__ LabelVector<K> widen(const ByteLabelVector<K>& bytes,
                                                const LabelVector<K>& padding = broadcast_labels<K>(0)) {
  LabelVector<K> labels;
#pragma unroll
  for (int k = 0; k < K; ++k)
    labels.pairs[k] = HalfPair(__byte_perm(bytes.words[k / 2], padding.pairs[k].bits, k % 2 ? 0x7352 : 0x7150));
  return labels;
}

template <int K>
__device__ __forceinline__ LabelVector<K> widen(const LabelVector<K>& labels) {
  return labels;
}

// Stores the lower byte of each cost in `bytes`.
template <int K>
__device__ __forceinline__ void narrow(const LabelVector<K>& labels, ByteLabelVector<K>& bytes) {
#pragma unroll
  for (int k = 0; k < K; k += 2)
    bytes.words[k / 2] = __byte_perm(labels.pairs[k].bits, labels.pairs[(k + 1) % K].bits, 0x6420);
}

template <int K>
__device__ __forceinline__ void narrow(const LabelVector<K>& labels, LabelVector<K>& stored) {
  stored = labels;
}

template <int K>
__device__ __forceinline__ LabelVector<K> operator+(LabelVector<K> sum, const LabelVector<K>& other) {
#pragma unroll
  for (int k = 0; k < K; ++k) sum.pairs[k] = __hadd2(sum.pairs[k], other.pairs[k]);
  return sum;
}

template <int K>
__device__ __forceinline__ LabelVector<K> operator-(LabelVector<K> difference, const LabelVector<K>& other) {
#pragma unroll
  for (int k = 0; k < K; ++k) difference.pairs[k] = __hsub2(difference.pairs[k], other.pairs[k]);
  return difference;
}

// Returns floor((belief + opposite) / 2) - opposite, plus the largest possible message. That offset keeps the result
// non-negative, and normalization removes it.
template <int K>
__device__ __forceinline__ LabelVector<K> halve_belief(const LabelVector<K>& belief, const LabelVector<K>& opposite) {
  LabelVector<K> halved = belief + opposite;
#pragma unroll
  for (int k = 0; k < K; ++k) halved.pairs[k].bits = halved.pairs[k].bits >> 1 & 0x7fff * kBothHalves;
  return halved + broadcast_labels<K>(MESSAGE_BUDGET / 4) - opposite;
}

// Returns the normalized message across `edge`, whose first penalty is that of a rise in the direction of travel.
template <typename Tiling, int K>
__device__ __forceinline__ LabelVector<K> compute_message(const LabelVector<K>& belief, PackedEdge edge) {
  HalfPair lane_minimum = belief.pairs[0];
#pragma unroll
  for (int k = 1; k < K; ++k) lane_minimum = __hmin2(lane_minimum, belief.pairs[k]);
  const HalfPair minimum = Tiling::reduce_min(lane_minimum), first = belief.pairs[0], last = belief.pairs[K - 1];
  HalfPair previous(__shfl_up_sync(kFullMask, last.bits, 1)), next(__shfl_down_sync(kFullMask, first.bits, 1));
  if (Tiling::get_lane() == 0) previous = HalfPair(kPaddingCost * kBothHalves);
  if (Tiling::get_lane() == Tiling::kLaneCount - 1) next = HalfPair(kPaddingCost * kBothHalves);
  const HalfPair below_first(__byte_perm(previous.bits, last.bits, 0x5432));
  const HalfPair above_last(__byte_perm(first.bits, next.bits, 0x5432));
  LabelVector<K> message;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    const HalfPair below = k > 0 ? belief.pairs[(k + K - 1) % K] : below_first;
    const HalfPair above = k < K - 1 ? belief.pairs[(k + 1) % K] : above_last;
    const __half2 stepped =
        __hmin2(__hadd2(below, __low2half2(edge.rise_and_fall)), __hadd2(above, __high2half2(edge.rise_and_fall)));
    message.pairs[k] = __hmin2(__hsub2(__hmin2(belief.pairs[k], stepped), minimum), edge.jump);
  }
  return message;
}

// Selects the label with the lowest belief, and the lowest such label on a tie. All lanes of the pixel get the result.
template <typename Tiling, int K>
__device__ __forceinline__ LabelSelection select_label(const LabelVector<K>& beliefs) {
  int sort_key = INT32_MAX;  // belief << 16 | label
#pragma unroll
  for (int k = 0; k < K; ++k) {
    const unsigned bits = beliefs.pairs[k].bits, indices = k | (k + K) << 16;
    sort_key = min(sort_key, int(min(__byte_perm(indices, bits, 0x5410), __byte_perm(indices, bits, 0x7632))));
  }
  sort_key = Tiling::reduce_min(sort_key + Tiling::get_first_label());
  const int best_belief = sort_key >> 16, label = sort_key & 0xffff;
  // Distances from `label` are ordinary float16 numbers. A nonzero one exceeds every belief, so adding it masks a
  // label.
  const __half2 unit_distance = __float2half2_rn(1),
                lane_distance = __float2half2_rn(Tiling::get_first_label() - label);
  HalfPair runner_up(kPaddingCost * kBothHalves), below = runner_up, above = runner_up;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    const __half2 distance = __hadd2(lane_distance, __floats2half2_rn(k, k + K)), belief = beliefs.pairs[k];
    runner_up = __hmin2(runner_up, __hadd2(belief, __hsub2_sat(__float2half2_rn(2), __habs2(distance))));
    below = __hmin2(below, __hadd2(belief, __habs2(__hadd2(distance, unit_distance))));
    above = __hmin2(above, __hadd2(belief, __habs2(__hsub2(distance, unit_distance))));
  }
  const auto compute_excess = [&](HalfPair pair) { return int(Tiling::reduce_min(pair).bits & 0xffff) - best_belief; };
  return {uint16_t(label), uint16_t(min(compute_excess(runner_up), MAX_MARGIN)), uint16_t(compute_excess(below)),
          uint16_t(compute_excess(above))};
}

}  // namespace
