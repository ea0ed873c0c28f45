// The packed layout of core/layout.h, as a GPU thread reads it.
//
// A line is what a tile holds at one value of its first index: a few inputs of all 32 outputs. A piece is 16 bytes of
// a line, which one thread loads at once: the same inputs of 4 or 8 neighbouring outputs.
#pragma once

#include <type_traits>

#include "cuda/runs.cuh"

namespace paddle_infer::cuda {

constexpr int kPieceBytes = 16;

// A matrix with the sizes that layout.h works out, whose functions device code cannot call.
struct PackedMatrix {
  explicit PackedMatrix(const Matrix& matrix)
      : tiles(matrix.tiles),
        panel_bytes(PanelBytes(matrix)),
        panels(PanelCount(matrix)),
        groups(GroupCount(matrix)),
        outputs(matrix.outputs),
        inputs(matrix.inputs),
        halves(PanelsPerStrip(matrix)),
        tile_bytes(TileBytes(matrix.format)) {
    if (reinterpret_cast<uintptr_t>(tiles) % kPieceBytes) {
      throw std::invalid_argument("a packed matrix must start at a multiple of 16 bytes; copy it to a new tensor");
    }
  }

  __device__ const uint8_t* Panel(int panel) const { return tiles + panel * panel_bytes; }

  __device__ const float* Int8Scales(int panel) const {
    return reinterpret_cast<const float*>(Panel(panel + 1) - kPanelScaleBytes);
  }

  // Where a panel's column is in plain order, or -1 if it is padding.
  __device__ int PlainRow(int panel, int column) const {
    const int output = panel / halves * kPanel + column;
    return output < outputs ? panel % halves * outputs + output : -1;
  }

  const uint8_t* tiles;
  size_t panel_bytes;
  int panels;
  int groups;
  int outputs;
  int inputs;
  int halves;
  int tile_bytes;
};

// 32768 + a byte of the word. Placing it in a float's fraction is several times cheaper than converting it.
constexpr float kByteOffset = 32768;
__device__ inline float OffsetByte(uint32_t word, int byte) {
  return __uint_as_float(__byte_perm(word, 0x47000000u, 0x7604 | byte << 4));
}

__device__ inline float HalfOf(uint32_t word, int half) {
  return __half2float(__ushort_as_half(static_cast<unsigned short>(word >> 16 * half)));
}

template <Format kFormat>
struct Piece {
  static constexpr int kOutputs = kFormat == Format::kFloat16 ? 8 : 4;
  static constexpr int kInputs = kPieceBytes * 8 / ValueBits(kFormat) / kOutputs;
  // Its inputs are one run of neighbours, or with four bits two runs that lie half a tile apart.
  static constexpr int kRuns = ValueBits(kFormat) == 4 ? 2 : 1;
  static constexpr int kRunLength = kInputs / kRuns;
  static constexpr int kPerLine = kPanel / kOutputs;
  static constexpr int kLinesPerTile = kGroup / kInputs;
  static constexpr int kTileBytes = TileBytes(kFormat);
  static constexpr int kScalesAt = TileScalesAt(kFormat);
  static constexpr int kOffsetsAt = TileOffsetsAt(kFormat);
  static constexpr bool kHasScales = HasGroupScales(kFormat);
  static constexpr bool kHasOffsets = HasOffsets(kFormat);

  // Lines count from the start of the panel.
  __device__ static Piece Load(const uint8_t* panel, unsigned line, unsigned place) {
    Piece piece = {};
    if constexpr (kHasScales) {
      const uint8_t* tile = panel + static_cast<size_t>(line / kLinesPerTile) * kTileBytes;
      piece.bits = __ldg(reinterpret_cast<const uint4*>(tile) + (line % kLinesPerTile * kPerLine + place));
      piece.scales = __ldg(reinterpret_cast<const uint2*>(tile + kScalesAt) + place);
      if constexpr (kHasOffsets) piece.offsets = __ldg(reinterpret_cast<const uint2*>(tile + kOffsetsAt) + place);
    } else {
      piece.bits = __ldg(reinterpret_cast<const uint4*>(panel) + (line * kPerLine + place));
    }
    return piece;
  }

  __device__ static unsigned FirstInput(unsigned line, int run) {
    if (kRuns == 1) return line * kRunLength;
    return line / kLinesPerTile * kGroup + line % kLinesPerTile * kRunLength + run * (kGroup / 2);
  }

  // As the CPU reads them, but for int8 without the output's scale. The arguments must be constants once unrolled.
  __device__ Run<kRunLength> Weights(int output, int run) const {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    const uint32_t word = words[output * 4 / kOutputs];
    if constexpr (kFormat == Format::kFloat32) {
      return {{__uint_as_float(word)}};
    } else if constexpr (kFormat == Format::kFloat16) {
      return {{HalfOf(word, output % 2)}};
    } else if constexpr (kFormat == Format::kBFloat16) {
      return {{__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)}};
    } else if constexpr (kFormat == Format::kInt8) {
      Run<kRunLength> weights;
      for (int i = 0; i < kRunLength; ++i) weights.at[i] = OffsetByte(word, i) - (kByteOffset + 128);
      return weights;
    } else {
      const auto own = [output](uint2 halves) { return HalfOf(output < 2 ? halves.x : halves.y, output % 2); };
      // This has at most 13 significant bits and the scale 11, so their product is not rounded.
      constexpr float kZero = kByteOffset + (kRuns == 2 ? 8 : 128);
      const float scale = own(scales);
      const uint32_t bytes = kRuns == 2 ? word >> 4 * run & 0x0f0f0f0fu : word;
      Run<kRunLength> weights;
      for (int i = 0; i < kRunLength; ++i) {
        weights.at[i] = fmaf(OffsetByte(bytes, i), scale, -kZero * scale);
        if constexpr (kHasOffsets) weights.at[i] += own(offsets);
      }
      return weights;
    }
  }

  uint4 bits;
  uint2 scales, offsets;  // If the tile has them.
};

// Calls body with a constant of the format.
template <typename Body>
void WithFormat(Format format, const Body& body) {
  switch (format) {
    case Format::kFloat32:
      return body(std::integral_constant<Format, Format::kFloat32>{});
    case Format::kFloat16:
      return body(std::integral_constant<Format, Format::kFloat16>{});
    case Format::kBFloat16:
      return body(std::integral_constant<Format, Format::kBFloat16>{});
    case Format::kInt8:
      return body(std::integral_constant<Format, Format::kInt8>{});
    case Format::kInt4:
      return body(std::integral_constant<Format, Format::kInt4>{});
    case Format::kUInt4:
      return body(std::integral_constant<Format, Format::kUInt4>{});
    case Format::kGroupedInt8:
      return body(std::integral_constant<Format, Format::kGroupedInt8>{});
    case Format::kUInt8:
      return body(std::integral_constant<Format, Format::kUInt8>{});
  }
}

}  // namespace paddle_infer::cuda
