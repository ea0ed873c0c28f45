// Reads one token's heads out of its fused QKV row, adds the bias, applies the norms and rotary, and puts them in
// place. Neighbouring threads take neighbouring runs of the row, so that all reads and writes are coalesced.
#pragma once

#include "cuda/attention_pass.cuh"

namespace paddle_infer::cuda::attention {

// Some of a token's heads, and where they go.
struct HeadWork {
  int token = 0;
  Range query_heads = {0, 0};
  Values queries;  // A row for each of them.
  int query_stride = 0;
  Range kv_heads = {0, 0};
  int block = 0;  // Of the cache. It must exist, if there are KV heads.
  int slot = 0;   // The token's row in it.

  __device__ int QueryCount() const { return query_heads.end - query_heads.begin; }
  __device__ int KvCount() const { return kv_heads.end - kv_heads.begin; }
};

// One head of the work, which counts its queries, then its keys, then its values.
struct Head {
  __device__ Head(const Pass& pass, const HeadWork& work, int index) {
    const AttentionShape& shape = pass.shape;
    const int among_kv = index - work.QueryCount();
    is_value = among_kv >= work.KvCount();
    if (among_kv < 0) {
      offset = (work.query_heads.begin + index) * shape.head_size;
      norm = pass.query_norm;
      target = work.queries;
      first = index * work.query_stride;
    } else {
      const int kv_head = work.kv_heads.begin + among_kv - (is_value ? work.KvCount() : 0);
      offset = (shape.heads + (is_value ? shape.kv_heads : 0) + kv_head) * shape.head_size;
      if (!is_value) norm = pass.key_norm;
      target = pass.cache;
      first =
          pass.KeysIndex(work.block, kv_head) + (is_value ? pass.BlockElements() : 0) + work.slot * pass.padded_size;
    }
    input = static_cast<size_t>(work.token) * pass.RowSize() + offset;
  }

  template <int kCount>
  __device__ Run<kCount> Biased(const Pass& pass, int column) const {
    return Plus(ReadRun<kCount>(pass.qkv, input + column), pass.bias, offset + column);
  }

  // The mean and the inverse deviation. A whole warp calls it.
  __device__ float2 Moments(const Pass& pass) const {
    const int size = pass.shape.head_size, lane = threadIdx.x % kWarp;
    float sum = 0, squares = 0;
#pragma unroll 1
    for (int i = lane; norm.centered && i < size; i += kWarp) sum += Biased<1>(pass, i).at[0];
    const float mean = ReduceWarp(sum, Sum{}) / size;
#pragma unroll 1
    for (int i = lane; i < size; i += kWarp) {
      const float deviation = Biased<1>(pass, i).at[0] - mean;
      squares += deviation * deviation;
    }
    return make_float2(mean, 1 / sqrtf(ReduceWarp(squares, Sum{}) / size + norm.epsilon));
  }

  template <int kCount>
  __device__ Run<kCount> Normalized(const Pass& pass, int column, const float2& moments) const {
    Run<kCount> run = Biased<kCount>(pass, column);
    if (!norm.weight) return run;
    const Run<kCount> weight = ReadRun<kCount>(norm.weight + column);
    for (int i = 0; i < kCount; ++i) run.at[i] = (run.at[i] - moments.x) * moments.y * weight.at[i];
    return Plus(run, norm.bias, column);
  }

  bool is_value;
  int offset;    // In a row of `qkv`.
  size_t input;  // In all of it.
  Norm norm;
  Values target;
  size_t first;  // In the target.
};

struct Rotation {
  alignas(16) float cosines[kMaxHeadSize / 2];
  alignas(16) float sines[kMaxHeadSize / 2];
};

// Writes the heads `chunk`, each padded with zeros.
template <int kCount>
__device__ void WriteHeads(const Pass& pass, const HeadWork& work, Range chunk, const Rotation& rotation,
                           const float2* moments) {
  const unsigned runs = pass.padded_size / kCount;
  const int half = pass.shape.rotary_size / 2;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < (chunk.end - chunk.begin) * runs; i += blockDim.x) {
    const Head head(pass, work, chunk.begin + i / runs);
    const int column = i % runs * kCount;
    Run<kCount> run = {};
    if (column < pass.shape.head_size) run = head.Normalized<kCount>(pass, column, moments[i / runs]);
    if (!head.is_value && column < 2 * half) {
      const bool low = column < half;
      const Run<kCount> other = head.Normalized<kCount>(pass, low ? column + half : column - half, moments[i / runs]);
      const Run<kCount> cosines = ReadRun<kCount>(rotation.cosines + (low ? column : column - half));
      const Run<kCount> sines = ReadRun<kCount>(rotation.sines + (low ? column : column - half));
      for (int k = 0; k < kCount; ++k) {
        run.at[k] = run.at[k] * cosines.at[k] + (low ? -other.at[k] : other.at[k]) * sines.at[k];
      }
    }
    WriteRun(head.target, head.first + column, run);
  }
}

// All threads of a block call it, once. It has a barrier before its first write, and none after its last.
// It is not inlined, so that it is compiled once and not for each decode kernel.
static __device__ __noinline__ void FinishHeads(const Pass& pass, const HeadWork work) {
  constexpr int kChunk = 96;
  __shared__ Rotation rotation;
  __shared__ float2 moments[kChunk];

  // The angle is rounded to float32 as on the CPU, and reduced exactly: __sincosf is far off at large positions.
#pragma unroll 1
  for (int i = threadIdx.x; i < pass.shape.rotary_size / 2; i += blockDim.x) {
    float sine, cosine;
    sincosf(pass.AngleOf(work.token, i), &sine, &cosine);
    rotation.cosines[i] = cosine * pass.rotary_scale;
    rotation.sines[i] = sine * pass.rotary_scale;
  }

  const int count = work.QueryCount() + 2 * work.KvCount();
  const bool has_norms = pass.query_norm.weight || pass.key_norm.weight;
#pragma unroll 1
  for (int first = 0; first < count; first += kChunk) {
    const Range chunk = {first, Lesser(count, first + kChunk)};
    if (first > 0) __syncthreads();
#pragma unroll 1
    for (int i = first + threadIdx.x / kWarp; has_norms && i < chunk.end; i += blockDim.x / kWarp) {
      const Head head(pass, work, i);
      if (!head.norm.weight) continue;
      const float2 found = head.Moments(pass);
      if (threadIdx.x % kWarp == 0) moments[i - first] = found;
    }
    __syncthreads();
    pass.inputs_hold_runs ? WriteHeads<kLongestRun>(pass, work, chunk, rotation, moments)
                          : WriteHeads<1>(pass, work, chunk, rotation, moments);
  }
}

// For a token that belongs to no sound sequence. All threads of a block call it.
__device__ inline void WriteNoAnswer(const Pass& pass, int token, Range heads) {
  const size_t first = pass.OutputIndex(0, token, 0) + heads.begin * pass.shape.head_size;
#pragma unroll 1
  for (int i = threadIdx.x; i < (heads.end - heads.begin) * pass.shape.head_size; i += blockDim.x) {
    Write(pass.output, first + i, NAN);
  }
}

}  // namespace paddle_infer::cuda::attention
