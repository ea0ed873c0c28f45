#include "cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/coarse_attention.h"

namespace paddle_infer {
namespace {

constexpr int kFewestTaskHeads = 3;  // With fewer, a task takes as long to read the cache as to multiply by it.

bool WantsAny(const Step& step, Range rows) {
  const int32_t* end = step.wanted_rows + step.wanted_count;
  const int32_t* found = std::lower_bound(step.wanted_rows, end, rows.begin);
  return found != end && *found < rows.end;
}

Range RowsOf(const Step& step, int sequence) { return {step.offsets[sequence], step.offsets[sequence + 1]}; }
int TokensOf(const Step& step, int sequence) { return step.offsets[sequence + 1] - step.offsets[sequence]; }

// About how many scores each head of a sequence has.
int64_t CostOf(const Step& step, int sequence) {
  const int64_t tokens = TokensOf(step, sequence);
  return tokens * (step.past_lengths[sequence] + tokens);
}

// Into how many parts to split the keys of a sequence that has one task for each KV head.
int KeyParts(const Step& step, int sequence, int64_t step_cost, int kv_heads, int threads) {
  constexpr int kTasksThatBalance = 4;  // For each thread.
  if (CostOf(step, sequence) * threads * kTasksThatBalance <= step_cost * kv_heads) return 1;
  const int even_parts = threads / std::gcd(kv_heads, threads);
  return Max(1, Min(even_parts, step.past_lengths[sequence] / kChunkKeys));
}

// Up to `tokens` tokens of a sequence, from `row` on.
AttentionTask TaskOf(const Step& step, int sequence, int row, int tokens, int kv_head, Range heads) {
  const Range rows = RowsOf(step, sequence);
  return {step.block_tables + static_cast<size_t>(sequence) * step.table_width,
          {row, Min(row + tokens, rows.end)},
          step.past_lengths[sequence] + row - rows.begin,
          step.prefix_lengths ? step.prefix_lengths[sequence] : 0,
          kv_head,
          heads};
}

void AddStoreTasks(const Step& step, int sequence, int kv_heads, std::vector<AttentionTask>& tasks) {
  const Range rows = RowsOf(step, sequence);
  // One task for each block, as a block's transposed keys share cache lines.
  for (int row = rows.begin, tokens; row < rows.end; row += tokens) {
    tokens = kBlockTokens - (step.past_lengths[sequence] + row - rows.begin) % kBlockTokens;
    for (int head = 0; head < kv_heads; ++head) tasks.push_back(TaskOf(step, sequence, row, tokens, head, {}));
  }
}

const int32_t* CrossBlocksOf(const Step& step, size_t sequence) {
  return step.cross_block_tables + sequence * step.cross_table_width;
}

// As the beams and samples of one prompt do.
bool ShareCrossBlocks(const Step& step, int first, int second) {
  const int32_t* blocks = CrossBlocksOf(step, first);
  const int length = step.cross_lengths[first];
  return length == step.cross_lengths[second] &&
         std::equal(blocks, blocks + CeilDiv(length, kBlockTokens), CrossBlocksOf(step, second));
}

}  // namespace

AttentionPlan::AttentionPlan(const Step& step, const AttentionShape& shape, int threads, bool wanted_only,
                             const CoarseKernels* coarse)
    : step_(step), coarse_(coarse) {
  const int shared = shape.heads / shape.kv_heads;
  int64_t step_cost = 0;
  for (int sequence = 0; sequence < step.sequences; ++sequence) step_cost += CostOf(step, sequence);

  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    if (coarse && SuitsCoarseAttention(step, sequence)) continue;
    // Query heads that share a KV head go together. If that leaves threads with nothing to do, their keys are
    // split, and if there are too few of those, the heads.
    const bool one_task =
        TokensOf(step, sequence) <= kMaxQueryRows / shared && (!wanted_only || WantsAny(step, RowsOf(step, sequence)));
    const int parts = one_task ? KeyParts(step, sequence, step_cost, shape.kv_heads, threads) : 1;
    const int head_groups = Min(threads / parts / Max(1, step.tokens) / shape.kv_heads, shared / kFewestTaskHeads);
    const int heads = CeilDiv(shared, Max(CeilDiv(shared, kMaxQueryRows), head_groups));
    const bool stores = one_task && heads == shared;
    if (!stores) AddStoreTasks(step, sequence, shape.kv_heads, store_tasks_);
    AddQueryTasks(step, sequence, shape, {heads, parts, stores}, wanted_only);
  }
}

