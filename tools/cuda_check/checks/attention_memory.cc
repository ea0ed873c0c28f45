// Checks and times attention to a memory.
#include "cuda/attention.h"
#include "tools/cuda_check/checks/attention_reference.h"

namespace paddle_infer::check {
namespace {

// Neighbouring tokens that see the same rows of the memory.
struct SpanRun {
  int tokens;
  int first;
  int count;
};

class CrossTrial {
 public:
  CrossTrial(int heads, int size, int rows, const std::vector<SpanRun>& runs, HeadNormKind norms)
      : heads_(heads),
        size_(size),
        width_(heads * size),
        rows_(rows),
        query_norm_(norms, size),
        key_norm_(norms, size) {
    for (const SpanRun& run : runs) {
      for (int i = 0; i < run.tokens; ++i) spans_.insert(spans_.end(), {run.first, run.count});
    }
    queries_ = RandomFloats(Tokens() * width_);
    memory_ = RandomFloats(rows * 2 * width_);
    for (int row = 0; row < rows; ++row) {
      const auto sees = [&](const SpanRun& run) {
        return Inside(run.first, run.count) && row >= run.first && row < run.first + run.count;
      };
      if (std::none_of(runs.begin(), runs.end(), sees)) std::fill_n(&memory_[row * 2 * width_], 2 * width_, NAN);
    }
  }

  // `run` is given the function that queues the kernel. Returns the output.
  std::vector<float> Run(const std::function<void(const std::function<void()>&)>& run) const {
    const Buffer<float> queries(queries_), memory(memory_), scale(std::vector<float>{Scale()});
    const Buffer<float> output(std::vector<float>(queries_.size(), kUnwritten));
    const Buffer<int32_t> spans(spans_);
    const CrossAttention job = {
        heads_,         size_,         NAN,         query_norm_.OnDevice(), key_norm_.OnDevice(), Tokens(),
        queries.data(), memory.data(), spans.data()};
    run([&] { cuda::AttendToMemory(TheStream(), job, scale.data(), rows_, output.data()); });
    return output.Download();
  }

  void Check() const {
    const std::vector<float> output = Run([](const std::function<void()>& queue) { queue(); });
    HeadComparison comparison(Name(), 2e-5);
    for (int head = 0; head < heads_; ++head) {
      std::vector<float> keys;
      for (int row = 0; row < rows_; ++row) {
        for (double value : key_norm_.Apply(HeadAt(memory_, 2 * row, head))) keys.push_back(value);
      }
      for (int token = 0; token < Tokens(); ++token) {
        const int first = spans_[2 * token], count = spans_[2 * token + 1];
        std::vector<KeyAndValue> seen;
        for (int row = first; Inside(first, count) && row < first + count; ++row) {
          seen.push_back({&keys[row * size_], &memory_[(2 * row + 1) * width_ + head * size_]});
        }
        const Head query = query_norm_.Apply(HeadAt(queries_, token, head));
        comparison.Add(token, head, &output[token * width_ + head * size_],
                       Inside(first, count) ? AttendPlainly(query, seen, Scale(), 0) : NoAnswer(size_));
      }
    }
    comparison.Report();
  }

  std::string Name() const {
    char text[128];
    std::snprintf(text, sizeof text, "cross-attention, %d heads of %d, %d tokens, %d rows", heads_, size_, Tokens(),
                  rows_);
    return text;
  }

 private:
  int Tokens() const { return spans_.size() / 2; }
  float Scale() const { return 1 / std::sqrt(static_cast<float>(size_)); }
  bool Inside(int64_t first, int64_t count) const { return first >= 0 && count >= 0 && first + count <= rows_; }

  Head HeadAt(const std::vector<float>& rows, int row, int head) const {
    const float* const first = &rows[row * width_ + head * size_];
    return Head(first, first + size_);
  }

  const int heads_, size_, width_, rows_;
  const HeadNorm query_norm_, key_norm_;
  std::vector<int32_t> spans_;
  std::vector<float> queries_, memory_;
};

KERNEL_CHECK(CrossAttentionHeadSizes) {
  int turn = 0;
  for (int size : {1, 7, 20, 72, 80, 88, 96, 128, 130, 256}) {
    CrossTrial(size < 80 ? 2 : 1, size, 80, {{5, 3, 70}, {1, 0, 0}, {2, 79, 1}}, static_cast<HeadNormKind>(++turn % 3))
        .Check();
  }
}

KERNEL_CHECK(CrossAttentionSpans) {
  // Runs that cross a tile's edge, that differ in one number only, and that come back to an earlier span.
  CrossTrial(1, 8, 140, {{3, 0, 64}, {130, 2, 129}, {1, 2, 65}, {1, 3, 65}, {2, 0, 64}}, HeadNormKind::kLayer).Check();
  CrossTrial(2, 5, 0, {{3, 0, 0}}, HeadNormKind::kRms).Check();
  const std::vector<SpanRun> outside = {{2, -1, 4}, {1, 7, 4},         {2, 6, 4},         {1, 2, -1},
                                        {1, 11, 0}, {1, INT32_MAX, 2}, {1, 2, INT32_MAX}, {1, 1, INT32_MIN}};
  CrossTrial(2, 5, 10, outside, HeadNormKind::kNone).Check();
  for (int round = 0; round < (OnHardware() ? 200 : 6); ++round) {
    const int rows = RandomInt(1, 150), heads = RandomInt(1, 2), size = RandomInt(1, 40);
    std::vector<SpanRun> runs(RandomInt(1, 3));
    for (SpanRun& run : runs) {
      const int first = RandomInt(0, rows);
      run = {RandomInt(1, 40), first, RandomInt(0, rows - first)};
    }
    CrossTrial(heads, size, rows, runs, static_cast<HeadNormKind>(round % 3)).Check();
  }
}

void TimeCross(int heads, int size, int tokens, int rows, HeadNormKind norms) {
  if (!OnHardware()) heads = 1, tokens = rows = 4;
  const CrossTrial trial(heads, size, rows, {{tokens, 0, rows}}, norms);
  const double width = heads * size;
  trial.Run([&](const std::function<void()>& queue) {
    Time(trial.Name(), 2 * sizeof(float) * width * (tokens + rows), 4 * width * tokens * rows, queue);
  });
}

KERNEL_TIMING(CrossAttention) {
  TimeCross(12, 64, 32, 257, HeadNormKind::kNone);
  TimeCross(32, 128, 1, 64, HeadNormKind::kRms);
  TimeCross(32, 128, 1024, 64, HeadNormKind::kRms);
}

}  // namespace
}  // namespace paddle_infer::check
