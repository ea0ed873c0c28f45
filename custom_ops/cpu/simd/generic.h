// The vector layer for any processor: four lanes, lowered by the compiler to whatever it may assume.
#pragma once

#define ISA_LANES 4
#include "cpu/simd/types.h"

namespace paddle_infer::ISA {

// Sized for 16 registers and no fused multiply-add.
constexpr int kFloatTileRows = 4;
constexpr int kIntegerTileRows = 2;
constexpr int kTileVectors = 2;
constexpr int kAttentionRows = 4;
constexpr int kAttentionVectors = 2;
constexpr bool kAttentionWidensOnce = true;

INLINE Floats MulAdd(Floats a, Floats b, Floats sum) { return a * b + sum; }

// HalfToFloat, on all lanes at once.
INLINE Floats LoadHalves(const void* address) {
  const Bits bits = __builtin_convertvector(Load<Shorts>(address), Bits);
  const Bits magnitude = bits & 0x7fffu;
  const Bits finite = (Bits)((Floats)(magnitude << 13) * 0x1p112f);
  return (Floats)(((Ints)magnitude >= 0x7c00 ? finite | 0x7f800000u : finite) | (bits & 0x8000u) << 16);
}

INLINE Shorts ToHalves(Floats values) {
  return Shorts{FloatToHalf(values[0]), FloatToHalf(values[1]), FloatToHalf(values[2]), FloatToHalf(values[3])};
}

INLINE void StoreBytes(void* address, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<int8_t*>(address)[lane] = values[lane];
}

template <typename Vector>
INLINE auto SumLanes(Vector values) {
  return (values[0] + values[2]) + (values[1] + values[3]);
}
template <typename Vector>
INLINE auto MaxLane(Vector values) {
  auto largest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = values[lane] > largest ? values[lane] : largest;
  return largest;
}

constexpr DotStyle kDotStyle = DotStyle::kSigned;
INLINE Ints LoadInt8(const void* address) { return (Ints)(Load<Bits>(address) ^ 0x80808080u); }

// Two products of a byte and a value within +-127 fit 16 bits, so even and odd bytes are multiplied as shorts.
INLINE Ints DotBytes(Ints sum, Ints weights, Ints inputs) {
  typedef int16_t Pairs __attribute__((vector_size(sizeof(Ints))));
  typedef uint16_t PairBits __attribute__((vector_size(sizeof(Ints))));
  const auto even = [](Ints bytes) { return (Pairs)((PairBits)bytes << 8) >> 8; };
  const auto odd = [](Ints bytes) { return (Pairs)bytes >> 8; };
  const Ints pairs = (Ints)(even(weights) * even(inputs) + odd(weights) * odd(inputs));
  return sum + ((Ints)((Bits)pairs << 16) >> 16) + (pairs >> 16);
}
INLINE Ints WidenSums(Ints sums) { return sums; }

}  // namespace paddle_infer::ISA
