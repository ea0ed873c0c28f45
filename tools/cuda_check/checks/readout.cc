// Log-probabilities, penalties, rankings and lookups, against plain loops in float64.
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
  std::vector<cuda::EditedRow> edited_rows;
  std::vector<int32_t> edit_tokens, normalized_rows, whole_rows;
  std::vector<cuda::Ranking> rankings;
  std::vector<cuda::ScoreLookup> lookups;
  int pick_count = 0;

  Query(int rows, int vocabulary) : vocabulary(vocabulary), logits(RandomFloats(size_t{1} * rows * vocabulary, 3)) {}

  // The tokens are few, so they repeat within each stretch and across them.
  void Edit(int source, float repetition, double frequency, double presence, int prompt, int generated, int barred) {
    const int first = edit_tokens.size(), end = first + prompt + generated + barred;
    edited_rows.push_back({frequency, presence, repetition, source, first, first + prompt, end - barred, end});
    while (static_cast<int>(edit_tokens.size()) < end) edit_tokens.push_back(RandomInt(0, 150) * 997 % vocabulary);
  }

  void Rank(int row, int count) {
    rankings.push_back({row, pick_count, count});
    pick_count += count;
  }
};

struct Uploaded {
  Buffer<float> logits;
  Buffer<cuda::DrawFields> draws;
  Buffer<cuda::EditedRow> edited_rows;
  Buffer<int32_t> edit_tokens, normalized_rows, whole_rows, picks;
  Buffer<cuda::Ranking> rankings;
  Buffer<cuda::ScoreLookup> lookups;
  Buffer<float> scores, scratch;
  cuda::Readout job;

  explicit Uploaded(const Query& query)
      : logits(query.logits),
        draws(query.draws),
        edited_rows(query.edited_rows),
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
           TableOf(edited_rows),
           TableOf(edit_tokens),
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

std::vector<double> SlowEdit(std::vector<double> scores, const cuda::EditedRow& edit, const int32_t* tokens) {
  for (int token = 0; token < static_cast<int>(scores.size()); ++token) {
    const auto times = [&](int first, int end) { return std::count(tokens + first, tokens + end, token); };
    double& score = scores[token];
    if (times(edit.first_prompt, edit.first_barred)) score *= score < 0 ? edit.repetition : 1.0 / edit.repetition;
    if (const int count = times(edit.first_generated, edit.first_barred))
      score -= count * edit.frequency + edit.presence;
    if (times(edit.first_barred, edit.end)) score = -1e38f;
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
  for (const auto& edit : query.edited_rows) rows[row++] = SlowEdit(rows[edit.source], edit, query.edit_tokens.data());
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
  query.Edit(1, 1.3f, 0, 0, 90, 7, 0);
  query.Edit(6, 0.6f, 0.25, -0.5, 30, 300, 2);
  query.Edit(7, 1, 0, 0, 0, 0, 0);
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
  for (int source : {-1, 5, 15, 14, 14, 14}) query.Edit(source, 2, 1, 1, 2, 2, 2);  // Rows 5 to 10; 14 is finite.
  query.edited_rows[3].first_prompt = -1;
  query.edited_rows[4].end = query.edit_tokens.size() + 1;
  std::fill(query.edit_tokens.end() - 6, query.edit_tokens.end(), 70);
  query.edit_tokens.back() = -1;
  query.whole_rows = {4};
  query.Rank(14, 71);
  query.Rank(15, 2);
  query.Rank(0, 3);
  query.rankings.insert(query.rankings.end(), {{14, -1, 2}, {14, 75, 2}, {14, 0, -1}});
  query.lookups = {{10, 69}, {-1, 0}, {15, 0}, {14, 70}, {14, -1}, {14, -72}, {0, -74}, {14, -77}, {14, INT32_MIN}};
  for (int row = 0; row < 10; ++row) query.lookups.push_back({row, 5});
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
    for (int row = 0; row < rows; ++row) {
      scored.normalized_rows.push_back(row);
      scored.Rank(row, 5);
      for (int pick = 5 * row; pick < scored.pick_count; ++pick) scored.lookups.push_back({row, -1 - pick});
      penalized.Edit(rows + row, 1.1f, 0.1, 0.1, 1000, 200, 1);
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
