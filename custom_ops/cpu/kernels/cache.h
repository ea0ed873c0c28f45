// Reads heads out of the fused QKV rows, and writes keys and values into the paged cache.
#pragma once

#include "cpu/kernels/cache_codings.h"
#include "cpu/kernels/norm.h"
#include "cpu/simd/shuffles.h"

namespace paddle_infer::ISA {

constexpr int kChunkBlocks = kChunkKeys / kBlockTokens;

// One KV head's keys and values in the blocks of one chunk. Indices count from the chunk's start.
template <typename Coding>
struct Chunk {
  using Word = typename Coding::Word;

  // Keys are transposed kLanes at a time, so a key's words are kLanes apart.
  Word* Key(unsigned index) const { return Block(index) + Offset(index - index % kLanes) + index % kLanes; }
  Word* Value(unsigned index) const { return Block(index) + block_words + Offset(index); }

  Word* Block(unsigned index) const { return blocks[index / kBlockTokens]; }
  // The words that a block's earlier tokens take up, among its keys or among its values.
  int Offset(unsigned index) const { return index % kBlockTokens / Coding::kDepth * padded_size; }

  int first;  // Within the sequence.
  int padded_size;
  int block_words;
  Word* blocks[kChunkBlocks];
  // What a thread likely reads next: the keys that follow this chunk, and then the next KV head's first chunk.
  int later_keys;
  const Word* later_blocks[kChunkBlocks];
  const Word* next_head_blocks[kChunkBlocks];
};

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
        blocks_(task.blocks),
        next_first_(task.next_blocks ? static_cast<Word*>(layer.cache) : first_ + 2 * block_words),
        next_blocks_(task.next_blocks ? task.next_blocks : blocks_) {}

  // Only the blocks that hold some of `keys` are looked up, as the table may end there.
  Chunk<Coding> ChunkOf(int index, Range keys) const {
    const int first = keys.begin / kBlockTokens, last = (keys.end - 1) / kBlockTokens;
    Chunk<Coding> chunk = {index * kChunkKeys, padded_size, block_words};
    chunk.later_keys = RoundUp(keys.end, kLanes) - chunk.first - kChunkKeys;
    for (int i = 0, block = index * kChunkBlocks; i < kChunkBlocks; ++i, ++block) {
      chunk.blocks[i] = Block(Min(block, last));
      chunk.later_blocks[i] = Block(Min(block + kChunkBlocks, last));
      chunk.next_head_blocks[i] = next_first_ + next_blocks_[Min(first + i, last)] * block_stride_;
    }
    return chunk;
  }

  const int padded_size;
  const int block_words;

 private:
  Word* Block(int block) const { return first_ + blocks_[block] * block_stride_; }

  const size_t block_stride_;
  Word* const first_;
  const int32_t* const blocks_;
  const Word* const next_first_;
  const int32_t* const next_blocks_;
};

// Copies the blocks that hold some of `keys` to `scratch`, in float32.
inline Chunk<WidenedCoding> WidenChunk(const Chunk<FloatCoding<uint16_t>>& chunk, Range keys, float* scratch) {
  const int words = 2 * chunk.block_words;
  Chunk<WidenedCoding> widened = {chunk.first, chunk.padded_size, chunk.block_words};
  for (int i = 0, first = chunk.first; i < kChunkBlocks && first < keys.end; ++i, first += kBlockTokens) {
    if (first + kBlockTokens <= keys.begin) continue;
    const uint16_t* const source = chunk.blocks[i];
    float* const target = widened.blocks[i] = scratch + i * words;
    for (int word = 0; word < words; word += kLanes) Store(target + word, LoadHalves(source + word));
  }
  return widened;
}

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

// PrepareHead, in the form that `Coding` multiplies.
template <typename Coding>
INLINE void PrepareFactors(const AttentionLayer& layer, int row, int head, const Norm& norm, float scale,
                           float* output) {
  const int size = layer.shape.head_size, padded_size = RoundUp(size, kHeadAlignment);
  if (!norm.weight && layer.shape.rotary_size == 0 && size == padded_size) {
    const float* const input = HeadOf(layer, row, head);
    for (int i = 0; i < size; i += kLanes) Coding::StoreFactors(output, i, Load(input + i) * scale);
    return;
  }
  PrepareHead(layer, row, head, norm, scale, output);
  for (int i = 0; Coding::kDepth > 1 && i < padded_size; i += kLanes) Coding::StoreFactors(output, i, Load(output + i));
}

