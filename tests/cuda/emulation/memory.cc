// Device memory.
#include <cfenv>
#include <cstdlib>
#include <map>
#include <mutex>

#include "runtime.h"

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
// Never destroyed, since static objects free their memory at exit.
auto& allocations = *new std::map<const void*, size_t>;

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

}  // namespace

void emulation::RunOnDevice(const Work& work) {
  const DeviceAccess access;
  // Paddle Inference flushes subnormals to zero on its thread, which a card does not inherit.
  struct DefaultFloatMode {
    DefaultFloatMode() { std::fegetenv(&callers), std::fesetenv(FE_DFL_ENV); }
    ~DefaultFloatMode() { std::fesetenv(&callers); }
    std::fenv_t callers;
  } float_mode;
  work();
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
  return emulation::Queue(stream, [=] {
    if (bytes) memcpy(target, source, bytes);
  });
}

cudaError_t cudaMemsetAsync(void* target, int byte, size_t bytes, cudaStream_t stream) {
  return emulation::Queue(stream, [=] {
    if (bytes) memset(target, byte, bytes);
  });
}
