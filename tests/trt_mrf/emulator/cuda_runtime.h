// The subset of the CUDA runtime that g++ needs to compile dde_mrf.cu for an x86-64 CPU. Blocks run one at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "fibers.h"
#include "streams.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

// An intrinsic that touches only registers. Inlining and instrumenting these in unrolled kernels would add minutes to
// the compilation.
#define EMULATED_INSTRUCTION __attribute__((noinline, no_sanitize("address", "alignment"))) static

using std::max;
using std::min;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
using cudaStream_t = emulation::Stream*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 1, cudaSuccess; }

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

template <typename Kernel, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Arguments... arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  const unsigned thread_count = block.x * block.y * block.z;
  const bool is_valid_grid = grid.x && grid.y && grid.z && max(grid.y, grid.z) <= 65535;
  if (!is_valid_grid || thread_count > emulation::kMaxThreads || thread_count % emulation::kWarpSize)
    return cudaErrorInvalidValue;
  emulation::enqueue(config->stream, [=] { emulation::run_grid(grid, block, [&] { kernel(arguments...); }); });
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  emulation::enqueue(stream, [=] { std::memset(memory, value, bytes); });
  return cudaSuccess;
}

inline void __syncthreads() { emulation::wait_at_barrier(emulation::block_barrier, blockDim.x * blockDim.y); }

inline int __syncthreads_or(int predicate) {
  static int block_result;
  block_result = 0, __syncthreads();
  block_result |= predicate, __syncthreads();
  const int result = block_result;
  __syncthreads();
  return result;
}

template <typename T>
EMULATED_INSTRUCTION T __shfl_xor_sync(unsigned, T value, int mask) {
  return emulation::shuffle(value, (emulation::current_thread % emulation::kWarpSize) ^ mask);
}

template <typename T>
EMULATED_INSTRUCTION T __shfl_up_sync(unsigned, T value, int delta) {
  return emulation::shuffle(value, emulation::current_thread % emulation::kWarpSize - delta);
}

template <typename T>
EMULATED_INSTRUCTION T __shfl_down_sync(unsigned, T value, int delta) {
  return emulation::shuffle(value, emulation::current_thread % emulation::kWarpSize + delta);
}

EMULATED_INSTRUCTION int __reduce_min_sync(unsigned, int value) {
  const uint64_t* warp = emulation::gather_from_warp(value);
  for (unsigned lane = 0; lane < emulation::kWarpSize; ++lane) value = min(value, int(warp[lane]));
  return value;
}

template <typename T>
void atomicAdd(T* sum, std::common_type_t<T> value) {
  *sum += value;
}

template <typename T>
void atomicMax(T* maximum, T value) {
  *maximum = max(*maximum, value);
}

template <typename T>
EMULATED_INSTRUCTION T __dp4a(T first, T second, T sum) {
  using Byte = std::conditional_t<std::is_signed_v<T>, int8_t, uint8_t>;
  for (int shift = 0; shift < 32; shift += 8) sum += Byte(first >> shift) * Byte(second >> shift);
  return sum;
}

EMULATED_INSTRUCTION unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

#define __expf expf
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline int __float2int_rn(float value) { return std::lrintf(value); }
inline float __saturatef(float value) { return std::fmin(std::fmax(value, 0.0f), 1.0f); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
