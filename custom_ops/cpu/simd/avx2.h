// The vector layer for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define ISA_LANES 8
#include "cpu/simd/types.h"

namespace paddle_infer::ISA {

// 16 registers. Floats: 6 rows x 2 vectors of sums, 2 of weights, 1 input.
constexpr int kFloatTileRows = 6;
// Integers: 4 x 2 sums, 2 of weights, 1 input, a constant and 2 products.
constexpr int kIntegerTileRows = 4;
constexpr int kTileVectors = 2;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 2;
constexpr bool kAttentionWidensOnce = true;  // Converting a float16 chunk again for each tile costs a fifth on Zen 1.

INLINE Floats MulAdd(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Floats LoadHalves(const void* address) { return _mm256_cvtph_ps(Load<__m128i>(address)); }
INLINE Shorts ToHalves(Floats values) { return (Shorts)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }

INLINE void StoreBytes(void* address, Ints values) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  _mm_storel_epi64(static_cast<__m128i*>(address), _mm_packs_epi16(shorts, shorts));
}

template <typename Vector, typename Combine>
INLINE auto FoldLanes(Vector values, Combine combine) {
  values = combine(values, (Vector)_mm256_permute2f128_ps((__m256)values, (__m256)values, 1));
  values = combine(values, (Vector)_mm256_permute_ps((__m256)values, 0b01001110));
  return combine(values, (Vector)_mm256_permute_ps((__m256)values, 0b10110001))[0];
}
template <typename Vector>
INLINE auto SumLanes(Vector values) {
  return FoldLanes(values, [](Vector a, Vector b) { return a + b; });
}
template <typename Vector>
INLINE auto MaxLane(Vector values) {
  return FoldLanes(values, [](Vector a, Vector b) { return a > b ? a : b; });
}

INLINE Ints MultiplyPairs(Ints weights, Ints inputs) {
  return (Ints)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
}
INLINE Ints WidenSums(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

}  // namespace paddle_infer::ISA

#include "cpu/simd/short_sums.h"
