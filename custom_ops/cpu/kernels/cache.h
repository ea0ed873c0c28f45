// Reads heads out of the fused QKV rows, and writes keys and values into the paged cache.
#pragma once

#include "cpu/kernels/norm.h"

namespace paddle_infer::ISA {

INLINE Floats LoadCached(const float* address) { return Load(address); }
INLINE Floats LoadCached(const uint16_t* address) { return LoadHalves(address); }
INLINE void StoreCached(float* address, Floats values) { Store(address, values); }
INLINE void StoreCached(uint16_t* address, Floats values) { Store(address, ToHalves(values)); }

// One KV head's keys and values within one sequence.
template <typename Element>
class HeadCache {
 public:
  HeadCache(const AttentionLayer& layer, const AttentionTask& task)
      : padded_size(RoundUp(layer.shape.head_size, kHeadAlignment)),
        block_elements(kBlockTokens * padded_size),
        block_stride_(static_cast<size_t>(layer.shape.kv_heads) * 2 * block_elements),
        first_(static_cast<Element*>(layer.cache) + static_cast<size_t>(task.kv_head) * 2 * block_elements),
        blocks_(task.blocks) {}

  // A key's elements are kBlockTokens apart.
  Element* Key(unsigned index) const { return Block(index) + index % kBlockTokens; }
  Element* Value(unsigned index) const { return Block(index) + block_elements + index % kBlockTokens * padded_size; }

  const int padded_size;
  const int block_elements;

 private:
  Element* Block(unsigned index) const { return first_ + blocks_[index / kBlockTokens] * block_stride_; }

  const size_t block_stride_;
  Element* const first_;
  const int32_t* const blocks_;
};

// `head` counts query heads, then key heads, then value heads.
INLINE const float* HeadOf(const AttentionLayer& layer, int row, int head) {
  const AttentionShape& shape = layer.shape;
  return layer.qkv + (static_cast<size_t>(row) * (shape.heads + 2 * shape.kv_heads) + head) * shape.head_size;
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

template <typename Element>
void StoreKeysAndValuesAs(const AttentionLayer& layer, const AttentionTask& task) {
  const AttentionShape shape = layer.shape;
  const HeadCache<Element> cache(layer, task);
  alignas(kCacheLine) float key[kMaxHeadSize];
  alignas(kCacheLine) Element rounded[kMaxHeadSize];
  // Asked for all at once, the lines arrive together rather than one miss after another.
  for (int i = 0; i < cache.block_elements; i += kCacheLine / sizeof(Element)) {
    __builtin_prefetch(cache.Key(task.first_index) + i);
  }
  for (int row = task.rows.begin; row < task.rows.end; ++row) {
    PrefetchFloats(HeadOf(layer, row, shape.heads + task.kv_head), shape.head_size);
    PrefetchFloats(HeadOf(layer, row, shape.heads + shape.kv_heads + task.kv_head), shape.head_size);
  }
  for (int row = task.rows.begin, index = task.first_index; row < task.rows.end; ++row, ++index) {
    PrepareHead(layer, row, shape.heads + task.kv_head, layer.key_norm, 1, key);
    const float* value = HeadOf(layer, row, shape.heads + shape.kv_heads + task.kv_head);
    Element* const cached_key = cache.Key(index);
    Element* const cached_value = cache.Value(index);
    for (int i = 0; i < cache.padded_size; i += kLanes) {
      StoreCached(rounded + i, Load(key + i));
      StoreCached(cached_value + i, LoadUpTo(value + i, shape.head_size - i));
    }
    for (int i = 0; i < shape.head_size; ++i) cached_key[i * kBlockTokens] = rounded[i];
  }
}

inline void StoreKeysAndValues(const AttentionLayer& layer, const AttentionTask& task) {
  (layer.half_cache ? StoreKeysAndValuesAs<uint16_t> : StoreKeysAndValuesAs<float>)(layer, task);
}

}  // namespace paddle_infer::ISA
