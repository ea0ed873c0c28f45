// LayerNorm and RMSNorm of one row.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace paddle_infer::ISA {

// `output` may be `input`.
inline void Normalize(const float* input, int width, const Norm& norm, float* output) {
  float mean = 0;
  if (norm.centered) {
    Floats sum = {};
    for (int i = 0; i < width; i += kLanes) sum += LoadUpTo(input + i, width - i);
    mean = SumLanes(sum) / width;
  }
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats deviation = LoadUpTo(input + i, width - i, mean) - mean;
    squares = MulAdd(deviation, deviation, squares);
  }
  const float scale = 1 / __builtin_sqrtf(SumLanes(squares) / width + norm.epsilon);
  const float* const weight = norm.weight;
  const float* const bias = norm.bias;
  for (int i = 0; i < width; i += kLanes) {
    Floats values = (LoadUpTo(input + i, width - i) - mean) * scale * LoadUpTo(weight + i, width - i);
    if (bias) values += LoadUpTo(bias + i, width - i);
    StoreUpTo(output + i, width - i, values);
  }
}

}  // namespace paddle_infer::ISA
