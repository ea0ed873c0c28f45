// Kernels that treat each row by itself.
#pragma once

#include "cuda/types.h"

namespace paddle_infer::cuda {

// hidden = post_norm(hidden + branch_norm(addend + bias)), and then normed = next_norm(hidden).
// A norm with no weight leaves its input as it is. With no addend, only the second step is taken.
struct ResidualNorm {
  int rows = 0;
  int width = 0;
  float* hidden = nullptr;  // Only read, if there is no addend.
  Values addend;            // Optional.
  const float* bias = nullptr;
  Norm branch_norm;
  Norm post_norm;
  Norm next_norm;
  Values normed;  // Optional.
};
void AddAndNormalize(Stream stream, const ResidualNorm& job);

// output = activation(input + bias). If gated, input and bias are twice as wide, and their second half multiplies it.
struct BiasActivation {
  int rows = 0;
  int width = 0;  // Of the output.
  Values input;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  bool gated = false;
  Values output;
};
void AddBiasAndActivate(Stream stream, const BiasActivation& job);

// Copies `count` rows of `source`, which has `source_rows`. An index outside it gives a row of NaN.
void GatherRows(Stream stream, Values source, int source_rows, int width, const int32_t* indices, int count,
                Values output);

// output[row, column] = source[row, order[column]]. An index outside the row gives NaN.
void GatherColumns(Stream stream, Values source, int rows, int width, const int32_t* order, Values output);

}  // namespace paddle_infer::cuda
