#include "cpu/memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <new>
#include <set>
#include <thread>
#include <utility>

namespace paddle_infer {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kHugePage = 2 << 20;

}  // namespace

Buffer::~Buffer() { std::free(data_); }

void* Buffer::ReserveBytes(size_t bytes) {
  if (data_ && bytes <= bytes_) return data_;
  const size_t alignment = bytes >= kHugePage / 4 ? kHugePage : kPage;
  const size_t rounded = (bytes / alignment + 1) * alignment;
  void* grown = std::aligned_alloc(alignment, rounded);
  if (!grown) throw std::bad_alloc();
#if defined(__linux__)
  if (alignment == kHugePage) madvise(grown, rounded, MADV_HUGEPAGE);
#endif
  std::free(data_);
  data_ = grown;
  bytes_ = rounded;
  return data_;
}

void PreferHugePages([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#if defined(__linux__)
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack and older kernels refuse.
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kHugePage * kHugePage;
  if (begin >= end) return;
  static std::mutex mutex;
  static std::set<std::pair<uintptr_t, uintptr_t>> advised;
  const std::lock_guard<std::mutex> lock(mutex);
  if (!advised.emplace(begin, end).second) return;
  // The copying can take most of a second, which the first token should not wait for. The advice changes no
  // contents, so it is harmless if the range is freed meanwhile.
  std::thread([=] { madvise(reinterpret_cast<void*>(begin), end - begin, kCollapse); }).detach();
#endif
}

}  // namespace paddle_infer
