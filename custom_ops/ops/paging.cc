#include "ops/paging.h"

namespace paddle_infer {
namespace {

void CheckBlocks(const int32_t* tables, int table_width, size_t sequence, int64_t tokens, int cache_blocks) {
  const int32_t* blocks = tables + sequence * table_width;
  for (int64_t i = 0; i * kBlockTokens < tokens; ++i) {
    Require(blocks[i] >= 0 && blocks[i] < cache_blocks, "block ", blocks[i], " is outside the cache");
  }
}

}  // namespace

PagedCache ReadCache(Tensor& cache, int kv_heads, int head_size, Format weight_format) {
  const bool half = cache.dtype() == DataType::FLOAT16;
  const Shape shape = {kAnySize, kAnySize, kv_heads, 2, kBlockTokens * RoundUp(head_size, kHeadAlignment)};
  const void* data = CheckedData(cache, "cache", half ? DataType::FLOAT16 : DataType::FLOAT32, shape);
  // Weights coarser than float16 lose nothing more to a bfloat16 cache.
  const bool fine = weight_format == Format::kFloat32 || weight_format == Format::kFloat16;
  const CacheFormat half_format = fine ? CacheFormat::kFloat16 : CacheFormat::kEither16;
  const int layers = cache.dims()[0], blocks = cache.dims()[1];
  return {static_cast<uint8_t*>(const_cast<void*>(data)), half ? half_format : CacheFormat::kFloat32, layers, blocks,
          static_cast<size_t>(cache.numel() / Max(1, layers)) * (half ? 2 : 4)};
}

void ReadSequences(const Tensor& offsets, const Tensor& past_lengths, const Tensor& block_tables, int cache_blocks,
                   bool on_device, Step& step) {
  step.past_lengths = Integers(past_lengths, "past_lengths", {kAnySize});
  step.sequences = past_lengths.numel();
  step.offsets = Integers(offsets, "offsets", {step.sequences + 1});
  step.block_tables = Integers(block_tables, "block_tables", {step.sequences, kAnySize});
  step.table_width = block_tables.dims()[1];
  if (on_device) {
    Require(step.sequences > 0 && step.sequences <= step.tokens, "there must be a sequence, and a token for each");
    Require(step.tokens <= int64_t{step.sequences} * step.table_width * kBlockTokens,
            "a sequence does not fit its block table");
    return Require(cache_blocks > 0, "the cache has no blocks");
  }
  Require(step.offsets[0] == 0 && step.offsets[step.sequences] == step.tokens,
          "offsets must run from 0 to the number of tokens");
  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    const int64_t count = int64_t{step.offsets[sequence + 1]} - step.offsets[sequence];
    const int64_t past = step.past_lengths[sequence];
    Require(count > 0, "offsets must increase");
    Require(past >= 0 && past + count <= int64_t{step.table_width} * kBlockTokens, "sequence ", sequence,
            " does not fit its block table");
    CheckBlocks(step.block_tables, step.table_width, sequence, past + count, cache_blocks);
  }
}

void ReadCrossBlocks(const Tensor& block_tables, const Tensor& lengths, int cache_blocks, bool on_device, Step& step) {
  step.cross_lengths = Integers(lengths, "cross_lengths", {step.sequences});
  step.cross_block_tables = Integers(block_tables, "cross_block_tables", {step.sequences, kAnySize});
  step.cross_table_width = block_tables.dims()[1];
  Require(step.cross_table_width > 0, "cross_block_tables has no blocks");
  for (int sequence = 0; !on_device && sequence < step.sequences; ++sequence) {
    const int length = step.cross_lengths[sequence];
    Require(length > 0, "cross_lengths must be positive");
    Require(length <= step.cross_table_width * kBlockTokens, "sequence ", sequence,
            " does not fit its cross block table");
    CheckBlocks(step.cross_block_tables, step.cross_table_width, sequence, length, cache_blocks);
  }
}

}  // namespace paddle_infer
