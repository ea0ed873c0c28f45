// The register tile of the matrix product: a few staged rows times one panel.
#pragma once

#include "cpu/kernels/staging.h"

namespace paddle_infer::ISA {

constexpr int kPanelVectors = kPanel / kLanes;

// Weights to pull into the cache while computing: `lines` of them for each group of inputs.
struct Prefetch {
  const uint8_t* next;
  int lines;
  bool bypass;  // They pass by the outer caches, which keep what the rest of the step needs.
};

constexpr int kStreamingRows = 4;  // More rows than this wait on arithmetic as much as on memory.

INLINE Ints SplatWord(const void* address) { return SplatInt(Load<int32_t>(address)); }

// Each AddGroup adds the products of 32 inputs to kRows x kVectors sums. `tile` is the packed tile, and
// `column` the first of its outputs to use.
template <Format kFormat, int kRows, int kVectors>
INLINE void AddFloatGroup(const uint8_t* records, const uint8_t* tile, int column, Floats (&sums)[kRows][kVectors]) {
  const float* inputs = reinterpret_cast<const float*>(records);
  _Pragma("GCC unroll 2") for (int pair = 0; pair < kGroup / 2; ++pair) {
    UNROLL for (int k = 2 * pair; k < 2 * pair + 2; ++k) {
      Floats weights[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int output = column + v * kLanes;
        if constexpr (kFormat == Format::kFloat32) {
          weights[v] = Load(tile + (k * kPanel + output) * 4);
        } else if constexpr (kFormat == Format::kFloat16) {
          weights[v] = LoadHalves(tile + (k * kPanel + output) * 2);
        } else {
          const Bits both = Load<Bits>(tile + pair * kWordRowBytes + output * 4);
          weights[v] = (Floats)(k == 2 * pair ? both << 16 : both & 0xffff0000u);
        }
      }
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats input = Splat(inputs[row * kGroup + k]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = MulAdd(weights[v], input, sums[row][v]);
      }
      asm volatile("" ::: "memory");  // Weights loaded early would push sums out of their registers.
    }
  }
}

#if defined(ISA_HAS_BFLOAT16_DOT)
template <int kRows, int kVectors>
INLINE void AddBFloat16Group(const uint8_t* records, const uint8_t* tile, int column, Floats (&sums)[kRows][kVectors]) {
  _Pragma("GCC unroll 4") for (int pair = 0; pair < kGroup / 2; ++pair) {
    Ints weights[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] = Load<Ints>(tile + pair * kWordRowBytes + (column + v * kLanes) * 4);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Ints inputs = SplatWord(records + row * kGroup * 2 + pair * 4);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = DotBFloat16(sums[row][v], weights[v], inputs);
    }
  }
}
#endif

// The integer products of one span of a group's inputs, before they are widened.
template <int kWeightBits, int kRows, int kVectors>
INLINE void DotSpan(const IntegerRecord* records, const uint8_t* words, int span, Ints (&dots)[kRows][kVectors]) {
  constexpr bool kNibbles = kWeightBits == 4;
  constexpr int kSteps = SpanQuads(kWeightBits);
  UNROLL for (int row = 0; row < kRows; ++row) {
    const Ints correction =
        kNibbles || kDotStyle != DotStyle::kSigned ? SplatInt(records[row].corrections[span]) : Ints{};
    UNROLL for (int v = 0; v < kVectors; ++v) dots[row][v] = correction;
  }
  UNROLL for (int i = 0; i < kSteps; ++i) {
    const int step = span * kSteps + i;
    if (step == kGroupQuads) break;
    const int quad = kNibbles ? step / 2 + step % 2 * 4 : step;
    Ints weights[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const uint8_t* word = words + (kNibbles ? step / 2 : step) * kWordRowBytes + v * kLanes * 4;
      weights[v] = kNibbles ? (Ints)(Load<Bits>(word) >> (step % 2 * 4) & 0x0f0f0f0fu) : LoadInt8(word);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Ints inputs = SplatWord(records[row].values + quad * 4);
      UNROLL for (int v = 0; v < kVectors; ++v) dots[row][v] = DotBytes(dots[row][v], weights[v], inputs);
    }
    if constexpr (kLanes < 16) asm volatile("" ::: "memory");  // Early loads would push sums out of their registers.
  }
}

