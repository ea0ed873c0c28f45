// The matrix product over a range of rows and strips.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/tiles.h"
#if defined(ISA_HAS_AMX)
#include "cpu/kernels/amx_product.h"
#endif

namespace paddle_infer::ISA {

// How far ahead a single pass fetches the weights that it streams.
constexpr int kStreamingDistance = 6144;

template <Format kFormat>
void MultiplyAs(const Product& product, Range rows, Range strips) {
  constexpr StagingShape kShape = StagingShapeOf(kFormat);
  const Matrix& matrix = product.matrix;
  const int groups = GroupCount(matrix);
  const int panels = PanelsPerStrip(matrix);
  const size_t panel_bytes = PanelBytes(matrix);
  const int row_tiles = CeilDiv(rows.end - rows.begin, kShape.tile_rows);
  const int lines = CeilDiv(TileBytes(kFormat) / kCacheLine, row_tiles);
  const bool single_pass = row_tiles == 1 && VectorsInAPass(kFormat, rows.end - rows.begin) == kPanelVectors;
  const bool bypass = single_pass && BypassesCachesQuickly();
  // Short tiles are finished together, as the epilogue of one would mostly wait on its own results.
  constexpr int kFinishedRows = Max(1, kMostGroupsAtOnce / kShape.tile_rows) * kShape.tile_rows;
  alignas(kCacheLine) float results[2][kFinishedRows * kPanel];

  for (int strip = strips.begin; strip < strips.end; ++strip) {
    const uint8_t* weights = matrix.tiles + strip * panels * panel_bytes;
    // Several passes share the job of fetching the next strip, so that memory and arithmetic overlap.
    const uint8_t* ahead = weights + (single_pass ? kStreamingDistance : panels * panel_bytes);
    const uint8_t* const last_ahead = ahead + panels * panel_bytes;
    for (int row = rows.begin, finished = row; row < rows.end; row += kShape.tile_rows) {
      const int count = Min(kShape.tile_rows, rows.end - row);
      const uint8_t* records = product.input.records + static_cast<size_t>(row) * groups * kShape.record_bytes;
      if (row_tiles > 1) PrefetchOutputs(product, {row, row + count}, strip);
      for (int panel = 0; panel < panels; ++panel) {
        const Prefetch prefetch = {ahead, ahead < last_ahead ? lines : 0, bypass};
        WithConstant<kShape.tile_rows>(count, [&](auto tile_rows) {
          MultiplyTile<kFormat, tile_rows.value>(records, weights + panel * panel_bytes, groups, prefetch,
                                                 results[panel] + (row - finished) * kPanel);
        });
        ahead += static_cast<size_t>(prefetch.lines) * groups * kCacheLine;
      }
      if (row + count < Min(rows.end, finished + kFinishedRows)) continue;
      FinishTile(product, {finished, row + count}, strip, results[0], results[1]);
      finished = row + count;
    }
  }
}

// On 8 lanes a row tile is too short to hide the widening of float16 weights. With several row tiles, a few groups of
// a panel are widened once, into the L1 cache, and serve them all. Each sum keeps its order.
constexpr bool kWidensOnce = kLanes == 8;
constexpr int kWidenedGroups = 4;
constexpr int kWidenedFromRows = 2 * kFloatTileRows + 1;
constexpr int kWidenedUpToRows = 24 * kFloatTileRows;

// Writes [rows, 32] results.
inline void MultiplyWidenedPanel(const Staged& input, Range rows, const uint8_t* panel, float* results) {
  constexpr int kTileBytes = TileBytes(Format::kFloat16);
  constexpr int kRecordBytes = StagingShapeOf(Format::kFloat16).record_bytes;
  const int lines = CeilDiv(kTileBytes / kCacheLine, CeilDiv(rows.end - rows.begin, kFloatTileRows));
  alignas(kCacheLine) float widened[kWidenedGroups * kGroup * kPanel];
  std::memset(results, 0, sizeof(float) * (rows.end - rows.begin) * kPanel);
  for (int group = 0; group < input.groups; group += kWidenedGroups) {
    const int groups = Min(kWidenedGroups, input.groups - group);
    _Pragma("GCC unroll 8") for (int i = 0; i < groups * kGroup * kPanel; i += kLanes) {
      Store(widened + i, LoadHalves(panel + i * 2));
    }
    panel += groups * kTileBytes;
    Prefetch prefetch = {panel, lines, false};
    for (int row = rows.begin; row < rows.end; row += kFloatTileRows) {
      const int count = Min(kFloatTileRows, rows.end - row);
      const size_t record = static_cast<size_t>(row) * input.groups + group * count;
      WithConstant<kFloatTileRows>(count, [&](auto tile_rows) {
        MultiplyTile<Format::kFloat32, tile_rows.value, true>(input.records + record * kRecordBytes,
                                                              reinterpret_cast<const uint8_t*>(widened), groups,
                                                              prefetch, results + (row - rows.begin) * kPanel);
      });
      prefetch.next += lines * groups * kCacheLine;
    }
  }
}

inline void MultiplyFloat16(const Product& product, Range rows, Range strips) {
  const int count = rows.end - rows.begin;
  if (!kWidensOnce || count < kWidenedFromRows) return MultiplyAs<Format::kFloat16>(product, rows, strips);
  if (count > kWidenedUpToRows) {
    const int middle = rows.begin + RoundUp(count / 2, kFloatTileRows);
    MultiplyFloat16(product, {rows.begin, middle}, strips);
    return MultiplyFloat16(product, {middle, rows.end}, strips);
  }
  const Matrix& matrix = product.matrix;
  const int panels = PanelsPerStrip(matrix);
  alignas(kCacheLine) float results[2][kWidenedUpToRows * kPanel];
  for (int strip = strips.begin; strip < strips.end; ++strip) {
    for (int panel = 0; panel < panels; ++panel) {
      MultiplyWidenedPanel(product.input, rows, matrix.tiles + (strip * panels + panel) * PanelBytes(matrix),
                           results[panel]);
    }
    for (int row = rows.begin; row < rows.end; row += kFloatTileRows) {
      const int first = (row - rows.begin) * kPanel;
      FinishTile(product, {row, Min(rows.end, row + kFloatTileRows)}, strip, results[0] + first, results[1] + first);
    }
  }
}

inline void Multiply(const Product& product, Range rows, Range strips) {
  switch (product.matrix.format) {
    case Format::kFloat32:
      return MultiplyAs<Format::kFloat32>(product, rows, strips);
    case Format::kFloat16:
      return MultiplyFloat16(product, rows, strips);
    case Format::kBFloat16:
#if defined(ISA_HAS_AMX)
      return matrix_unit::MultiplyBFloat16(product, rows, strips);
#else
      return MultiplyAs<Format::kBFloat16>(product, rows, strips);
#endif
    case Format::kInt8:
      return MultiplyAs<Format::kInt8>(product, rows, strips);
    case Format::kInt4:
      return MultiplyAs<Format::kInt4>(product, rows, strips);
    case Format::kUInt4:
      return MultiplyAs<Format::kUInt4>(product, rows, strips);
    case Format::kGroupedInt8:
      return MultiplyAs<Format::kGroupedInt8>(product, rows, strips);
    case Format::kUInt8:
      return MultiplyAs<Format::kUInt8>(product, rows, strips);
  }
}

}  // namespace paddle_infer::ISA
