// Plans matrix products: stages their inputs and shares rows and strips among the threads.
#pragma once

#include "cpu/context.h"

namespace paddle_infer {

// Room in `buffer` for `rows` inputs of `matrix`.
Staged ReserveStaged(const Context& context, Buffer& buffer, const Matrix& matrix, int rows);

// Normalises [rows, inputs] floats, if there is a norm, and stages them in the matrix's order in `buffer`: by default,
// the workspace's staged_input.
Staged Stage(Context& context, const float* input, int rows, const Norm& norm, const Matrix& matrix,
             Buffer* buffer = nullptr);

// Whether inputs that were staged for one matrix serve the other too.
inline bool StagesAlike(const Matrix& first, const Matrix& second) {
  if (first.input_order || second.input_order) return false;
  const Format a = first.format, b = second.format;
  return IsQuantized(a) && IsQuantized(b) ? ValueBits(a) == ValueBits(b) : a == b;
}

void Multiply(Context& context, const Product& product);

// Has threads that wait, from the end of the next job on, fetch the weights of a product that is to come.
void Foresee(Context& context, const Matrix& matrix, int rows);

}  // namespace paddle_infer
