#include "cuda/graph_inputs.h"
#include "cuda/runs.cuh"

namespace paddle_infer::cuda {
namespace {

__global__ void FillGraphInputsKernel(const Step step, const float* hidden, const GraphInputs inputs) {
  const size_t row = blockIdx.x;
  const int column = ThreadInRow();
  const bool real = static_cast<int>(row) < step.sequences;
  if (column < inputs.width)
    inputs.hidden[row * inputs.width + column] = real ? hidden[row * inputs.width + column] : 0;
  if (column < inputs.table_width) {
    inputs.block_tables[row * inputs.table_width + column] =
        real && column < step.table_width ? step.block_tables[row * step.table_width + column] : -1;
  }
  if (column > 0) return;
  inputs.positions[row] = real ? step.positions[row] : 0;
  inputs.past_lengths[row] = real ? step.past_lengths[row] : -1;
  inputs.prefix_lengths[row] = real ? step.prefix_lengths[row] : 0;
  inputs.offsets[row + 1] = real ? step.offsets[row + 1] : row + 1;
  if (row == 0) inputs.offsets[0] = step.offsets[0];
}

}  // namespace

void FillGraphInputs(Stream stream, const Step& step, const float* hidden, const GraphInputs& inputs) {
  const RowGrid shape(inputs.rows, Max(inputs.width, inputs.table_width));
  Launch(stream, FillGraphInputsKernel, shape.grid, shape.block, step, hidden, inputs);
}

}  // namespace paddle_infer::cuda
