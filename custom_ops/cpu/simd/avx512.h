// The vector layer for AVX-512, with VNNI and with bfloat16 dot products where the build has them.
#pragma once

#include <immintrin.h>

#define ISA_LANES 16
#include "cpu/simd/types.h"

namespace paddle_infer::ISA {

// 32 registers. Floats: 12 rows x 2 vectors of sums, 2 to 4 of weights, 1 input.
constexpr int kFloatTileRows = 12;
// Integers: 6 x 2 integer sums and as many float sums, 2 to 4 of weights, 1 input.
constexpr int kIntegerTileRows = 6;
constexpr int kTileVectors = 2;
// Attention: 6 rows x 4 vectors of sums, 4 of keys or values, 1 input.
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 4;
constexpr bool kAttentionWidensOnce = false;

INLINE Floats MulAdd(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Floats LoadHalves(const void* address) { return _mm512_cvtph_ps(Load<__m256i>(address)); }
INLINE Shorts ToHalves(Floats values) { return (Shorts)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
INLINE void StoreBytes(void* address, Ints values) { Store(address, _mm512_cvtepi32_epi8((__m512i)values)); }
INLINE float SumLanes(Floats values) { return _mm512_reduce_add_ps(values); }
INLINE int32_t SumLanes(Ints values) { return _mm512_reduce_add_epi32((__m512i)values); }
INLINE float MaxLane(Floats values) { return _mm512_reduce_max_ps(values); }
INLINE int32_t MaxLane(Ints values) { return _mm512_reduce_max_epi32((__m512i)values); }

#if defined(__AVX512F__)
#define ISA_HAS_MASKS
INLINE __mmask16 FirstLanes(int count) { return count > 0 ? (1u << count) - 1 : 0; }
INLINE Floats LoadFirst(const float* address, int count, Floats fill) {
  return _mm512_mask_loadu_ps(fill, FirstLanes(count), address);
}
INLINE void StoreFirst(float* address, int count, Floats values) {
  _mm512_mask_storeu_ps(address, FirstLanes(count), values);
}
#endif

#if defined(ISA_HAS_BYTE_DOT)
// The dot products are assembly because GCC 12 copies the sum to another register around the intrinsics.
// Those remain for the tests, which emulate them where the processor lacks the instructions.
constexpr DotStyle kDotStyle = DotStyle::kOffsetWeights;
INLINE Ints LoadInt8(const void* address) { return Load<Ints>(address); }
INLINE Ints DotBytes(Ints sum, Ints weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
#else
  return _mm512_dpbusd_epi32(sum, weights, inputs);
#endif
}
INLINE Ints WidenSums(Ints sums) { return sums; }
#else
INLINE Ints MultiplyPairs(Ints weights, Ints inputs) {
  return (Ints)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
}
INLINE Ints WidenSums(Ints sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
#endif

#if defined(ISA_HAS_BFLOAT16_DOT)
INLINE Floats DotBFloat16(Floats sum, Ints weights, Ints inputs) {
#if defined(__AVX512BF16__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
#else
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)inputs);
#endif
}
INLINE Shorts ToBFloat16(Floats values) { return (Shorts)_mm512_cvtneps_pbh(values); }
#endif

}  // namespace paddle_infer::ISA

#if !defined(ISA_HAS_BYTE_DOT)
#include "cpu/simd/short_sums.h"
#endif
