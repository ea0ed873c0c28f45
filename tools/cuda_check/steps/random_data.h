// Random numbers by the billion: each row is copied from a random place in a short run of normal ones.
#pragma once

#include "tools/cuda_check/harness.h"

namespace paddle_infer::check::steps {

std::vector<float> RandomRows(int rows, int width, float deviation);

// Device memory full of bfloat16. Zeros would not do, as a card multiplies them at a higher clock.
cuda::Memory RandomBFloat16(size_t count);

// Weights that keep the size of their inputs, packed for the CPU ops.
class RandomMatrix {
 public:
  RandomMatrix(const Matrix& shape, bool biased);

  const Matrix& on_cpu() const { return matrix_; }

  // What a device keeps in place of the tiles: DeviceBytes of them.
  const uint8_t* device_layout() const { return IsQuantized(matrix_.format) ? matrix_.tiles : plain_; }

 private:
  paddle_infer::Buffer plain_memory_, packed_memory_;
  const uint8_t* plain_;
  std::vector<float> bias_;
  Matrix matrix_;
};

}  // namespace paddle_infer::check::steps
