// What follows a matrix product: its bias, activation, gate and residual.
#pragma once

#include "cpu/kernels/functions.h"
#include "cpu/kernels/staging.h"

namespace paddle_infer::ISA {

// The epilogue is a few short loops over a tile's rows rather than one long one, so that the processor can
// overlap the rows' chains of dependent instructions.
INLINE void AddBias(const float* bias, int width, int rows, float* results) {
  UNROLL for (int column = 0; column < kPanel; column += kLanes) {
    const Floats addend = LoadUpTo(bias + column, width - column);
    for (int i = column; i < rows * kPanel; i += kPanel) Store(results + i, Load(results + i) + addend);
  }
}

INLINE void WriteRows(const float* results, int rows, int width, bool accumulate, float* output, int stride) {
  for (int row = 0; row < rows; ++row, results += kPanel, output += stride) {
    UNROLL for (int column = 0; column < kPanel; column += kLanes) {
      Floats values = Load(results + column);
      if (accumulate) values += LoadUpTo(output + column, width - column);
      StoreUpTo(output + column, width - column, values);
    }
  }
}

// `results` holds the strip's first panel for some row tiles, and `gated_results` its second.
inline void FinishTile(const Product& product, Range tile, int strip, float* results, float* gated_results) {
  const Matrix& matrix = product.matrix;
  const int first = strip * kPanel;
  const int width = matrix.outputs - first;
  const int rows = tile.end - tile.begin;
  if (matrix.bias) {
    AddBias(matrix.bias + first, width, rows, results);
    if (matrix.gated) AddBias(matrix.bias + matrix.outputs + first, width, rows, gated_results);
  }
  if (product.activation != Activation::kNone) Activate(product.activation, results, rows * kPanel);
  for (int i = 0; matrix.gated && i < rows * kPanel; i += kLanes) {
    Store(results + i, Load(results + i) * Load(gated_results + i));
  }
  if (product.output) {
    float* output = product.output + static_cast<size_t>(tile.begin) * matrix.outputs + first;
    WriteRows(results, rows, width, product.accumulate, output, matrix.outputs);
  } else {
    // A strip of these outputs is a group of the next product's inputs.
    StageColumn(results, product.next, tile, strip);
  }
}

// Fetches what FinishTile will write to, while the tile is being multiplied.
INLINE void PrefetchOutputs(const Product& product, Range tile, int strip) {
  if (!product.output) {
    const uint8_t* records = RecordsOf(product.next, tile.begin).Group(strip);
    const int bytes = (tile.end - tile.begin) * StagingShapeOf(product.next.format).record_bytes;
    return PrefetchFloats(reinterpret_cast<const float*>(records), bytes / sizeof(float));
  }
  for (int64_t row = tile.begin; row < tile.end; ++row) {
    PrefetchFloats(product.output + row * product.matrix.outputs + strip * kPanel, kPanel);
  }
}

}  // namespace paddle_infer::ISA
