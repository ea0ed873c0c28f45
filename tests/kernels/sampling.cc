#include "checks.h"
#include "sampling_reference.h"

namespace paddle_infer {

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
          Expect(IsRightDraw(probabilities, uniform, pick(draw)), name);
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
