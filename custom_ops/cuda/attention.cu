// Plans attention and runs it. The plain kernels are compiled with it, which parses CUDA's headers once.
#include <iterator>

#include "cuda/attention.h"
#include "cuda/attention_heads.cuh"
#include "cuda/attention_memory.cuh"
#include "cuda/attention_plain_decode.cuh"
#include "cuda/attention_plain_prefill.cuh"
#include "cuda/attention_tensor_cores.cuh"

namespace paddle_infer::cuda {
namespace attention {
namespace {

constexpr int kStoreThreads = 256;

// A block for each token. It writes the keys and values into the cache, and the queries into the pass's.
__global__ void __launch_bounds__(kStoreThreads, 2) StoreHeads(const __grid_constant__ Pass pass) {
  const int token = blockIdx.x;
  const Range heads = {0, pass.shape.heads};
  const Sequence sequence = pass.SequenceAt(pass.SequenceOf(token));
  // No later kernel answers for such a token.
  if (!Contains({0, sequence.tokens}, token - sequence.first_token) || !pass.route.Serves(sequence)) {
    return WriteNoAnswer(pass, token, heads);
  }
  const int index = sequence.past_length + token - sequence.first_token;
  const int block = pass.cross ? -1 : sequence.blocks[index / kBlockTokens];
  const size_t query_bytes = pass.QueryIndex(0, token, 0) * (pass.queries.element == Element::kFloat32 ? 4 : 2);
  const Values queries = {static_cast<uint8_t*>(pass.queries.data) + query_bytes, pass.queries.element};
  const Range kv_heads = {0, pass.HasBlock(block) ? pass.shape.kv_heads : 0};
  FinishHeads(pass, {token, heads, queries, pass.padded_size, kv_heads, block, index % kBlockTokens});
}

Pass PassOf(PagedAttention job) {
  constexpr int64_t kMostIndices = 1 << 30;  // Kernels count query rows and keys in an int.
  const AttentionShape& shape = job.shape;
  Step& step = job.step;
  if (job.cross) step.block_tables = step.cross_block_tables, step.table_width = step.cross_table_width;
  if (step.tokens > 0 && step.sequences == 0) throw std::invalid_argument("the step has tokens but no sequences");
  if (int64_t{Max(step.tokens, step.sequences)} * shape.heads > kMostIndices) {
    throw std::invalid_argument("the step has too many tokens for attention on the GPU; use smaller steps");
  }
  if (int64_t{step.table_width} * kBlockTokens > kMostIndices) {
    throw std::invalid_argument("block_tables is too wide for attention on the GPU; use shorter sequences");
  }
  if (shape.heads * (2 * int64_t{shape.position_bias_reach} + 1) > kMostIndices) {
    throw std::invalid_argument("position_bias is too large for attention on the GPU; use the CPU");
  }
  const int size = shape.head_size;
  const bool inputs_hold_runs = shape.rotary_size / 2 % kLongestRun == 0 && HoldsRuns(job.qkv, size) &&
                                HoldsRuns(job.bias, size) && HoldsRuns(job.query_norm, size) &&
                                HoldsRuns(job.key_norm, size);
  return {job,
          Route(step),
          Max(1, shape.heads / shape.kv_heads),  // WriteCache has no query heads.
          RoundUp(size, kHeadAlignment),
          inputs_hold_runs,
          HoldsRuns(job.output, size),
          {}};
}

// Reasoned, not measured: a taller tile reads the keys half as often, which pays once there are tiles to fill the card.
int PrefillTileFor(const Card& card, const Pass& pass) {
  int tile = 0;
  while (kPrefillTiles[tile].depth < pass.padded_size) ++tile;
  const bool has_taller =
      tile + 1u < std::size(kPrefillTiles) && kPrefillTiles[tile + 1].depth == kPrefillTiles[tile].depth;
  const int queries = pass.step.tokens * pass.shape.heads;
  return has_taller && queries / kPrefillTiles[tile + 1].rows >= 2 * card.multiprocessors ? tile + 1 : tile;
}

}  // namespace
}  // namespace attention

AttentionPlan PlanAttention(const Card& card, const PagedAttention& job) {
  const attention::Pass pass = attention::PassOf(job);
  AttentionPlan plan;
  if (job.cache.element == Element::kFloat32) return plan;
  if (pass.route.prefills) plan.prefill_tile = attention::PrefillTileFor(card, pass);
  if (pass.route.lone_tokens > 0 && pass.padded_size <= attention::kMostDecodeDepth) {
    plan.decode_splits = attention::DecodeSplits(card, pass);
  }
  return plan;
}

void Attend(const Resources& resources, const PagedAttention& job, const AttentionPlan& plan) {
  using namespace attention;
  const Step& step = job.step;
  if (step.tokens == 0) return;
  const Stream stream = resources.stream();
  Pass pass = PassOf(job);
  const bool answers = !job.wanted_only || step.wanted_count > 0;
  if (answers && plan.decode_splits && step.tokens == step.sequences && pass.group <= kDecodeRows) {
    return DecodeOnTensorCores(resources, pass, *plan.decode_splits);
  }

  const Rows queries = NewRows(resources, step.tokens * job.shape.heads, pass.padded_size, job.cache.element);
  pass.queries = queries;
  Launch(stream, StoreHeads, step.tokens, kStoreThreads, pass);
  if (answers && pass.route.prefills) {
    plan.prefill_tile ? PrefillOnTensorCores(stream, pass, *plan.prefill_tile) : PrefillPlainly(stream, pass);
  }
  if (answers && pass.route.lone_tokens > 0) {
    plan.decode_splits ? DecodeOnTensorCores(resources, pass, *plan.decode_splits) : DecodePlainly(resources, pass);
  }
}

void WriteCache(Stream stream, const CacheWrite& write) {
  PagedAttention job;
  job.shape = {0, write.kv_heads, write.head_size};
  job.step = write.step;
  job.qkv = {const_cast<float*>(write.keys_and_values), Element::kFloat32};
  job.cache = {write.cache, CacheElementOf(write.cache_format)};
  job.cache_blocks = write.cache_blocks;
  Launch(stream, attention::StoreHeads, job.step.tokens, attention::kStoreThreads, attention::PassOf(job));
}

void AttendToMemory(Stream stream, const CrossAttention& job, const float* scale, int memory_rows, float* output) {
  const dim3 grid(job.tokens, job.heads, CeilDiv(job.head_size, attention::kFloatColumns));
  Launch(stream, attention::AttendToSpans, grid, dim3(attention::kFloatThreads), job, scale, memory_rows, output);
}

}  // namespace paddle_infer::cuda
