// Vectorised exponentials and activations. All of them pass NaN through.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace paddle_infer::ISA {

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();

// 2^x for x up to 126, good to 2e-7, or with kCoarse to 3e-6. Below -100 it is exactly 0, which keeps slow
// subnormals out of later products.
template <bool kCoarse = false>
INLINE Floats Exp2(Floats x) {
  // Minimax fits on [-0.5, 0.5], highest power first. Their constant term is 1, so that 2^0 is exact.
  constexpr float kFine[] = {1.3264727e-3f, 9.6715130e-3f, 5.5507336e-2f, 2.4022242e-1f, 6.9314700e-1f, 1};
  constexpr float kRough[] = {9.5828539e-3f, 5.5906426e-2f, 2.4024099e-1f, 6.9312418e-1f, 1};
  constexpr float kShift = kRoundingShift + 127;  // Leaves the nearest integer in the low bits, as a biased exponent.
  const Floats shifted = x + kShift;
  const Floats fraction = x - (shifted - kShift);
  const float* const terms = kCoarse ? kRough : kFine;
  Floats power = Splat(terms[0]);
  UNROLL for (int i = 1; i < (kCoarse ? 5 : 6); ++i) power = MulAdd(power, fraction, Splat(terms[i]));
  return x < -100.0f ? Floats{} : power * (Floats)((Bits)shifted << 23);
}

// numerator * sigmoid(x)
INLINE Floats TimesSigmoid(Floats numerator, Floats x) {
  const Floats exponent = x * -kLog2E;
  return exponent > 100.0f ? Floats{} : numerator / (1.0f + Exp2(exponent));
}

INLINE Floats Tanh(Floats x) { return TimesSigmoid(Splat(2), x + x) - 1.0f; }

// The error function follows Abramowitz and Stegun, formula 7.1.26, which is good to 1.5e-7.
INLINE Floats Gelu(Floats x) {
  const Floats z = Abs(x) * 0.70710678f;
  const Floats t = 1.0f / MulAdd(z, Splat(0.3275911f), Splat(1));
  Floats series = MulAdd(Splat(1.061405429f), t, Splat(-1.453152027f));
  series = MulAdd(series, t, Splat(1.421413741f));
  series = MulAdd(series, t, Splat(-0.284496736f));
  series = MulAdd(series, t, Splat(0.254829592f));
  const Floats tail = 0.5f * series * t * Exp2(z * z * -kLog2E);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

INLINE Floats Activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      return x;
    case Activation::kRelu:
      return Larger(Floats{}, x);
    case Activation::kGelu:
      return Gelu(x);
    case Activation::kGeluTanh:
      return TimesSigmoid(x, x * MulAdd(x * x, Splat(1.59576912f * 0.044715f), Splat(1.59576912f)));
    case Activation::kQuickGelu:
      return TimesSigmoid(x, x * 1.702f);
    case Activation::kSilu:
      return TimesSigmoid(x, x);
  }
  return x;
}

}  // namespace paddle_infer::ISA
