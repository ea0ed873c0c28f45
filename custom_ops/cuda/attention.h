// Attention over a paged cache, and to a given memory.
#pragma once

#include <optional>

#include "core/cache_write.h"
#include "core/cross_attention.h"
#include "core/step.h"
#include "cuda/resources.h"

namespace paddle_infer::cuda {

// One layer. Its cache is [blocks][kv head][keys, values][32 tokens][head size, padded to kHeadAlignment].
struct PagedAttention {
  AttentionShape shape;
  Step step;
  // If set, `qkv` has only queries, nothing is cached, and a token sees all of its sequence's cross blocks.
  bool cross = false;
  Values qkv;                   // [tokens, (heads + 2 * kv heads) * head size]
  const float* bias = nullptr;  // Of `qkv`.
  Norm query_norm;
  Norm key_norm;
  const float* rotary_frequencies = nullptr;       // [rotary size / 2]
  const float* long_rotary_frequencies = nullptr;  // Likewise, or null. The position -1 - n stands for its n.
  const float* rotary_axes = nullptr;              // Likewise, or null. An axis that the step does not have gives NaN.
  float rotary_scale = 1;
  const float* scale = nullptr;          // One number, on the device like the other weights.
  const int32_t* window = nullptr;       // Likewise. Null or 0: none.
  const float* position_bias = nullptr;  // Optional; see AttentionShape. With it, the scale must not be 0.
  Values cache;
  int cache_blocks = 0;
  bool wanted_only = false;  // Rows that the step does not want are cached, but may be left without an output.
  Values output;             // [tokens, heads * head size]
};

// What one block of the tensor-core prefill takes. A head is padded with zeros to the least depth that holds it.
struct PrefillTile {
  int depth;
  int rows;  // Queries: each token has one for each head that shares the KV head.
};
constexpr PrefillTile kPrefillTiles[] = {{64, 64},   {64, 128}, {96, 128},         {128, 64},
                                         {128, 128}, {256, 64}, {kMaxHeadSize, 32}};
constexpr int kMostAttentionSplits = 64;

// The plain kernels compute in float32, for any cache and head. They run wherever a plan has no other.
struct AttentionPlan {
  std::optional<int> prefill_tile;   // Among kPrefillTiles.
  std::optional<int> decode_splits;  // On tensor cores, with each token's keys split among up to so many blocks.
};

// Tensor cores for whatever the step has and they can do: 16-bit caches, and in decoding heads of up to 256.
AttentionPlan PlanAttention(const Card& card, const PagedAttention& job);

// Adds the bias, applies the norms and rotary, writes the step's keys and values to the cache, and attends.
// A token gets NaN if its sequence's offsets or lengths make no sense, or if it sees a block outside the cache.
// A sequence must not read a block that another one writes in the same step.
void Attend(const Resources& resources, const PagedAttention& job, const AttentionPlan& plan);

// Skips a token whose offsets, length or block make no sense.
void WriteCache(Stream stream, const CacheWrite& write);

// `scale` is on the device, and takes the place of `job.scale`. A span outside the memory gives NaN.
void AttendToMemory(Stream stream, const CrossAttention& job, const float* scale, int memory_rows, float* output);

}  // namespace paddle_infer::cuda
