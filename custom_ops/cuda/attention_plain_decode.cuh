// Attention for one token at a time without tensor cores: for float32, for heads too wide for them, and to check them.
// Query heads that share a KV head share the reads, and a sequence's keys are split among blocks whose results a second
// kernel combines.
#pragma once

#include <cstring>

#include "cuda/attention_pass.cuh"

namespace paddle_infer::cuda::attention {

// Eight neighbouring elements, moved 16 bytes at a time.
constexpr int kPackSize = 8;

template <typename T>
struct Pack {
  static constexpr int kVectors = kPackSize * sizeof(T) / sizeof(uint4);
  uint4 vectors[kVectors];

  __device__ static Pack At(const T* source) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) pack.vectors[i] = reinterpret_cast<const uint4*>(source)[i];
    return pack;
  }

  __device__ void WidenTo(float (&values)[kPackSize]) const {
    T elements[kPackSize];
    memcpy(static_cast<void*>(elements), vectors, sizeof(elements));
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[i] = Widen(elements[i]);
  }
};

constexpr int kDecodeWarps = 4;
constexpr int kDecodeThreads = kDecodeWarps * kWarp;
constexpr int kDecodeColumns = kWarp * kPackSize;  // Of the values. A wider head takes several blocks.
// More would spill registers. The blocks of a larger group run side by side, and share their reads through L2.
constexpr int kMostDecodeHeads = 4;
static_assert(kMostAttentionSplits <= kDecodeThreads, "a thread stands for a split when they are combined");
static_assert(kBlockTokens == kWarp, "a lane stands for a token of a cache block");

// What the splits leave for each [lone token][head][split]. With a single split there is nothing.
struct Splits {
  int count = 1;
  float* sums = nullptr;        // [padded size] of weighted values.
  float2* softmaxes = nullptr;  // The largest score, and the total weight.
};

// Gives each lane the products of its key of a cache block. Four lanes read four keys together, 64 bytes or more of
// a row at a time, and then trade their partial sums.
template <typename T, int kHeads>
__device__ __forceinline__ void MultiplyKeys(const float (&queries)[kHeads][kMaxHeadSize], const T* keys,
                                             int padded_size, int lane, float (&products)[kHeads]) {
  constexpr int kTeam = 4;
  [[maybe_unused]] constexpr int kRounds = kHeads == 1 && sizeof(T) == 2 ? 2 : 1;  // As many as registers allow.
  float sums[kHeads][kTeam] = {};
  const T* const rows = keys + lane / kTeam * kTeam * padded_size;
#pragma unroll kRounds
  for (int column = lane % kTeam * kPackSize; column < padded_size; column += kTeam * kPackSize) {
    float key[kTeam][kPackSize];
#pragma unroll
    for (int k = 0; k < kTeam; ++k) Pack<T>::At(rows + k * padded_size + column).WidenTo(key[k]);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      float query[kPackSize];
      Pack<float>::At(&queries[head][column]).WidenTo(query);
#pragma unroll
      for (int k = 0; k < kTeam; ++k) {
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) sums[head][k] += query[i] * key[k][i];
      }
    }
  }
  const auto trade = [lane](float low, float high, int bit) {
    return (lane & bit ? high : low) + __shfl_xor_sync(kAllLanes, lane & bit ? low : high, bit);
  };
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    const float low = trade(sums[head][0], sums[head][1], 1);
    const float high = trade(sums[head][2], sums[head][3], 1);
    products[head] = trade(low, high, 2);
  }
}

// Adds one pack of every `stride`-th value from `first` on. Only the `wanted` ones are read: the rest may be NaN.
template <typename T, int kHeads>
__device__ __forceinline__ void WeighValues(const float (&weights)[kHeads][kBlockTokens], const T* values,
                                            int padded_size, Range wanted, int first, int stride,
                                            float (&sums)[kHeads][kPackSize]) {
  constexpr int kBatch = 8 / Pack<T>::kVectors;  // Reads in flight.
#pragma unroll 1
  for (int start = first; start < Lesser(wanted.end, kBlockTokens); start += kBatch * stride) {
    Pack<T> packs[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int key = start + k * stride;
      packs[k] = Contains(wanted, key) ? Pack<T>::At(values + key * padded_size) : Pack<T>{};
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      float value[kPackSize];
      packs[k].WidenTo(value);
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        const float weight = weights[head][start + k * stride];
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) sums[head][i] += weight * value[i];
      }
    }
  }
}

