// Kernel launches, pixel indexing, warp reductions and software prefetching.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include <type_traits>

#include "dde_mrf.h"

namespace {

constexpr int kWarpSize = 32;
constexpr int kTileRows = 8;  // a block of a per-pixel kernel covers kTileRows x kWarpSize pixels
constexpr unsigned kFullMask = 0xffffffffu;

__host__ __device__ int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

__host__ __device__ size_t count_pixels(DdeSize size) { return size_t(size.rows) * size.columns; }

// Returns the raster index of (y, x) after clamping both to `size`, which replicates the border.
__device__ size_t get_clamped_index(DdeSize size, int y, int x) {
  return size_t(min(max(y, 0), size.rows - 1)) * size.columns + min(max(x, 0), size.columns - 1);
}

// Enqueues `kernel` and returns a cudaError_t. It avoids the <<<>>> syntax, so that g++ can compile it for emulation.
template <typename Kernel, typename... Arguments>
int launch_kernel(Kernel kernel, dim3 grid, dim3 block, void* stream, Arguments... arguments) {
  const cudaLaunchConfig_t config = {grid, block, 0, cudaStream_t(stream)};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Enqueues kernel(size, arguments...) with one thread for each pixel of `size` and each blockIdx.z below `grid_depth`.
template <typename Kernel, typename... Arguments>
int launch_per_pixel(Kernel kernel, DdeSize size, int grid_depth, void* stream, Arguments... arguments) {
  if (size.rows < 1 || size.columns < 1 || grid_depth < 1) return cudaErrorInvalidValue;
  const dim3 grid(divide_up(size.columns, kWarpSize), divide_up(size.rows, kTileRows), grid_depth);
  return launch_kernel(kernel, grid, dim3(kWarpSize, kTileRows), stream, size, arguments...);
}

// The calling thread's pixel, in a kernel that launch_per_pixel started.
struct ThreadPixel {
  int x, y;
  size_t index;
  bool is_outside;

  __device__ explicit ThreadPixel(DdeSize size)
      : x(blockIdx.x * kWarpSize + threadIdx.x),
        y(blockIdx.y * kTileRows + threadIdx.y),
        index(size_t(y) * size.columns + x),
        is_outside(x >= size.columns || y >= size.rows) {}
};

// Returns the minimum of `value` over the warp, in every lane.
__device__ int reduce_warp_min(int value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  for (int offset = kWarpSize / 2; offset; offset /= 2) value = min(value, __shfl_xor_sync(kFullMask, value, offset));
  return value;
#else
  return __reduce_min_sync(kFullMask, value);
#endif
}

// Returns the sum of `value` over the warp, in every lane.
template <typename T>
__device__ T reduce_warp_sum(T value) {
#pragma unroll
  for (int offset = kWarpSize / 2; offset; offset /= 2) value += __shfl_xor_sync(kFullMask, value, offset);
  return value;
}

// Calls process(index, inputs) for the `BatchSize` indices from `first`, whose inputs are in `prefetched`. Before that,
// it refills `prefetched` for the next batch with load(inputs, index). A global load takes far longer than a step along
// a scanline, and this overlap hides its latency.
template <int BatchSize, typename Inputs, typename Load, typename Process>
__device__ __forceinline__ void process_and_prefetch(Inputs (&prefetched)[BatchSize], int first, const Load& load,
                                                     const Process& process) {
  Inputs current[BatchSize];
#pragma unroll
  for (int i = 0; i < BatchSize; ++i) {
    current[i] = prefetched[i];
    load(prefetched[i], first + BatchSize + i);
  }
#pragma unroll
  for (int i = 0; i < BatchSize; ++i) process(first + i, current[i]);
}

// Calls process(index, load(index)) for each index in [first, stop), loading `BatchSize` indices ahead.
template <int BatchSize, typename Load, typename Process>
__device__ __forceinline__ void run_prefetched_loop(int first, int stop, Load load, Process process) {
  if (first >= stop) return;
  decltype(load(0)) prefetched[BatchSize];
  const auto load_clamped = [&](auto& inputs, int index) { inputs = load(min(index, stop - 1)); };
#pragma unroll
  for (int i = 0; i < BatchSize; ++i) load_clamped(prefetched[i], first + i);
#pragma unroll 1
  for (; first + BatchSize <= stop; first += BatchSize) process_and_prefetch(prefetched, first, load_clamped, process);
#pragma unroll
  for (int i = 0; i < BatchSize - 1; ++i)
    if (first + i < stop) process(first + i, prefetched[i]);
}

}  // namespace
