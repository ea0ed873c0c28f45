// Reads heads out of the fused QKV rows, and writes keys and values into the paged cache.
#pragma once

#include "cpu/kernels/cache_codings.h"
#include "cpu/kernels/norm.h"

namespace paddle_infer::ISA {

// One KV head's keys and values within one sequence.
template <typename Coding>
class HeadCache {
 public:
  using Word = typename Coding::Word;

  HeadCache(const AttentionLayer& layer, const AttentionTask& task)
      : padded_size(RoundUp(layer.shape.head_size, kHeadAlignment)),
        block_words(kBlockTokens / Coding::kDepth * padded_size),
        block_stride_(static_cast<size_t>(layer.shape.kv_heads) * 2 * block_words),
        first_(static_cast<Word*>(layer.cache) + static_cast<size_t>(task.kv_head) * 2 * block_words),
        blocks_(task.blocks) {}

  // A key's words are kBlockTokens apart.
  Word* Key(unsigned index) const { return Block(index) + index % kBlockTokens; }
  Word* Value(unsigned index) const {
    return Block(index) + block_words + index % kBlockTokens / Coding::kDepth * padded_size;
  }

  const int padded_size;
  const int block_words;

 private:
  Word* Block(unsigned index) const { return first_ + blocks_[index / kBlockTokens] * block_stride_; }

  const size_t block_stride_;
  Word* const first_;
  const int32_t* const blocks_;
};

// `head` counts query heads, then key heads, then value heads.
INLINE const float* HeadOf(const AttentionLayer& layer, int row, int head) {
  const AttentionShape& shape = layer.shape;
  const size_t width = layer.row_width ? layer.row_width : (shape.heads + 2 * shape.kv_heads) * shape.head_size;
  return layer.qkv + row * width + head * shape.head_size;
}

// Copies a query or key head to `output`, normalised, rotated, scaled and padded with zeros.
inline void PrepareHead(const AttentionLayer& layer, int row, int head, const Norm& norm, float scale, float* output) {
  const int size = layer.shape.head_size;
  const float* input = HeadOf(layer, row, head);
  if (norm.weight) {
    Normalize(input, size, norm, output);
    input = output;
  }
  for (int i = 0; i < RoundUp(size, kHeadAlignment); i += kLanes) {
    Store(output + i, LoadUpTo(input + i, size - i) * scale);
  }
  const int half = layer.shape.rotary_size / 2;
  const float* cosines = layer.rotations + static_cast<size_t>(row) * 2 * half;
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Floats cosine = LoadUpTo(cosines + i, count);
    const Floats sine = LoadUpTo(cosines + half + i, count);
    const Floats first = LoadUpTo(output + i, count);
    const Floats second = LoadUpTo(output + half + i, count);
    StoreUpTo(output + i, count, first * cosine - second * sine);
    StoreUpTo(output + half + i, count, second * cosine + first * sine);
  }
}

template <typename Coding>
void StoreKeysAndValuesAs(const AttentionLayer& layer, const AttentionTask& task) {
  using Word = typename Coding::Word;
  const AttentionShape shape = layer.shape;
  const HeadCache<Coding> cache(layer, task);
  alignas(kCacheLine) float key[kMaxHeadSize];
  alignas(kCacheLine) Word words[kMaxHeadSize];
  // Asked for all at once, the lines arrive together rather than one miss after another.
  for (int i = 0; i < cache.block_words; i += kCacheLine / sizeof(Word)) {
    __builtin_prefetch(cache.Key(task.first_index) + i);
  }
  for (int row = task.rows.begin; row < task.rows.end; ++row) {
    PrefetchFloats(HeadOf(layer, row, shape.heads + task.kv_head), shape.head_size);
    PrefetchFloats(HeadOf(layer, row, shape.heads + shape.kv_heads + task.kv_head), shape.head_size);
  }
  for (int row = task.rows.begin, index = task.first_index; row < task.rows.end; ++row, ++index) {
    PrepareHead(layer, row, shape.heads + task.kv_head, layer.key_norm, 1, key);
    const float* value = HeadOf(layer, row, shape.heads + shape.kv_heads + task.kv_head);
    Word* const cached_key = cache.Key(index);
    Word* const cached_value = cache.Value(index);
    for (int i = 0; i < cache.padded_size; i += kLanes) {
      Coding::StoreKey(words, i, Load(key + i));
      Coding::StoreValue(cached_value + i, index, LoadUpTo(value + i, shape.head_size - i));
    }
    for (int i = 0; i < CeilDiv(shape.head_size, Coding::kDepth); ++i) cached_key[i * kBlockTokens] = words[i];
  }
}

inline void StoreKeysAndValues(const AttentionLayer& layer, const AttentionTask& task) {
  WithCoding(layer.cache_format, [&](auto coding) { StoreKeysAndValuesAs<decltype(coding)>(layer, task); });
}

}  // namespace paddle_infer::ISA
