#include "cpu/attention.h"

#include <algorithm>
#include <numeric>

#include "checks.h"

namespace paddle_infer {
namespace {

struct Case {
  AttentionShape shape;
  int length;
  int window = 0;
  int prefix_length = 0;
  bool head_norms = false;
  float scale = 0.2f;
};

// One sequence, in shuffled blocks of a cache whose other contents are NaN.
class Sequence {
 public:
  explicit Sequence(const Case& test)
      : test_(test),
        shape_(test.shape),
        row_width_((shape_.heads + 2 * shape_.kv_heads) * shape_.head_size),
        qkv_(RandomFloats(test.length * row_width_)),
        frequencies_(RandomFloats(shape_.rotary_size / 2, 0.1f)),
        norm_weights_(RandomFloats(2 * shape_.head_size)),
        biases_(RandomFloats(shape_.heads * (2 * shape_.position_bias_reach + 1))),
        blocks_(CeilDiv(test.length, kBlockTokens) + 1) {
    std::iota(blocks_.begin(), blocks_.end(), 0);
    std::shuffle(blocks_.begin(), blocks_.end(), random_engine);
    if (test.head_norms) norm_ = {norm_weights_.data(), norm_weights_.data() + shape_.head_size, 1e-5f, true};
  }

  // Runs the tokens in steps of at most `chunk`, divided as for `threads`.
  std::vector<float> Fast(Context& context, int chunk, CacheFormat format, int threads,
                          const CoarseKernels* coarse = nullptr) const {
    const int width = shape_.heads * shape_.head_size;
    const size_t block = shape_.kv_heads * 2 * kBlockTokens * RoundUp(shape_.head_size, kHeadAlignment);
    std::vector<uint8_t> cache(blocks_.size() * block * (format == CacheFormat::kFloat32 ? 4 : 2), 0xff);
    std::vector<float> output(test_.length * width), rotations(test_.length * shape_.rotary_size);
    for (int32_t past = 0, count; past < test_.length; past += count) {
      count = Max(Min(chunk, test_.length - past), test_.prefix_length - past);
      std::vector<int32_t> positions(count);
      std::iota(positions.begin(), positions.end(), past);
      const int32_t offsets[] = {0, count};
      const Step step = {count,
                         1,
                         positions.data(),
                         offsets,
                         &past,
                         &test_.prefix_length,
                         blocks_.data(),
                         static_cast<int>(blocks_.size())};
      Transformer rotary = {0, shape_};
      rotary.rotary_frequencies = frequencies_.data();
      rotary.rotary_scale = 1.1f;
      ComputeRotations(context, step, rotary, rotations.data());
      const AttentionPlan plan(step, shape_, threads, false, coarse);
      AttentionLayer layer = {
          shape_, &qkv_[past * row_width_], rotations.data(), norm_, norm_, test_.scale, test_.window, cache.data(),
          format, &output[past * width]};
      if (shape_.position_bias_reach) layer.position_bias = biases_.data();
      const auto run = [&] { plan.Run(context, layer); };
      run();
      if (past + count < test_.length) continue;
      // A plan serves every layer, so it must run again.
      std::fill(output.begin() + past * width, output.end(), NAN);
      run();
    }
    return output;
  }

  float& At(int token, int head, int element) { return qkv_[token * row_width_ + head * shape_.head_size + element]; }

  std::vector<double> Slow() const {
    std::vector<double> output(test_.length * shape_.heads * shape_.head_size);
    for (int head = 0; head < shape_.heads; ++head) {
      const int key_head = shape_.heads + head / (shape_.heads / shape_.kv_heads);
      std::vector<std::vector<double>> keys;
      for (int token = 0; token < test_.length; ++token) keys.push_back(Rotated(token, key_head));
      for (int token = 0; token < test_.length; ++token) {
        const std::vector<double> weights = Weights(token, head, Rotated(token, head), keys);
        double* attended = &output[(token * shape_.heads + head) * shape_.head_size];
        for (int key = 0; key < test_.length; ++key) {
          const float* value = Head(key, key_head + shape_.kv_heads);
          for (int i = 0; i < shape_.head_size && weights[key] > 0; ++i) attended[i] += weights[key] * value[i];
        }
      }
    }
    return output;
  }

 private:
  const float* Head(int token, int head) const { return &qkv_[token * row_width_ + head * shape_.head_size]; }

  std::vector<double> Rotated(int token, int head) const {
    std::vector<double> values = SlowNorm({Head(token, head), Head(token, head) + shape_.head_size}, norm_);
    const int half = frequencies_.size();
    for (int i = 0; i < half; ++i) {
      const double angle = token * frequencies_[i], x = values[i], y = values[half + i];
      values[i] = 1.1 * (x * std::cos(angle) - y * std::sin(angle));
      values[half + i] = 1.1 * (y * std::cos(angle) + x * std::sin(angle));
    }
    return values;
  }

