#include <cstdlib>
#include <map>
#include <mutex>

#include "cuda_runtime.h"

extern "C" {
#pragma GCC visibility push(default)
__attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
// The sanitizer does not know of the fibers' stacks, which these two checks would need.
const char* __asan_default_options() { return "detect_stack_use_after_return=0:detect_leaks=0"; }
const char* __ubsan_default_options() { return "print_stacktrace=1"; }
#pragma GCC visibility pop
}

namespace {

std::mutex mutex;
std::map<const void*, size_t> allocations;
cudaStream_t only_stream = nullptr;

// Device memory can be touched while one of these lives.
class DeviceAccess {
 public:
  DeviceAccess() { ForAll(__asan_unpoison_memory_region); }
  ~DeviceAccess() { ForAll(__asan_poison_memory_region); }

 private:
  static void ForAll(void (*mark)(const volatile void*, size_t)) {
    if (!mark) return;
    for (const auto& [start, bytes] : allocations) mark(start, bytes);
  }

  std::lock_guard<std::mutex> lock_{mutex};
};

bool IsLegal(dim3 grid, dim3 block) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  return threads > 0 && threads <= 1024 && block.z <= 64 && grid.x > 0 && grid.x <= INT32_MAX && grid.y > 0 &&
         grid.y <= 65535 && grid.z > 0 && grid.z <= 65535;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "invalid argument or stream";
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = only_stream = reinterpret_cast<cudaStream_t>(&only_stream);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const DeviceAccess access;
  *memory = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (posix_memalign(memory, 256, bytes)) return cudaErrorInvalidValue;
  allocations[memset(*memory, 0xff, bytes)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const DeviceAccess access;
  if (memory && !allocations.erase(memory)) return cudaErrorInvalidValue;
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (stream != only_stream) return cudaErrorInvalidValue;
  const DeviceAccess access;
  if (bytes) memcpy(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int byte, size_t bytes, cudaStream_t stream) {
  if (stream != only_stream) return cudaErrorInvalidValue;
  const DeviceAccess access;
  if (bytes) memset(target, byte, bytes);
  return cudaSuccess;
}

cudaError_t emulation::Launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (config.stream != only_stream) return cudaErrorInvalidValue;
  if (!IsLegal(config.gridDim, config.blockDim)) return cudaErrorInvalidConfiguration;
  const DeviceAccess access;
  RunGrid(config.gridDim, config.blockDim, thread);
  return cudaSuccess;
}
