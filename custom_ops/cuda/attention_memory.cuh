// Attention to a memory that is given whole. Neighbouring tokens with the same span share a tile.
#pragma once

#include "cuda/attention_float_tile.cuh"

namespace paddle_infer::cuda::attention {

// Rows of one head, which are normalised as they are read. They need not be aligned.
struct NormedRows {
  const float* first;
  size_t stride;
  int size;
  Norm norm;
  float2* moments;  // The mean and the inverse deviation of each row of a tile, in shared memory.

  // Measures the tile from row `start` on, but no row from `end` on. All threads call it, and four share a row.
  __device__ void Measure(int start, int end) const {
    if (!norm.weight) return;
    constexpr int kTeam = kFloatThreads / kTileRows;
    const int row = start + threadIdx.x / kTeam, member = threadIdx.x % kTeam, count = row < end ? size : 0;
    const auto mean_of = [&](float sum) {
      for (int distance = 1; distance < kTeam; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
      return sum / size;
    };
    float sum = 0, squares = 0;
    for (int i = member; norm.centered && i < count; i += kTeam) sum += first[row * stride + i];
    const float mean = mean_of(sum);
    for (int i = member; i < count; i += kTeam) {
      const float deviation = first[row * stride + i] - mean;
      squares += deviation * deviation;
    }
    const float variance = mean_of(squares);
    if (member == 0) moments[row % kTileRows] = make_float2(mean, 1 / sqrtf(variance + norm.epsilon));
  }

  __device__ float At(int row, int column) const {
    if (column >= size) return 0;
    const float value = first[row * stride + column];
    if (!norm.weight) return value;
    const float2 moment = moments[row % kTileRows];
    return (value - moment.x) * moment.y * norm.weight[column] + (norm.bias ? norm.bias[column] : 0);
  }

  __device__ float4 Quad(int row, int column) const {
    return make_float4(At(row, column), At(row, column + 1), At(row, column + 2), At(row, column + 3));
  }
};

struct MemorySource {
  NormedRows query_rows;
  NormedRows key_rows;
  NormedRows value_rows;
  float* output;
  int rows;
  int head_size;
  Range keys;

  __device__ Range VisibleKeys(int) const { return keys; }
  __device__ PositionBias BiasOf(int) const { return {}; }
  __device__ float Bias(PositionBias, int) const { return 0; }
  __device__ void PrepareKeys(int start) const { key_rows.Measure(start, keys.end); }
  __device__ float4 Query(int row, int column) const { return query_rows.Quad(row, column); }
  __device__ float4 Key(int key, int column) const { return key_rows.Quad(key, column); }
  __device__ float4 Value(int key, int column) const { return value_rows.Quad(key, column); }
  __device__ void Store(int row, int column, float value) const { output[row * query_rows.stride + column] = value; }
};

// The grid is [tokens, heads, slices of columns]. A tile starts where the span changes and at every kTileRows-th
// token, and the blocks of the other tokens have nothing to do.
__global__ void __launch_bounds__(kFloatThreads, 2)
    AttendToSpans(const CrossAttention job, const float* scale, int memory_rows, float* output) {
  __shared__ float2 query_moments[kTileRows];
  __shared__ float2 key_moments[kTileKeys];
  const int token = blockIdx.x, first = job.spans[2 * token], count = job.spans[2 * token + 1];
  const auto shares_span = [&](int other) {
    return job.spans[2 * other] == first && job.spans[2 * other + 1] == count;
  };
  if (token % kTileRows != 0 && shares_span(token - 1)) return;
  const int most_rows = Lesser(kTileRows - token % kTileRows, job.tokens - token);
  int rows = 1;
  while (rows < most_rows && shares_span(token + rows)) ++rows;

  const int size = job.head_size;
  const size_t width = static_cast<size_t>(job.heads) * size, first_query = token * width + blockIdx.y * size;
  const bool inside = first >= 0 && count >= 0 && first <= memory_rows - count;
  if (!inside || count == 0) {
    for (int i = threadIdx.x; blockIdx.z == 0 && i < rows * size; i += kFloatThreads) {
      output[first_query + i / size * width + i % size] = inside ? 0 : NAN;
    }
    return;
  }

  const float* const keys = job.memory + 2 * width * first + blockIdx.y * size;
  const MemorySource source = {{job.queries + first_query, width, size, job.query_norm, query_moments},
                               {keys, 2 * width, size, job.key_norm, key_moments},
                               {keys + width, 2 * width, size, Norm{}, nullptr},
                               output + first_query,
                               rows,
                               size,
                               {0, count}};
  source.query_rows.Measure(0, rows);
  AttendInFloats(source, Scorer(*scale, 0));
}

}  // namespace paddle_infer::cuda::attention
