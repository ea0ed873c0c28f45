// Turns float32 activations into the records that the matrix product reads.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace paddle_infer::ISA {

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

constexpr int kMostGroupsAtOnce = 16;
static_assert(kIntegerTileRows <= kMostGroupsAtOnce);

// Each step is taken for all groups before the next, so that their long reductions overlap.
INLINE void QuantizeGroups(const float* values, int count, bool int4, uint8_t* records, size_t stride) {
  const bool bounds_pairs = !int4 && kInt8Style == Int8Style::kBoundedPairs;
  const int offset = int4 ? 8 : kInt8Style == Int8Style::kSigned ? 0 : 128;
  float scales[kMostGroupsAtOnce];
  float inverses[kMostGroupsAtOnce];
  for (int group = 0; group < count; ++group) {
    Ints magnitudes = {};
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Floats some = Load(values + group * kGroup + i);
      magnitudes = Larger(magnitudes, MagnitudeBits(some));
      // A sum of at most 127 is at most 128 once both are rounded.
      if (bounds_pairs) magnitudes = Larger(magnitudes, MagnitudeBits(PairSums(some)));
    }
    const float largest = BitCast<float>(MaxLane(magnitudes));
    scales[group] = largest * (1.0f / 127);
    inverses[group] = largest > 1e-30f ? 127 / largest : 0;
  }
  for (int group = 0; group < count; ++group) {
    IntegerRecord* record = reinterpret_cast<IntegerRecord*>(records + group * stride);
    Ints sum = {};
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Ints rounded = RoundToInts(Load(values + group * kGroup + i) * inverses[group]);
      StoreBytes(record->values + i, rounded);
      sum += rounded;
    }
    record->scale = scales[group];
    record->correction = offset ? -offset * static_cast<int16_t>(SumLanes(sum)) : 0;
  }
}

// Stages up to kMostGroupsAtOnce consecutive groups of values into records that are `stride` bytes apart.
inline void StageGroups(const float* values, int count, Format format, uint8_t* records, size_t stride) {
  if (IsQuantized(format)) {
    return QuantizeGroups(values, count, format == Format::kInt4, records, stride);
  }
  for (int group = 0; group < count; ++group, values += kGroup, records += stride) {
#if defined(ISA_HAS_BFLOAT16_DOT)
    if (format == Format::kBFloat16) {
      UNROLL for (int i = 0; i < kGroup; i += kLanes) Store(records + i * 2, ToBFloat16(Load(values + i)));
      continue;
    }
#endif
    UNROLL for (int i = 0; i < kGroup; i += kLanes) Store(records + i * 4, Load(values + i));
  }
}

struct RowRecords {
  uint8_t* first;
  size_t group_stride;

  INLINE uint8_t* Group(int group) const { return first + group * group_stride; }
};

INLINE RowRecords RecordsOf(const Staged& staged, int row) {
  const StagingShape shape = StagingShapeOf(staged.format);
  const int tile_start = row - (IsQuantized(staged.format) ? row % kIntegerTileRows : row % kFloatTileRows);
  const size_t tile_rows = Min(shape.tile_rows, staged.rows - tile_start);
  const size_t first = static_cast<size_t>(tile_start) * staged.groups + (row - tile_start);
  return {staged.records + first * shape.record_bytes, tile_rows * shape.record_bytes};
}

inline void StageRow(const float* input, int width, const Staged& staged, int row) {
  const RowRecords records = RecordsOf(staged, row);
  const int whole = width / kGroup;
  for (int group = 0; group < whole; group += kMostGroupsAtOnce) {
    StageGroups(input + group * kGroup, Min(kMostGroupsAtOnce, whole - group), staged.format, records.Group(group),
                records.group_stride);
  }
  if (width % kGroup) {
    float padded[kGroup] = {};
    std::memcpy(padded, input + whole * kGroup, width % kGroup * sizeof(float));
    StageGroups(padded, 1, staged.format, records.Group(whole), 0);
  }
}

}  // namespace paddle_infer::ISA
