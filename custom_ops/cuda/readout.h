// Reads from a step's logits the few numbers that its requests want. paddle_infer/ops/device_readout.py fills the
// tables, whose rows are numbered as in ScoreRows unless they say otherwise.
#pragma once

#include "cuda/sampling.h"

namespace paddle_infer::cuda {

// score = (score < 0 ? score * repetition : score / repetition) - subtracted. A repetition of 0 makes it -subtracted.
struct Change {
  int32_t token;
  float repetition;
  double subtracted;
};

// A copy of a row of logits or of log-probabilities, with some changes. No two of them may have the same token.
struct EditedRow {
  int32_t source, first_change, end_change;
};

// Picks a row's best tokens, in no particular order. Of those that tie for the last places, the lowest ids get them.
struct Ranking {
  int32_t row, first_pick, count;
};

// The token -1 - n stands for pick n. It gives NaN if there is no such score, as in the log-probabilities of logits
// that are not finite.
struct ScoreLookup {
  int32_t row, token;
};

template <typename Entry>
struct Table {
  const Entry* entries = nullptr;
  int count = 0;
};

struct Readout {
  int vocabulary = 0;
  int rows = 0;
  const float* logits = nullptr;

  Table<DrawFields> draws;
  Table<Change> changes;
  Table<int32_t> normalized_rows;  // Rows of `logits`,
  Table<int32_t> whole_rows;       // as are these.
  Table<EditedRow> edited_rows;
  Table<Ranking> rankings;
  Table<ScoreLookup> lookups;

  float* scratch = nullptr;
  int pick_count = 0;
  int32_t* picks = nullptr;  // The drawn tokens, and then the ranked ones.
  float* scores = nullptr;   // One for each lookup, and then the whole rows.

  size_t ScratchFloats() const {
    return 2 * static_cast<size_t>(normalized_rows.count) + static_cast<size_t>(edited_rows.count) * vocabulary;
  }
};
void ReadOut(Stream stream, const Readout& job);

}  // namespace paddle_infer::cuda
