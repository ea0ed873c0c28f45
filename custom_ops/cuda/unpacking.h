// Kernels that read the packed layout of the CPU ops, so that one export serves both devices.
#pragma once

#include "cuda/types.h"

namespace paddle_infer::cuda {

// Writes a packed matrix of any format as [PlainRowCount, inputs]. Its tiles must start at a multiple of 16 bytes.
void Unpack(Stream stream, const Matrix& matrix, Values output);

// The table's row for each id, times `factors` if there are any. The id -1 - n stands for row n of `overrides`, and
// an id outside both gives a row of NaN.
struct Lookup {
  Matrix table;
  const float* factors = nullptr;
  const int32_t* ids = nullptr;
  int count = 0;
  const float* overrides = nullptr;
  int override_rows = 0;
  float* output = nullptr;
};
void LookUpRows(Stream stream, const Lookup& job);

}  // namespace paddle_infer::cuda
