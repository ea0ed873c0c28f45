// The lasting buffers from which a graph reads its step.
#pragma once

#include "core/step.h"
#include "cuda/types.h"

namespace paddle_infer::cuda {

// A decoding step of `rows` sequences, laid out in one piece of memory.
struct GraphInputs {
  static size_t Bytes(int rows, int width, int table_width) {
    return sizeof(int32_t) * (static_cast<size_t>(rows) * (width + table_width + 4) + 1);
  }

  GraphInputs(void* memory, int rows, int width, int table_width)
      : rows(rows),
        width(width),
        table_width(table_width),
        hidden(static_cast<float*>(memory)),
        block_tables(reinterpret_cast<int32_t*>(hidden + static_cast<size_t>(rows) * width)),
        positions(block_tables + static_cast<size_t>(rows) * table_width),
        past_lengths(positions + rows),
        prefix_lengths(past_lengths + rows),
        offsets(prefix_lengths + rows) {}

  Step step() const {
    return {rows, rows, positions, offsets, past_lengths, prefix_lengths, block_tables, table_width, nullptr, rows};
  }

  int rows, width, table_width;
  float* hidden;
  int32_t *block_tables, *positions, *past_lengths, *prefix_lengths, *offsets;
};

// Copies a step that is no larger. The rows left over get a length and blocks that make no sense, so attention gives
// them NaN and writes nothing of theirs to the cache.
void FillGraphInputs(Stream stream, const Step& step, const float* hidden, const GraphInputs& inputs);

}  // namespace paddle_infer::cuda
