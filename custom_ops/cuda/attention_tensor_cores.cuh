// Prefill attention on tensor cores, for 16-bit caches. A block takes a tile of queries through the keys one cache
// block at a time, with an online softmax. Each warp keeps 16 queries and their outputs in registers.
#pragma once

#include <mma.h>

#include "cuda/attention_pass.cuh"

namespace paddle_infer::cuda::attention {

namespace wmma = nvcuda::wmma;

constexpr int kFragment = 16;
constexpr int kTensorWarps = kTileRows / kFragment;
constexpr int kTensorThreads = kTensorWarps * kWarp;
constexpr int kMostTensorDepth = 256;    // The queries of a wider head do not fit the registers.
constexpr int kMostTensorColumns = 128;  // Nor do more outputs, so a wider head takes several blocks.

// Rows in shared memory are 16 bytes longer than their contents, so that neighbouring ones start in different banks.
constexpr int kScoreStride = kBlockTokens + 4;
constexpr int kWeightStride = kBlockTokens + kPackSize;

// A fragment does not tell which row an element belongs to, so rescaling the outputs takes a trip through shared
// memory. To make that rare, a row keeps its reference score until another beats it by this many powers of two.
constexpr float kScoreSlack = 8;

using SumFragment = wmma::fragment<wmma::accumulator, kFragment, kFragment, kFragment, float>;
template <typename T>
using LeftFragment = wmma::fragment<wmma::matrix_a, kFragment, kFragment, kFragment, T, wmma::row_major>;
template <typename T, typename Order>
using RightFragment = wmma::fragment<wmma::matrix_b, kFragment, kFragment, kFragment, T, Order>;

// A cache block's keys or values on their way to shared memory. They are fetched while the last ones are multiplied.
template <typename T, int kWidth>
class StagedRows {
 public:
  static constexpr int kStride = kWidth + kPackSize;

  // Rows that are not `wanted` may hold NaN, and become zeros.
  __device__ __forceinline__ void Fetch(const T* rows, int stride, int columns, Range wanted) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const bool read = Contains(wanted, Row(i)) && Column() < columns;
      packs_[i] = read ? Pack<T>::At(rows + Row(i) * stride + Column()) : Pack<T>{};
    }
  }

  __device__ __forceinline__ void Fill(unsigned bits) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs_[i].vectors[0] = make_uint4(bits, bits, bits, bits);
  }

  __device__ __forceinline__ void StoreAt(T* tile) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs_[i].StoreAt(tile + Row(i) * kStride + Column());
  }

 private:
  static constexpr int kRowThreads = kWidth / kPackSize;
  static constexpr int kPacks = kBlockTokens * kRowThreads / kTensorThreads;

  __device__ static int Row(int pack) { return (pack * kTensorThreads + threadIdx.x) / kRowThreads; }
  __device__ static int Column() { return threadIdx.x % kRowThreads * kPackSize; }

  Pack<T> packs_[kPacks];
};

// One query's online softmax. Lanes 16 apart share a query, and each takes half of a block's keys.
struct HalfRowSoftmax {
  float reference = kNoScore;
  float total = 0;  // Of this lane's keys.

  // Turns 16 products into weights. Returns the factor by which the query's outputs so far must shrink.
  template <typename T>
  __device__ __forceinline__ float Update(const float* products, const Scorer& scorer, Range visible, T* weights) {
    float scores[kFragment / kPackSize][kPackSize], largest = kNoScore;
#pragma unroll
    for (int pack = 0; pack < kFragment / kPackSize; ++pack) {
      Pack<float>::At(products + pack * kPackSize).WidenTo(scores[pack]);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        scores[pack][i] = Contains(visible, pack * kPackSize + i) ? scorer(scores[pack][i]) : -INFINITY;
        largest = fmaxf(largest, scores[pack][i]);
      }
    }
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, kFragment));
    float decay = 1;
    if (largest - reference > kScoreSlack) {
      if (reference != kNoScore) decay = exp2f(reference - largest);  // Else the outputs are still zero.
      reference = largest;
    }
    total *= decay;
#pragma unroll
    for (int pack = 0; pack < kFragment / kPackSize; ++pack) {
      T rounded[kPackSize];
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        Narrow(exp2f(scores[pack][i] - reference), &rounded[i]);
        total += Widen(rounded[i]);  // As rounded, so that the weights still add up to one.
      }
      Pack<T> packed;
      memcpy(packed.vectors, rounded, sizeof(rounded));
      packed.StoreAt(weights + pack * kPackSize);
    }
    return decay;
  }
};

