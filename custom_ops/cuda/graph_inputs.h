// The lasting buffers from which a graph reads its step.
#pragma once

#include "core/step.h"
#include "cuda/types.h"

namespace paddle_infer::cuda {

// Indices that have a row for each sequence of a decoding step, if the step has them at all.
struct StepTable {
  const int32_t* Step::* data;
  int Step::* width;  // Null: one column.
  int32_t padding;

  int WidthIn(const Step& step) const { return !(step.*data) ? 0 : width ? step.*width : 1; }
};

// All that a graph must be given anew in each step, but for the rows and their offsets.
constexpr StepTable kStepTables[] = {
    {&Step::positions, nullptr, 0},
    {&Step::past_lengths, nullptr, -1},
    {&Step::prefix_lengths, nullptr, 0},
    {&Step::block_tables, &Step::table_width, -1},
    {&Step::cross_block_tables, &Step::cross_table_width, -1},
    {&Step::cross_lengths, nullptr, -1},
    {&Step::rotary_positions, &Step::axis_count, 0},
};

// A decoding step, laid out in one piece of memory. `shape` is a step that has its tables and their sizes.
struct GraphInputs {
  static size_t Bytes(const Step& shape, int width) {
    size_t columns = width + 1;
    for (const StepTable& table : kStepTables) columns += table.WidthIn(shape);
    return sizeof(int32_t) * (shape.sequences * columns + 1);
  }

  GraphInputs(void* memory, const Step& shape, int width)
      : step(shape), width(width), hidden(static_cast<float*>(memory)) {
    const size_t rows = shape.sequences;
    step.offsets = reinterpret_cast<int32_t*>(hidden + rows * width);
    const int32_t* next = step.offsets + rows + 1;
    for (const StepTable& table : kStepTables) {
      if (shape.*table.data) step.*table.data = next;
      next += rows * table.WidthIn(shape);
    }
  }

  Step step;
  int width;
  float* hidden;
};

// Copies a step that is no larger. The rows left over get lengths and blocks that make no sense, so attention gives
// them NaN and writes nothing of theirs to the cache.
void FillGraphInputs(Stream stream, const Step& step, const float* hidden, const GraphInputs& inputs);

}  // namespace paddle_infer::cuda
