// Log-probabilities, edits, rankings and lookups, against plain loops in float64.
#include "cuda/readout.h"

#include "tests/kernels/sampling_reference.h"
#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {
namespace {

template <typename Entry>
cuda::Table<Entry> TableOf(const Buffer<Entry>& buffer) {
  return {buffer.data(), static_cast<int>(buffer.size())};
}

struct Query {
  int vocabulary;
  std::vector<float> logits;
  std::vector<cuda::DrawFields> draws;
  std::vector<double> biases;
  std::vector<cuda::EditedRow> edited_rows;
  std::vector<uint32_t> mask_words;
  std::vector<int32_t> edit_tokens, normalized_rows, whole_rows;
  std::vector<cuda::Ranking> rankings;
  std::vector<cuda::ScoreLookup> lookups;
  int pick_count = 0;

  Query(int rows, int vocabulary) : vocabulary(vocabulary), logits(RandomFloats(size_t{1} * rows * vocabulary, 3)) {}

  int MaskSize() const { return (vocabulary + 31) / 32; }

  // Returns the number of a new mask, which bars about one token in `one_in`.
  int Mask(int one_in) {
    const int mask = mask_words.size() / MaskSize();
    mask_words.resize(mask_words.size() + MaskSize(), ~0u);
    for (int token = 1; token < vocabulary; ++token) {
      if (RandomInt(0, one_in - 1) == 0) mask_words[mask * MaskSize() + token / 32] &= ~(1u << token % 32);
    }
    return mask;
  }

  // The scaled tokens are few, so they repeat. Some of them are also biased.
  void Edit(int source, float factor, int scaled, int biased, int mask) {
    biased = Min(biased, vocabulary);
    const int first = edit_tokens.size(), first_bias = biases.size();
    edited_rows.push_back({factor, source, first, first + scaled, first + scaled + biased, first_bias, mask});
    for (int i = 0; i < scaled; ++i) edit_tokens.push_back(RandomInt(0, 150) * 997 % vocabulary);
    for (int i = 0; i < biased; ++i) edit_tokens.push_back(i * 997 % vocabulary);  // Distinct, as 997 is prime.
    for (float bias : RandomFloats(biased, 1)) biases.push_back(bias);
  }

  void Rank(int row, int count) {
    rankings.push_back({row, pick_count, count});
    pick_count += count;
  }
};

struct Uploaded {
  Buffer<float> logits;
  Buffer<cuda::DrawFields> draws;
  Buffer<double> biases;
  Buffer<cuda::EditedRow> edited_rows;
  Buffer<uint32_t> mask_words;
  Buffer<int32_t> edit_tokens, normalized_rows, whole_rows, picks;
  Buffer<cuda::Ranking> rankings;
  Buffer<cuda::ScoreLookup> lookups;
  Buffer<float> scores, scratch;
  cuda::Readout job;

  explicit Uploaded(const Query& query)
      : logits(query.logits),
        draws(query.draws),
        biases(query.biases),
        edited_rows(query.edited_rows),
        mask_words(query.mask_words),
        edit_tokens(query.edit_tokens),
        normalized_rows(query.normalized_rows),
        whole_rows(query.whole_rows),
        picks(query.pick_count),
        rankings(query.rankings),
        lookups(query.lookups),
        scores(lookups.size() + whole_rows.size() * query.vocabulary) {
    job = {query.vocabulary,
           static_cast<int>(logits.size() / query.vocabulary),
           logits.data(),
           TableOf(draws),
           TableOf(biases),
           TableOf(edited_rows),
           TableOf(edit_tokens),
           TableOf(mask_words),
           TableOf(normalized_rows),
           TableOf(whole_rows),
           TableOf(rankings),
           TableOf(lookups),
           nullptr,
           query.pick_count,
           picks.data(),
           scores.data()};
    scratch = Buffer<float>(job.ScratchFloats());
    job.scratch = scratch.data();
  }