  std::vector<double> Weights(int token, int head, const std::vector<double>& query,
                              const std::vector<std::vector<double>>& keys) const {
    std::vector<double> scores(test_.length, -INFINITY);
    for (int key = 0; key < test_.length; ++key) {
      const bool causal = key <= token && (test_.window == 0 || token - key < test_.window);
      if (!causal && Max(key, token) >= test_.prefix_length) continue;
      scores[key] = test_.scale * std::inner_product(query.begin(), query.end(), keys[key].begin(), 0.0);
      if (const int reach = shape_.position_bias_reach) {
        scores[key] += biases_[head * (2 * reach + 1) + reach + std::clamp(key - token, -reach, reach)];
      }
      if (shape_.soft_cap > 0) scores[key] = shape_.soft_cap * std::tanh(scores[key] / shape_.soft_cap);
    }
    const double largest = *std::max_element(scores.begin(), scores.end());
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - largest);
    for (double& score : scores) score /= total;
    return scores;
  }

  const Case test_;
  const AttentionShape shape_;
  const int row_width_;
  std::vector<float> qkv_;
  const std::vector<float> frequencies_, norm_weights_, biases_;
  std::vector<int32_t> blocks_;
  Norm norm_;
};

void CheckCoarseAttention(Context& context, Format format) {
  const CoarseKernels* kernels = context.kernels.coarse_attention ? context.kernels.coarse_attention(format) : nullptr;
  if (!kernels) return;
  const auto run = [&](const Sequence& sequence) {
    return sequence.Fast(context, 1, CacheFormat::kEither16, 1, kernels);
  };
  const std::string name = std::string("coarse attention in ") + kFormatNames[static_cast<int>(format)];
  // Four roundings to 8 bits, or to 7 and a sign. It holds for scores of about 1, as their error grows with them.
  const double tolerance = 4 * (IsQuantized(format) ? 0x1p-7 : 0x1p-8);
  for (const Case& test : {Case{{2, 2, 72, 72}, 259, 0, 259, false, 0.118f},
                           {{1, 1, 10, 6}, 401, 5, 401, true},
                           {{1, 1, 128}, 256, 0, 256}}) {
    const Sequence sequence(test);
    ExpectClose(run(sequence), sequence.Slow(), tolerance, name + ", heads of " + std::to_string(test.shape.head_size));
  }

  constexpr int kTokens = 257;
  const Case small = {{1, 1, 8}, kTokens, 0, kTokens};
  // As in trained towers: one channel far wider in the keys, and one far from zero.
  Sequence uneven(small);
  for (int token = 0; token < kTokens; ++token) {
    uneven.At(token, 0, 0) /= 50;
    uneven.At(token, 1, 0) *= 50;
    uneven.At(token, 1, 1) += IsQuantized(format) ? 100 : 0;
  }
  ExpectClose(run(uneven), uneven.Slow(), tolerance, name + ", uneven channels");

  for (int head = 0; head < 3; ++head) {
    Sequence faulty(small);
    faulty.At(130, head, 0) = NAN;
    Expect(std::isnan(run(faulty)[130 * small.shape.head_size]), name + ", NaN in head " + std::to_string(head));
  }
}

}  // namespace

void CheckAttention(Context& context, bool brief) {
  for (Format format : {Format::kBFloat16, Format::kInt8}) CheckCoarseAttention(context, format);
  constexpr double kTolerances[] = {5e-6, 4 * 0x1p-11, 4 * 0x1p-8};  // For 16 bits, four roundings.
  const Case cases[] = {
      {{1, 1, 1, 0, 0}, 1},
      {{3, 1, 64, 64, 0}, 140},
      {{4, 2, 10, 6, 0}, 270, 0, 0, true},
      {{2, 2, 72, 0, 0}, 33, 0, 33},
      {{2, 1, 80, 32, 3}, 45},
      {{1, 1, 88, 0, 0}, 40, 7},
      {{2, 1, 256, 256, 0}, 20},
      {{2, 1, 6, 0, 0}, 400, 150, 170},
      {{200, 1, 4, 0, 0}, 9},
      {{1, 1, 8, 0, 0}, 200, 0, 0, false, 40},  // Scores in the hundreds.
      {{7, 1, 4, 0, 0}, 390},                   // Keys in three parts, and heads in two groups.
      {{2, 2, 4, 0, 0}, 390, 20},               // Parts that the window leaves empty.
      {{2, 1, 32, 0, 3, 2}, 50, 0, 35},         // A position bias with fewer columns than a vector has lanes.
      {{2, 2, 16, 0, 0, 40}, 180, 0, 140},      // One that is clamped at both ends, across chunks.
  };
  for (const Case& test : cases) {
    const std::string name = "attention, case " + std::to_string(&test - cases);
    const Sequence sequence(test);
    const std::vector<double> expected = sequence.Slow();
    for (CacheFormat format : {CacheFormat::kFloat32, CacheFormat::kFloat16, CacheFormat::kEither16}) {
      const std::vector<float> whole = sequence.Fast(context, test.length, format, 1);
      // A score's rounding error, and so a weight's, grows with the scale.
      ExpectClose(whole, expected, kTolerances[static_cast<int>(format)] * Max(1.f, test.scale), name);
      if (brief && test.length > 100) continue;
      for (const auto& [chunk, threads] : {std::pair{1, 16}, {5, 3}, {37, 2}}) {
        Expect(sequence.Fast(context, chunk, format, threads) == whole, name + ", chunked");
      }
    }
  }
}

}  // namespace paddle_infer
