// A caching allocator in place of Paddle's. Timed work cannot use cudaMalloc and cudaFree, which wait for the card.
#pragma once

#include "tools/cuda_check/harness.h"

namespace paddle_infer::check::steps {

// It must outlive the memory that it lends.
class Pool {
 public:
  cuda::Memory Lend(size_t bytes) {
    if (bytes == 0) return nullptr;
    std::vector<void*>& spare = spare_[bytes];
    if (spare.empty()) spare.push_back(owned_.emplace_back(Allocate(bytes)).get());
    void* const memory = spare.back();
    spare.pop_back();
    most_lent_ = Max(most_lent_, lent_ += bytes);
    return {memory, [this, bytes](void* returned) {
              lent_ -= bytes;
              spare_[bytes].push_back(returned);
            }};
  }

  size_t most_lent() const { return most_lent_; }

 private:
  std::vector<cuda::Memory> owned_;
  std::map<size_t, std::vector<void*>> spare_;
  size_t lent_ = 0, most_lent_ = 0;
};

// As one op has them.
class PoolResources final : public cuda::Resources {
 public:
  explicit PoolResources(Pool& pool) : pool_(pool) {}

  cuda::Card& card() const override { return card_; }
  cuda::Stream stream() const override { return TheStream(); }
  cuda::Memory Allocate(size_t bytes) const override { return pool_.Lend(bytes); }

 private:
  cuda::Card& card_ = cuda::CardAt(0);
  Pool& pool_;
};

}  // namespace paddle_infer::check::steps
