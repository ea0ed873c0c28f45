// Stands in for the compiler's header where the processor has no AVX-512, which QEMU cannot emulate either.
// It has just the instructions that the vector layer uses, lane by lane.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#include "core/half.h"

#define LANES for (int i = 0; i < 16; ++i)
#define EMULATED static __attribute__((noinline))

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint32_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef int8_t __m128i __attribute__((vector_size(16)));

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

template <typename Result, typename Lane>
static Result ByLane(const Lane& lane) {
  Result result;
  LANES result[i] = lane(i);
  return result;
}

template <typename Vector, typename Combine>
static auto Reduce(Vector values, const Combine& combine) {
  for (int width = 8; width > 0; width /= 2) {
    for (int i = 0; i < width; ++i) values[i] = combine(values[i], values[i + width]);
  }
  return values[0];
}

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return ByLane<__m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
EMULATED __m512 _mm512_cvtph_ps(__m256i a) {
  return ByLane<__m512>([&](int i) { return paddle_infer::HalfToFloat(a[i]); });
}
EMULATED __m256i _mm512_cvtps_ph(__m512 a, int) {
  return ByLane<__m256i>([&](int i) { return paddle_infer::FloatToHalf(a[i]); });
}
EMULATED __m128i _mm512_cvtepi32_epi8(__m512i a) {
  return ByLane<__m128i>([&](int i) { return a[i]; });
}
EMULATED __m256i _mm512_cvtneps_pbh(__m512 a) {
  const __m512bh bits = (__m512bh)a;
  return ByLane<__m256i>([&](int i) { return (bits[i] + 0x7fff + (bits[i] >> 16 & 1)) >> 16; });
}
EMULATED float _mm512_reduce_add_ps(__m512 a) {
  return Reduce(a, [](float x, float y) { return x + y; });
}
EMULATED float _mm512_reduce_max_ps(__m512 a) {
  return Reduce(a, [](float x, float y) { return x > y ? x : y; });
}
EMULATED int32_t _mm512_reduce_add_epi32(__m512i a) {
  return Reduce(a, [](uint32_t x, uint32_t y) { return x + y; });
}
EMULATED int32_t _mm512_reduce_max_epi32(__m512i a) {
  return Reduce(a, [](int32_t x, int32_t y) { return x > y ? x : y; });
}
EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  LANES for (int shift = 0; shift < 32; shift += 8) sum[i] += uint8_t(a[i] >> shift) * int8_t(b[i] >> shift);
  return sum;
}
EMULATED __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  return ByLane<__m512i>([&](int i) {
    const auto term = [&](int shift) { return uint8_t(a[i] >> shift) * int8_t(b[i] >> shift); };
    const auto pair = [&](int shift) -> uint16_t { return std::clamp(term(shift) + term(shift + 8), -32768, 32767); };
    return pair(0) | uint32_t{pair(16)} << 16;
  });
}
EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  return ByLane<__m512i>([&](int i) { return int16_t(a[i]) * int16_t(b[i]) + (a[i] >> 16) * (b[i] >> 16); });
}
EMULATED __m512i _mm512_set1_epi16(uint16_t a) {
  return ByLane<__m512i>([&](int) { return a * 0x10001u; });
}
EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  using paddle_infer::BFloat16ToFloat;
  LANES for (int shift : {16, 0}) sum[i] += BFloat16ToFloat(a[i] >> shift) * BFloat16ToFloat(b[i] >> shift);
  return sum;
}
