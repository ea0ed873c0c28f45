// Scratch memory, and huge pages for weights.
#pragma once

#include <cstddef>

namespace paddle_infer {

// Aligned scratch memory that grows and is kept, since fresh pages cost more than the arithmetic on them.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  // The contents are lost when it grows.
  template <typename T>
  T* Reserve(size_t count) {
    return static_cast<T*>(ReserveBytes(count * sizeof(T)));
  }

 private:
  void* ReserveBytes(size_t bytes);

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

// Asks the system, once for each range, to move it to huge pages. Paddle Inference loads weights into small
// ones, where every 4 KiB streamed costs a TLB miss.
void PreferHugePages(const void* data, size_t bytes);

}  // namespace paddle_infer
