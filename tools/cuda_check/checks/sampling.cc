// Draws, against a sort in float64 and against the CPU's kernel.
#include "cuda/sampling.h"

#include "tests/kernels/sampling_reference.h"
#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {
namespace {

using cuda::DrawFields;

DrawFields FieldsOf(int row, const Draw& draw) {
  return {static_cast<double>(row),
          draw.temperature,
          static_cast<double>(draw.top_k),
          draw.top_p,
          draw.min_p,
          draw.uniform};
}

std::vector<int32_t> DrawOnDevice(const std::vector<float>& logits, int vocabulary,
                                  const std::vector<DrawFields>& draws) {
  const Buffer<float> rows(logits);
  const Buffer<DrawFields> fields(draws);
  const Buffer<int32_t> tokens(std::vector<int32_t>(draws.size(), -7));
  cuda::DrawTokens(TheStream(), cuda::PlainRows(rows.data(), logits.size() / vocabulary, vocabulary), fields.data(),
                   draws.size(), tokens.data());
  return tokens.Download();
}

int DrawOnCpu(const std::vector<float>& logits, const Draw& draw) {
  std::vector<float> scratch(DrawScratchFloats(logits.size()));
  return Cpu().kernels.draw_token(logits.data(), logits.size(), draw, scratch.data());
}

void CheckDraws(const std::vector<float>& logits, const std::vector<Draw>& settings,
                const std::vector<double>& uniforms, const std::string& name) {
  std::vector<DrawFields> draws = {FieldsOf(0, {0, 0, 1, 0, 0})};
  for (Draw draw : settings) {
    for (double uniform : uniforms) draw.uniform = uniform, draws.push_back(FieldsOf(0, draw));
  }
  const std::vector<int32_t> tokens = DrawOnDevice(logits, logits.size(), draws);
  auto token = tokens.begin();
  Expect(*token++ == std::max_element(logits.begin(), logits.end()) - logits.begin(), name + ", greedy");
  for (const Draw& draw : settings) {
    const std::vector<double> probabilities = SlowProbabilities(logits, draw);
    for (double uniform : uniforms) {
      const std::string what = name + ", draw " + std::to_string(token - tokens.begin());
      Expect(IsRightDraw(probabilities, uniform, *token++), what);
    }
  }
}

// Rounding makes ties at the top and at each filter's edge, and zeros of both signs.
std::vector<float> RandomLogits(int vocabulary, bool ties) {
  std::vector<float> logits = RandomFloats(vocabulary, 3);
  for (float& logit : logits) logit = ties ? std::round(logit) : logit;
  return logits;
}

KERNEL_CHECK(DrawsFollowTheFilters) {
  const std::vector<Draw> settings = {{1, 0, 1, 0, 0},      {0.7f, 5, 1, 0, 0},     {1.3f, 0, 0.83f, 0, 0},
                                      {1, 0, 1, 0.06f, 0},  {2, 40, 0.6f, 0.3f, 0}, {1e-30f, 0, 1, 0, 0},
                                      {1, 0, 1e-30f, 0, 0}, {1e30f, 3, 1, 0, 0},    {1, 1, 1, 1, 0}};
  for (int vocabulary : {1, 15, 1031}) {
    for (bool ties : {false, true}) {
      CheckDraws(RandomLogits(vocabulary, ties), settings, {0, 0.123, 0.77, 1 - 0x1p-53},
                 "vocabulary " + std::to_string(vocabulary) + (ties ? " with ties" : ""));
    }
  }
}

KERNEL_CHECK(DrawsFromALargeVocabulary) {
  const std::vector<Draw> settings = {{1, 0, 1, 0, 0}, {1.5f, 3000, 0.9f, 1e-4f, 0}};
  CheckDraws(RandomLogits(16411, true), settings, {0.99}, "the largest block");
  if (OnHardware()) CheckDraws(RandomLogits(151937, false), settings, {0, 0.2, 0.5, 0.99}, "a real vocabulary");
}

// Neighbouring floats differ only in the bits that the last pass of the selection settles.
KERNEL_CHECK(DrawsTellCloseScoresApart) {
  for (float score : {2.0f, -2.0f, -3e-43f}) {
    std::vector<float> logits(3000);
    for (float& logit : logits) logit = score = std::nextafter(score, INFINITY);
    std::shuffle(logits.begin(), logits.end(), random_engine);
    CheckDraws(logits, {{1, 2, 1, 0, 0}, {1, 2500, 1, 0, 0}, {1, 0, 0.0011f, 0, 0}}, {0.3, 0.9}, "close scores");
  }
}

KERNEL_CHECK(DrawsEqualTheCpus) {
  constexpr int kRows = 5, kVocabulary = 333;
  std::vector<float> logits = RandomFloats(kRows * kVocabulary, 2);
  for (int barred = 0; barred < 200; ++barred) logits[RandomInt(0, logits.size() - 1)] = -1e38f;
  std::vector<DrawFields> draws;
  std::vector<int32_t> expected;
  for (int index = 0; index < 60; ++index) {
    const int row = RandomInt(0, kRows - 1);
    const Draw draw = {index % 10 ? RandomInt(0, 8) / 4.0f : 1e30f, RandomInt(0, 1) * RandomInt(1, 400),
                       index % 10 ? RandomInt(1, 10) / 10.0f : 1, RandomInt(0, 2) / 20.0f, random_engine() * 0x1p-32};
    draws.push_back(FieldsOf(row, draw));
    expected.push_back(DrawOnCpu({logits.begin() + row * kVocabulary, logits.begin() + (row + 1) * kVocabulary}, draw));
  }
  Expect(DrawOnDevice(logits, kVocabulary, draws) == expected, "random draws");
}

KERNEL_CHECK(BadDrawsGiveNoToken) {
  constexpr int kVocabulary = 601;
  std::vector<float> logits = RandomFloats(4 * kVocabulary);
  logits[kVocabulary] = NAN, logits[2 * kVocabulary + 300] = INFINITY, logits.back() = -INFINITY;
  std::vector<DrawFields> draws;
  for (int row : {-1, 1, 2, 3, 4}) {
    for (float temperature : {0, 1}) draws.push_back(FieldsOf(row, {temperature, 5, 0.5f, 0, 0.5}));
  }
  for (double DrawFields::* field : {&DrawFields::row, &DrawFields::temperature, &DrawFields::top_k, &DrawFields::top_p,
                                     &DrawFields::min_p, &DrawFields::uniform}) {
    const bool has_no_limit = field == &DrawFields::temperature || field == &DrawFields::top_k;
    for (double bad : {-1.0, double{NAN}, has_no_limit ? -1e300 : 1e300}) {
      draws.push_back({0, 1, 0, 1, 0, 0.5});
      draws.back().*field = bad;
    }
  }
  Expect(DrawOnDevice(logits, kVocabulary, draws) == std::vector<int32_t>(draws.size(), -1), "bad rows and fields");
}

KERNEL_TIMING(Draws) {
  const int vocabulary = OnHardware() ? 151936 : 100;
  const std::pair<const char*, Draw> cases[] = {{"greedy", {0, 0, 1, 0, 0}},
                                                {"temperature", {0.8f, 0, 1, 0, 0.5}},
                                                {"top-p", {0.8f, 0, 0.9f, 0, 0.5}},
                                                {"top-k and top-p", {0.8f, 50, 0.9f, 0, 0.5}}};
  for (int rows : {1, OnHardware() ? 128 : 2}) {
    const Buffer<float> logits(RandomFloats(static_cast<size_t>(rows) * vocabulary, 3));
    const Buffer<int32_t> tokens(rows);
    for (const auto& [name, draw] : cases) {
      std::vector<DrawFields> draws;
      for (int row = 0; row < rows; ++row) draws.push_back(FieldsOf(row, draw));
      const Buffer<DrawFields> fields(draws);
      Time("draw, " + std::string(name) + ", " + std::to_string(rows) + " x " + std::to_string(vocabulary),
           4.0 * logits.size(), 0, [&] {
             cuda::DrawTokens(TheStream(), cuda::PlainRows(logits.data(), rows, vocabulary), fields.data(), rows,
                              tokens.data());
           });
    }
  }
}

}  // namespace
}  // namespace paddle_infer::check
