// Plans matrix products on the device. It needs no CUDA header and no Paddle header.
#pragma once

#include <memory>

#include "cuda/types.h"

namespace paddle_infer::cuda {

// May be released while work that uses it is queued: only later work on the same stream gets it next.
using Memory = std::shared_ptr<void>;

// What planning needs from the framework.
class Resources {
 public:
  virtual Stream stream() const = 0;
  virtual Memory Allocate(size_t bytes) const = 0;
  // input [rows, inputs] x the transpose of matrix [outputs, inputs], summed in float32. All have one element type.
  virtual Memory MultiplyDense(Values input, int rows, Values matrix, int outputs, int inputs) const = 0;

 protected:
  ~Resources() = default;
};

// Rows that own their memory.
struct Rows {
  Memory memory;
  Element element = Element::kFloat32;

  operator Values() const { return {memory.get(), element}; }
};

inline Rows NewRows(const Resources& resources, size_t rows, size_t width, Element element) {
  return {resources.Allocate(rows * width * BytesOf(element)), element};
}

// A plain matrix's `tiles` are [PlainRowCount, inputs] of its float format, as a dense product takes them.
enum class Storage { kPacked, kPlain };

// [rows, PlainRowCount] = input x the matrix, without its bias. `input` must be of the matrix's InputElementOf.
Rows Multiply(const Resources& resources, Values input, int rows, const Matrix& matrix, Storage storage);

// norm(input), in the type that the matrix takes.
Rows Normalize(const Resources& resources, const float* input, int rows, const Norm& norm, const Matrix& matrix);

// output = activation(input x matrix + bias)
void MultiplyAndActivate(const Resources& resources, Values input, int rows, const Matrix& matrix, Storage storage,
                         Activation activation, Values output);

// output = activation(norm(input) x matrix + bias)
void RunLinear(const Resources& resources, const float* input, int rows, const Norm& norm, const Matrix& matrix,
               Storage storage, Activation activation, float* output);

}  // namespace paddle_infer::cuda
