// A tile of attention in float32 arithmetic, with an online softmax, for any head size and any source of rows.
#pragma once

#include "cuda/attention_pass.cuh"

namespace paddle_infer::cuda::attention {

// The threads form a square. Each has 4 queries, and for them 4 keys of a tile and 2 quads of output columns.
constexpr int kSide = 16;
constexpr int kFloatThreads = kSide * kSide;
constexpr int kQuad = 4;
constexpr int kTileRows = kSide * kQuad;
constexpr int kTileKeys = kTileRows;              // They are staged together.
constexpr int kFloatColumns = 2 * kSide * kQuad;  // A wider head takes several blocks.

__device__ inline float4& QuadAt(float* first) { return *reinterpret_cast<float4*>(first); }

__device__ inline void AddScaled(float factor, float4 quad, float4& sum) {
  sum = make_float4(sum.x + factor * quad.x, sum.y + factor * quad.y, sum.z + factor * quad.z, sum.w + factor * quad.w);
}

// Combines the values of the kSide threads that share a query.
template <typename Combine>
__device__ float ReduceSide(float value, Combine combine) {
  for (int distance = kSide / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Computes the output columns of slice blockIdx.z. A source has:
//   rows, head_size, keys        how many queries, their size, and the keys that any of them sees
//   VisibleKeys(row), BiasOf(row), Bias(what BiasOf gave, key)    to add to their product
//   PrepareKeys(start)           called by all threads, between barriers, before a tile of keys is read
//   Query(row, column), Key(key, column), Value(key, column)    four elements, with zeros beyond the head
//   Store(row, column, value)
template <typename Source>
__device__ __forceinline__ void AttendInFloats(const Source& source, const Scorer& scorer) {
  constexpr int kChunk = 32;  // Columns of the queries and keys, or rows of the values, that are staged at a time.
  constexpr int kChunkStride = kChunk + kQuad, kWeightsStride = kTileKeys + kQuad;  // Against bank conflicts.
  alignas(16) __shared__ float staged[2 * kTileRows * kChunkStride];
  alignas(16) __shared__ float weights[kTileRows * kWeightsStride];
  __shared__ Range visible[kTileRows];  // Registers are short.
  __shared__ PositionBias biases[kTileRows];
  static_assert(kChunk * kFloatColumns <= 2 * kTileRows * kChunkStride);
  float* const queries = staged;
  float* const keys = staged + kTileRows * kChunkStride;
  float* const values = staged;

  const int x = threadIdx.x % kSide, first_row = threadIdx.x / kSide * kQuad;
  const int size = source.head_size, first_column = blockIdx.z * kFloatColumns;
  const bool warp_has_rows = static_cast<int>(threadIdx.x / kWarp * (kWarp / kSide) * kQuad) < source.rows;
  const float4 zeros = make_float4(0, 0, 0, 0);
  if (const int row = threadIdx.x; row < kTileRows) {
    visible[row] = row < source.rows ? source.VisibleKeys(row) : Range{0, 0};
    biases[row] = source.BiasOf(row);
  }
  float largest[kQuad], totals[kQuad] = {};
  float4 outputs[kQuad][2];
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
    largest[r] = kNoScore;
    outputs[r][0] = outputs[r][1] = zeros;
  }

  for (int start = source.keys.begin - source.keys.begin % kTileKeys; start < source.keys.end; start += kTileKeys) {
    source.PrepareKeys(start);
    float scores[kQuad][kQuad] = {};
    for (int chunk = 0; chunk < size; chunk += kChunk) {
      __syncthreads();
#pragma unroll
      for (int first = 0; first < kTileRows * kChunk; first += kFloatThreads * kQuad) {
        const int row = (first + threadIdx.x * kQuad) / kChunk, column = threadIdx.x * kQuad % kChunk;
        if (chunk + column >= size) break;
        QuadAt(queries + row * kChunkStride + column) = row < source.rows ? source.Query(row, chunk + column) : zeros;
        QuadAt(keys + row * kChunkStride + column) =
            Contains(source.keys, start + row) ? source.Key(start + row, chunk + column) : zeros;
      }
      __syncthreads();
#pragma unroll 1
      for (int column = 0; column < (warp_has_rows ? Lesser(kChunk, size - chunk) : 0); column += kQuad) {
        float4 key[kQuad];
#pragma unroll
        for (int k = 0; k < kQuad; ++k) key[k] = QuadAt(keys + (k * kSide + x) * kChunkStride + column);
#pragma unroll
        for (int r = 0; r < kQuad; ++r) {
          const float4 query = QuadAt(queries + (first_row + r) * kChunkStride + column);
#pragma unroll
          for (int k = 0; k < kQuad; ++k) {
            scores[r][k] =
                scores[r][k] + query.x * key[k].x + query.y * key[k].y + query.z * key[k].z + query.w * key[k].w;
          }
        }
      }
    }

#pragma unroll
    for (int r = 0; r < kQuad; ++r) {
      if (!warp_has_rows) break;
      float next = largest[r];
#pragma unroll
      for (int k = 0; k < kQuad; ++k) {
        const int row = first_row + r, key = start + k * kSide + x;
        scores[r][k] = Contains(visible[row], key) ? scorer(scores[r][k] + source.Bias(biases[row], key)) : -INFINITY;
        next = fmaxf(next, scores[r][k]);
      }
      next = ReduceSide(next, Largest{});
      const float decay = exp2f(largest[r] - next);
      largest[r] = next;
      totals[r] *= decay;
#pragma unroll
      for (int k = 0; k < kQuad; ++k) {
        const float weight = exp2f(scores[r][k] - next);
        weights[(first_row + r) * kWeightsStride + k * kSide + x] = weight;
        totals[r] += weight;
      }
#pragma unroll
      for (float4& quad : outputs[r]) {
        quad = make_float4(quad.x * decay, quad.y * decay, quad.z * decay, quad.w * decay);
      }
    }

#pragma unroll 1
    for (int chunk = 0; chunk < Lesser(kTileKeys, source.keys.end - start); chunk += kChunk) {
      __syncthreads();
      // Keys that no query sees may have NaN for values, which a weight of zero would not hide.
#pragma unroll
      for (int first = 0; first < kChunk * kFloatColumns; first += kFloatThreads * kQuad) {
        const int index = first + threadIdx.x * kQuad;
        const int key = start + chunk + index / kFloatColumns, column = first_column + index % kFloatColumns;
        if (column >= size) break;
        QuadAt(values + index) = Contains(source.keys, key) ? source.Value(key, column) : zeros;
      }
      __syncthreads();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = (half * kSide + x) * kQuad;
        if (!warp_has_rows || first_column + column >= size) break;
#pragma unroll 1
        for (int key = 0; key < kChunk; key += kQuad) {
          float4 value[kQuad];
#pragma unroll
          for (int k = 0; k < kQuad; ++k) value[k] = QuadAt(values + (key + k) * kFloatColumns + column);
#pragma unroll
          for (int r = 0; r < kQuad; ++r) {
            const float4 weight = QuadAt(weights + (first_row + r) * kWeightsStride + chunk + key);
            AddScaled(weight.x, value[0], outputs[r][half]);
            AddScaled(weight.y, value[1], outputs[r][half]);
            AddScaled(weight.z, value[2], outputs[r][half]);
            AddScaled(weight.w, value[3], outputs[r][half]);
          }
        }
      }
    }
  }

  if (!warp_has_rows) return;
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
    const float inverse = 1 / ReduceSide(totals[r], Sum{});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 quad = outputs[r][half];
      const float sums[kQuad] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const int column = first_column + (half * kSide + x) * kQuad + i;
        if (first_row + r < source.rows && column < size) source.Store(first_row + r, column, sums[i] * inverse);
      }
    }
  }
}

}  // namespace paddle_infer::cuda::attention