template <Format kFormat, int kRows, int kVectors>
INLINE void AddIntegerGroup(const uint8_t* bytes, const uint8_t* tile, int column, Floats (&sums)[kRows][kVectors]) {
  const IntegerRecord* records = reinterpret_cast<const IntegerRecord*>(bytes);
  constexpr int kSpans = SpansInGroup(ValueBits(kFormat));
  Ints dots[kRows][kVectors];
  Ints earlier[kRows][kVectors] = {};
  DotSpan<ValueBits(kFormat)>(records, tile + column * 4, 0, dots);
  UNROLL for (int span = 1; span < kSpans; ++span) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) earlier[row][v] += WidenSums(dots[row][v]);
    }
    DotSpan<ValueBits(kFormat)>(records, tile + column * 4, span, dots);
  }
  const auto halves = [&](int start, int v) { return LoadHalves(tile + start + (column + v * kLanes) * 2); };
  Floats scales[kVectors], offsets[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    scales[v] = HasGroupScales(kFormat) ? halves(TileScalesAt(kFormat), v) : Floats{};
    offsets[v] = HasOffsets(kFormat) ? halves(TileOffsetsAt(kFormat), v) : Floats{};
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    const Floats input_scale = Splat(records[row].scale);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats dot = ToFloats(earlier[row][v] + WidenSums(dots[row][v]));
      if (HasOffsets(kFormat)) sums[row][v] = MulAdd(offsets[v], Splat(records[row].sum), sums[row][v]);
      sums[row][v] = MulAdd(dot, HasGroupScales(kFormat) ? scales[v] * input_scale : input_scale, sums[row][v]);
    }
  }
}

// With few rows there are registers to cover more of the panel in one pass.
constexpr int VectorsInAPass(Format format, int rows) {
  const bool wide = 2 * rows <= StagingShapeOf(format).tile_rows && kTileVectors < kPanelVectors;
  return wide ? 2 * kTileVectors : kTileVectors;
}

// Writes [kRows, 32] results. With kResumes, its sums go on from those that are there.
template <Format kFormat, int kRows, bool kResumes = false>
__attribute__((noinline)) void MultiplyTile(const uint8_t* records, const uint8_t* panel, int groups, Prefetch prefetch,
                                            float* results) {
  constexpr int kVectors = VectorsInAPass(kFormat, kRows);
  constexpr int kGroupBytes = kRows * StagingShapeOf(kFormat).record_bytes;
  const int lines = CeilDiv(prefetch.lines, kPanelVectors / kVectors);
  const bool bypass = kRows <= kStreamingRows && prefetch.bypass;
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Floats sums[kRows][kVectors];
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = kResumes ? Load(results + row * kPanel + column + v * kLanes) : Floats{};
      }
    }
    const uint8_t* inputs = records;
    const uint8_t* tile = panel;
    for (int group = 0; group < groups; ++group, inputs += kGroupBytes, tile += TileBytes(kFormat)) {
      for (int line = 0; line < lines; ++line, prefetch.next += kCacheLine) {
        bypass ? __builtin_prefetch(prefetch.next, 0, 0) : __builtin_prefetch(prefetch.next);
      }
      if constexpr (IsQuantized(kFormat)) {
        AddIntegerGroup<kFormat>(inputs, tile, column, sums);
#if defined(ISA_HAS_BFLOAT16_DOT)
      } else if constexpr (kFormat == Format::kBFloat16) {
        AddBFloat16Group(inputs, tile, column, sums);
#endif
      } else {
        AddFloatGroup<kFormat>(inputs, tile, column, sums);
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int output = column + v * kLanes;
        if constexpr (kFormat == Format::kInt8) sums[row][v] *= Load(tile + output * 4);
        Store(results + row * kPanel + output, sums[row][v]);
      }
    }
  }
}

}  // namespace paddle_infer::ISA
