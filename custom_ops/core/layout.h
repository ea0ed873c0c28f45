// The packed weight layout. It is the same on every processor and is part of the export format.
//
// A matrix is cut into tiles of 32 outputs by 32 inputs, zero-padded. The tiles of 32 outputs lie one
// after another and form a panel. Inside a tile, neighbouring lanes are neighbouring outputs, so a product
// needs no horizontal sum:
//
//   float32, float16   [32 inputs][32 outputs]
//   bfloat16           [16 input pairs][32 outputs][2]
//   int8               [8 input quads][32 outputs][4] as value + 128; the panel ends with 32 float32 scales
//   int4               [4][32 outputs][4] as value + 8, quads 0-3 in the low nibbles and 4-7 in the high
//                      ones, then 32 float16 scales
//   grouped int8       as int8, but each tile ends with 32 float16 scales, and the panel with none
//   uint4, uint8       as int4 and grouped int8, then 32 float16 offsets
//
// A weight is scale * value + offset. The offset is that of the middle level, so it is small and float16 holds it well.
// A gated matrix alternates a panel of the gate with the matching panel of the values.
//
// Functions in this header are static: the linker must not merge copies built for different instruction sets.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paddle_infer {

enum class Format { kFloat32, kFloat16, kBFloat16, kInt8, kInt4, kUInt4, kGroupedInt8, kUInt8 };
// As the ops' options spell them.
constexpr const char* kFormatNames[] = {"float32", "float16", "bfloat16",     "int8",
                                        "int4",    "uint4",   "grouped_int8", "uint8"};

constexpr int kPanel = 32;        // Outputs in a tile.
constexpr int kGroup = 32;        // Inputs in a tile. Quantised activations share one scale for as many.
constexpr int kBlockTokens = 32;  // Tokens in a cache block.
constexpr int kHeadAlignment = 16;
constexpr int kCacheLine = 64;
constexpr int kWordRowBytes = kPanel * 4;  // One 32-bit word for each output of a tile.
constexpr int kTileScaleBytes = kPanel * 2;
constexpr int kPanelScaleBytes = kPanel * 4;

template <typename T>
static constexpr T Min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
static constexpr T Max(T a, T b) {
  return a < b ? b : a;
}
static constexpr int CeilDiv(int value, int step) { return (value + step - 1) / step; }
static constexpr int RoundUp(int value, int step) { return CeilDiv(value, step) * step; }

static constexpr bool IsQuantized(Format format) { return format >= Format::kInt8; }
static constexpr bool HasGroupScales(Format format) { return format > Format::kInt8; }
static constexpr bool HasOffsets(Format format) { return format == Format::kUInt4 || format == Format::kUInt8; }

static constexpr int ValueBits(Format format) {
  if (IsQuantized(format)) return format == Format::kInt4 || format == Format::kUInt4 ? 4 : 8;
  return format == Format::kFloat32 ? 32 : 16;
}

// Where a tile's scales start, and its offsets.
static constexpr int TileScalesAt(Format format) { return kPanel * kGroup * ValueBits(format) / 8; }
static constexpr int TileOffsetsAt(Format format) { return TileScalesAt(format) + kTileScaleBytes; }

static constexpr int TileBytes(Format format) {
  return TileScalesAt(format) + (HasGroupScales(format) + HasOffsets(format)) * kTileScaleBytes;
}

struct Matrix {
  const uint8_t* tiles = nullptr;
  const float* bias = nullptr;  // Optional. If gated: the gate's, then the values'.
  Format format = Format::kFloat32;
  int outputs = 0;  // If gated, the width of each half.
  int inputs = 0;
  bool gated = false;
  // Optional: the input that each column multiplies. An index outside the inputs gives NaN.
  const int32_t* input_order = nullptr;
};

// A strip is the panels that make 32 finished outputs: one, or two if the matrix is gated.
static constexpr int StripCount(const Matrix& matrix) { return CeilDiv(matrix.outputs, kPanel); }
static constexpr int PanelsPerStrip(const Matrix& matrix) { return matrix.gated ? 2 : 1; }
static constexpr int PanelCount(const Matrix& matrix) { return StripCount(matrix) * PanelsPerStrip(matrix); }
static constexpr int GroupCount(const Matrix& matrix) { return CeilDiv(matrix.inputs, kGroup); }
static constexpr size_t PanelBytes(const Matrix& matrix) {
  const size_t scales = matrix.format == Format::kInt8 ? kPanelScaleBytes : 0;
  return static_cast<size_t>(GroupCount(matrix)) * TileBytes(matrix.format) + scales;
}
static constexpr size_t MatrixBytes(const Matrix& matrix) { return PanelCount(matrix) * PanelBytes(matrix); }

}  // namespace paddle_infer
