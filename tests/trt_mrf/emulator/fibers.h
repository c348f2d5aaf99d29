// Runs a block's threads as cooperatively scheduled fibers. Each warp runs as far ahead of the others as the barriers
// allow, which exposes a missing barrier.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

static dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" {
int emulation_is_order_reversed;  // if nonzero, lanes, warps and blocks are scheduled in descending order
// A minimal x86-64 context switch. swapcontext makes a system call, and takes twenty times as long.
__attribute__((visibility("hidden"))) void switch_stacks(void** saved_stack, void* next_stack);
}

asm(R"(
.pushsection .text
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection
)");

namespace emulation {

constexpr unsigned kMaxThreads = 256, kWarpSize = 32, kStackWords = 8192, kSavedRegisters = 6;

struct Barrier {
  unsigned waiting_count, generation;
};

static void *scheduler_stack, *fiber_stacks[kMaxThreads];
alignas(16) static void* stack_memory[kMaxThreads][kStackWords];
static Barrier block_barrier, warp_barriers[kMaxThreads / kWarpSize];
static uint64_t shuffle_slots[2][kMaxThreads];
static unsigned current_thread, progress_count, live_thread_count;
static const std::function<void()>* kernel_body;

static unsigned get_scheduled_index(unsigned step, unsigned count) {
  return emulation_is_order_reversed ? count - 1 - step : step;
}

static dim3 unravel_index(unsigned index, dim3 extent) {
  return {index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y};
}

static void wait_at_barrier(Barrier& barrier, unsigned participant_count) {
  const unsigned generation = barrier.generation;
  ++progress_count;
  if (++barrier.waiting_count == participant_count) barrier = {0, generation + 1};
  do switch_stacks(&fiber_stacks[current_thread], scheduler_stack);
  while (barrier.generation == generation);
}

// Publishes `value`, waits for the warp, and returns every lane's value. The slots are double-buffered, because a lane
// may publish its next value before another lane has read this one.
template <typename T>
const uint64_t* gather_from_warp(T value) {
  Barrier& barrier = warp_barriers[current_thread / kWarpSize];
  uint64_t* warp = shuffle_slots[barrier.generation % 2] + current_thread / kWarpSize * kWarpSize;
  std::memcpy(warp + current_thread % kWarpSize, &value, sizeof value);
  wait_at_barrier(barrier, kWarpSize);
  return warp;
}

// Returns the `value` of `source_lane`, or the caller's own if that lane is outside the warp.
template <typename T>
T shuffle(T value, unsigned source_lane) {
  const uint64_t* warp = gather_from_warp(value);
  if (source_lane < kWarpSize) std::memcpy(&value, warp + source_lane, sizeof value);
  return value;
}

__attribute__((no_sanitize("address"))) static void start_fiber() {
  (*kernel_body)();
  void* unused;
  fiber_stacks[current_thread] = nullptr, --live_thread_count, ++progress_count;
  switch_stacks(&unused, scheduler_stack);
}

// Runs the warp's lanes in rotation, until each has finished or is blocked at the block's barrier.
static void run_warp(unsigned warp) {
  for (unsigned previous_progress = progress_count - 1; previous_progress != progress_count;) {
    previous_progress = progress_count;
    for (unsigned step = 0; step < kWarpSize; ++step) {
      current_thread = warp * kWarpSize + get_scheduled_index(step, kWarpSize);
      threadIdx = {current_thread % blockDim.x, current_thread / blockDim.x, 0};
      if (fiber_stacks[current_thread]) switch_stacks(&scheduler_stack, fiber_stacks[current_thread]);
    }
  }
}

static void run_block() {
  const unsigned count = live_thread_count = blockDim.x * blockDim.y;
  for (unsigned thread = 0; thread < count; ++thread) {
    // The stack tops are staggered, or all would map to the same few cache sets.
    void** entry = stack_memory[thread] + kStackWords - 2 - thread % 64 * 24;
    *entry = reinterpret_cast<void*>(start_fiber);
    fiber_stacks[thread] = entry - kSavedRegisters;
  }
  while (live_thread_count) {
    const unsigned previous_progress = progress_count;
    for (unsigned step = 0; step < count / kWarpSize; ++step) run_warp(get_scheduled_index(step, count / kWarpSize));
    if (progress_count == previous_progress)
      std::fputs("deadlock: a thread skipped a barrier or a shuffle\n", stderr), std::abort();
  }
}

static void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  gridDim = grid, blockDim = block, kernel_body = &kernel;
  const unsigned count = grid.x * grid.y * grid.z;
  for (unsigned step = 0; step < count; ++step)
    blockIdx = unravel_index(get_scheduled_index(step, count), grid), run_block();
}

}  // namespace emulation