// The grid is [lone tokens * runs of kHeads in a group, kv heads, slices of columns * splits]. Each warp keeps its own
// online softmax over the cache blocks that fall to it, and the warps merge at the end.
template <typename T, int kHeads>
__global__ void __launch_bounds__(kDecodeThreads, kHeads == 1 ? 5 : 3)
    DecodeSplit(const Pass pass, const Splits splits) {
  alignas(16) __shared__ float queries[kHeads][kMaxHeadSize];
  alignas(16) __shared__ float thread_sums[kDecodeThreads * kPackSize];
  __shared__ float weights[kDecodeWarps][kHeads][kBlockTokens];
  __shared__ float2 softmaxes[kDecodeWarps][kHeads];
  __shared__ PositionBias biases[kHeads];  // Registers are short.

  const int runs = gridDim.x / pass.route.lone_tokens, number = blockIdx.x / runs;
  const LoneToken lone = pass.LoneTokenAt(number);
  if (!lone.blocks) return;
  const Range visible = lone.visible;
  const int split = blockIdx.z % splits.count, first_column = blockIdx.z / splits.count * kDecodeColumns;
  const Range entries = SplitPlan(visible, splits.count, kDecodeWarps).Entries(split);
  if (entries.begin >= entries.end) return;

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, padded_size = pass.padded_size;
  const int kv_head = blockIdx.y, first_head = blockIdx.x % runs * kHeads;
  const int heads = Lesser(kHeads, pass.group - first_head);
  const T* const own_queries =
      static_cast<const T*>(pass.queries.data) + pass.QueryIndex(kv_head, lone.token, first_head);
#pragma unroll 1
  for (int i = threadIdx.x; i < padded_size; i += kDecodeThreads) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      queries[head][i] = head < heads ? Widen(own_queries[head * padded_size + i]) : 0;
    }
  }
  if (const int head = threadIdx.x; head < kHeads) {
    biases[head] = pass.BiasOf(kv_head * pass.group + first_head + Lesser(head, heads - 1), lone.index);
  }
  __syncthreads();

  // A row of values takes 8, 16 or 32 lanes, so a warp reads 4, 2 or 1 of them at once.
  const int row_lanes = padded_size <= 8 * kPackSize ? 8 : padded_size <= 16 * kPackSize ? 16 : kWarp;
  const int column = first_column + lane % row_lanes * kPackSize;
  const Scorer scorer(*pass.scale, pass.shape.soft_cap);
  float largest[kHeads], totals[kHeads] = {}, sums[kHeads][kPackSize] = {};
#pragma unroll
  for (int head = 0; head < kHeads; ++head) largest[head] = kNoScore;

#pragma unroll 1
  for (int entry = entries.begin + warp; entry < entries.end; entry += kDecodeWarps) {
    const int block = lone.blocks[entry];
    if (!pass.HasBlock(block)) {
#pragma unroll
      for (int head = 0; head < kHeads; ++head) totals[head] = NAN;
      break;
    }
    const T* const keys = static_cast<const T*>(pass.cache.data) + pass.KeysIndex(block, kv_head);
    const Range wanted = {visible.begin - entry * kBlockTokens, visible.end - entry * kBlockTokens};
    float products[kHeads];
    MultiplyKeys(queries, keys, padded_size, lane, products);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const float bias = pass.position_bias ? pass.BiasAt(biases[head], entry * kBlockTokens + lane) : 0;
      const float score = Contains(wanted, lane) ? scorer(products[head] + bias) : -INFINITY;
      const float next = ReduceWarp(fmaxf(largest[head], score), Largest{});
      const float decay = exp2f(largest[head] - next), weight = exp2f(score - next);
      largest[head] = next;
      totals[head] = totals[head] * decay + weight;
      weights[warp][head][lane] = weight;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[head][i] *= decay;
    }
    __syncwarp();
    if (column < padded_size) {
      WeighValues(weights[warp], keys + pass.BlockElements() + column, padded_size, wanted, lane / row_lanes,
                  kWarp / row_lanes, sums);
    }
    __syncwarp();
  }

