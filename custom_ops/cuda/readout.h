// Reads from a step's logits the few numbers that its requests want. paddle_infer/ops/readout/device.py fills the
// tables, whose rows are numbered as in ScoreRows unless they say otherwise.
#pragma once

#include "cuda/sampling.h"

namespace paddle_infer::cuda {

// A copy of a row of logits or of log-probabilities, with a factor, biases and a mask as in Edits (query.py).
struct EditedRow {
  float factor;
  int32_t source;
  int32_t first_scaled, first_biased, end;  // Two ranges of `edit_tokens`. Only the scaled tokens may repeat.
  int32_t first_bias;                       // In `biases`, which has one for each biased token.
  int32_t mask;                             // Which mask of `mask_words`. Negative for none.
};

constexpr float kBarredScore = -1e38f;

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
  Table<double> biases;
  Table<EditedRow> edited_rows;
  Table<int32_t> edit_tokens;
  Table<uint32_t> mask_words;      // Each mask has a bit for each token, set if it is allowed, in whole words.
  Table<int32_t> normalized_rows;  // Rows of `logits`,
  Table<int32_t> whole_rows;       // as are these.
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
