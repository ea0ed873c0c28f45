// Turns float32 activations into the records that the matrix product reads.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/shuffles.h"

namespace paddle_infer::ISA {

#if defined(ISA_HAS_BFLOAT16_DOT)
constexpr bool kStagesBFloat16 = true;
#else
constexpr bool kStagesBFloat16 = false;
#endif

#if defined(ISA_HAS_AMX)
// The matrix unit takes two registers of rows. It is so fast that a block of rows must fill half of its core's 2 MB of
// L2 cache to repay the reading of the weights.
constexpr StagingShape kBFloat16Shape = {32, kGroup * 2, 1 << 20};
#else
constexpr StagingShape kBFloat16Shape = {kFloatTileRows, kGroup * (kStagesBFloat16 ? 2 : 4)};
#endif

constexpr bool kShortSums = kDotStyle == DotStyle::kShortSums;

// A span is the quads of a group whose products are added up before the sums are widened.
constexpr int kGroupQuads = kGroup / 4;
constexpr int SpanQuads(int weight_bits) { return kShortSums && weight_bits == 8 ? 3 : kGroupQuads; }
constexpr int SpansInGroup(int weight_bits) { return CeilDiv(kGroupQuads, SpanQuads(weight_bits)); }

struct IntegerRecord {
  int8_t values[kGroup];
  float scale;
  float sum;                             // Of the scaled values. The weights' float offset multiplies it.
  int32_t corrections[SpansInGroup(8)];  // Each span's sums start here, which takes the levels' bias back out.
};

constexpr StagingShape StagingShapeOf(Format format) {
  if (IsQuantized(format)) return {kIntegerTileRows, sizeof(IntegerRecord)};
  return format == Format::kBFloat16 ? kBFloat16Shape : StagingShape{kFloatTileRows, kGroup * 4};
}

constexpr int kMostGroupsAtOnce = 12;
static_assert(Max(kFloatTileRows, kIntegerTileRows) <= kMostGroupsAtOnce);

typedef float Quad __attribute__((vector_size(16)));
typedef int32_t IntQuad __attribute__((vector_size(16)));

// The least value that may become 127 if no short sum of 8-bit weights is to overflow. The 6 inputs of a sum may add
// up to 255 in magnitude, of which rounding can take 3.
INLINE float ShortSumBound(const float* values) {
  constexpr int kSpans = SpansInGroup(8);
  Quad sums[kSpans] = {}, most = {};
  UNROLL for (int quad = 0; quad < kGroupQuads; ++quad) {
    sums[quad / SpanQuads(8)] += (Quad)(Load<IntQuad>(values + 4 * quad) & 0x7fffffff);
  }
  UNROLL for (const Quad& sum : sums) most = Larger(most, sum + Quad{sum[1], sum[0], sum[3], sum[2]});
  return Max(most[0], most[2]) * (127.0f / 252);
}

// The magnitude that becomes 127. Short sums make the steps coarser in a group of like values, but change nothing in a
// group with an outlier, where most of the error is.
template <int kWeightBits>
INLINE float FullScale(const float* values) {
  constexpr bool kBounded = SpansInGroup(kWeightBits) > 1;
  Ints magnitudes = {};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Floats some = Load(values + i);
    magnitudes = Larger(magnitudes, MagnitudeBits(some));
    // A pair saturates past 255 * 128, and a sum of at most 127 is at most 128 once both are rounded.
    if (kBounded) magnitudes = Larger(magnitudes, MagnitudeBits(PairSums(some)));
  }
  const float largest = BitCast<float>(MaxLane(magnitudes));  // NaN, if any value is.
  return kBounded ? Max(largest, ShortSumBound(values)) : largest;
}

// What the packed weights have added to their levels, as this instruction set reads them.
constexpr int LevelBias(int weight_bits) { return weight_bits == 4 ? 8 : kDotStyle == DotStyle::kSigned ? 0 : 128; }

// Each step is taken for all groups before the next, so that their long reductions overlap.
template <int kWeightBits>
INLINE void QuantizeForShortSums(const float* values, int count, uint8_t* const* records) {
  constexpr int kSpans = SpansInGroup(kWeightBits);
  constexpr int kBias = LevelBias(kWeightBits);
  float largest[kMostGroupsAtOnce];
  for (int group = 0; group < count; ++group) largest[group] = FullScale<kWeightBits>(values + group * kGroup);
  for (int group = 0; group < count; ++group) {
    IntegerRecord* record = reinterpret_cast<IntegerRecord*>(records[group]);
    const float inverse = largest[group] > 1e-30f ? 127 / largest[group] : 0;
    alignas(kCacheLine) int32_t levels[kGroup];
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Ints rounded = RoundToInts(Load(values + group * kGroup + i) * inverse);
      StoreBytes(record->values + i, rounded);
      Store(levels + i, rounded & 0xffff);  // The level of a value that is not finite must not overflow a sum.
    }
    IntQuad sums[kSpans] = {};
    UNROLL for (int quad = 0; quad < kGroupQuads; ++quad) {
      sums[quad / SpanQuads(kWeightBits)] += Load<IntQuad>(levels + 4 * quad);
    }
    int total = 0;
    UNROLL for (int span = 0; span < kSpans; ++span) {
      // Each pair of a quad has its own half of the word.
      const int16_t low = sums[span][0] + sums[span][1], high = sums[span][2] + sums[span][3];
      record->corrections[span] = static_cast<uint16_t>(-kBias * low) | static_cast<uint32_t>(-kBias * high) << 16;
      total += low + high;
    }
    record->scale = largest[group] * (1.0f / 127);
    record->sum = total * record->scale;
  }
}

