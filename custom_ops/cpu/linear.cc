#include "cpu/linear.h"

namespace paddle_infer {
namespace {

// A block of staged rows stays in a core's L2 cache while the weights stream past it.
constexpr int kRowBlockBytes = 192 << 10;
// With this many rows for each thread, reading all weights costs a thread less than reading others' rows.
constexpr int kOwnRows = 96;
// Weight bytes times row tiles: small enough to balance threads, large enough to hide taking a task.
constexpr size_t kTaskBytes = 32 << 10;

}  // namespace

Staged ReserveStaged(const Context& context, Buffer& buffer, const Matrix& matrix, int rows) {
  const size_t records = static_cast<size_t>(rows) * GroupCount(matrix);
  const size_t bytes = records * context.kernels.staging_shape(matrix.format).record_bytes;
  return {buffer.Reserve<uint8_t>(bytes), matrix.format, rows, GroupCount(matrix)};
}

Staged Stage(Context& context, const float* input, int rows, const Norm& norm, const Matrix& matrix, Buffer* buffer) {
  const Staged staged = ReserveStaged(context, buffer ? *buffer : context.workspace.staged_input, matrix, rows);
  const int width = matrix.inputs;
  const ThreadScratch normalized = context.Scratch(width);
  context.ForEachRow(rows, width, [&](int row, int thread) {
    const float* values = input + static_cast<size_t>(row) * width;
    if (norm.weight) context.kernels.normalize(values, width, norm, normalized[thread]);
    context.kernels.stage_row(norm.weight ? normalized[thread] : values, width, staged, row);
  });
  return staged;
}

void Multiply(Context& context, const Product& product) {
  const Matrix& matrix = product.matrix;
  const int rows = product.input.rows;
  if (rows == 0) return;
  const StagingShape shape = context.kernels.staging_shape(matrix.format);
  const int threads = context.pool.threads();
  const int row_tiles = CeilDiv(rows, shape.tile_rows);
  const int tile_bytes = shape.tile_rows * GroupCount(matrix) * shape.record_bytes;
  int row_blocks = CeilDiv(row_tiles, Max(4, kRowBlockBytes / tile_bytes));
  if (rows >= threads * kOwnRows) row_blocks = RoundUp(row_blocks, threads);

  const size_t strip_work = PanelsPerStrip(matrix) * PanelBytes(matrix) * CeilDiv(row_tiles, row_blocks);
  const int strips = StripCount(matrix);
  const int strips_per_task = Max<int>(1, kTaskBytes / strip_work);
  const int tasks_per_block = CeilDiv(strips, strips_per_task);
  const auto block_start = [&](int64_t block) {
    return Min<int>(rows, block * row_tiles / row_blocks * shape.tile_rows);
  };
  context.pool.Run(row_blocks * tasks_per_block, [&](int task, int) {
    const int block = task / tasks_per_block;
    const int strip = task % tasks_per_block * strips_per_task;
    context.kernels.multiply(product, {block_start(block), block_start(block + 1)},
                             {strip, Min(strips, strip + strips_per_task)});
  });
}

}  // namespace paddle_infer
