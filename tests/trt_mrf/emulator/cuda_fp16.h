// The subset of cuda_fp16.h that the kernels use, implemented with the compiler's _Float16.
#pragma once

#include <cmath>

#include "cuda_runtime.h"

using __half = _Float16;
struct alignas(4) __half2 {
  __half low, high;
};

inline __half2 __low2half2(__half2 pair) { return {pair.low, pair.low}; }
inline __half2 __high2half2(__half2 pair) { return {pair.high, pair.high}; }
inline __half2 __lowhigh2highlow(__half2 pair) { return {pair.high, pair.low}; }
inline __half2 __floats2half2_rn(float low, float high) { return {__half(low), __half(high)}; }
inline __half2 __float2half2_rn(float value) { return __floats2half2_rn(value, value); }

inline __half __hmin(__half a, __half b) { return b < a || a != a ? b : a; }
EMULATED_INSTRUCTION __half2 __hmin2(__half2 a, __half2 b) { return {__hmin(a.low, b.low), __hmin(a.high, b.high)}; }
EMULATED_INSTRUCTION __half2 __hadd2(__half2 a, __half2 b) { return {__half(a.low + b.low), __half(a.high + b.high)}; }
EMULATED_INSTRUCTION __half2 __hsub2(__half2 a, __half2 b) { return {__half(a.low - b.low), __half(a.high - b.high)}; }
EMULATED_INSTRUCTION __half2 __habs2(__half2 pair) { return __floats2half2_rn(fabsf(pair.low), fabsf(pair.high)); }
EMULATED_INSTRUCTION __half2 __hsub2_sat(__half2 a, __half2 b) {
  return __floats2half2_rn(__saturatef(a.low - b.low), __saturatef(a.high - b.high));
}

// mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32, with NVIDIA's fragment layouts.
EMULATED_INSTRUCTION void mma_m16n8k8(float (&sums)[4], const unsigned (&a)[2], unsigned b) {
  const unsigned row = emulation::current_thread % emulation::kWarpSize / 4, column = emulation::current_thread % 4 * 2;
  __half2 rows[4][2], columns[2][4];
  std::memcpy(rows, emulation::gather_from_warp(__builtin_bit_cast(uint64_t, a)) + 4 * row, sizeof rows);
  const uint64_t* warp_b = emulation::gather_from_warp(b);
  for (int i = 0; i < 8; ++i) std::memcpy(&columns[i / 4][i % 4], warp_b + 4 * column + i, sizeof b);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 4; ++k) {
      const __half2 left = rows[k][i / 2], right = columns[i % 2][k];
      sums[i] += float(left.low) * float(right.low) + float(left.high) * float(right.high);
    }
}
