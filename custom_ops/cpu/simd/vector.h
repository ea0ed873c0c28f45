// The vector layer that the build selects, and the helpers that all layers share.
// The build defines ISA, the namespace of this copy of the kernels, and ISA_HEADER.
#pragma once

#include ISA_HEADER
#include "core/layout.h"

namespace paddle_infer::ISA {

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<count>), for a count from 1 to kMost, so that it can keep that many sums in registers.
template <int kMost, typename Body>
INLINE void WithConstant(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

// Lanes past `count` read as `fill` and touch no memory.
INLINE Floats LoadUpTo(const float* address, int count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return Load(address);
#if defined(ISA_HAS_MASKS)
  return LoadFirst(address, count, Splat(fill));
#else
  float values[kLanes];
  UNROLL for (int lane = 0; lane < kLanes; ++lane) values[lane] = lane < count ? address[lane] : fill;
  return Load(values);
#endif
}

INLINE void StoreUpTo(float* address, int count, Floats values) {
  if (__builtin_expect(count >= kLanes, 1)) return Store(address, values);
#if defined(ISA_HAS_MASKS)
  StoreFirst(address, count, values);
#else
  UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) address[lane] = values[lane];
  }
#endif
}

INLINE void PrefetchFloats(const float* address, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(address + i);
}

INLINE Ints LaneIndices(int first) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kIndices) + first;
}

template <typename Vector>
INLINE Vector Larger(Vector a, Vector b) {
  return a > b ? a : b;
}
template <typename Vector>
INLINE Vector Smaller(Vector a, Vector b) {
  return a < b ? a : b;
}

// Each lane plus its partner: lanes 0 and 1, 2 and 3, and so on.
INLINE Floats PairSums(Floats values) {
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Floats))));
  return values + (Floats)((Pairs)values << 32 | (Pairs)values >> 32);
}

INLINE Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }

// As integers, magnitudes keep their order and NaN is above them all, so a maximum cannot lose a NaN.
INLINE Ints MagnitudeBits(Floats values) { return (Ints)values & 0x7fffffff; }
INLINE Floats Abs(Floats values) { return (Floats)MagnitudeBits(values); }

// Adding this leaves the nearest integer, ties to even, in the low bits of a float below 2^22.
constexpr float kRoundingShift = 0x1.8p23f;
INLINE Floats Round(Floats values) { return (values + kRoundingShift) - kRoundingShift; }
INLINE Ints RoundToInts(Floats values) { return (Ints)((Bits)(values + kRoundingShift) - (Bits)Splat(kRoundingShift)); }

}  // namespace paddle_infer::ISA
