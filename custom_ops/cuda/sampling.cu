#include "cuda/sampling.h"
#include "cuda/selection.cuh"

namespace paddle_infer::cuda {
namespace {

// The likeliest token's weight. The weights of 2^24 tokens then sum to less than 2^64, and a token is never drawn if
// it is 10^12 times less likely.
constexpr float kFullWeight = 0x1p39f;

__device__ bool IsValid(const DrawFields& draw) {
  return draw.row >= 0 && draw.row < 0x1p31 && draw.temperature >= 0 && draw.top_k >= 0 && draw.top_p > 0 &&
         draw.top_p <= 1 && draw.min_p >= 0 && draw.min_p <= 1 && draw.uniform >= 0 && draw.uniform < 1;
}

__device__ Amount Below(Amount total, double wanted) {
  const Amount amount = static_cast<Amount>(wanted);
  return amount < total ? amount : total - 1;
}

__device__ int Sample(const ScoreRow& row, float largest, const DrawFields& draw) {
  __shared__ Histogram histogram;
  // Clamped to what a float holds, and its inverse too.
  const float slope = 1.44269504f / static_cast<float>(fmin(fmax(draw.temperature, 1e-30), 1e30));
  uint32_t lowest_key = 0;
  float lowest_weight = 0;
  const auto weight_of = [&](float score) {
    const float weight = exp2f((score - largest) * slope);
    const bool kept = OrderKey(score) >= lowest_key && weight >= lowest_weight;
    return kept ? static_cast<Amount>(weight * kFullWeight + 0.5f) : 0;
  };
  if (draw.top_k >= 1 && draw.top_k < row.size) lowest_key = FindRank(row, histogram, static_cast<int>(draw.top_k)).key;
  if (const float top_p = static_cast<float>(fmax(draw.top_p, 1e-30)); top_p < 1) {
    const auto just_short = [&](Amount total) { return Below(total, ceil(static_cast<double>(total) * top_p) - 1); };
    lowest_key = FindEdge(row, histogram, weight_of, just_short).key;
  }
  lowest_weight = static_cast<float>(draw.min_p);
  return FindToken(row, weight_of, [&](Amount total) { return Below(total, draw.uniform * total); });
}

// A block for each draw.
__global__ void __launch_bounds__(kMostRowThreads, 1)
    DrawKernel(ScoreRows rows, const DrawFields* draws, int32_t* tokens) {
  const DrawFields& draw = draws[blockIdx.x];
  const ScoreRow row = IsValid(draw) ? RowAt(rows, static_cast<int>(draw.row)) : ScoreRow{};
  int token = BestToken(row);
  if (token >= 0 && draw.temperature > 0) token = Sample(row, row[token], draw);
  if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}

}  // namespace

void DrawTokens(Stream stream, const ScoreRows& rows, const DrawFields* draws, int count, int32_t* tokens) {
  Launch(stream, DrawKernel, count, RowThreads(rows.vocabulary), rows, draws, tokens);
}

}  // namespace paddle_infer::cuda
