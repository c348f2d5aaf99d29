// The streams of the emulated runtime and driver. Tasks stay queued until their stream is synchronized, so a result
// that is read too early is wrong, as on a GPU.
#pragma once

#include <functional>
#include <vector>

namespace emulation {

using TaskList = std::vector<std::function<void()>>;

struct Stream {
  TaskList pending_tasks;
  TaskList* captured_graph = nullptr;  // null unless a capture is in progress

  void synchronize() {
    for (const auto& task : pending_tasks) task();
    pending_tasks.clear();
  }
};

// The null stream runs tasks immediately.
inline void enqueue(Stream* stream, std::function<void()> task) {
  if (!stream) return task();
  (stream->captured_graph ? *stream->captured_graph : stream->pending_tasks).push_back(task);
}

}  // namespace emulation
