// What a block of threads does to one row of scores: find its largest, and select from it without a sort.
//
// Every thread of the block must call each function, and gets the result. Amounts are integers, so their sums are
// exact, and the order of the atomic additions changes nothing.
#pragma once

#include "cuda/common.cuh"
#include "cuda/sampling.h"

namespace paddle_infer::cuda {

using Amount = unsigned long long;

constexpr int kMostRowThreads = 1024;

// It depends on the vocabulary alone, so that a row's sums do not depend on the batch.
inline unsigned RowThreads(int vocabulary) {
  unsigned threads = 2 * kWarp;
  while (threads < kMostRowThreads && threads * 32 < static_cast<unsigned>(vocabulary)) threads *= 2;
  return threads;
}

struct ScoreRow {
  const float* values = nullptr;  // Null if there is no such row.
  int size = 0;
  float largest = 0, log_sum = 0;

  __device__ float operator[](int token) const { return (values[token] - largest) - log_sum; }
};

__device__ inline ScoreRow LogitsRow(const ScoreRows& rows, int index) {
  if (index < 0 || index >= rows.logits_count) return {};
  return {rows.logits + static_cast<size_t>(index) * rows.vocabulary, rows.vocabulary};
}

__device__ inline ScoreRow RowAt(const ScoreRows& rows, int index) {
  if (index < 0) return {};
  if (index < rows.normalized_count) {
    const ScoreRow source = LogitsRow(rows, rows.normalized_sources[index]);
    return {source.values, source.size, rows.normalizers[2 * index], rows.normalizers[2 * index + 1]};
  }
  index -= rows.normalized_count;
  if (index < rows.edited_count) return {rows.edited + static_cast<size_t>(index) * rows.vocabulary, rows.vocabulary};
  return LogitsRow(rows, index - rows.edited_count);
}

// Calls visit(token, score) for tokens `stride` apart. Rows of an odd size are not aligned for vector reads, so it is
// several plain reads in flight at once that hide the memory's latency.
template <typename Visit>
__device__ void VisitScores(const ScoreRow& row, int first, int end, int stride, const Visit& visit) {
  constexpr int kInFlight = 8;
  int token = first;
  for (; token + (kInFlight - 1) * stride < end; token += kInFlight * stride) {
    float scores[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) scores[i] = row[token + i * stride];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) visit(token + i * stride, scores[i]);
  }
  for (; token < end; token += stride) visit(token, row[token]);
}

// Visits this thread's share of the row, in the order of the tokens.
template <typename Visit>
__device__ void VisitScores(const ScoreRow& row, const Visit& visit) {
  VisitScores(row, threadIdx.x, row.size, blockDim.x, visit);
}

// Integers in the order of the floats that they come from.
__device__ inline uint32_t OrderKey(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0f);  // Adding zero turns -0 into 0.
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The first of the largest scores' tokens, or -1 if a score is not finite or there is none.
__device__ inline int BestToken(const ScoreRow& row) {
  float largest = -INFINITY;
  uint32_t best = ~0u;
  bool finite = true;
  VisitScores(row, [&](int token, float score) {
    finite &= fabsf(score) < INFINITY;
    if (score > largest) largest = score, best = token;
  });
  const Amount rank = finite ? static_cast<Amount>(OrderKey(largest)) << 32 | ~best : ~Amount{0} << 32;
  return static_cast<int>(~static_cast<uint32_t>(ReduceBlock(rank, Largest{})));
}

// The item at which a running sum passes a target, and what the items before it leave of the target.
struct Crossing {
  int item;
  Amount left;
};

// `target_of` takes the sum of all `amount_of(item)`, and must return less than it.
template <typename AmountOf, typename TargetOf>
__device__ Crossing FindCrossing(int items, const AmountOf& amount_of, const TargetOf& target_of) {
  __shared__ Amount of_warps[kWarp];
  __shared__ Crossing found;
  const int thread = threadIdx.x, lane = thread % kWarp, warps = blockDim.x / kWarp;
  const int each = (items + blockDim.x - 1) / blockDim.x;
  const int first = thread * each, end = first + each < items ? first + each : items;
  Amount own = 0;
  for (int item = first; item < end; ++item) own += amount_of(item);
  Amount running = own;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Amount lower = __shfl_up_sync(kAllLanes, running, distance);
    if (lane >= distance) running += lower;
  }
  if (lane == kWarp - 1) of_warps[thread / kWarp] = running;
  if (thread == 0) found = {0, 0};
  __syncthreads();
  Amount before = running - own, total = 0;
  for (int warp = 0; warp < warps; ++warp) {
    if (warp < thread / kWarp) before += of_warps[warp];
    total += of_warps[warp];
  }
  const Amount target = target_of(total);
  if (before <= target && target - before < own) {
    Crossing crossing = {first, target - before};
    while (crossing.item < end - 1 && crossing.left >= amount_of(crossing.item)) {
      crossing.left -= amount_of(crossing.item++);
    }
    found = crossing;
  }
  __syncthreads();
  const Crossing crossing = found;
  __syncthreads();  // The next call writes to it.
  return crossing;
}

