// What the process knows of one GPU. Any thread may use it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "cuda/blas.h"
#include "cuda/runtime.h"

namespace paddle_infer::cuda {

class Card : public CardFacts {
 public:
  explicit Card(CardFacts facts) : CardFacts(std::move(facts)) {}

  // The limits on memory that is neither weights, cache nor a step's rows. With the graphs themselves, under 5%.
  size_t GraphBufferBytes() const { return memory_bytes / 40; }
  size_t UnpackingBytes() const { return memory_bytes / 64; }
  size_t BlasWorkspaceBytes() const { return Min<size_t>(32 << 20, memory_bytes / 512); }

  // Whether a fast kernel may be used. The first call for each name runs `find_fault`, and warns unless that returns
  // an empty text. It waits for the stream, so while that is being captured an unchecked kernel is just not used.
  bool Trusts(const std::string& kernel, Stream stream, const std::function<std::string()>& find_fault);

  // One line on stderr, since an export may run without the package's Python.
  void Warn(const std::string& message);
  int warnings() const { return warnings_; }

  Blas& blas() { return blas_; }

 private:
  std::mutex mutex_;
  std::map<std::string, bool> verdicts_;
  std::atomic<int> warnings_{0};
  Blas blas_;
};

// The same object for as long as the process lives.
Card& CardAt(int device);

}  // namespace paddle_infer::cuda