  void Queue() const { cuda::ReadOut(TheStream(), job); }
};

std::vector<double> SlowLogSoftmax(std::vector<double> scores) {
  const double largest = *std::max_element(scores.begin(), scores.end());
  double sum = 0;
  for (double score : scores) sum += std::exp(score - largest);
  for (double& score : scores) score -= largest + std::log(sum);
  return scores;
}

std::vector<double> SlowEdit(std::vector<double> scores, const cuda::EditedRow& edit, const Query& query) {
  const int32_t* tokens = query.edit_tokens.data();
  for (int token = 0; token < query.vocabulary; ++token) {
    double& score = scores[token];
    if (std::count(tokens + edit.first_scaled, tokens + edit.first_biased, token)) {
      score *= score < 0 ? edit.factor : 1.0 / edit.factor;
    }
    for (int index = edit.first_biased; index < edit.end; ++index) {
      if (tokens[index] == token) score += query.biases[edit.first_bias + index - edit.first_biased];
    }
    if (edit.mask >= 0 && !(query.mask_words[edit.mask * query.MaskSize() + token / 32] & 1u << token % 32)) {
      score = -1e38f;
    }
  }
  return scores;
}

// Every row, in the order of their numbers.
std::vector<std::vector<double>> SlowRows(const Query& query) {
  std::vector<std::vector<double>> logits, rows;
  for (auto row = query.logits.begin(); row < query.logits.end(); row += query.vocabulary) {
    logits.emplace_back(row, row + query.vocabulary);
  }
  for (int source : query.normalized_rows) rows.push_back(SlowLogSoftmax(logits[source]));
  rows.resize(rows.size() + query.edited_rows.size());
  rows.insert(rows.end(), logits.begin(), logits.end());
  int row = query.normalized_rows.size();
  for (const auto& edit : query.edited_rows) rows[row++] = SlowEdit(rows[edit.source], edit, query);
  return rows;
}

// Rows 0 and 1 are log-probabilities, 2 to 4 are edited, and 5 to 7 are the logits.
void CheckEverything(int vocabulary, bool ties) {
  const std::string name = "vocabulary " + std::to_string(vocabulary) + (ties ? " with ties" : "");
  Query query(3, vocabulary);
  for (float& logit : query.logits) logit = ties ? std::round(logit) : logit;
  for (int token = 0; token < vocabulary; ++token) query.logits[token] += 200;  // Its exponential overflows.
  query.normalized_rows = {2, 0};
  query.whole_rows = {1, 0};
  query.Edit(1, 1.3f, 97, 7, query.Mask(2));
  query.Edit(6, 0.6f, 330, 300, query.Mask(9));
  query.Edit(7, 1, 0, 0, -1);
  query.draws = {{3, 0, 0, 1, 0, 0}, {3, 1.5, 20, 1, 0, 0.6}};
  query.pick_count = query.draws.size();
  for (int row : {0, 2, 3}) query.Rank(row, row ? Min(vocabulary, 3 * row) : 1);
  query.Rank(6, Min(vocabulary, 700));
  for (int row = 0; row < 5; ++row) {
    for (int token = 0; token < vocabulary; ++token) query.lookups.push_back({row, token});
  }
  for (int pick = 0; pick < query.pick_count; ++pick) query.lookups.push_back({1, -1 - pick});

  const Uploaded device(query);
  device.Queue();
  const std::vector<int32_t> picks = device.picks.Download();
  const std::vector<float> scores = device.scores.Download();
  const std::vector<std::vector<double>> expected = SlowRows(query);
  const auto row_at = [&](int row) {
    const float* first = row < 5 ? &scores[row * vocabulary] : &query.logits[(row - 5) * vocabulary];
    return std::vector<float>(first, first + vocabulary);
  };
  for (int row = 0; row < 5; ++row) {
    // One by one, as a barred score would swamp a tolerance for the row.
    const std::vector<float> actual = row_at(row);
    const auto close = [](double a, double b) { return std::fabs(a - b) <= 2e-6 * (1 + std::fabs(b)); };
    Expect(std::equal(actual.begin(), actual.end(), expected[row].begin(), close),
           name + ", row " + std::to_string(row));
  }
  const std::vector<float> edited = row_at(3);
  Expect(picks[0] == std::max_element(edited.begin(), edited.end()) - edited.begin(), name + ", greedy");
  Expect(IsRightDraw(SlowProbabilities(edited, {1.5f, 20, 1, 0, 0}), 0.6, picks[1]), name + ", a draw");
  for (const cuda::Ranking& ranking : query.rankings) {
    const std::vector<float> row = row_at(ranking.row);
    std::vector<int32_t> order(vocabulary);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return row[a] > row[b]; });
    Expect(std::is_permutation(order.begin(), order.begin() + ranking.count, picks.begin() + ranking.first_pick),
           name + ", the best of row " + std::to_string(ranking.row));
  }
  std::vector<float> rest;
  for (int pick : picks) rest.push_back(scores.at(vocabulary + pick));
  for (int row : query.whole_rows) {
    for (float logit : row_at(5 + row)) rest.push_back(logit);
  }
  ExpectClose({scores.begin() + 5 * vocabulary, scores.end()}, rest, 0, name + ", picks' scores and whole rows");
}