// Passes two fragments of a warp through `buffer`, where each lane multiplies its half row by its `factor`.
__device__ __forceinline__ void SpillScaled(const SumFragment& left, const SumFragment& right, float factor, int lane,
                                            float* buffer) {
  __syncwarp();
  wmma::store_matrix_sync(buffer, left, kScoreStride, wmma::mem_row_major);
  wmma::store_matrix_sync(buffer + kFragment, right, kScoreStride, wmma::mem_row_major);
  __syncwarp();
  float4* const own =
      reinterpret_cast<float4*>(buffer + lane % kFragment * kScoreStride + lane / kFragment * kFragment);
#pragma unroll
  for (int i = 0; i < kFragment / 4; ++i) {
    own[i] = make_float4(own[i].x * factor, own[i].y * factor, own[i].z * factor, own[i].w * factor);
  }
  __syncwarp();
}

// The grid is [tiles, kv heads, slices of columns], for padded heads of up to kDepth.
template <typename T, int kDepth>
__global__ void __launch_bounds__(kTensorThreads) PrefillOnTensorCores(const Pass pass) {
  constexpr int kColumns = kDepth < kMostTensorColumns ? kDepth : kMostTensorColumns;
  using KeyRows = StagedRows<T, kDepth>;
  using ValueRows = StagedRows<T, kColumns>;
  alignas(32) __shared__ T keys[kBlockTokens * KeyRows::kStride];
  alignas(32) __shared__ T values[kBlockTokens * ValueRows::kStride];
  alignas(32) __shared__ float all_buffers[kTensorWarps][kFragment * kScoreStride];
  alignas(32) __shared__ T all_weights[kTensorWarps][kFragment * kWeightStride];
  __shared__ size_t output_indices[kTileRows];

  // Later tiles see more keys, so they start first.
  const QueryTile tile = pass.TileAt(gridDim.x - 1 - blockIdx.x);
  if (tile.rows == 0) return;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, kv_head = blockIdx.y;
  const int depth = pass.padded_size, first_column = blockIdx.z * kColumns;
  const int columns = Lesser(kColumns, depth - first_column);
  const int first_row = warp * kFragment, rows = Lesser(kFragment, tile.rows - first_row);
  const int row = lane % kFragment, first_key = lane / kFragment * kFragment;
  const Range tile_keys = pass.VisibleKeys(tile, 0, tile.rows - 1);
  const Range warp_keys = rows > 0 ? pass.VisibleKeys(tile, first_row, first_row + rows - 1) : Range{0, 0};
  const Range row_keys = row < rows ? pass.VisibleKeys(tile, first_row + row, first_row + row) : Range{0, 0};
  float* const buffer = all_buffers[warp];
  T* const weights = all_weights[warp];
  if (threadIdx.x < kTileRows) {
    output_indices[threadIdx.x] = pass.OutputIndex(kv_head, tile.sequence.first_token, tile.first_row + threadIdx.x);
  }

  // Rows beyond the tile's hold anything, but they see no key and are not written.
  LeftFragment<T> queries[kDepth / kFragment];
  const size_t first_query = pass.QueryIndex(kv_head, tile.sequence.first_token, tile.first_row + first_row);
#pragma unroll
  for (int i = 0; i < kDepth / kFragment; ++i) {
    if (rows <= 0 || i * kFragment >= depth) break;
    wmma::load_matrix_sync(queries[i], static_cast<const T*>(pass.queries.data) + first_query + i * kFragment, depth);
  }
  SumFragment outputs[kColumns / kFragment];
#pragma unroll
  for (int i = 0; i < kColumns / kFragment; ++i) wmma::fill_fragment(outputs[i], 0.0f);
  const Scorer scorer(*pass.scale, pass.shape.soft_cap);
  HalfRowSoftmax softmax;

  KeyRows next_keys;
  ValueRows next_values;
  const auto fetch = [&](int start) {
    const int block = tile.sequence.blocks[start / kBlockTokens];
    if (pass.HasBlock(block)) {
      const T* const cached = static_cast<const T*>(pass.cache.data) + pass.KeysIndex(block, kv_head);
      const Range wanted = {tile_keys.begin - start, tile_keys.end - start};
      next_keys.Fetch(cached, depth, depth, wanted);
      next_values.Fetch(cached + pass.BlockElements() + first_column, depth, columns, wanted);
    } else {
      next_keys.Fill(~0u);  // NaN in both types.
      next_values.Fill(0);
    }
  };

  const int first_start = tile_keys.begin - tile_keys.begin % kBlockTokens;
  fetch(first_start);
  for (int start = first_start; start < tile_keys.end; start += kBlockTokens) {
    __syncthreads();
    next_keys.StoreAt(keys);
    next_values.StoreAt(values);
    __syncthreads();
    if (start + kBlockTokens < tile_keys.end) fetch(start + kBlockTokens);
    if (start >= warp_keys.end || start + kBlockTokens <= warp_keys.begin) continue;

    SumFragment products[2];
    wmma::fill_fragment(products[0], 0.0f);
    wmma::fill_fragment(products[1], 0.0f);
#pragma unroll
    for (int i = 0; i < kDepth / kFragment; ++i) {
      if (i * kFragment >= depth) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        RightFragment<T, wmma::col_major> right;
        wmma::load_matrix_sync(right, keys + half * kFragment * KeyRows::kStride + i * kFragment, KeyRows::kStride);
        wmma::mma_sync(products[half], queries[i], right, products[half]);
      }
    }
    wmma::store_matrix_sync(buffer, products[0], kScoreStride, wmma::mem_row_major);
    wmma::store_matrix_sync(buffer + kFragment, products[1], kScoreStride, wmma::mem_row_major);
    __syncwarp();

    const Range visible = {row_keys.begin - start - first_key, row_keys.end - start - first_key};
    const float decay = softmax.Update(buffer + row * kScoreStride + first_key, scorer, visible,
                                       weights + row * kWeightStride + first_key);
    if (__ballot_sync(kAllLanes, decay != 1)) {
#pragma unroll
      for (int i = 0; i < kColumns / kFragment; i += 2) {
        if (i * kFragment >= columns) break;
        SpillScaled(outputs[i], outputs[i + 1], decay, lane, buffer);
        wmma::load_matrix_sync(outputs[i], buffer, kScoreStride, wmma::mem_row_major);
        wmma::load_matrix_sync(outputs[i + 1], buffer + kFragment, kScoreStride, wmma::mem_row_major);
      }
    }
    __syncwarp();

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      LeftFragment<T> left;
      wmma::load_matrix_sync(left, weights + half * kFragment, kWeightStride);
#pragma unroll
      for (int i = 0; i < kColumns / kFragment; ++i) {
        if (i * kFragment >= columns) break;
        RightFragment<T, wmma::row_major> right;
        wmma::load_matrix_sync(right, values + half * kFragment * ValueRows::kStride + i * kFragment,
                               ValueRows::kStride);
        wmma::mma_sync(outputs[i], left, right, outputs[i]);
      }
    }
  }

  if (rows <= 0) return;
  const float inverse = 1 / (softmax.total + __shfl_xor_sync(kAllLanes, softmax.total, kFragment));
