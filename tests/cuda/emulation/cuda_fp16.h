// Storage and conversions only: the kernels compute in float32.
#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};

inline float __half2float(__half value) { return paddle_infer::HalfToFloat(value.bits); }
inline __half __float2half_rn(float value) { return {paddle_infer::FloatToHalf(value)}; }
inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
inline unsigned short __half_as_ushort(__half value) { return value.bits; }
