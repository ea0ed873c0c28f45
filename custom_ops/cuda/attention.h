// Attention over a paged cache, and to a given memory.
#pragma once

#include "cpu/cross_attention.h"
#include "cpu/step.h"
#include "cuda/types.h"

namespace paddle_infer::cuda {

// One layer. Its cache is [blocks][kv head][keys, values][32 tokens][head size, padded to kHeadAlignment].
struct PagedAttention {
  AttentionShape shape;
  Step step;
  Values qkv;                   // [tokens, (heads + 2 * kv heads) * head size]
  const float* bias = nullptr;  // Of `qkv`.
  Norm query_norm;
  Norm key_norm;
  const float* rotary_frequencies = nullptr;  // [rotary size / 2]
  float rotary_scale = 1;
  const float* scale = nullptr;     // One number, on the device like the other weights.
  const int32_t* window = nullptr;  // Likewise. 0: none.
  Values cache;
  int cache_blocks = 0;
  bool wanted_only = false;  // Rows that the step does not want are cached, but may be left without an output.
  Values output;             // [tokens, heads * head size]
  void* scratch = nullptr;   // Of AttentionScratchBytes, in any state.
};

size_t AttentionScratchBytes(const AttentionShape& shape, const Step& step);

// Adds the bias, applies the norms and rotary, writes the step's keys and values to the cache, and attends.
// A token gets NaN if its sequence's offsets or lengths make no sense, or if it sees a block outside the cache.
void Attend(Stream stream, const PagedAttention& job);

// `scale` is on the device, and takes the place of `job.scale`. A span outside the memory gives NaN.
void AttendToMemory(Stream stream, const CrossAttention& job, const float* scale, int memory_rows, float* output);

}  // namespace paddle_infer::cuda
