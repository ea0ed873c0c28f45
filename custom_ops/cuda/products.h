// Kernels on packed matrices, in any format. The layout is that of the CPU ops, so one export serves both.
#pragma once

#include "cuda/types.h"

namespace paddle_infer::cuda {

// A matrix's rows in plain order: if it is gated, all of the gate's and then all of the values'.
constexpr int PlainRowCount(const Matrix& matrix) { return matrix.outputs * PanelsPerStrip(matrix); }

// With more rows than this, unpack the matrix and use a dense product. The limit is reasoned, not measured. For each
// int8 weight, that moves 5 bytes, which by the data sheets of an A100 or an H100 takes as long as 25 to 50
// multiply-adds; the weight-only product spends about 1.5 instructions on each weight and row.
constexpr int kMostPackedProductRows = 24;

// output [rows, PlainRowCount] = input [rows, inputs] x the matrix, without its bias. Weights are widened in registers.
// A row's result does not depend on the other rows. Here and below, the tiles must start at a multiple of 16 bytes.
void MultiplyPacked(Stream stream, Values input, int rows, const Matrix& matrix, float* output);

// Writes the matrix as [PlainRowCount, inputs].
void Unpack(Stream stream, const Matrix& matrix, Values output);

// The table's row for each id, times `factors` if there are any. The id -1 - n stands for row n of `overrides`, and
// an id outside both gives a row of NaN.
struct Lookup {
  Matrix table;
  bool plain = false;  // `table.tiles` is [outputs, inputs] of its float format, not packed.
  const float* factors = nullptr;
  const int32_t* ids = nullptr;
  int count = 0;
  const float* overrides = nullptr;
  int override_rows = 0;
  float* output = nullptr;
};
void LookUpRows(Stream stream, const Lookup& job);

}  // namespace paddle_infer::cuda
