// What one op needs to queue work on a card. The framework supplies the stream and the memory.
#pragma once

#include "cuda/card.h"

namespace paddle_infer::cuda {

// May be released while work that uses it is queued: only later work on the same stream gets it next.
using Memory = std::shared_ptr<void>;

constexpr int kCounters = 4096;

class Resources {
 public:
  virtual Card& card() const = 0;
  virtual Stream stream() const = 0;
  virtual Memory Allocate(size_t bytes) const = 0;

  // For work that no graph will replay, so that its memory need not last.
  virtual const Resources& ForOneUse() const { return *this; }

  // kCounters zeros, with which the blocks of a split kernel find the last among them. Kernels leave them as zeros.
  int32_t* Counters() const {
    if (!counters_) {
      counters_ = Allocate(kCounters * sizeof(int32_t));
      FillWithZeros(stream(), counters_.get(), kCounters * sizeof(int32_t));
    }
    return static_cast<int32_t*>(counters_.get());
  }

  Blas::Workspace BlasWorkspace() const {
    if (!blas_workspace_) blas_workspace_ = Allocate(card().BlasWorkspaceBytes());
    return {blas_workspace_.get(), card().BlasWorkspaceBytes()};
  }

 protected:
  ~Resources() = default;

 private:
  mutable Memory counters_;
  mutable Memory blas_workspace_;
};

// Rows that own their memory.
struct Rows {
  Memory memory;
  Element element = Element::kFloat32;

  operator Values() const { return {memory.get(), element}; }
  float* floats() const { return static_cast<float*>(memory.get()); }
};

inline Rows NewRows(const Resources& resources, size_t rows, size_t width, Element element) {
  return {resources.Allocate(rows * width * BytesOf(element)), element};
}

}  // namespace paddle_infer::cuda