void AttentionPlan::AddQueryTasks(const Step& step, int sequence, const AttentionShape& shape, Division division,
                                  bool wanted_only) {
  const int shared = shape.heads / shape.kv_heads;
  const int task_tokens = kMaxQueryRows / division.heads;
  const int tokens = TokensOf(step, sequence);
  const size_t chunks = CeilDiv(step.past_lengths[sequence] + tokens, kChunkKeys);
  for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
    const int heads_end = (kv_head + 1) * shared;
    const bool next_sequence_follows = kv_head == shape.kv_heads - 1 && sequence < step.sequences - 1;
    // Later tokens see more keys. They go first, so that short tasks are left to even out the threads.
    for (int tile = CeilDiv(tokens, task_tokens) - 1; tile >= 0; --tile) {
      for (int head = kv_head * shared; head < heads_end; head += division.heads) {
        AttentionTask task = TaskOf(step, sequence, step.offsets[sequence] + tile * task_tokens, task_tokens, kv_head,
                                    {head, Min(head + division.heads, heads_end)});
        if (wanted_only && !WantsAny(step, task.rows)) continue;
        if (next_sequence_follows) task.next_blocks = task.blocks + step.table_width;
        if (division.parts > 1) {
          const size_t floats = chunks * tokens * division.heads * SummaryFloats(shape.head_size);
          task.split = &splits_.emplace_back(division.parts, floats);
        }
        for (; task.part < division.parts; ++task.part) {
          query_tasks_.push_back({task, division.stores && task.part == division.parts - 1});
        }
      }
    }
  }
}

void AttentionPlan::Run(Context& context, const AttentionLayer& layer) const {
  if (coarse_) AttendCoarsely(context, *coarse_, step_, layer);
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

CrossAttentionPlan::CrossAttentionPlan(const Step& step, const AttentionShape& shape, bool wanted_only) {
  const auto first_row = [&](int sequence) -> int {
    const int32_t *wanted = step.wanted_rows, token = step.offsets[sequence];
    return wanted_only ? std::lower_bound(wanted, wanted + step.wanted_count, token) - wanted : token;
  };
  const int shared = shape.heads / shape.kv_heads;
  const int heads = Min(shared, kMaxQueryRows), tokens = kMaxQueryRows / heads;
  for (int first = 0, end = 0; first < step.sequences; first = end) {
    // Neighbours with the same blocks go together, so that those are read once.
    while (end < step.sequences && ShareCrossBlocks(step, first, end)) ++end;
    const Range rows = {first_row(first), first_row(end)};
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      const int heads_end = (kv_head + 1) * shared;
      for (int row = rows.begin; row < rows.end; row += tokens) {
        for (int head = kv_head * shared; head < heads_end; head += heads) {
          tasks_.push_back({CrossBlocksOf(step, first),
                            {row, Min(row + tokens, rows.end)},
                            kBeforeAllKeys,
                            step.cross_lengths[first],
                            kv_head,
                            {head, Min(head + heads, heads_end)}});
          if (kv_head < shape.kv_heads - 1 || end == step.sequences) continue;
          tasks_.back().next_blocks = CrossBlocksOf(step, end);
        }
      }
    }
  }
}

void CrossAttentionPlan::Run(Context& context, const AttentionLayer& layer) const {
  const ThreadScratch scratch = context.Scratch(AttentionScratchFloats(layer.shape.head_size));
  context.pool.Run(tasks_.size(),
                   [&](int task, int thread) { context.kernels.attend(layer, tasks_[task], scratch[thread]); });
}

void WriteCache(Context& context, const CacheWrite& write) {
  AttentionLayer layer;
  layer.shape = {0, write.kv_heads, write.head_size};  // They read as fused rows with no query heads.
  layer.qkv = write.keys_and_values;
  layer.cache = write.cache;
  layer.cache_format = write.cache_format;
  std::vector<AttentionTask> tasks;
  for (int sequence = 0; sequence < write.step.sequences; ++sequence) {
    AddStoreTasks(write.step, sequence, write.kv_heads, tasks);
  }
  context.pool.Run(tasks.size(), [&](int task, int) { context.kernels.store_keys_and_values(layer, tasks[task]); });
}

void ComputeRotations(Context& context, const Step& step, const Transformer& transformer, float* rotations) {
  constexpr int kCostPerAngle = 32;
  const int count = transformer.attention.rotary_size / 2;
  const float *axes = transformer.rotary_axes, *long_frequencies = transformer.long_rotary_frequencies;
  context.ForEachRow(step.tokens, count * kCostPerAngle, [&](size_t row, int) {
    float* cosines = rotations + row * 2 * count;
    for (int i = 0; i < count; ++i) {
      const int32_t position =
          axes ? step.rotary_positions[row * step.axis_count + static_cast<int>(axes[i])] : step.positions[row];
      const float angle = long_frequencies && position < 0 ? (-1 - position) * long_frequencies[i]
                                                           : position * transformer.rotary_frequencies[i];
      cosines[i] = std::cos(angle) * transformer.rotary_scale;
      cosines[count + i] = std::sin(angle) * transformer.rotary_scale;
    }
  });
}

}  // namespace paddle_infer
