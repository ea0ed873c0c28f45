// Draws tokens from logits that are on the device.
#pragma once

#include "cuda/types.h"

namespace paddle_infer::cuda {

// A row of the sample op's `draws`. All but `row` mean what they do in Draw.
struct DrawFields {
  double row, temperature, top_k, top_p, min_p, uniform;
};

// Rows of scores, numbered in the order of the three kinds. Only the readout has the first two.
struct ScoreRows {
  int vocabulary = 0;

  // Log-probabilities, which are computed as they are read: logit - largest - log of the sum.
  int normalized_count = 0;
  const int32_t* normalized_sources = nullptr;  // Rows of `logits`.
  float* normalizers = nullptr;                 // [normalized_count, 2]

  int edited_count = 0;
  float* edited = nullptr;

  int logits_count = 0;
  const float* logits = nullptr;
};

inline ScoreRows PlainRows(const float* logits, int count, int vocabulary) {
  ScoreRows rows;
  rows.vocabulary = vocabulary;
  rows.logits_count = count;
  rows.logits = logits;
  return rows;
}

// A token for each draw: -1 if its row is not finite, or if a field is out of range.
void DrawTokens(Stream stream, const ScoreRows& rows, const DrawFields* draws, int count, int32_t* tokens);

}  // namespace paddle_infer::cuda