// Where the running sum of amount_of(score) passes the target, in the order of the tokens.
template <typename AmountOf, typename TargetOf>
__device__ int FindToken(const ScoreRow& row, const AmountOf& amount_of, const TargetOf& target_of) {
  __shared__ Amount of_stretches[kWarp];
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int stretch = (row.size + blockDim.x - 1) / blockDim.x * kWarp;
  const auto end_of = [&](int index) { return (index + 1) * stretch < row.size ? (index + 1) * stretch : row.size; };
  Amount sum = 0;
  VisitScores(row, warp * stretch + threadIdx.x % kWarp, end_of(warp), kWarp,
              [&](int, float score) { sum += amount_of(score); });
  sum = ReduceWarp(sum, Sum{});
  if (threadIdx.x % kWarp == 0) of_stretches[warp] = sum;
  __syncthreads();
  const Crossing coarse = FindCrossing(warps, [&](int index) { return of_stretches[index]; }, target_of);
  const int first = coarse.item * stretch;
  const Crossing fine = FindCrossing(
      end_of(coarse.item) - first, [&](int index) { return amount_of(row[first + index]); },
      [&](Amount) { return coarse.left; });
  return first + fine.item;
}

// Sums in two halves, since shared memory has a fast atomic addition only for 32 bits.
struct Histogram {
  static constexpr int kBits = 11;
  static constexpr int kBins = 1 << kBits;
  uint32_t low[kBins], high[kBins];

  __device__ void Add(int bin, Amount amount) {
    const uint32_t lower = static_cast<uint32_t>(amount);
    const bool carries = atomicAdd(&low[bin], lower) + lower < lower;
    const uint32_t higher = static_cast<uint32_t>(amount >> 32) + carries;
    if (higher) atomicAdd(&high[bin], higher);
  }

  __device__ Amount operator[](int bin) const { return static_cast<Amount>(high[bin]) << 32 | low[bin]; }
};

// The order key at which a running sum passes a target, and what the higher keys leave of the target.
struct Edge {
  uint32_t key;
  Amount left;
};

// Where the running sum of amount_of(score) passes the target, from the largest score down. Each of three passes over
// the row settles some bits of the key.
template <typename AmountOf, typename TargetOf>
__device__ Edge FindEdge(const ScoreRow& row, Histogram& histogram, const AmountOf& amount_of,
                         const TargetOf& target_of) {
  constexpr int kLast = Histogram::kBins - 1;
  Edge edge = {0, 0};
  uint32_t settled = 0;
  for (int unsettled = 32; unsettled > 0;) {
    unsettled = unsettled > Histogram::kBits ? unsettled - Histogram::kBits : 0;
    for (int bin = threadIdx.x; bin <= kLast; bin += blockDim.x) histogram.low[bin] = histogram.high[bin] = 0;
    __syncthreads();
    VisitScores(row, [&](int, float score) {
      const uint32_t key = OrderKey(score);
      if ((key & settled) != edge.key) return;
      if (const Amount amount = amount_of(score)) histogram.Add(key >> unsettled & kLast, amount);
    });
    __syncthreads();
    const Crossing crossing = FindCrossing(
        Histogram::kBins, [&](int rank) { return histogram[kLast - rank]; },
        [&](Amount total) { return settled ? edge.left : target_of(total); });
    edge = {edge.key | static_cast<uint32_t>(kLast - crossing.item) << unsettled, crossing.left};
    settled = ~0u << unsettled;
  }
  return edge;
}

// The key of the `count`th largest score. `left` is how many of the scores that tie with it rank before it.
__device__ inline Edge FindRank(const ScoreRow& row, Histogram& histogram, int count) {
  return FindEdge(
      row, histogram, [](float) { return Amount{1}; }, [&](Amount) { return static_cast<Amount>(count - 1); });
}

}  // namespace paddle_infer::cuda
