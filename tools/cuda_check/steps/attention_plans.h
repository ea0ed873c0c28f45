// The ways to do one layer's attention.
#pragma once

#include "cuda/attention.h"
#include "tools/cuda_check/steps/contest.h"
#include "tools/cuda_check/steps/step_indices.h"

namespace paddle_infer::check::steps {

// Those of --steps, with long contexts, where splits matter most, and with prefills between its two.
inline std::vector<Load> AttentionLoads() {
  if (!OnHardware()) return {{2, 150, 1}, {1, 0, 40}};
  std::vector<Load> loads = {{1, 4096, 1}, {16, 4096, 1}, {1, 32000, 1}};
  for (const Load& load : StepLoads()) loads.push_back(load);
  loads.insert(loads.end() - 1, {{1, 0, 1024}, {1, 0, 2048}});
  return loads;
}

// The cache, and a few copies of the longest step's rows.
inline size_t AttentionBytes(const ModelShape& shape) {
  const std::vector<Load> loads = AttentionLoads();
  const size_t cache_bytes = MostBlocks(loads) * shape.BlockBytes();
  return cache_bytes + size_t{32} * shape.width * loads.back().Rows();
}

inline std::vector<Entrant> AttentionEntrants(const cuda::Resources& resources, const cuda::PagedAttention& job,
                                              const Load& load) {
  const cuda::AttentionPlan chosen = cuda::PlanAttention(resources.card(), job);
  std::vector<Entrant> entrants;
  const auto enter = [&](const std::string& line, const std::string& column, const cuda::AttentionPlan& plan) {
    const bool is_chosen = plan.prefill_tile == chosen.prefill_tile && plan.decode_splits == chosen.decode_splits;
    entrants.push_back({line, column, is_chosen, [&, plan] { cuda::Attend(resources, job, plan); }});
  };
  enter("plain", "", {});
  if (load.Decodes()) {
    for (int splits = 1; splits <= cuda::kMostAttentionSplits; ++splits) {
      // 1 to 6, 8, 12, 16, 24, 32, 48 and 64, while each split has two blocks of the cache.
      const bool on_ladder = splits == 5 || 192 % splits == 0;
      if (splits != chosen.decode_splits && !(on_ladder && 2 * splits <= load.BlocksOfEach())) continue;
      enter("tensor cores", "/" + std::to_string(splits), {{}, splits});
    }
    return entrants;
  }
  const int least_depth = cuda::kPrefillTiles[chosen.prefill_tile.value()].depth;
  for (int tile = 0; tile < static_cast<int>(std::size(cuda::kPrefillTiles)); ++tile) {
    const auto [depth, rows] = cuda::kPrefillTiles[tile];
    if (depth < least_depth || depth > 2 * least_depth) continue;
    enter("tile " + std::to_string(depth) + " x " + std::to_string(rows), "", {tile, {}});
  }
  return entrants;
}

// The splits follow a table's width, which a decoding step's graph pads like this.
inline int TableWidth(const Load& load) {
  int width = 32;
  while (width < load.BlocksOfEach()) width *= 2;
  return load.Decodes() ? width : load.BlocksOfEach();
}

inline void JudgeAttention(Judge& judge, const ModelShape& shape) {
  const int qkv_width = shape.Matrices(Format::kBFloat16)[kQkv].outputs;
  for (const Load& load : AttentionLoads()) {
    const size_t rows = load.Rows();
    DeviceCopies copies;
    cuda::PagedAttention job;
    job.shape = shape.Attention();
    job.step = StepIndices(load, 1, TableWidth(load)).OnDevice(copies);
    job.qkv = {copies.Keep(RandomBFloat16(rows * qkv_width)), Element::kBFloat16};
    job.bias = shape.like_phi ? copies.Of(RandomFloats(qkv_width, 0.2f)) : nullptr;
    job.rotary_frequencies = copies.Of(shape.RotaryFrequencies());
    job.scale = copies.Of(std::vector<float>{shape.AttentionScale()});
    job.window = copies.Of(std::vector<int32_t>{0});
    job.cache = {copies.Keep(RandomBFloat16(load.Blocks() * shape.BlockBytes() / 2)), Element::kBFloat16};
    job.cache_blocks = load.Blocks();
    job.output = {copies.Keep(Allocate(2 * rows * shape.width)), Element::kBFloat16};
    Pool pool;
    const PoolResources resources(pool);
    const std::string title = shape.name + (" attention, " + load.Name());
    judge.Run(
        {title, title, AttentionEntrants(resources, job, load), job.output, rows, static_cast<size_t>(shape.width)});
  }
}

}  // namespace paddle_infer::check::steps
