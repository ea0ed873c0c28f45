#include "shared_memory.h"

#include <cstdint>
#include <cstring>
#include <memory>

extern "C" __attribute__((visibility("hidden"))) char shared_memory_begin[], shared_memory_end[];  // See shared.ld.

namespace emulation {
namespace {

std::unique_ptr<char[]> dynamic;
size_t dynamic_bytes = 0;

bool IsWithin(const void* address, const char* begin, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin) < bytes;
}

}  // namespace

void ResizeDynamicSharedMemory(size_t bytes) {
  static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= 16);
  if (bytes != dynamic_bytes) dynamic.reset(bytes ? new char[bytes] : nullptr);
  dynamic_bytes = bytes;
}

void* DynamicSharedMemory() { return dynamic.get(); }

void SpoilSharedMemory() {
  if (dynamic) std::memset(dynamic.get(), 0xff, dynamic_bytes);
  // No memset, which the sanitizer would stop at the red zones between the variables.
  using Line = char __attribute__((vector_size(16)));
  for (char* at = shared_memory_begin; at < shared_memory_end; at += 4 * sizeof(Line)) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) reinterpret_cast<volatile Line*>(at)[i] = ~Line{};
  }
}

bool IsShared(const void* address) {
  return IsWithin(address, dynamic.get(), dynamic_bytes) ||
         IsWithin(address, shared_memory_begin, shared_memory_end - shared_memory_begin);
}

}  // namespace emulation
