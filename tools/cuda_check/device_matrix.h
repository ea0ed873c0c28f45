// A matrix that the CPU ops packed, on the device.
#pragma once

#include <optional>

#include "cpu/weights.h"
#include "cuda/unpacking.h"
#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {

inline std::string NameOf(const Matrix& matrix) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "int8", "int4"};
  return std::string(kNames[static_cast<int>(matrix.format)]) + (matrix.gated ? " 2 x " : " ") +
         std::to_string(matrix.outputs) + " x " + std::to_string(matrix.inputs);
}

inline Matrix ShapeOf(Format format, int outputs, int inputs, bool gated = false) {
  return {nullptr, nullptr, format, outputs, inputs, gated};
}

inline size_t WeightCount(const Matrix& matrix) {
  return static_cast<size_t>(cuda::PlainRowCount(matrix)) * matrix.inputs;
}

struct DeviceMatrix {
  explicit DeviceMatrix(const Matrix& shape) : DeviceMatrix(shape, RandomFloats(WeightCount(shape))) {}

  DeviceMatrix(const Matrix& shape, const std::vector<float>& source)
      : matrix(shape), tiles(Pack(shape, source.data())), weights(source.size()) {
    matrix.tiles = tiles.data();
    // Each half is packed again by itself, so that the reference knows nothing of how they alternate.
    Matrix half = ShapeOf(shape.format, shape.outputs, shape.inputs);
    for (size_t start = 0; start < source.size(); start += WeightCount(half)) {
      const std::vector<uint8_t> packed = Pack(half, &source[start]);
      half.tiles = packed.data();
      for (int row = 0; row < half.outputs; ++row) UnpackRow(half, row, &weights[start + row * half.inputs]);
    }
  }

  // As the products and the embedding take it: float weights are plain.
  Matrix Usable() const {
    if (IsQuantized(matrix.format)) return matrix;
    if (!plain_) plain_.emplace(weights, cuda::InputElementOf(matrix.format));
    Matrix usable = matrix;
    usable.tiles = static_cast<const uint8_t*>(plain_->values().data);
    return usable;
  }

  static std::vector<uint8_t> Pack(const Matrix& shape, const float* source) {
    std::vector<uint8_t> packed(MatrixBytes(shape));
    if (!PackMatrix(Cpu(), {source, Format::kFloat32}, shape, packed.data())) Expect(false, NameOf(shape) + " fits");
    return packed;
  }

  Matrix matrix;
  Buffer<uint8_t> tiles;
  std::vector<float> weights;  // [PlainRowCount, inputs], as the CPU ops read them.

 private:
  mutable std::optional<ValuesBuffer> plain_;
};

}  // namespace paddle_infer::check
