// Turns float32 activations into the records that the matrix product reads.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace paddle_infer::ISA {

constexpr int kGroupVectors = kGroup / kLanes;

#if defined(ISA_HAS_BFLOAT16_DOT)
constexpr bool kStagesBFloat16 = true;
#else
constexpr bool kStagesBFloat16 = false;
#endif

struct IntegerRecord {
  int8_t values[kGroup];
  float scale;
  int32_t correction;  // Takes the weights' offset back out of the integer sum.
};

constexpr StagingShape StagingShapeOf(Format format) {
  if (IsQuantized(format)) return {kIntegerTileRows, sizeof(IntegerRecord)};
  return {kFloatTileRows, kGroup * (format == Format::kBFloat16 && kStagesBFloat16 ? 2 : 4)};
}

INLINE void Quantize(const Floats (&values)[kGroupVectors], int weight_offset, IntegerRecord* record) {
  Ints magnitudes = {};
  UNROLL for (int v = 0; v < kGroupVectors; ++v) magnitudes = Larger(magnitudes, MagnitudeBits(values[v]));
  const float largest = BitCast<float>(MaxLane(magnitudes));
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  Ints sum = {};
  UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    const Ints rounded = RoundToInts(values[v] * inverse);
    StoreBytes(record->values + v * kLanes, rounded);
    sum += rounded;
  }
  record->scale = largest * (1.0f / 127);
  record->correction = -weight_offset * static_cast<int16_t>(SumLanes(sum));
}

INLINE void StageGroup(const Floats (&values)[kGroupVectors], Format format, uint8_t* record) {
  if (IsQuantized(format)) {
    return Quantize(values, format == Format::kInt4 ? 8 : kInt8Offset, reinterpret_cast<IntegerRecord*>(record));
  }
#if defined(ISA_HAS_BFLOAT16_DOT)
  if (format == Format::kBFloat16) {
    UNROLL for (int v = 0; v < kGroupVectors; ++v) Store(record + v * sizeof(Shorts), ToBFloat16(values[v]));
    return;
  }
#endif
  UNROLL for (int v = 0; v < kGroupVectors; ++v) Store(record + v * sizeof(Floats), values[v]);
}

struct RowRecords {
  uint8_t* first;
  size_t group_stride;
};

INLINE RowRecords RecordsOf(const Staged& staged, int row) {
  const StagingShape shape = StagingShapeOf(staged.format);
  const int tile_start = row - row % shape.tile_rows;
  const size_t tile_rows = Min(shape.tile_rows, staged.rows - tile_start);
  const size_t first = static_cast<size_t>(tile_start) * staged.groups + (row - tile_start);
  return {staged.records + first * shape.record_bytes, tile_rows * shape.record_bytes};
}

inline void StageRow(const float* input, int width, const Staged& staged, int row) {
  const RowRecords records = RecordsOf(staged, row);
  const Format format = staged.format;
  for (int group = 0; group * kGroup < width; ++group) {
    Floats values[kGroupVectors];
    UNROLL for (int v = 0; v < kGroupVectors; ++v) {
      const int start = group * kGroup + v * kLanes;
      values[v] = LoadUpTo(input + start, width - start);
    }
    StageGroup(values, format, records.first + group * records.group_stride);
  }
}

}  // namespace paddle_infer::ISA
