#include <iterator>

#include "cuda/graph_inputs.h"
#include "cuda/runs.cuh"

namespace paddle_infer::cuda {
namespace {

constexpr int kTableCount = std::size(kStepTables);

struct TableCopy {
  const int32_t* source;
  int source_width;
  int32_t* target;
  int width;
  int32_t padding;
};

struct TableCopies {
  TableCopy at[kTableCount];
};

__global__ void FillGraphInputsKernel(const Step step, const float* hidden, const GraphInputs inputs,
                                      const TableCopies tables) {
  const size_t row = blockIdx.x;
  const int column = ThreadInRow();
  const bool real = static_cast<int>(row) < step.sequences;
  if (column < inputs.width)
    inputs.hidden[row * inputs.width + column] = real ? hidden[row * inputs.width + column] : 0;
#pragma unroll
  for (const TableCopy& table : tables.at) {
    if (column >= table.width) continue;
    table.target[row * table.width + column] =
        real && column < table.source_width ? table.source[row * table.source_width + column] : table.padding;
  }
  if (column > 0) return;
  int32_t* const offsets = const_cast<int32_t*>(inputs.step.offsets);
  offsets[row + 1] = real ? step.offsets[row + 1] : row + 1;
  if (row == 0) offsets[0] = step.offsets[0];
}

}  // namespace

void FillGraphInputs(Stream stream, const Step& step, const float* hidden, const GraphInputs& inputs) {
  TableCopies tables;
  int columns = inputs.width;
  for (int i = 0; i < kTableCount; ++i) {
    const StepTable& table = kStepTables[i];
    tables.at[i] = {step.*table.data, table.WidthIn(step), const_cast<int32_t*>(inputs.step.*table.data),
                    table.WidthIn(inputs.step), table.padding};
    columns = Max(columns, tables.at[i].width);
  }
  const RowGrid shape(inputs.step.sequences, columns);
  Launch(stream, FillGraphInputsKernel, shape.grid, shape.block, step, hidden, inputs, tables);
}

}  // namespace paddle_infer::cuda
