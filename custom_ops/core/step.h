// One packed step: a run of new tokens from each of several sequences, with no padding between them.
#pragma once

#include <cstdint>

namespace paddle_infer {

struct Step {
  int tokens = 0;
  int sequences = 0;
  const int32_t* positions = nullptr;       // [tokens], for rotary.
  const int32_t* offsets = nullptr;         // [sequences + 1]: each sequence's first row.
  const int32_t* past_lengths = nullptr;    // [sequences]: tokens already in the cache.
  const int32_t* prefix_lengths = nullptr;  // [sequences]: leading tokens that attend bidirectionally.
  const int32_t* block_tables = nullptr;    // [sequences, table_width]
  int table_width = 0;
  const int32_t* wanted_rows = nullptr;  // Strictly increasing.
  int wanted_count = 0;
  // For a stack with cross-attention: where each sequence's encoder keys and values are, and how many.
  const int32_t* cross_block_tables = nullptr;  // [sequences, cross_table_width]
  const int32_t* cross_lengths = nullptr;       // [sequences]
  int cross_table_width = 0;
  // For a stack with rotary axes, in place of `positions`.
  const int32_t* rotary_positions = nullptr;  // [tokens, axis_count]
  int axis_count = 0;
};

}  // namespace paddle_infer
