// What the kernel checks share. They need no Paddle, so they also run under emulation.
#pragma once

#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "cpu/context.h"

namespace paddle_infer {

// Those that floats can be packed into.
constexpr Format kFormats[] = {Format::kFloat32, Format::kFloat16, Format::kBFloat16,
                               Format::kInt8,    Format::kInt4,    Format::kUInt4};

inline std::mt19937 random_engine;
inline int checks_passed = 0;
inline int checks_failed = 0;

inline std::vector<float> RandomFloats(size_t count, float deviation = 1) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random_engine);
  return values;
}

inline void Expect(bool holds, const std::string& what) {
  ++(holds ? checks_passed : checks_failed);
  if (!holds) std::printf("FAILED: %s\n", what.c_str());
}

// The tolerance is relative to the largest expected value.
inline void ExpectClose(const std::vector<float>& actual, const std::vector<double>& expected, double tolerance,
                        const std::string& what) {
  double largest = 0;
  for (double value : expected) largest = std::fmax(largest, std::fabs(value));
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::fabs(actual.at(i) - expected[i]) <= tolerance * largest) continue;
    return Expect(false, what + ": at " + std::to_string(i) + " got " + std::to_string(actual[i]) + ", not " +
                             std::to_string(expected[i]));
  }
  Expect(true, what);
}

inline std::vector<double> SlowNorm(std::vector<double> values, const Norm& norm) {
  if (!norm.weight) return values;
  double mean = 0, variance = 0;
  for (double value : values) mean += norm.centered ? value / values.size() : 0;
  for (double value : values) variance += (value - mean) * (value - mean) / values.size();
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] =
        (values[i] - mean) / std::sqrt(variance + norm.epsilon) * norm.weight[i] + (norm.bias ? norm.bias[i] : 0);
  }
  return values;
}

inline double SlowActivation(double x, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      return x;
    case Activation::kRelu:
      return std::fmax(x, 0);
    case Activation::kGelu:
      return x / 2 * std::erfc(-x / std::sqrt(2));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::kQuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
  }
  return NAN;
}

void CheckProducts(Context& context);
void CheckAttention(Context& context, bool brief);
void CheckSampling(Context& context);

}  // namespace paddle_infer