// For 32-bit sums. What is done once for each group takes one lane.
template <int kCount>
void Quantize(const float* values, int level_bias, uint8_t* const* __restrict records) {
  const auto record = [&](int group) { return reinterpret_cast<IntegerRecord*>(records[group]); };
  Ints partial[kCount];
  UNROLL for (int group = 0; group < kCount; ++group) {
    partial[group] = MagnitudeBits(Load(values + group * kGroup));
    UNROLL for (int i = kLanes; i < kGroup; i += kLanes) {
      partial[group] = Larger(partial[group], MagnitudeBits(Load(values + group * kGroup + i)));
    }
  }
  const Floats largest = (Floats)ReduceEach(partial, [](Ints a, Ints b) { return Larger(a, b); });
  const Floats inverses = largest > 1e-30f ? 127 / largest : Floats{};
  UNROLL for (int group = 0; group < kCount; ++group) {
    Bits sums = {};  // Unsigned, as the level of a value that is not finite may overflow them.
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Ints rounded = RoundToInts(Load(values + group * kGroup + i) * inverses[group]);
      StoreBytes(record(group)->values + i, rounded);
      sums += (Bits)rounded;
    }
    partial[group] = (Ints)sums;
  }
  const Ints totals = ReduceEach(partial, [](Ints a, Ints b) { return (Ints)((Bits)a + (Bits)b); });
  const Floats scales = largest * (1.0f / 127);
  // Through memory, as a lane is slow to take out of a register.
  alignas(kCacheLine) float fields[3][kLanes];
  Store(fields[0], scales);
  Store(fields[1], ToFloats(totals) * scales);
  Store(fields[2], (Bits)totals * static_cast<uint32_t>(-level_bias));
  asm volatile("" : "+m"(fields));
  UNROLL for (int group = 0; group < kCount; ++group) {
    record(group)->scale = fields[0][group];
    record(group)->sum = fields[1][group];
    record(group)->corrections[0] = Load<int32_t>(fields[2] + group);
  }
}

// Stages up to kMostGroupsAtOnce consecutive groups of values into a record each.
inline void StageGroups(const float* values, int count, Format format, uint8_t* const* records) {
  if (IsQuantized(format)) {
    if constexpr (kShortSums) {
      return ValueBits(format) == 4 ? QuantizeForShortSums<4>(values, count, records)
                                    : QuantizeForShortSums<8>(values, count, records);
    }
    constexpr int kTogether = Min(kMostGroupsAtOnce, kLanes);
    for (int first = 0; first < count; first += kTogether) {
      WithConstant<kTogether>(count - first, [&](auto groups) {
        Quantize<groups.value>(values + first * kGroup, LevelBias(ValueBits(format)), records + first);
      });
    }
    return;
  }
  for (int group = 0; group < count; ++group, values += kGroup) {
    uint8_t* const record = records[group];
#if defined(ISA_HAS_BFLOAT16_DOT)
    if (format == Format::kBFloat16) {
      UNROLL for (int i = 0; i < kGroup; i += kLanes) Store(record + i * 2, ToBFloat16(Load(values + i)));
      continue;
    }
#endif
    UNROLL for (int i = 0; i < kGroup; i += kLanes) Store(record + i * 4, Load(values + i));
  }
}

struct RowRecords {
  uint8_t* first;
  size_t group_stride;

  INLINE uint8_t* Group(int group) const { return first + group * group_stride; }
};

INLINE int TileStart(const Staged& staged, int row) {
  if (IsQuantized(staged.format)) return row - row % kIntegerTileRows;
  return row - (staged.format == Format::kBFloat16 ? row % kBFloat16Shape.tile_rows : row % kFloatTileRows);
}

INLINE RowRecords RecordsOf(const Staged& staged, int row) {
  const StagingShape shape = StagingShapeOf(staged.format);
  const int tile_start = TileStart(staged, row);
  const size_t tile_rows = Min(shape.tile_rows, staged.rows - tile_start);
  const size_t first = static_cast<size_t>(tile_start) * staged.groups + (row - tile_start);
  return {staged.records + first * shape.record_bytes, tile_rows * shape.record_bytes};
}

// Stages one group of each of up to kMostGroupsAtOnce rows.
inline void StageColumn(const float* values, const Staged& staged, Range rows, int group) {
  const StagingShape shape = StagingShapeOf(staged.format);
  uint8_t* targets[kMostGroupsAtOnce];
  for (int row = rows.begin; row < rows.end;) {
    uint8_t* record = RecordsOf(staged, row).Group(group);
    const int end = Min(rows.end, TileStart(staged, row) + shape.tile_rows);
    for (; row < end; ++row, record += shape.record_bytes) targets[row - rows.begin] = record;
  }
  StageGroups(values, rows.end - rows.begin, staged.format, targets);
}

inline void StageRow(const float* input, int width, const Staged& staged, int row) {
  const RowRecords records = RecordsOf(staged, row);
  const int whole = width / kGroup;
  uint8_t* targets[kMostGroupsAtOnce];
  for (int first = 0; first < whole; first += kMostGroupsAtOnce) {
    const int count = Min(kMostGroupsAtOnce, whole - first);
    for (int i = 0; i < count; ++i) targets[i] = records.Group(first + i);
    StageGroups(input + first * kGroup, count, staged.format, targets);
  }
  if (width % kGroup) {
    float padded[kGroup] = {};
    std::memcpy(padded, input + whole * kGroup, width % kGroup * sizeof(float));
    targets[0] = records.Group(whole);
    StageGroups(padded, 1, staged.format, targets);
  }
}

}  // namespace paddle_infer::ISA
