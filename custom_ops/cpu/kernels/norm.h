// LayerNorm and RMSNorm of one row.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace paddle_infer::ISA {

// Folds add(sums, first, count) over a row's vectors. Four chains hide the latency of each.
template <typename Add>
INLINE float SumOverRow(int width, const Add& add) {
  Floats sums[4] = {};
  int i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    UNROLL for (int chain = 0; chain < 4; ++chain) sums[chain] = add(sums[chain], i + chain * kLanes, kLanes);
  }
  for (; i < width; i += kLanes) sums[0] = add(sums[0], i, width - i);
  return SumLanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// `output` may be `input`.
inline void Normalize(const float* input, int width, const Norm& norm, float* output) {
  const auto add = [&](Floats sums, int i, int count) { return sums + LoadUpTo(input + i, count); };
  const float mean = norm.centered ? SumOverRow(width, add) / width : 0;
  const float squares = SumOverRow(width, [&](Floats sums, int i, int count) {
    const Floats deviation = LoadUpTo(input + i, count, mean) - mean;
    return MulAdd(deviation, deviation, sums);
  });
  const float scale = 1 / __builtin_sqrtf(squares / width + norm.epsilon);
  const float* const weight = norm.weight;
  const float* const bias = norm.bias;
  for (int i = 0; i < width; i += kLanes) {
    Floats values = (LoadUpTo(input + i, width - i) - mean) * scale * LoadUpTo(weight + i, width - i);
    if (bias) values += LoadUpTo(bias + i, width - i);
    StoreUpTo(output + i, width - i, values);
  }
}

}  // namespace paddle_infer::ISA
