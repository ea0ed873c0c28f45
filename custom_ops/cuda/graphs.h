// Replays a stack's decoding steps as CUDA graphs, which spares the launch of each kernel. It has not run on a GPU.
//
// A step is padded to the next rung of a ladder of batch sizes and table widths. The first step on a rung is launched
// as usual, which loads and checks its kernels and finds its buffers. The second is captured.
#pragma once

#include <array>
#include <optional>

#include "cuda/transformer.h"

namespace paddle_infer::cuda {

constexpr int kMostGraphRows = 256;

// False if PADDLE_INFER_CUDA_GRAPHS is 0. Throws if it is set to anything but that or 1.
bool GraphsAreOn();

// The lasting buffers of all graphs that run on one stream. They run in turn, so they can share them.
class GraphBuffers {
 public:
  size_t bytes() const;

 private:
  friend class DecodeGraphs;
  class Lender;

  struct Buffer {
    size_t bytes;
    Memory memory;
  };

  std::mutex mutex_;  // Held from the copying of a step's inputs to that of its output.
  std::vector<Buffer> buffers_;
};

// For one stack, with the same weights, cache and stream in every call.
class DecodeGraphs {
 public:
  explicit DecodeGraphs(std::shared_ptr<GraphBuffers> buffers) : buffers_(std::move(buffers)) {}

  // Does what RunTransformer does, for any step.
  void Run(const Resources& resources, const Stack& stack, const Step& step, const float* input, float* output);

  int graph_count() const;

 private:
  struct Rung {
    bool has_run = false;
    bool fits = true;  // In the card's GraphBufferBytes.
    std::optional<Graph> graph;
  };

  // False if the step is left to the caller.
  bool RunOnRung(const Resources& resources, const Stack& stack, const Step& step, const float* input, float* output);

  const std::shared_ptr<GraphBuffers> buffers_;
  std::map<std::array<int, 4>, Rung> rungs_;  // By rows, and the widths of the step's tables.
  bool capture_failed_ = false;
};

}  // namespace paddle_infer::cuda