#pragma unroll
  for (int i = 0; i < kColumns / kFragment; i += 2) {
    if (i * kFragment >= columns) break;
    SpillScaled(outputs[i], outputs[i + 1], inverse, lane, buffer);
    const int column = first_column + i * kFragment + lane;
#pragma unroll 1
    for (int r = 0; r < rows && column < pass.shape.head_size; ++r) {
      Write(pass.output, output_indices[first_row + r] + column, buffer[r * kScoreStride + lane]);
    }
  }
}

inline bool FitsTensorCores(const Pass& pass) {
  return pass.cache.element != Element::kFloat32 && pass.padded_size <= kMostTensorDepth;
}

template <typename T>
void PrefillAs(Stream stream, const Pass& pass) {
  const auto kernel = pass.padded_size <= 64    ? PrefillOnTensorCores<T, 64>
                      : pass.padded_size <= 128 ? PrefillOnTensorCores<T, 128>
                                                : PrefillOnTensorCores<T, kMostTensorDepth>;
  const dim3 grid(pass.TileCount(), pass.shape.kv_heads, CeilDiv(pass.padded_size, kMostTensorColumns));
  Launch(stream, kernel, grid, dim3(kTensorThreads), pass);
}

inline void PrefillWithTensorCores(Stream stream, const Pass& pass) {
  pass.cache.element == Element::kFloat16 ? PrefillAs<__half>(stream, pass) : PrefillAs<__nv_bfloat16>(stream, pass);
}

}  // namespace paddle_infer::cuda::attention
