// Rounds or quantises weights into tiles. Nothing here is fused, so every processor gives the same bytes.
#pragma once

#include "cpu/kernels/functions.h"

namespace paddle_infer::ISA {

// One group of inputs for kLanes neighbouring outputs.
using Columns = Floats[kGroup];

inline void Widen(const void* values, Format format, int count, float* output) {
  if (format == Format::kFloat32) {
    std::memcpy(output, values, count * sizeof(float));
    return;
  }
  const uint16_t* shorts = static_cast<const uint16_t*>(values);
  int i = 0;
  const bool half = format == Format::kFloat16;
  for (; i + kLanes <= count; i += kLanes) {
    Store(output + i,
          half ? LoadHalves(shorts + i) : (Floats)(__builtin_convertvector(Load<Shorts>(shorts + i), Bits) << 16));
  }
  for (; i < count; ++i) output[i] = half ? HalfToFloat(shorts[i]) : BFloat16ToFloat(shorts[i]);
}

INLINE Bits RoundToBFloat16(Floats values) {
  const Bits bits = (Bits)values;
  return (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

INLINE Floats RoundToHalf(Floats values) {
  const Shorts halves = ToHalves(values);
  return LoadHalves(&halves);
}

INLINE Floats Inverse(Floats scale) { return Abs(scale) > 1e-30f ? 1.0f / scale : Floats{}; }

INLINE Floats Nearest(Floats level, float lowest, float highest) {
  return Round(Smaller(Larger(level, Splat(lowest)), Splat(highest)));
}

// The value of largest magnitude, with its sign.
INLINE Floats Extreme(const Columns& columns) {
  Floats extreme = {};
  for (const Floats& value : columns) extreme = Abs(value) > Abs(extreme) ? value : extreme;
  return extreme;
}

// Puts the extreme value near -8, the level that has no positive twin. Tries several places for it, fits
// the scale to each by least squares, and keeps the best fit.
inline Floats Int4Scale(const Columns& columns) {
  const Floats inverse_extreme = Inverse(Extreme(columns));
  Floats best_scale = {};
  Floats best_fit = {};
  for (float level = -7; level >= -9; level -= 0.25f) {
    Floats products = {};
    Floats squares = {};
    for (const Floats& value : columns) {
      const Floats rounded = Nearest(value * (inverse_extreme * level), -8, 7);
      products += rounded * value;
      squares += rounded * rounded;
    }
    const Floats scale = products * Inverse(squares);
    best_scale = scale * products > best_fit ? scale : best_scale;
    best_fit = Larger(scale * products, best_fit);
  }
  return best_scale;
}

// weight = scale * level + offset
struct Line {
  Floats scale;
  Floats offset;
};

// Lays the group's range over the levels in several ways, some of which clip its ends. Fits a line to each rounding
// by least squares, and then to the rounding that the best line gives.
inline Line UInt4Line(const Columns& columns) {
  Floats lowest = columns[0];
  Floats highest = columns[0];
  for (const Floats& value : columns) lowest = Smaller(lowest, value), highest = Larger(highest, value);
  const Floats middle = (lowest + highest) * 0.5f;
  Columns centred;
  Floats mean = {};
  for (int k = 0; k < kGroup; ++k) mean += centred[k] = columns[k] - middle;
  mean *= 1.0f / kGroup;

  Line best = {};
  Floats best_fit = {};
  const auto consider = [&](Floats inverse_scale, Floats middle_level) {
    Floats total = {};
    Floats products = {};
    Floats squares = {};
    for (const Floats& value : centred) {
      const Floats rounded = Nearest(value * inverse_scale + middle_level, -8, 7);
      total += rounded;
      products += rounded * value;
      squares += rounded * rounded;
    }
    const Floats covariance = products - total * mean;
    const Floats scale = covariance * Inverse(squares - total * total * (1.0f / kGroup));
    const Ints better = scale * covariance > best_fit;
    best = {better ? scale : best.scale, better ? mean - scale * total * (1.0f / kGroup) : best.offset};
    best_fit = better ? scale * covariance : best_fit;
  };
  const Floats inverse_range = Inverse(highest - lowest);
  for (float span = 14.5f; span <= 15.5f; span += 0.5f) {
    for (float level = -0.75f; level <= -0.25f; level += 0.25f) consider(inverse_range * span, Splat(level));
  }
  consider(Inverse(best.scale), -best.offset * Inverse(best.scale));
  return {best.scale, best.offset + middle};
}

inline void PackIntegers(const Columns& columns, const Line& line, Format format, int column, uint8_t* tile) {
  const bool nibbles = ValueBits(format) == 4;
  const Floats inverse = Inverse(line.scale);
  Bits words[kGroup / 4] = {};
  for (int k = 0; k < kGroup; ++k) {
    const Floats level = (columns[k] - line.offset) * inverse;
    const Floats stored = nibbles ? Nearest(level, -8, 7) + 8.0f : Nearest(level, -127, 127) + 128.0f;
    words[k / 4] |= (Bits)RoundToInts(stored) << (k % 4 * 8);
  }
  for (int quad = 0; quad < (nibbles ? 4 : 8); ++quad) {
    Store(tile + (quad * kPanel + column) * 4, nibbles ? words[quad] | words[quad + 4] << 4 : words[quad]);
  }
  if (HasGroupScales(format)) Store(tile + TileScalesAt(format) + column * 2, ToHalves(line.scale));
  if (HasOffsets(format)) Store(tile + TileOffsetsAt(format) + column * 2, ToHalves(line.offset));
}

inline void PackFloats(const Columns& columns, Format format, int column, uint8_t* tile) {
  for (int k = 0; k < kGroup; ++k) {
    if (format == Format::kFloat32) {
      Store(tile + (k * kPanel + column) * 4, columns[k]);
    } else if (format == Format::kFloat16) {
      Store(tile + (k * kPanel + column) * 2, ToHalves(columns[k]));
    } else if (k % 2 == 0) {
      Store(tile + (k / 2 * kPanel + column) * 4, RoundToBFloat16(columns[k]) | RoundToBFloat16(columns[k + 1]) << 16);
    }
  }
}

inline bool PackPanel(const float* rows, int groups, Format format, uint8_t* panel) {
  const size_t width = groups * kGroup;
  const float limit = format == Format::kFloat16 || HasGroupScales(format) ? 65504.0f : 3.38e38f;
  float row_scales[kPanel];
  for (int row = 0; row < kPanel; ++row) {
    Ints magnitudes = {};
    for (size_t k = 0; k < width; k += kLanes)
      magnitudes = Larger(magnitudes, MagnitudeBits(Load(rows + row * width + k)));
    const float largest = BitCast<float>(MaxLane(magnitudes));
    if (!(largest <= limit)) return false;
    row_scales[row] = largest / 127;
  }
  for (int group = 0; group < groups; ++group, panel += TileBytes(format)) {
    for (int column = 0; column < kPanel; column += kLanes) {
      alignas(kCacheLine) float transposed[kGroup][kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* row = rows + (column + lane) * width + group * kGroup;
        UNROLL for (int k = 0; k < kGroup; ++k) transposed[k][lane] = row[k];
      }
      Columns columns;
      std::memcpy(columns, transposed, sizeof columns);
      if (format == Format::kUInt4) {
        const Line line = UInt4Line(columns);
        PackIntegers(columns, {RoundToHalf(line.scale), RoundToHalf(line.offset)}, format, column, panel);
      } else if (IsQuantized(format)) {
        const Floats scale = format == Format::kInt4 ? RoundToHalf(Int4Scale(columns)) : Load(row_scales + column);
        PackIntegers(columns, {scale, Floats{}}, format, column, panel);
      } else {
        PackFloats(columns, format, column, panel);
      }
    }
  }
  if (format == Format::kInt8) std::memcpy(panel, row_scales, sizeof row_scales);
  return true;
}

}  // namespace paddle_infer::ISA
