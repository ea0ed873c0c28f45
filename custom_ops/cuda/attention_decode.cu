// Attention for one token at a time, in one kernel. It is bound by reading the cache, so the query heads of a KV head
// are the rows of one MMA, and share each read. Warps and blocks split the keys, and the last block to finish merges
// their results. It has not run on a GPU.
#include "cuda/attention_heads.cuh"
#include "cuda/attention_tensor_cores.cuh"
#include "cuda/attention_warp.cuh"

namespace paddle_infer::cuda::attention {
namespace {

static_assert(kDecodeRows == kMmaRows);

constexpr int WarpsFor(int depth) { return depth <= 128 ? 4 : 2; }

template <typename T, int kDepth>
struct Shared {
  static constexpr int kWarps = WarpsFor(kDepth);

  struct Block {
    SharedRow<T, kDepth> keys[kBlockTokens];
    SharedRow<T, kDepth> values[kBlockTokens];
  };
  union OfWarp {
    Block block;
    Partial<kDepth> results[2 * kMmaRows];  // Twice the need, so that the warps' are a whole number of rows apart.
  };
  static_assert(sizeof(Block) == sizeof(OfWarp::results));

  SharedRow<T, kDepth> queries[kMmaRows];
  OfWarp of_warps[kWarps];
};

struct Splits {
  void* partials;     // [blocks of the grid's first two axes][splits][rows], of Partial.
  int32_t* counters;  // One for each such block.
  int rows;
};

// Merges `count` parts of each of the rows, and calls finish(row, column, sums, largest, total) for each run.
template <int kDepth, typename Finish>
__device__ __forceinline__ void Merge(const Partial<kDepth>* parts, int stride, int count, int rows,
                                      const Finish& finish) {
  constexpr int kRuns = kDepth / kLongestRun;
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * kRuns; i += blockDim.x) {
    const int row = i / kRuns, column = i % kRuns * kLongestRun;
    Run<kLongestRun> sums = {};
    float largest = kNoScore, total = 0;
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
      const Partial<kDepth>& part = parts[k * stride + row];
      const Run<kLongestRun> more = ReadRun<kLongestRun>(part.sums + column);
      const float next = fmaxf(largest, part.largest);
      const float decay = FastExp2(largest - next), weight = FastExp2(part.largest - next);
      for (int j = 0; j < kLongestRun; ++j) sums.at[j] = sums.at[j] * decay + more.at[j] * weight;
      total = total * decay + part.total * weight;
      largest = next;
    }
    finish(row, column, sums, largest, total);
  }
}