KERNEL_CHECK(ReadoutAnswersAQuery) {
  for (int vocabulary : {1, 15, 517, OnHardware() ? 151937 : 2051}) {
    for (bool ties : {false, true}) CheckEverything(vocabulary, ties);
  }
}

KERNEL_CHECK(ReadoutGivesNanForWhatIsNotThere) {
  Query query(4, 70);
  query.logits[69] = NAN, query.logits[70] = INFINITY, query.logits[141] = -INFINITY;
  query.normalized_rows = {0, 1, 2, -1, 4};
  for (int source : {-1, 5, 20}) query.Edit(source, 2, 2, 2, -1);  // Rows 5 to 7.
  for (int row = 8; row < 16; ++row) query.Edit(19, 2, 2, 2, -1);  // Row 19 is finite.
  query.edited_rows[3].first_scaled = -1;
  query.edited_rows[4].end = query.edit_tokens.size() + 1;
  query.edited_rows[5].first_biased = INT32_MIN;
  query.edited_rows[6].first_biased = INT32_MAX;
  query.edited_rows[7].first_bias = -1;
  query.edited_rows[8].first_bias = query.biases.size() - 1;
  query.edited_rows[9].mask = query.Mask(2) + 1;
  std::copy_n(std::vector<int32_t>{70, -1, 70, -1}.begin(), 4, query.edit_tokens.end() - 4);
  query.whole_rows = {4};
  query.Rank(19, 71);
  query.Rank(20, 2);
  query.Rank(0, 3);
  query.rankings.insert(query.rankings.end(), {{19, -1, 2}, {19, 75, 2}, {19, 0, -1}});
  query.lookups = {{15, 69}, {-1, 0}, {20, 0}, {19, 70}, {19, -1}, {19, -72}, {0, -74}, {19, -77}, {19, INT32_MIN}};
  for (int row = 0; row < 15; ++row) query.lookups.push_back({row, 5});
  const Uploaded device(query);
  device.Queue();
  std::vector<float> expected(device.scores.size(), NAN);
  expected[0] = query.logits.back();  // Tokens outside the vocabulary edit nothing.
  ExpectClose(device.scores.Download(), expected, 0, "bad rows and indices");
}

KERNEL_TIMING(Readout) {
  const int vocabulary = OnHardware() ? 151936 : 100;
  for (int rows : {1, OnHardware() ? 128 : 2}) {
    Query scored(rows, vocabulary), penalized(rows, vocabulary);
    const int mask = penalized.Mask(vocabulary);
    for (int row = 0; row < rows; ++row) {
      scored.normalized_rows.push_back(row);
      scored.Rank(row, 5);
      for (int pick = 5 * row; pick < scored.pick_count; ++pick) scored.lookups.push_back({row, -1 - pick});
      penalized.Edit(rows + row, 1.1f, 1200, 200, mask);
      penalized.draws.push_back({static_cast<double>(row), 0, 0, 1, 0, 0});
    }
    penalized.pick_count = rows;
    const auto time = [&](const std::string& name, const Uploaded& device) {
      Time(name + std::to_string(rows) + " x " + std::to_string(vocabulary), 4.0 * device.logits.size(), 0,
           [&] { device.Queue(); });
    };
    time("top 5 log-probabilities, ", Uploaded(scored));
    time("penalties and a greedy draw, ", Uploaded(penalized));
  }
}

}  // namespace
}  // namespace paddle_infer::check
