// The plainest statement of what a draw means.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/kernels.h"

namespace paddle_infer {

// Sorts, and applies the filters one after another.
inline std::vector<double> SlowProbabilities(const std::vector<float>& logits, const Draw& draw) {
  std::vector<float> sorted = logits;
  std::sort(sorted.rbegin(), sorted.rend());
  const auto weight = [&](double logit) { return std::exp((logit - sorted[0]) / draw.temperature); };
  float floor = draw.top_k > 0 && draw.top_k < static_cast<int>(sorted.size()) ? sorted[draw.top_k - 1] : sorted.back();
  double total = 0, running = 0;
  for (float logit : sorted) total += logit >= floor ? weight(logit) : 0;
  for (float logit : sorted) {
    if ((running += weight(logit)) < draw.top_p * total) continue;
    floor = Max(floor, logit);
    break;
  }
  std::vector<double> probabilities;
  for (float logit : logits) probabilities.push_back(logit >= floor && weight(logit) >= draw.min_p ? weight(logit) : 0);
  total = std::accumulate(probabilities.begin(), probabilities.end(), 0.0);
  for (double& probability : probabilities) probability /= total;
  return probabilities;
}

// Whether `uniform` falls in the token's share, give or take float32's rounding.
inline bool IsRightDraw(const std::vector<double>& probabilities, double uniform, int token) {
  if (token < 0 || token >= static_cast<int>(probabilities.size()) || probabilities[token] == 0) return false;
  const double before = std::accumulate(probabilities.begin(), probabilities.begin() + token, 0.0);
  return before < uniform + 1e-5 && uniform < before + probabilities[token] + 1e-5;
}

}  // namespace paddle_infer
