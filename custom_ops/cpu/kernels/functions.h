// Vectorised exponentials and activations. All of them pass NaN through.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace paddle_infer::ISA {

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();

// Horner's rule, highest power first. Each step is taken for all vectors before the next, so that they overlap.
template <int kCount, int kTerms>
INLINE void Evaluate(const float (&terms)[kTerms], const Floats (&x)[kCount], Floats (&sums)[kCount]) {
  UNROLL for (int v = 0; v < kCount; ++v) sums[v] = Splat(terms[0]);
  UNROLL for (int i = 1; i < kTerms; ++i) {
    UNROLL for (int v = 0; v < kCount; ++v) sums[v] = MulAdd(sums[v], x[v], Splat(terms[i]));
  }
}

// Replaces x by 2^x, for x from -126 to 126. It is good to 2e-7, or with kCoarse to 3e-6.
template <bool kCoarse = false, int kCount>
INLINE void Exponentiate(Floats (&x)[kCount]) {
  // Minimax fits on [-0.5, 0.5], highest power first. Their constant term is 1, so that 2^0 is exact.
  constexpr float kFine[] = {1.3264727e-3f, 9.6715130e-3f, 5.5507336e-2f, 2.4022242e-1f, 6.9314700e-1f, 1};
  constexpr float kRough[] = {9.5828539e-3f, 5.5906426e-2f, 2.4024099e-1f, 6.9312418e-1f, 1};
  constexpr float kShift = kRoundingShift + 127;  // Leaves the nearest integer in the low bits, as a biased exponent.
  Floats shifted[kCount], fractions[kCount];
  UNROLL for (int v = 0; v < kCount; ++v) {
    shifted[v] = x[v] + kShift;
    fractions[v] = x[v] - (shifted[v] - kShift);
  }
  kCoarse ? Evaluate(kRough, fractions, x) : Evaluate(kFine, fractions, x);
  UNROLL for (int v = 0; v < kCount; ++v) x[v] *= (Floats)((Bits)shifted[v] << 23);
}

// 2^x for x up to 126. It is exactly 0 below -100, which keeps slow subnormals out of later products.
template <bool kCoarse = false>
INLINE Floats Exp2(Floats x) {
  Floats power[] = {x};
  Exponentiate<kCoarse>(power);
  return x < -100.0f ? Floats{} : power[0];
}

// numerator * sigmoid(x)
INLINE Floats TimesSigmoid(Floats numerator, Floats x) {
  const Floats exponent = x * -kLog2E;
  return exponent > 100.0f ? Floats{} : numerator / (1.0f + Exp2(exponent));
}

INLINE Floats Tanh(Floats x) { return TimesSigmoid(Splat(2), x + x) - 1.0f; }

// GELU(x) = max(x, 0) - |x| * tail(|x|), where the logarithm of the normal distribution's tail is nearly a polynomial.
// It is good to 2e-7, and takes no division.
template <int kCount>
INLINE void Gelu(float* values) {
  // A weighted minimax fit of log2(tail) up to 6, where the product is 6e-9.
  constexpr float kTerms[] = {
      2.65736293e-05f, -7.11013870e-04f, 7.88567950e-03f, -5.31052210e-02f, -4.59001825e-01f, -1.15112768e+00f, -1};
  Floats distances[kCount], tails[kCount];
  UNROLL for (int v = 0; v < kCount; ++v) distances[v] = Smaller(Abs(Load(values + v * kLanes)), Splat(6));
  Evaluate(kTerms, distances, tails);
  Exponentiate(tails);
  UNROLL for (int v = 0; v < kCount; ++v) {
    Store(values + v * kLanes, MulAdd(-distances[v], tails[v], Larger(Floats{}, Load(values + v * kLanes))));
  }
}

// In place. `count` is a multiple of two vectors.
inline void Activate(Activation activation, float* values, int count) {
  const auto apply = [&](const auto& function) {
    for (int i = 0; i < count; i += kLanes) Store(values + i, function(Load(values + i)));
  };
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return apply([](Floats x) { return Larger(Floats{}, x); });
    case Activation::kGelu: {
      constexpr int kTogether = kLanes == 16 ? 6 : 4;  // As many as the registers hold.
      int i = 0;
      for (; i + kTogether * kLanes <= count; i += kTogether * kLanes) Gelu<kTogether>(values + i);
      for (; i < count; i += 2 * kLanes) Gelu<2>(values + i);
      return;
    }
    case Activation::kGeluTanh:
      return apply([](Floats x) {
        return TimesSigmoid(x, x * MulAdd(x * x, Splat(1.59576912f * 0.044715f), Splat(1.59576912f)));
      });
    case Activation::kQuickGelu:
      return apply([](Floats x) { return TimesSigmoid(x, x * 1.702f); });
    case Activation::kSilu:
      return apply([](Floats x) { return TimesSigmoid(x, x); });
  }
}

}  // namespace paddle_infer::ISA
