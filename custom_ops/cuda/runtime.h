// The calls of the CUDA runtime that planning makes, so that it needs no CUDA header.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "cuda/types.h"

namespace paddle_infer::cuda {

// The runtime or cuBLAS refused a call.
struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct CardFacts {
  std::string name;
  int multiprocessors = 0;
  size_t memory_bytes = 0;
};

CardFacts DescribeCard(int device);

// These two are only queued.
void FillWithZeros(Stream stream, void* target, size_t bytes);
void CopyOnDevice(Stream stream, void* target, const void* source, size_t bytes);

// These wait for the stream.
void Upload(Stream stream, void* target, const void* source, size_t bytes);
void Download(Stream stream, void* target, const void* source, size_t bytes);
void Synchronize(Stream stream);

// Whether the work on the stream goes into somebody's graph.
bool IsCapturing(Stream stream);

class Graph {
 public:
  // Records the work that `queue` puts on the stream that it is given, and runs none of it. That stream is a private
  // one, because Paddle's is a blocking stream: while it captured, other threads could not use the default stream.
  explicit Graph(const std::function<void(Stream)>& queue);

  void Launch(Stream stream) const;

 private:
  std::shared_ptr<void> executable_;
};

}  // namespace paddle_infer::cuda
