// The subset of libcuda that the GPU backends call, implemented on host memory, so that cuda-bindings runs without a
// GPU. It compiles against the toolkit's cuda.h, and enforces the driver's rules for contexts and stream capture.
#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string>

#include "streams.h"

using namespace emulation;

namespace {

constexpr size_t kMemoryBytes = size_t(1) << 30;
constexpr int kPoison = 0xff;  // fills new allocations; it is NaN in every float type
const auto kPrimaryContext = CUcontext(1);

thread_local int context_depth;
std::map<CUdeviceptr, size_t> device_allocations;
std::set<Stream*> streams;

Stream* as_stream(CUstream stream) { return reinterpret_cast<Stream*>(stream); }

using Clock = std::chrono::steady_clock;
Clock::time_point& get_event_time(CUevent event) { return *reinterpret_cast<Clock::time_point*>(event); }

bool is_on_device(CUdeviceptr start, size_t bytes) {
  auto allocation = device_allocations.upper_bound(start);
  return allocation != device_allocations.begin() && start + bytes <= (--allocation)->first + allocation->second;
}

CUresult enqueue_copy(void* target, const void* source, size_t bytes, CUdeviceptr device, CUstream stream) {
  if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
  if (!is_on_device(device, bytes)) return CUDA_ERROR_INVALID_VALUE;
  enqueue(as_stream(stream), [=] { std::memcpy(target, source, bytes); });
  return CUDA_SUCCESS;
}

}  // namespace

// Evaluates the arguments and returns success, unless no context is current.
#define REQUIRE_CONTEXT(...) return context_depth ? (__VA_ARGS__, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT

extern "C" {

size_t emulation_count_allocations() { return device_allocations.size(); }

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  for (const char* suffix : {"", "WithFlags", "_v2"})
    if ((*function = dlsym(library, (std::string(name) + suffix).c_str()))) break;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return std::strcpy(name, "Emulated GPU"), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 1, CUDA_SUCCESS;
  return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 8 : 7, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = kPrimaryContext, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return ++context_depth, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { REQUIRE_CONTEXT(--context_depth); }

CUresult cuCtxSynchronize() {
  for (Stream* stream : streams)
    if (CUresult error = cuStreamSynchronize(CUstream(stream))) return error;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t bytes) {
  if (bytes > kMemoryBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  REQUIRE_CONTEXT(device_allocations[*start = CUdeviceptr(std::memset(std::malloc(bytes), kPoison, bytes))] = bytes);
}

CUresult cuMemFree(CUdeviceptr start) { REQUIRE_CONTEXT(device_allocations.erase(start), std::free((void*)start)); }
CUresult cuMemAllocHost(void** start, size_t bytes) { REQUIRE_CONTEXT(*start = std::malloc(bytes)); }
CUresult cuMemFreeHost(void* start) { REQUIRE_CONTEXT(std::free(start)); }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr start) {
  if (!is_on_device(start, 1)) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) return *static_cast<CUcontext*>(value) = kPrimaryContext, CUDA_SUCCESS;
  return *static_cast<int*>(value) = 0, CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  return enqueue_copy((void*)target, source, bytes, target, stream);
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return enqueue_copy(target, (void*)source, bytes, source, stream);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  REQUIRE_CONTEXT(*stream = CUstream(*streams.insert(new Stream).first));
}

CUresult cuStreamDestroy(CUstream stream) {
  REQUIRE_CONTEXT(streams.erase(as_stream(stream)), delete as_stream(stream));
}

CUresult cuStreamSynchronize(CUstream stream) {
  if (as_stream(stream)->captured_graph) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  REQUIRE_CONTEXT(as_stream(stream)->synchronize());
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  REQUIRE_CONTEXT(enqueue(as_stream(stream), [=] { function(argument); }));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  REQUIRE_CONTEXT(as_stream(stream)->captured_graph = new TaskList);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  REQUIRE_CONTEXT(*graph = CUgraph(as_stream(stream)->captured_graph), as_stream(stream)->captured_graph = nullptr);
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  REQUIRE_CONTEXT(*executable = CUgraphExec(new TaskList(*reinterpret_cast<TaskList*>(graph))));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  for (const auto& task : *reinterpret_cast<TaskList*>(executable)) enqueue(as_stream(stream), task);
  return context_depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  REQUIRE_CONTEXT(*status = CUstreamCaptureStatus(as_stream(stream)->captured_graph != nullptr));
}

CUresult cuEventCreate(CUevent* event, unsigned) { REQUIRE_CONTEXT(*event = CUevent(new Clock::time_point)); }
CUresult cuEventDestroy(CUevent event) { REQUIRE_CONTEXT(delete &get_event_time(event)); }

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  if ((flags == CU_EVENT_RECORD_EXTERNAL) != (as_stream(stream)->captured_graph != nullptr))
    return CUDA_ERROR_ILLEGAL_STATE;
  REQUIRE_CONTEXT(enqueue(as_stream(stream), [=] { get_event_time(event) = Clock::now(); }));
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  if (get_event_time(start) == Clock::time_point() || get_event_time(end) < get_event_time(start))
    return CUDA_ERROR_NOT_READY;
  REQUIRE_CONTEXT(*milliseconds =
                      std::chrono::duration<float, std::milli>(get_event_time(end) - get_event_time(start)).count());
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  for (const auto& allocation : device_allocations) *free -= allocation.second;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { REQUIRE_CONTEXT(delete reinterpret_cast<TaskList*>(graph)); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { REQUIRE_CONTEXT(delete reinterpret_cast<TaskList*>(executable)); }

}  // extern "C"
