// Reads heads out of the fused QKV rows, finishes them, and writes the keys and values into the paged cache.
#pragma once

#include "cuda/attention_pass.cuh"

namespace paddle_infer::cuda::attention {

constexpr int kStoreWarps = 8;

// Each lane touches only its own elements.
__device__ inline void NormalizeHead(const Norm& norm, int size, int lane, float* head) {
  float mean = 0;
  if (norm.centered) {
    for (int i = lane; i < size; i += kWarp) mean += head[i];
    mean = ReduceWarp(mean, Sum{}) / size;
  }
  float squares = 0;
  for (int i = lane; i < size; i += kWarp) squares += (head[i] - mean) * (head[i] - mean);
  const float factor = 1 / sqrtf(ReduceWarp(squares, Sum{}) / size + norm.epsilon);
  for (int i = lane; i < size; i += kWarp) {
    head[i] = (head[i] - mean) * factor * norm.weight[i] + (norm.bias ? norm.bias[i] : 0);
  }
}

// The grid is [tokens, heads of all three kinds / kStoreWarps], and a warp takes a head.
__global__ void __launch_bounds__(kStoreWarps* kWarp) StoreHeads(const Pass pass) {
  __shared__ float cosines[kMaxHeadSize / 2];
  __shared__ float sines[kMaxHeadSize / 2];
  __shared__ float heads[kStoreWarps][kMaxHeadSize];
  const AttentionShape& shape = pass.shape;
  const int token = blockIdx.x, lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int size = shape.head_size, half = shape.rotary_size / 2;

  // The angle is rounded to float32 as on the CPU, and reduced exactly: __sincosf is far off at large positions.
  for (int i = threadIdx.x; i < half; i += blockDim.x) {
    const float angle = pass.step.positions[token] * pass.rotary_frequencies[i];
    cosines[i] = cosf(angle) * pass.rotary_scale;
    sines[i] = sinf(angle) * pass.rotary_scale;
  }
  __syncthreads();

  const int head_index = blockIdx.y * kStoreWarps + warp, head_count = shape.heads + 2 * shape.kv_heads;
  if (head_index >= head_count) return;
  const bool is_query = head_index < shape.heads, is_value = head_index >= shape.heads + shape.kv_heads;
  float* const head = heads[warp];
  const size_t input = (static_cast<size_t>(token) * head_count + head_index) * size;
  for (int i = lane; i < size; i += kWarp) {
    head[i] = Read(pass.qkv, input + i) + (pass.bias ? pass.bias[head_index * size + i] : 0);
  }
  const Norm norm = is_query ? pass.query_norm : pass.key_norm;
  if (norm.weight && !is_value) NormalizeHead(norm, size, lane, head);
  __syncwarp();

  const Sequence sequence = pass.SequenceAt(pass.SequenceOf(token));
  const bool placed = Contains({0, sequence.tokens}, token - sequence.first_token) && pass.route.Serves(sequence);
  size_t first;
  if (is_query) {
    first = pass.QueryIndex(head_index / pass.group, token, head_index % pass.group);
    // No later kernel answers for a token that belongs to no sound sequence.
    const size_t output = pass.OutputIndex(head_index / pass.group, token, head_index % pass.group);
    for (int i = lane; !placed && i < size; i += kWarp) Write(pass.output, output + i, NAN);
  } else {
    if (!placed) return;
    const int index = sequence.past_length + token - sequence.first_token;
    const int block = sequence.blocks[index / kBlockTokens];
    if (!pass.HasBlock(block)) return;
    first = pass.KeysIndex(block, (head_index - shape.heads) % shape.kv_heads) + (is_value ? pass.BlockElements() : 0) +
            index % kBlockTokens * pass.padded_size;
  }

  const Values target = is_query ? pass.queries : pass.cache;
  for (int i = lane; i < pass.padded_size; i += kWarp) {
    float value = i < size ? head[i] : 0;
    if (!is_value && i < half) {
      value = value * cosines[i] - head[i + half] * sines[i];
    } else if (!is_value && i < 2 * half) {
      value = value * cosines[i - half] + head[i - half] * sines[i - half];
    }
    Write(target, first + i, value);
  }
}

inline void Store(Stream stream, const Pass& pass) {
  const dim3 grid(pass.step.tokens, CeilDiv(pass.shape.heads + 2 * pass.shape.kv_heads, kStoreWarps));
  Launch(stream, StoreHeads, grid, dim3(kStoreWarps * kWarp), pass);
}

}  // namespace paddle_infer::cuda::attention
