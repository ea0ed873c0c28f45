// Dense products by cuBLAS, on a handle of our own, so that none of Paddle's settings apply or have to change.
#pragma once

#include <mutex>

#include "cuda/types.h"

namespace paddle_infer::cuda {

// output [rows, outputs] = input [rows, inputs] x the transpose of matrix [outputs, inputs], summed in float32.
struct DenseProduct {
  int rows = 0;
  int outputs = 0;
  int inputs = 0;
  Values input;
  Values matrix;  // Of the input's type.
  Values output;  // Of that type, or float32.
  int output_stride = 0;
};

// For one card, which must be the calling thread's current one.
class Blas {
 public:
  struct Workspace {
    void* memory;
    size_t bytes;
  };

  void Multiply(Stream stream, Workspace workspace, const DenseProduct& product);

 private:
  std::mutex mutex_;  // The stream and the workspace are settings of the handle.
  void* handle_ = nullptr;
};

// A function of the cuBLAS library. Throws if there is none.
void* FindBlasFunction(const char* name);

}  // namespace paddle_infer::cuda
