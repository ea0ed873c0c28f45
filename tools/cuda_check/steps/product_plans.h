// The ways to multiply by a model's quantised matrices.
#pragma once

#include "cuda/products.h"
#include "tools/cuda_check/steps/contest.h"
#include "tools/cuda_check/steps/device_copies.h"
#include "tools/cuda_check/steps/workloads.h"

namespace paddle_infer::check::steps {

// They go on past kMostWeightOnlyRows, to show where it belongs.
inline std::vector<int> ProductRows() {
  if (!OnHardware()) return {3, cuda::kMostWeightOnlyRows + 1};
  return {1, 8, 16, 32, 64, 96, 128, 192, 256, 512};
}

// The largest matrix both packed and unpacked, and its products.
inline size_t ProductBytes(const ModelShape& shape) {
  return size_t{4} * Max(shape.vocabulary, 2 * shape.inner) * (shape.width + 4 * ProductRows().back());
}

// The tiles from half to twice as tall as the chosen one, with each count of splits that leaves a split two groups
// and the card no more than a few rounds of blocks.
inline std::vector<cuda::ProductPlan> FittingPlans(const cuda::Card& card, const cuda::Linear& job,
                                                   cuda::ProductPlan chosen) {
  std::vector<cuda::ProductPlan> plans;
  const int height = cuda::kProductTiles[chosen.tile].rows;
  for (int tile = 0; tile < static_cast<int>(std::size(cuda::kProductTiles)); ++tile) {
    const auto [rows, outputs] = cuda::kProductTiles[tile];
    if (2 * rows < height || rows > 2 * height) continue;
    const int blocks = CeilDiv(job.rows, rows) * CeilDiv(PanelCount(job.matrix) * kPanel, outputs);
    for (int splits = 1; splits <= cuda::kMostProductSplits; ++splits) {
      const bool fits = job.matrix.inputs >= splits * 2 * kGroup && blocks * splits <= 8 * card.multiprocessors;
      if (splits == 1 || fits || (tile == chosen.tile && splits == chosen.splits)) plans.push_back({tile, splits});
    }
  }
  return plans;
}

inline std::vector<Entrant> ProductEntrants(const cuda::Resources& resources, const cuda::Linear& job) {
  const bool dense = job.rows > cuda::kMostWeightOnlyRows;
  const cuda::ProductPlan chosen = cuda::PlanProduct(resources.card(), job.matrix, job.rows);
  std::vector<Entrant> entrants = {{"dense", "", dense, [&] { cuda::MultiplyDensely(resources, job); }}};
  for (const cuda::ProductPlan plan : FittingPlans(resources.card(), job, chosen)) {
    const cuda::ProductTile tile = cuda::kProductTiles[plan.tile];
    entrants.push_back({"tile " + std::to_string(tile.rows) + " x " + std::to_string(tile.outputs),
                        "/" + std::to_string(plan.splits),
                        !dense && plan.tile == chosen.tile && plan.splits == chosen.splits,
                        [&, plan] { cuda::MultiplyWeightOnly(resources, job, plan); }});
  }
  return entrants;
}

// Each product has the bias, the activation and the type of output that it has in a step.
inline void JudgeProducts(Judge& judge, const ModelShape& shape, Format format) {
  constexpr const char* kNames[] = {"qkv", "attention output", "up", "down", "head"};
  const std::string model = shape.name + (" " + FormatName(format));
  for (int index = 0; index < kMatrixCount; ++index) {
    const Matrix sizes = shape.Matrices(format)[index];
    if (sizes.format != format) continue;
    DeviceCopies copies;
    const Matrix matrix = copies.Of(RandomMatrix(sizes, shape.like_phi && (index == kUp || index == kHead)));
    const cuda::Memory input = RandomBFloat16(static_cast<size_t>(ProductRows().back()) * matrix.inputs);
    for (const int rows : ProductRows()) {
      const bool wide = index == kHead || (index != kUp && rows <= cuda::kMostWeightOnlyRows);
      const ValuesBuffer output(static_cast<size_t>(rows) * matrix.outputs,
                                wide ? Element::kFloat32 : Element::kBFloat16);
      const cuda::Linear job = {{input.get(), Element::kBFloat16},
                                rows,
                                matrix,
                                index == kUp ? shape.InnerActivation() : Activation::kNone,
                                output.values()};
      Pool pool;
      const PoolResources resources(pool);
      const std::string count = ", " + std::to_string(rows) + (rows == 1 ? " row" : " rows");
      judge.Run({model + " " + kNames[index] + (matrix.gated ? " 2 x " : " ") + std::to_string(matrix.outputs) + " x " +
                     std::to_string(matrix.inputs) + count,
                 model + (index == kHead ? " head" : " layer") + count, ProductEntrants(resources, job), job.output,
                 static_cast<size_t>(rows), static_cast<size_t>(matrix.outputs)});
    }
  }
}

}  // namespace paddle_infer::check::steps