// Caches the keys of kLanes rows, which fill whole vectors.
template <typename Coding>
void StoreKeyVectors(const AttentionLayer& layer, int first_row, int head, typename Coding::Word* cached) {
  const int padded_size = RoundUp(layer.shape.head_size, kHeadAlignment), words = padded_size / Coding::kDepth;
  alignas(kCacheLine) float keys[kLanes * kMaxHeadSize];
  for (int i = 0; i < kLanes; ++i) {
    PrepareFactors<Coding>(layer, first_row + i, head, layer.key_norm, 1, keys + i * padded_size);
  }
  for (int word = 0; word < words; word += kLanes) {
    Ints square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Load<Ints>(keys + i * padded_size + word);
    Transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (word + i < words) Coding::Write(cached + (word + i) * kLanes, (Floats)square[i]);
    }
  }
}

template <typename Coding>
void StoreKey(const AttentionLayer& layer, int row, int head, typename Coding::Word* cached) {
  const int count = RoundUp(layer.shape.head_size, kHeadAlignment) / Coding::kDepth;
  alignas(kCacheLine) float key[kMaxHeadSize];
  alignas(kCacheLine) typename Coding::Word words[kMaxHeadSize];
  PrepareFactors<Coding>(layer, row, head, layer.key_norm, 1, key);
  for (int i = 0; i < count; i += kLanes) Coding::Write(words + i, Load(key + i));
  for (int i = 0; i < count; ++i) cached[i * kLanes] = words[i];
}

template <typename Word>
INLINE void PrefetchWords(const Word* begin, const Word* end) {
  for (; begin < end; begin += kCacheLine / sizeof(Word)) __builtin_prefetch(begin);
}

template <typename Coding>
void StoreKeysAndValuesAs(const AttentionLayer& layer, const AttentionTask& task) {
  using Word = typename Coding::Word;
  const AttentionShape shape = layer.shape;
  const HeadCache<Coding> cache(layer, task);
  const Range keys = {task.first_index, task.first_index + task.rows.end - task.rows.begin};
  Chunk<Coding> chunk = cache.ChunkOf(keys.begin / kChunkKeys, keys);
  // Asked for all at once, the first block's lines arrive together rather than one miss after another. Its earlier
  // keys are about to be scored.
  const int first = keys.begin % kChunkKeys;
  const int last = Min(keys.end - chunk.first, RoundUp(first + 1, kBlockTokens)) - 1;
  PrefetchWords(chunk.Block(first), chunk.Key(last - last % kLanes) + chunk.Offset(kLanes));
  PrefetchWords(chunk.Value(first), chunk.Value(last) + cache.padded_size);
  for (int row = task.rows.begin; row < task.rows.end; ++row) {
    PrefetchFloats(HeadOf(layer, row, shape.heads + task.kv_head), shape.head_size);
    PrefetchFloats(HeadOf(layer, row, shape.heads + shape.kv_heads + task.kv_head), shape.head_size);
  }
  for (int row = task.rows.begin, index = task.first_index, keyed = row; row < task.rows.end; ++row, ++index) {
    if (index == chunk.first + kChunkKeys) chunk = cache.ChunkOf(index / kChunkKeys, keys);
    if (row == keyed) {
      const bool whole = index % kLanes == 0 && row + kLanes <= task.rows.end;
      const auto store = whole ? StoreKeyVectors<Coding> : StoreKey<Coding>;
      store(layer, row, shape.heads + task.kv_head, chunk.Key(index - chunk.first));
      keyed += whole ? kLanes : 1;
    }
    const float* value = HeadOf(layer, row, shape.heads + shape.kv_heads + task.kv_head);
    Word* const cached_value = chunk.Value(index - chunk.first);
    for (int i = 0; i < cache.padded_size; i += kLanes) {
      Coding::StoreValue(cached_value + i, index, LoadUpTo(value + i, shape.head_size - i));
    }
  }
}

inline void StoreKeysAndValues(const AttentionLayer& layer, const AttentionTask& task) {
  WithCoding(layer.cache_format, [&](auto coding) { StoreKeysAndValuesAs<decltype(coding)>(layer, task); });
}

}  // namespace paddle_infer::ISA
