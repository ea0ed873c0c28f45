// Prefill attention without tensor cores: for float32, which they would round, and to check them.
#pragma once

#include "cuda/attention_float_tile.cuh"

namespace paddle_infer::cuda::attention {

// `index` is a multiple of four.
__device__ inline float4 ReadQuad(const Values& values, size_t index) {
  if (values.element == Element::kFloat32) return static_cast<const float4*>(values.data)[index / kQuad];
  return make_float4(Read(values, index), Read(values, index + 1), Read(values, index + 2), Read(values, index + 3));
}

struct PagedSource {
  const Pass& pass;
  QueryTile tile;
  int kv_head;
  int rows;
  int head_size;
  Range keys;

  __device__ Range VisibleKeys(int row) const { return pass.VisibleKeys(tile, row, row); }
  __device__ PositionBias BiasOf(int row) const { return pass.BiasOf(tile, kv_head, row); }
  __device__ float Bias(PositionBias query, int key) const { return pass.position_bias ? pass.BiasAt(query, key) : 0; }
  __device__ void PrepareKeys(int) const {}

  __device__ float4 Query(int row, int column) const {
    return ReadQuad(pass.queries, pass.QueryIndex(kv_head, tile.sequence.first_token, tile.first_row + row) + column);
  }

  // A block outside the cache spoils the scores of the queries that see it, and nothing else.
  __device__ float4 Key(int key, int column) const { return Cached(key, column, NAN); }
  __device__ float4 Value(int key, int column) const { return Cached(key, pass.BlockElements() + column, 0); }

  __device__ float4 Cached(int key, int offset, float missing) const {
    const int block = tile.sequence.blocks[key / kBlockTokens];
    if (!pass.HasBlock(block)) return make_float4(missing, missing, missing, missing);
    return ReadQuad(pass.cache, pass.KeysIndex(block, kv_head) + key % kBlockTokens * pass.padded_size + offset);
  }

  __device__ void Store(int row, int column, float value) const {
    Write(pass.output, pass.OutputIndex(kv_head, tile.sequence.first_token, tile.first_row + row) + column, value);
  }
};

// The grid is [tiles, kv heads, slices of columns]. Later tiles see more keys, so they start first.
__global__ void __launch_bounds__(kFloatThreads, 2) PrefillInFloats(const Pass pass) {
  const QueryTile tile = pass.TileAt(gridDim.x - 1 - blockIdx.x, kTileRows);
  if (tile.rows == 0) return;
  const int kv_head = blockIdx.y;
  const Range keys = pass.VisibleKeys(tile, 0, tile.rows - 1);
  AttendInFloats(PagedSource{pass, tile, kv_head, tile.rows, pass.shape.head_size, keys},
                 Scorer(*pass.scale, pass.shape.soft_cap));
}

inline void PrefillPlainly(Stream stream, const Pass& pass) {
  const dim3 grid(pass.TileCount(kTileRows), pass.shape.kv_heads, CeilDiv(pass.shape.head_size, kFloatColumns));
  Launch(stream, PrefillInFloats, grid, dim3(kFloatThreads), pass);
}

}  // namespace paddle_infer::cuda::attention
