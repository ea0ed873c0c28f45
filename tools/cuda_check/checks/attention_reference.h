// Attention as it is defined, in double precision: no tiles, no cache, and a mask that is asked about every key.
#pragma once

#include <algorithm>

#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {

using Head = std::vector<double>;

enum class HeadNormKind { kNone, kRms, kLayer };

// Random weights, on the host and on the device.
class HeadNorm {
 public:
  HeadNorm(HeadNormKind kind, int size)
      : weight_(RandomFloats(kind == HeadNormKind::kNone ? 0 : size)),
        bias_(RandomFloats(kind == HeadNormKind::kLayer ? size : 0, 0.5f)),
        device_weight_(weight_),
        device_bias_(bias_) {}

  Norm OnDevice() const { return {device_weight_.data(), device_bias_.data(), kEpsilon, !bias_.empty()}; }

  Head Apply(const Head& head) const {
    if (weight_.empty()) return head;
    return SlowNorm(head, {weight_.data(), bias_.empty() ? nullptr : bias_.data(), kEpsilon, !bias_.empty()});
  }

 private:
  static constexpr float kEpsilon = 0.05f;  // Large enough to be missed.
  std::vector<float> weight_, bias_;
  Buffer<float> device_weight_, device_bias_;
};

inline Head Rotated(Head head, int position, const std::vector<float>& frequencies, double scale) {
  const size_t half = frequencies.size();
  for (size_t i = 0; i < half; ++i) {
    const double angle = static_cast<float>(position) * frequencies[i];  // Models are trained with float32 angles.
    const double first = head[i], second = head[half + i];
    head[i] = (first * std::cos(angle) - second * std::sin(angle)) * scale;
    head[half + i] = (second * std::cos(angle) + first * std::sin(angle)) * scale;
  }
  return head;
}

inline bool Sees(int query, int key, int prefix_length, int window) {
  if (query < prefix_length) return key < prefix_length;
  return key <= query && (window == 0 || query - key < window);
}

struct KeyAndValue {
  const float* key;
  const float* value;
  double bias = 0;  // Of its score.
};

struct Attended {
  Head values;
  Head magnitudes;  // The same weighted mean of the absolute values, which rounding errors are proportional to.
};

inline Attended AttendPlainly(const Head& query, const std::vector<KeyAndValue>& seen, double scale, double soft_cap) {
  const size_t size = query.size();
  std::vector<double> scores;
  for (const KeyAndValue& row : seen) {
    double score = 0;
    for (size_t i = 0; i < size; ++i) score += query[i] * row.key[i];
    score = score * scale + row.bias;
    scores.push_back(soft_cap > 0 ? std::tanh(score / soft_cap) * soft_cap : score);
  }
  Attended attended = {Head(size), Head(size)};
  if (seen.empty()) return attended;
  const double largest = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - largest);
  for (size_t row = 0; row < seen.size(); ++row) {
    const double weight = scores[row] / total;
    for (size_t i = 0; i < size; ++i) {
      attended.values[i] += weight * seen[row].value[i];
      attended.magnitudes[i] += weight * std::abs(seen[row].value[i]);
    }
  }
  return attended;
}

// What outputs hold beforehand, since NaN is an answer.
constexpr float kUnwritten = 4096;

// Compares heads one by one, and reports the first that is wrong.
class HeadComparison {
 public:
  HeadComparison(std::string what, double tolerance) : what_(std::move(what)), tolerance_(tolerance) {}

  void Add(int token, int head, const float* actual, const Attended& expected) {
    constexpr double kLeastMagnitude = 0.01;  // Float16's small numbers have fewer digits.
    for (size_t i = 0; i < expected.values.size() && right_; ++i) {
      const double wanted = expected.values[i], bound = tolerance_ * (expected.magnitudes[i] + kLeastMagnitude);
      if (std::isnan(wanted) ? std::isnan(actual[i]) : std::abs(actual[i] - wanted) <= bound) continue;
      char text[128];
      std::snprintf(text, sizeof text, ": token %d, head %d, element %zu is %.9g, not %.9g within %.3g", token, head, i,
                    actual[i], wanted, bound);
      what_ += text;
      right_ = false;
    }
  }

  void Report() const { Expect(right_, what_); }

 private:
  std::string what_;
  double tolerance_;
  bool right_ = true;
};

inline Attended NoAnswer(int size) { return {Head(size, NAN), Head(size)}; }

}  // namespace paddle_infer::check
