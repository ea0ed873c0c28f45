#include "cpu/attention.h"

#include <algorithm>
#include <cmath>

namespace paddle_infer {
namespace {

bool WantsAny(const Step& step, Range rows) {
  const int32_t* end = step.wanted_rows + step.wanted_count;
  const int32_t* found = std::lower_bound(step.wanted_rows, end, rows.begin);
  return found != end && *found < rows.end;
}

}  // namespace

AttentionPlan::AttentionPlan(const Step& step, const AttentionShape& shape, int threads, bool wanted_only) {
  // Query heads that share a KV head go together, unless that leaves threads with nothing to do.
  const int shared = shape.heads / shape.kv_heads;
  const int splits = Max(CeilDiv(shared, kMaxQueryRows), threads / Max(1, step.tokens * shape.kv_heads));
  const int task_heads = CeilDiv(shared, splits);
  const int task_tokens = kMaxQueryRows / task_heads;

  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    const Range rows = {step.offsets[sequence], step.offsets[sequence + 1]};
    const int32_t* blocks = step.block_tables + static_cast<size_t>(sequence) * step.table_width;
    const auto index_of = [&](int row) { return step.past_lengths[sequence] + row - rows.begin; };
    const bool single_task =
        task_heads == shared && rows.end - rows.begin <= task_tokens && (!wanted_only || WantsAny(step, rows));
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      const auto task_of = [&](int begin, int end, Range heads) {
        return AttentionTask{
            blocks, {begin, Min(end, rows.end)}, index_of(begin), step.prefix_lengths[sequence], kv_head, heads};
      };
      // One task for each block, as a block's transposed keys share cache lines.
      for (int row = rows.begin; row < rows.end && !single_task; row = store_tasks_.back().rows.end) {
        store_tasks_.push_back(task_of(row, row + kBlockTokens - index_of(row) % kBlockTokens, {}));
      }
      const int heads_end = (kv_head + 1) * shared;
      for (int row = rows.begin; row < rows.end; row += task_tokens) {
        for (int head = kv_head * shared; head < heads_end; head += task_heads) {
          const AttentionTask task = task_of(row, row + task_tokens, {head, Min(head + task_heads, heads_end)});
          if (!wanted_only || WantsAny(step, task.rows)) query_tasks_.push_back({task, single_task});
        }
      }
    }
  }
}

void AttentionPlan::Run(Context& context, const AttentionLayer& layer) const {
  const Kernels& kernels = context.kernels;
  const ThreadScratch scratch = context.Scratch(AttentionScratchFloats(layer.shape.head_size));
  context.pool.Run(store_tasks_.size(),
                   [&](int task, int) { kernels.store_keys_and_values(layer, store_tasks_[task]); });
  context.pool.Run(query_tasks_.size(), [&](int task, int thread) {
    const QueryTask& query = query_tasks_[task];
    if (query.stores) kernels.store_keys_and_values(layer, query.task);
    kernels.attend(layer, query.task, scratch[thread]);
  });
}

void ComputeRotations(Context& context, const Step& step, const float* frequencies, int count, float scale,
                      float* rotations) {
  constexpr int kCostPerAngle = 32;
  context.ForEachRow(step.tokens, count * kCostPerAngle, [&](int row, int) {
    float* cosines = rotations + static_cast<size_t>(row) * 2 * count;
    for (int i = 0; i < count; ++i) {
      const float angle = step.positions[row] * frequencies[i];
      cosines[i] = std::cos(angle) * scale;
      cosines[count + i] = std::sin(angle) * scale;
    }
  });
}

}  // namespace paddle_infer
