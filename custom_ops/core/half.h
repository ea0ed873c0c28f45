// Scalar float16 and bfloat16 conversions that need no processor support.
#pragma once

#include <cstdint>
#include <cstring>

namespace paddle_infer {

template <typename To, typename From>
static inline To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline float BFloat16ToFloat(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

static inline float HalfToFloat(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffu;
  // Multiplying by 2^112 moves the exponent's bias from 15 to 127 and normalises subnormals.
  const uint32_t finite = BitCast<uint32_t>(BitCast<float>(magnitude << 13) * 0x1p112f);
  const uint32_t widened = magnitude >= 0x7c00u ? finite | 0x7f800000u : finite;
  return BitCast<float>(widened | (uint32_t{bits} & 0x8000u) << 16);
}

// Rounds to nearest, ties to even.
static inline uint16_t FloatToHalf(float value) {
  const uint32_t sign = (BitCast<uint32_t>(value) >> 16) & 0x8000u;
  const uint32_t magnitude = BitCast<uint32_t>(value) & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return sign | 0x7e00u;
  if (magnitude >= BitCast<uint32_t>(65536.0f)) return sign | 0x7c00u;
  if (magnitude < BitCast<uint32_t>(0x1p-14f)) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    return sign | (BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f));
  }
  return sign | (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
}

}  // namespace paddle_infer
