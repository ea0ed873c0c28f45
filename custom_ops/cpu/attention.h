// Plans a step's attention once, for all layers: which tokens, heads and keys make a task.
#pragma once

#include <deque>
#include <vector>

#include "core/cache_write.h"
#include "core/transformer.h"
#include "cpu/context.h"

namespace paddle_infer {

class AttentionPlan {
 public:
  // With `wanted_only`, rows that the step does not want are cached but may be left without an output.
  // With `coarse`, the sequences that suit those kernels take them, and are not cached.
  AttentionPlan(const Step& step, const AttentionShape& shape, int threads, bool wanted_only,
                const CoarseKernels* coarse);

  // Writes the step's keys and values to the cache, and attends.
  void Run(Context& context, const AttentionLayer& layer) const;

 private:
  struct QueryTask {
    AttentionTask task;
    bool stores;  // No other task reads what it caches, so that needs no earlier pass.
  };

  // A split that owns its summaries.
  struct Split : AttentionSplit {
    Split(int parts, size_t floats) : AttentionSplit{parts, 0, nullptr} { summaries = memory.Reserve<float>(floats); }
    Buffer memory;
  };

  // How a sequence's work is divided.
  struct Division {
    int heads;    // In one task.
    int parts;    // Of the keys.
    bool stores;  // The query tasks write the cache.
  };

  void AddQueryTasks(const Step& step, int sequence, const AttentionShape& shape, Division division, bool wanted_only);

  const Step& step_;
  const CoarseKernels* const coarse_;
  std::deque<Split> splits_;  // Tasks point into it.
  std::vector<AttentionTask> store_tasks_;
  std::vector<QueryTask> query_tasks_;
};

// Plans attention to the step's cross blocks. The queries are a row for each token or, with `wanted_only`, for each
// wanted one.
class CrossAttentionPlan {
 public:
  CrossAttentionPlan(const Step& step, const AttentionShape& shape, bool wanted_only);

  void Run(Context& context, const AttentionLayer& layer) const;

 private:
  std::vector<AttentionTask> tasks_;
};

void WriteCache(Context& context, const CacheWrite& write);

// Fills [tokens, rotary size] with the cosines and then the sines of position * frequency, times the rotary scale.
void ComputeRotations(Context& context, const Step& step, const Transformer& transformer, float* rotations);

}  // namespace paddle_infer
