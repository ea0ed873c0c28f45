// The matrix product over a range of rows and strips, with its bias, activation, gate and residual.
#pragma once

#include "cpu/kernels/functions.h"
#include "cpu/kernels/tiles.h"

namespace paddle_infer::ISA {

// How far ahead a single row tile fetches the weights that it streams.
constexpr int kStreamingDistance = 4096;

// `results` holds the strip's first panel for `rows`, and `gated_results` its second.
inline void FinishTile(const Product& product, Range rows, int strip, const float* results,
                       const float* gated_results) {
  const Matrix matrix = product.matrix;
  const Activation activation = product.activation;
  const int first = strip * kPanel;
  const int width = matrix.outputs - first;
  Floats bias[kPanelVectors] = {};
  Floats gated_bias[kPanelVectors] = {};
  if (matrix.bias) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const float* start = matrix.bias + first + v * kLanes;
      bias[v] = LoadUpTo(start, width - v * kLanes);
      if (matrix.gated) gated_bias[v] = LoadUpTo(start + matrix.outputs, width - v * kLanes);
    }
  }
  for (int row = rows.begin; row < rows.end; ++row, results += kPanel, gated_results += kPanel) {
    Floats values[kPanelVectors];
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      values[v] = Activate(Load(results + v * kLanes) + bias[v], activation);
      if (matrix.gated) values[v] *= Load(gated_results + v * kLanes) + gated_bias[v];
    }
    if (!product.output) {
      // A strip of these outputs is a group of the next product's inputs.
      const RowRecords records = RecordsOf(product.next, row);
      StageGroup(values, product.next.format, records.first + strip * records.group_stride);
      continue;
    }
    float* output = product.output + static_cast<size_t>(row) * matrix.outputs + first;
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      if (product.accumulate) values[v] += LoadUpTo(output + v * kLanes, width - v * kLanes);
      StoreUpTo(output + v * kLanes, width - v * kLanes, values[v]);
    }
  }
}

template <Format kFormat>
void MultiplyAs(const Product& product, Range rows, Range strips) {
  constexpr StagingShape kShape = StagingShapeOf(kFormat);
  const Matrix& matrix = product.matrix;
  const int groups = GroupCount(matrix);
  const int panels = PanelsPerStrip(matrix);
  const size_t panel_bytes = PanelBytes(matrix);
  const int row_tiles = CeilDiv(rows.end - rows.begin, kShape.tile_rows);
  const int lines = CeilDiv(TileBytes(kFormat) / kCacheLine, row_tiles);
  alignas(kCacheLine) float results[2][kShape.tile_rows * kPanel];

  for (int strip = strips.begin; strip < strips.end; ++strip) {
    const uint8_t* weights = matrix.tiles + strip * panels * panel_bytes;
    // Several row tiles share the job of fetching the next strip, so that memory and arithmetic overlap.
    const uint8_t* ahead = weights + (row_tiles == 1 ? kStreamingDistance : panels * panel_bytes);
    const uint8_t* const last_ahead = ahead + panels * panel_bytes;
    for (int row = rows.begin; row < rows.end; row += kShape.tile_rows) {
      const int count = Min(kShape.tile_rows, rows.end - row);
      const uint8_t* records = product.input.records + static_cast<size_t>(row) * groups * kShape.record_bytes;
      for (int panel = 0; panel < panels; ++panel) {
        const Prefetch prefetch = {ahead, ahead < last_ahead ? lines : 0};
        WithConstant<kShape.tile_rows>(count, [&](auto tile_rows) {
          MultiplyTile<kFormat, tile_rows.value>(records, weights + panel * panel_bytes, groups, prefetch,
                                                 results[panel]);
        });
        ahead += static_cast<size_t>(prefetch.lines) * groups * kCacheLine;
      }
      FinishTile(product, {row, row + count}, strip, results[0], results[1]);
    }
  }
}

inline void Multiply(const Product& product, Range rows, Range strips) {
  switch (product.matrix.format) {
    case Format::kFloat32:
      return MultiplyAs<Format::kFloat32>(product, rows, strips);
    case Format::kFloat16:
      return MultiplyAs<Format::kFloat16>(product, rows, strips);
    case Format::kBFloat16:
      return MultiplyAs<Format::kBFloat16>(product, rows, strips);
    case Format::kInt8:
      return MultiplyAs<Format::kInt8>(product, rows, strips);
    case Format::kInt4:
      return MultiplyAs<Format::kInt4>(product, rows, strips);
  }
}

}  // namespace paddle_infer::ISA
