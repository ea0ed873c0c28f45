// The vector layer for 64-bit Arm with the dot-product extension.
#pragma once

#include <arm_neon.h>

#define ISA_LANES 4
#include "cpu/simd/types.h"

namespace paddle_infer::ISA {

// 32 registers. Floats: 6 rows x 4 vectors of sums, 4 of weights, 1 input.
constexpr int kFloatTileRows = 6;
// Integers: 4 x 4 sums, 4 to 8 of weights, 1 input.
constexpr int kIntegerTileRows = 4;
constexpr int kTileVectors = 4;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 4;
constexpr bool kAttentionWidensOnce = false;

INLINE Floats MulAdd(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
INLINE Floats LoadHalves(const void* address) { return vcvt_f32_f16(Load<float16x4_t>(address)); }
INLINE Shorts ToHalves(Floats values) { return (Shorts)vcvt_f16_f32(values); }
INLINE void StoreBytes(void* address, Ints values) {
  const int16x4_t shorts = vmovn_s32(values);
  Store(address, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0));
}
INLINE float SumLanes(Floats values) { return vaddvq_f32(values); }
INLINE int32_t SumLanes(Ints values) { return vaddvq_s32(values); }
INLINE float MaxLane(Floats values) { return vmaxvq_f32(values); }
INLINE int32_t MaxLane(Ints values) { return vmaxvq_s32(values); }

constexpr DotStyle kDotStyle = DotStyle::kSigned;
INLINE Ints LoadInt8(const void* address) { return (Ints)(Load<Bits>(address) ^ 0x80808080u); }
INLINE Ints DotBytes(Ints sum, Ints weights, Ints inputs) {
  return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs);
}
INLINE Ints WidenSums(Ints sums) { return sums; }

}  // namespace paddle_infer::ISA