#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head >= heads) break;
    const float total = ReduceWarp(totals[head], Sum{});
    if (lane == 0) softmaxes[warp][head] = make_float2(largest[head], total);
  }
  const int row_width = row_lanes * kPackSize, columns = Lesser(row_width, pass.shape.head_size - first_column);
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head >= heads) break;
    __syncthreads();
    float overall = kNoScore, total = 0;
    for (int w = 0; w < kDecodeWarps; ++w) overall = fmaxf(overall, softmaxes[w][head].x);
    for (int w = 0; w < kDecodeWarps; ++w) total += softmaxes[w][head].y * exp2f(softmaxes[w][head].x - overall);
    const float decay = exp2f(largest[head] - overall);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) thread_sums[threadIdx.x * kPackSize + i] = sums[head][i] * decay;
    __syncthreads();

    const size_t output = pass.OutputIndex(kv_head, lone.token, first_head + head) + first_column;
    const int query = number * pass.shape.heads + kv_head * pass.group + first_head + head;
    const size_t slot = static_cast<size_t>(query) * splits.count + split;
    if (splits.count > 1 && first_column == 0 && threadIdx.x == 0) splits.softmaxes[slot] = make_float2(overall, total);
#pragma unroll 1
    for (int i = threadIdx.x; i < columns; i += kDecodeThreads) {
      float sum = 0;
#pragma unroll 1
      for (int j = i; j < kDecodeThreads * kPackSize; j += row_width) sum += thread_sums[j];
      if (splits.count > 1) {
        splits.sums[slot * padded_size + first_column + i] = sum;
      } else {
        Write(pass.output, output + i, sum / total);
      }
    }
  }
}

// The grid is [lone tokens, heads].
__global__ void __launch_bounds__(kDecodeThreads) CombineSplits(const Pass pass, const Splits splits) {
  __shared__ float shares[kDecodeThreads];
  const LoneToken lone = pass.LoneTokenAt(blockIdx.x);
  if (!lone.blocks) return;
  const int used = SplitPlan(lone.visible, splits.count, kDecodeWarps).Used();
  const size_t first = (static_cast<size_t>(blockIdx.x) * pass.shape.heads + blockIdx.y) * splits.count;
  const size_t output = pass.OutputIndex(blockIdx.y / pass.group, lone.token, blockIdx.y % pass.group);
  const int own = threadIdx.x;
  const float2 softmax = own < used ? splits.softmaxes[first + own] : make_float2(kNoScore, 0);
  const float decay = exp2f(softmax.x - ReduceBlock(softmax.x, Largest{}));
  shares[own] = decay / ReduceBlock(softmax.y * decay, Sum{});
  __syncthreads();
  for (int i = threadIdx.x; i < pass.shape.head_size; i += kDecodeThreads) {
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < used; ++split)
      sum += splits.sums[(first + split) * pass.padded_size + i] * shares[split];
    Write(pass.output, output + i, sum);
  }
}

inline void DecodePlainly(const Resources& resources, const Pass& pass) {
  const Stream stream = resources.stream();
  const int heads = pass.group == 1 ? 1 : kMostDecodeHeads;
  const int blocks = pass.route.lone_tokens * pass.shape.kv_heads * CeilDiv(pass.group, heads);
  const int count =
      SplitCount(CeilDiv(8 * resources.card().multiprocessors, blocks), pass.step.table_width, kDecodeWarps);
  const size_t slots = count > 1 ? static_cast<size_t>(pass.route.lone_tokens) * pass.shape.heads * count : 0;
  const Rows partials = NewRows(resources, slots, pass.padded_size + 2, Element::kFloat32);
  const Splits splits = {count, partials.floats(),
                         reinterpret_cast<float2*>(partials.floats() + slots * pass.padded_size)};
  const dim3 grid(pass.route.lone_tokens * CeilDiv(pass.group, heads), pass.shape.kv_heads,
                  CeilDiv(pass.padded_size, kDecodeColumns) * splits.count);
  WithType(pass.cache.element, [&](auto element) {
    using T = decltype(element);
    const auto kernel = heads == 1 ? DecodeSplit<T, 1> : DecodeSplit<T, kMostDecodeHeads>;
    Launch(stream, kernel, grid, dim3(kDecodeThreads), pass, splits);
  });
  if (splits.count == 1) return;
  Launch(stream, CombineSplits, dim3(pass.route.lone_tokens, pass.shape.heads), dim3(kDecodeThreads), pass, splits);
}

}  // namespace paddle_infer::cuda::attention
