#include "cpu/linear.h"

#include <cmath>

namespace paddle_infer {
namespace {

// A block of long rows of floats may spill from the L2 cache: fewer would not repay the reading and widening of the
// weights.
constexpr int kLeastFloatRows = 48;
// With this many rows for each thread, reading all weights costs a thread less than reading others' rows.
constexpr int kOwnRows = 96;
// Weight bytes times row tiles: small enough to balance threads, large enough to hide taking a task.
constexpr size_t kTaskBytes = 32 << 10;

// A product's tasks: blocks of rows, times runs of strips.
struct Split {
  Split(const Context& context, const Matrix& matrix, int rows) : rows(rows), strips(StripCount(matrix)) {
    const StagingShape shape = context.kernels.staging_shape(matrix.format);
    const int threads = context.pool.threads();
    tile_rows = shape.tile_rows;
    row_tiles = CeilDiv(rows, tile_rows);
    const int tile_bytes = tile_rows * GroupCount(matrix) * shape.record_bytes;
    const int least_tiles = IsQuantized(matrix.format) ? 4 : CeilDiv(kLeastFloatRows, tile_rows);
    row_blocks = CeilDiv(row_tiles, Max(least_tiles, shape.block_bytes / tile_bytes));
    if (rows >= threads * kOwnRows) row_blocks = RoundUp(row_blocks, threads);
    strip_bytes = PanelsPerStrip(matrix) * PanelBytes(matrix);
    strips_per_task = Max<int>(1, kTaskBytes / (strip_bytes * CeilDiv(row_tiles, row_blocks)));
    tasks_per_block = CeilDiv(strips, strips_per_task);
  }

  int BlockStart(int64_t block) const { return Min<int>(rows, block * row_tiles / row_blocks * tile_rows); }
  Range Rows(int task) const { return {BlockStart(task / tasks_per_block), BlockStart(task / tasks_per_block + 1)}; }
  Range Strips(int task) const {
    const int first = task % tasks_per_block * strips_per_task;
    return {first, Min(strips, first + strips_per_task)};
  }

  int rows, tile_rows, row_tiles, row_blocks;
  int strips, strips_per_task, tasks_per_block;
  size_t strip_bytes;
};

void Reorder(const float* values, const int32_t* order, uint32_t width, float* reordered) {
  for (uint32_t i = 0; i < width; ++i) reordered[i] = static_cast<uint32_t>(order[i]) < width ? values[order[i]] : NAN;
}

}  // namespace

Staged ReserveStaged(const Context& context, Buffer& buffer, const Matrix& matrix, int rows) {
  const size_t records = static_cast<size_t>(rows) * GroupCount(matrix);
  const size_t bytes = records * context.kernels.staging_shape(matrix.format).record_bytes;
  return {buffer.Reserve<uint8_t>(bytes), matrix.format, rows, GroupCount(matrix)};
}

Staged Stage(Context& context, const float* input, int rows, const Norm& norm, const Matrix& matrix, Buffer* buffer) {
  const Staged staged = ReserveStaged(context, buffer ? *buffer : context.workspace.staged_input, matrix, rows);
  const int width = matrix.inputs;
  const ThreadScratch scratch = context.Scratch(matrix.input_order ? 2 * width : width);
  context.ForEachRow(rows, width, [&](int row, int thread) {
    const float* values = input + static_cast<size_t>(row) * width;
    if (norm.weight) {
      context.kernels.normalize(values, width, norm, scratch[thread]);
      values = scratch[thread];
    }
    if (matrix.input_order) {
      Reorder(values, matrix.input_order, width, scratch[thread] + width);
      values = scratch[thread] + width;
    }
    context.kernels.stage_row(values, width, staged, row);
  });
  return staged;
}

void Multiply(Context& context, const Product& product) {
  if (product.input.rows == 0) return;
  const Split split(context, product.matrix, product.input.rows);
  context.pool.Run(split.row_blocks * split.tasks_per_block,
                   [&](int task, int) { context.kernels.multiply(product, split.Rows(task), split.Strips(task)); });
}

void Foresee(Context& context, const Matrix& matrix, int rows) {
  if (rows == 0) return;
  const Split split(context, matrix, rows);
  // With several blocks of rows a product waits on arithmetic, not on memory.
  if (split.row_blocks > 1) return;
  context.pool.Foresee(matrix.tiles, split.strips_per_task * split.strip_bytes, split.tasks_per_block);
}

}  // namespace paddle_infer
