// The matrix product on Intel's matrix unit. The packed tiles of bfloat16 weights are already in its layout.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/simd/amx.h"

namespace paddle_infer::ISA::matrix_unit {

constexpr int kTileRows = kBFloat16Shape.tile_rows;
static_assert(kTileRows == 2 * kRegisterRows);
// How far ahead a single row tile fetches the weights. Several share the job of fetching the next strip.
constexpr int kStreamedAhead = 8192;

// Fetches a range into the L2 cache, a few lines at each of `steps` steps.
class Lookahead {
 public:
  Lookahead(const uint8_t* first, size_t bytes, int steps) : next_(first), lines_(CeilDiv(bytes / kCacheLine, steps)) {}

  INLINE void Step() {
    for (int line = 0; line < lines_; ++line, next_ += kCacheLine) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const uint8_t* next_;
  int lines_;
};

// Writes [rows, 32] results.
template <bool kTwoHalves>
INLINE void MultiplyBFloat16Tile(const uint8_t* records, int rows, const uint8_t* tile, int groups, Lookahead& ahead,
                                 float* results) {
  ZeroRows<0>(), ZeroRows<1>();
  if (kTwoHalves) ZeroRows<2>(), ZeroRows<3>();
  for (int group = 0; group < groups; ++group, records += rows * kRegisterBytes, tile += TileBytes(Format::kBFloat16)) {
    LoadRows<6>(tile, kWordRowBytes);
    StreamRows<4>(records, kRegisterBytes);
    DotBFloat16Rows<0, 4, 6>();
    LoadRows<7>(tile + kRegisterBytes, kWordRowBytes);
    DotBFloat16Rows<1, 4, 7>();
    if (kTwoHalves) {
      StreamRows<5>(records + kRegisterRows * kRegisterBytes, kRegisterBytes);
      DotBFloat16Rows<2, 5, 6>();
      DotBFloat16Rows<3, 5, 7>();
    }
    ahead.Step();
  }
  StoreRows<0>(results, kWordRowBytes), StoreRows<1>(results + kLanes, kWordRowBytes);
  results += kRegisterRows * kPanel;
  if (kTwoHalves) StoreRows<2>(results, kWordRowBytes), StoreRows<3>(results + kLanes, kWordRowBytes);
}

// The unit rounds its sums in an order of its own, so it takes even a single row.
inline void MultiplyBFloat16(const Product& product, Range rows, Range strips) {
  const Matrix& matrix = product.matrix;
  const int groups = GroupCount(matrix), panels = PanelsPerStrip(matrix);
  const size_t panel_bytes = PanelBytes(matrix), strip_bytes = panels * panel_bytes;
  const int row_tiles = CeilDiv(rows.end - rows.begin, kTileRows);
  alignas(kCacheLine) float results[2][kTileRows * kPanel];
  Unit unit;
  for (int strip = strips.begin; strip < strips.end; ++strip) {
    const uint8_t* weights = matrix.tiles + strip * strip_bytes;
    Lookahead ahead(weights + (row_tiles == 1 ? kStreamedAhead : strip_bytes), strip_bytes,
                    row_tiles * panels * groups);
    for (int row = rows.begin; row < rows.end; row += kTileRows) {
      const int count = Min(kTileRows, rows.end - row);
      const uint8_t* records = RecordsOf(product.input, row).first;
      unit.SetShape(Min(count, kRegisterRows), Max(0, count - kRegisterRows), kGroup / 2);
      if (row_tiles > 1) PrefetchOutputs(product, {row, row + count}, strip);
      for (int panel = 0; panel < panels; ++panel) {
        const uint8_t* tiles = weights + panel * panel_bytes;
        count > kRegisterRows ? MultiplyBFloat16Tile<true>(records, count, tiles, groups, ahead, results[panel])
                              : MultiplyBFloat16Tile<false>(records, count, tiles, groups, ahead, results[panel]);
      }
      for (int first = 0; first < count; first += kMostGroupsAtOnce) {
        FinishTile(product, {row + first, row + Min(count, first + kMostGroupsAtOnce)}, strip,
                   results[0] + first * kPanel, results[1] + first * kPanel);
      }
    }
  }
}

}  // namespace paddle_infer::ISA::matrix_unit
