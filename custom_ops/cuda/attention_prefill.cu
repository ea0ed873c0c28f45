// Prefill attention on tensor cores. A block takes a tile of queries through all the keys that they see. The values of
// a step arrive while its keys are multiplied, and the next keys while its values are. It has not run on a GPU.
#include <iterator>
#include <utility>

#include "cuda/attention_tensor_cores.cuh"
#include "cuda/attention_warp.cuh"

namespace paddle_infer::cuda::attention {
namespace {

// Registers hold no more outputs, so a wider head takes several blocks.
constexpr int kMostColumns = 256;

template <typename T, int kDepth, int kRows>
struct Layout {
  static constexpr int kWarps = Min(4, kRows / kMmaRows);
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kWarpRows = kRows / kWarps;
  static constexpr int kColumns = Min(kDepth, kMostColumns);
  // Of the cache, in a step. A warp with many outputs has no registers left for the scores of two.
  static constexpr int kBlocks = kWarpRows * kColumns <= 32 * 96 ? 2 : 1;
  static constexpr int kKeys = kBlocks * kBlockTokens;

  struct Operands {
    SharedRow<T, kDepth> queries[kRows];
    SharedRow<T, kDepth> keys[kKeys];
    SharedRow<T, kColumns> values[kKeys];
    Range visible[kRows];
    PositionBias biases[kRows];
  };
  union Shared {
    Operands operands;
    Partial<kColumns> results[kRows];
  };
  static_assert(sizeof(Shared) <= kMostSharedBytes);
};

// The grid is [tiles * kv heads, slices of columns]. Later tiles see more keys, so they start first.
template <typename T, int kDepth, int kRows>
__global__ void __launch_bounds__((Layout<T, kDepth, kRows>::kThreads))
    PrefillKernel(const __grid_constant__ Pass pass) {
  using L = Layout<T, kDepth, kRows>;
  const int kv_heads = pass.shape.kv_heads, kv_head = blockIdx.x % kv_heads;
  const QueryTile tile = pass.TileAt((gridDim.x - 1 - blockIdx.x) / kv_heads, kRows);
  if (tile.rows == 0) return;
  auto& shared = *static_cast<typename L::Shared*>(DynamicShared());
  auto& operands = shared.operands;
  const int thread = threadIdx.x, first_column = L::kColumns < kDepth ? blockIdx.y * L::kColumns : 0;
  const int first_row = threadIdx.x / kWarp * L::kWarpRows, rows = Lesser(L::kWarpRows, tile.rows - first_row);
  const CacheReader<T> cache = {pass, tile.sequence.blocks, kv_head, pass.VisibleKeys(tile, 0, tile.rows - 1)};

  // Rows past the tile's last stand in for that one, and are not written.
  if (const int row = Lesser(thread, tile.rows - 1); thread < kRows) {
    operands.visible[thread] = pass.VisibleKeys(tile, row, row);
    operands.biases[thread] = pass.BiasOf(tile, kv_head, row);
  }
#pragma unroll 1
  for (int first = 0; first < kRows; first += 32) {
    FetchRows<32, L::kThreads>(operands.queries + first, pass.padded_size, thread, [&](int row) {
      const size_t index = pass.QueryIndex(kv_head, tile.sequence.first_token, tile.first_row + first + row);
      return RowSource<T>{static_cast<const T*>(pass.queries.data) + index, first + row < tile.rows};
    });
  }

  // Each step looks up the next one's blocks, so that no copy waits for the table.
  int blocks[L::kBlocks], next_blocks[L::kBlocks];
  const auto look_up = [&](int start) {
#pragma unroll
    for (int i = 0; i < L::kBlocks; ++i) next_blocks[i] = cache.BlockAt(start + i * kBlockTokens);
  };
  const auto fetch_keys = [&](int start) {
#pragma unroll
    for (int i = 0; i < L::kBlocks; ++i) {
      const int first = i * kBlockTokens;
      cache.template FetchKeys<L::kThreads>(operands.keys + first, start + first, next_blocks[i], thread);
    }
    CommitCopies();
  };
  const int first_start = cache.keys.begin / kBlockTokens * kBlockTokens;
  look_up(first_start);
  fetch_keys(first_start);

  const Scorer scorer(*pass.scale, pass.shape.soft_cap);
  const auto visible_to = [&](int row) { return operands.visible[first_row + row]; };
  WarpAttention<T, kDepth, L::kColumns, L::kWarpRows / kMmaRows, L::kKeys> attention;
#pragma unroll 1
  for (int start = first_start; start < cache.keys.end; start += L::kKeys) {
#pragma unroll
    for (int i = 0; i < L::kBlocks; ++i) blocks[i] = next_blocks[i];
    look_up(start + L::kKeys);
    WaitForCopies<0>();
    __syncthreads();  // The keys have arrived for all, and all are done with the last values.
#pragma unroll
    for (int i = 0; i < L::kBlocks; ++i) {
      const int first = i * kBlockTokens;
      cache.template FetchValues<L::kThreads>(operands.values + first, start + first, blocks[i], first_column, thread);
    }
    CommitCopies();

    const Range earliest = visible_to(0), latest = visible_to(L::kWarpRows - 1);
    const bool sees = rows > 0 && start < latest.end && start + L::kKeys > earliest.begin;
    if (sees) {
      attention.Start(pass, start, [&](int row) { return operands.biases[first_row + row]; });
      attention.Score(operands.queries + first_row, operands.keys);
      attention.Weigh(scorer, start, {latest.begin, earliest.end}, visible_to);
#pragma unroll
      for (int i = 0; i < L::kBlocks; ++i) {
        if (!pass.HasBlock(blocks[i])) attention.Spoil(start + i * kBlockTokens, visible_to);
      }
    }
    WaitForCopies<0>();
    __syncthreads();  // The values have arrived for all, and all are done with the keys.
    if (start + L::kKeys < cache.keys.end) fetch_keys(start + L::kKeys);
    if (sees) attention.AddValues(operands.values);
  }

  // Through shared memory, so that neighbouring lanes write neighbouring outputs.
  __syncthreads();
  if (rows <= 0) return;
  Partial<L::kColumns>* const results = shared.results + first_row;
  attention.WriteTo(results);
  __syncwarp();
  constexpr int kRuns = L::kColumns / kLongestRun;
#pragma unroll 1
  for (int i = threadIdx.x % kWarp; i < rows * kRuns; i += kWarp) {
    const int row = i / kRuns, column = i % kRuns * kLongestRun;
    WriteOutputs(pass, pass.OutputIndex(kv_head, tile.sequence.first_token, tile.first_row + first_row + row),
                 first_column + column, ReadRun<kLongestRun>(results[row].sums + column), results[row].total);
  }
}

template <typename T, int kDepth, int kRows>
SharedKernel<Pass> KernelOf() {
  using L = Layout<T, kDepth, kRows>;
  return {PrefillKernel<T, kDepth, kRows>, L::kThreads, sizeof(typename L::Shared)};
}

template <typename T, size_t... kTiles>
SharedKernel<Pass> KernelOf(int tile, std::index_sequence<kTiles...>) {
  const SharedKernel<Pass> kernels[] = {KernelOf<T, kPrefillTiles[kTiles].depth, kPrefillTiles[kTiles].rows>()...};
  return kernels[tile];
}

}  // namespace

void PrefillOnTensorCores(Stream stream, const Pass& pass, int tile) {
  constexpr auto kTiles = std::make_index_sequence<std::size(kPrefillTiles)>();
  const SharedKernel<Pass> kernel =
      pass.cache.element == Element::kFloat16 ? KernelOf<__half>(tile, kTiles) : KernelOf<__nv_bfloat16>(tile, kTiles);
  const dim3 grid(pass.TileCount(kPrefillTiles[tile].rows) * pass.shape.kv_heads,
                  CeilDiv(pass.padded_size, kMostColumns));
  Launch(stream, kernel, grid, pass);
}

}  // namespace paddle_infer::cuda::attention