// The grid is [lone tokens * blocks of a group's heads, kv heads, splits].
template <typename T, int kDepth>
__global__ void __launch_bounds__(Shared<T, kDepth>::kWarps* kWarp, 2)
    DecodeKernel(const __grid_constant__ Pass pass, const Splits splits) {
  constexpr int kWarps = Shared<T, kDepth>::kWarps, kStride = kWarps * kBlockTokens;
  auto& shared = *static_cast<Shared<T, kDepth>*>(DynamicShared());
  const int group_blocks = gridDim.x / pass.route.lone_tokens, number = blockIdx.x / group_blocks;
  const int kv_head = blockIdx.y, split = blockIdx.z, lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int first_row = blockIdx.x % group_blocks * kMmaRows, rows = Lesser(kMmaRows, pass.group - first_row);
  const Range heads = {kv_head * pass.group + first_row, kv_head * pass.group + first_row + rows};

  const bool alone = !pass.queries.data, stores = alone && !pass.cross;  // Alone: StoreHeads has not run.
  const LoneToken lone = pass.LoneTokenAt(number);
  if (!lone.blocks || (alone && lone.token != number)) {
    if (alone && split == 0) WriteNoAnswer(pass, number, heads);
    return;
  }
  const SplitPlan plan(lone.visible, gridDim.z, kWarps);
  const Range entries = plan.Entries(split);
  if (entries.begin >= entries.end) return;

  // Each warp has a block's keys or its values on their way while it multiplies the other.
  const CacheReader<T> cache = {pass, lone.blocks, kv_head, lone.visible};
  auto& own = shared.of_warps[warp].block;
  const int end = entries.end * kBlockTokens;
  const auto fetch_keys = [&](int start, int block) {
    if (start < end) cache.template FetchKeys<kWarp>(own.keys, start, block, lane);
    CommitCopies();
  };
  const auto fetch_values = [&](int start, int block) {
    if (start < end) cache.template FetchValues<kWarp>(own.values, start, block, 0, lane);
    CommitCopies();
  };
  int start = (entries.begin + warp) * kBlockTokens, block = cache.BlockAt(start);

  // The token's own key is its last, and is stored by the block that reads it. Other warps need not wait for that.
  const int index = lone.visible.end - 1, last_start = index / kBlockTokens * kBlockTokens;
  const bool waits = stores && start == last_start;
  if (!waits) fetch_keys(start, block), fetch_values(start, block);
  uint4* const zeros = reinterpret_cast<uint4*>(shared.queries);
  for (unsigned i = threadIdx.x; i < sizeof(shared.queries) / sizeof(uint4); i += blockDim.x) zeros[i] = {};
  HeadWork work = {lone.token, heads, {shared.queries, pass.cache.element}, kDepth + kCopyElements};
  if (stores && last_start < end) {
    work.block = cache.BlockAt(last_start);
    work.slot = index - last_start;
    if (pass.HasBlock(work.block)) work.kv_heads = {kv_head, kv_head + 1};
  }
  FinishHeads(pass, work);
  __syncthreads();
  if (waits) fetch_keys(start, block), fetch_values(start, block);

  const Scorer scorer(*pass.scale, pass.shape.soft_cap);
  const auto visible_to = [&](int) { return lone.visible; };
  const auto bias_of = [&](int row) { return pass.BiasOf(heads.begin + Lesser(row, rows - 1), lone.index); };
  WarpAttention<T, kDepth, kDepth, 1, kBlockTokens> attention;
#pragma unroll 1
  for (; start < end; start += kStride) {
    const int next_block = cache.BlockAt(start + kStride);
    attention.Start(pass, start, bias_of);
    WaitForCopies<1>();
    __syncwarp();
    attention.Score(shared.queries, own.keys);
    __syncwarp();
    fetch_keys(start + kStride, next_block);
    attention.Weigh(scorer, start, lone.visible, visible_to);
    if (!pass.HasBlock(block)) attention.Spoil(start, visible_to);
    WaitForCopies<1>();
    __syncwarp();
    attention.AddValues(own.values);
    __syncwarp();
    fetch_values(start + kStride, next_block);
    block = next_block;
  }
  attention.WriteTo(shared.of_warps[warp].results);
  __syncthreads();

  const auto answer = [&](int row, int column, const Run<kLongestRun>& sums, float, float total) {
    WriteOutputs(pass, pass.OutputIndex(kv_head, lone.token, first_row + row), column, sums, total);
  };
  const auto* const of_warps = reinterpret_cast<const Partial<kDepth>*>(shared.of_warps);
  if (plan.Used() == 1) return Merge(of_warps, 2 * kMmaRows, kWarps, rows, answer);

  const int place = blockIdx.x * gridDim.y + kv_head;
  auto* const of_splits = static_cast<Partial<kDepth>*>(splits.partials) + place * gridDim.z * splits.rows;
  Merge(of_warps, 2 * kMmaRows, kWarps, rows,
        [&](int row, int column, const Run<kLongestRun>& sums, float largest, float total) {
          Partial<kDepth>& part = of_splits[split * splits.rows + row];
          WriteRun(part.sums + column, sums);
          if (column == 0) WriteRun<2>(&part.largest, {{largest, total}});
        });
  if (IsLastToArrive(splits.counters + place, plan.Used())) Merge(of_splits, splits.rows, plan.Used(), rows, answer);
}

int BlockCount(const Pass& pass) {
  return pass.route.lone_tokens * CeilDiv(pass.group, kMmaRows) * pass.shape.kv_heads;
}

template <typename T, int kDepth>
void DecodeAs(const Resources& resources, const Pass& pass, int count) {
  static_assert(sizeof(Shared<T, kDepth>) <= kMostSharedBytes);
  const int blocks = BlockCount(pass), rows = Min(pass.group, kMmaRows);
  if (blocks > kCounters) count = 1;
  const Memory partials = resources.Allocate(count > 1 ? sizeof(Partial<kDepth>) * blocks * count * rows : 0);
  const SharedKernel<Pass, Splits> kernel = {DecodeKernel<T, kDepth>, WarpsFor(kDepth) * kWarp,
                                             sizeof(Shared<T, kDepth>)};
  Launch(resources.stream(), kernel, dim3(blocks / pass.shape.kv_heads, pass.shape.kv_heads, count), pass,
         Splits{partials.get(), count > 1 ? resources.Counters() : nullptr, rows});
}

template <typename T>
void DecodeAs(const Resources& resources, const Pass& pass, int count) {
  // There is no depth of 96, as the zeros beyond a head are not read from memory, and the arithmetic is not the limit.
  if (pass.padded_size <= 64) return DecodeAs<T, 64>(resources, pass, count);
  if (pass.padded_size <= 128) return DecodeAs<T, 128>(resources, pass, count);
  DecodeAs<T, kMostDecodeDepth>(resources, pass, count);
}

}  // namespace

// Reasoned, not measured: two blocks on each multiprocessor have enough bytes on their way, and all start at once.
int DecodeSplits(const Card& card, const Pass& pass) {
  return SplitCount(2 * card.multiprocessors / BlockCount(pass), pass.step.table_width, WarpsFor(pass.padded_size));
}

void DecodeOnTensorCores(const Resources& resources, const Pass& pass, int splits) {
  pass.cache.element == Element::kFloat16 ? DecodeAs<__half>(resources, pass, splits)
                                          : DecodeAs<__nv_bfloat16>(resources, pass, splits);
}

}  // namespace paddle_infer::cuda::attention
