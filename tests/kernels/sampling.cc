#include <algorithm>
#include <numeric>

#include "checks.h"

namespace paddle_infer {
namespace {

// Sorts, and applies the filters one after another.
std::vector<double> SlowProbabilities(const std::vector<float>& logits, const Draw& draw) {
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

}  // namespace

void CheckSampling(Context& context) {
  const Draw draws[] = {{1, 0, 1, 0, 0},        {0.7f, 5, 1, 0, 0},   {1.3f, 0, 0.83f, 0, 0}, {1, 0, 1, 0.06f, 0},
                        {2, 40, 0.6f, 0.3f, 0}, {1e-30f, 0, 1, 0, 0}, {1, 0, 1e-30f, 0, 0},   {1e30f, 3, 1, 0, 0}};
  for (int vocabulary : {1, 15, 256, 1031}) {
    std::vector<float> scratch(DrawScratchFloats(vocabulary)), logits = RandomFloats(vocabulary, 3);
    const auto pick = [&](const Draw& draw) {
      return context.kernels.draw_token(logits.data(), vocabulary, draw, scratch.data());
    };
    for (bool ties : {false, true}) {
      const std::string name = "sampling " + std::to_string(vocabulary) + (ties ? " with ties" : "");
      for (float& logit : logits) logit = ties ? std::round(logit) : logit;
      Expect(pick({0, 0, 1, 0, 0}) == std::max_element(logits.begin(), logits.end()) - logits.begin(),
             name + ", greedy");
      for (Draw draw : draws) {
        const std::vector<double> probabilities = SlowProbabilities(logits, draw);
        for (double uniform : {0.0, 0.123, 0.51, 0.77, 0.99, 1 - 0x1p-53}) {
          draw.uniform = uniform;
          const int token = pick(draw);
          const double before = std::accumulate(probabilities.begin(), probabilities.begin() + token, 0.0);
          Expect(
              probabilities.at(token) > 0 && before < uniform + 1e-5 && uniform < before + probabilities[token] + 1e-5,
              name);
        }
      }
    }
    for (float bad : {NAN, INFINITY, -INFINITY}) {
      logits.back() = bad;
      Expect(pick(draws[0]) == -1 && pick({0, 0, 1, 0, 0}) == -1, "sampling from non-finite logits");
    }
  }
}

}  // namespace paddle_infer
