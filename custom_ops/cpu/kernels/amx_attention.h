// Attention's two products on Intel's matrix unit. A cache of bfloat16 pairs is already in its layout.
#pragma once

#include "cpu/kernels/attention_tile.h"
#include "cpu/simd/amx.h"

namespace paddle_infer::ISA {
namespace matrix_unit {

constexpr int kMostVectors = 4;  // Of sums, in one pass.

// Floats whose rows are `stride` apart.
template <typename Float>
struct Rows {
  Float* data;
  ptrdiff_t stride;
};

// Writes kVectors vectors of each row of `sums`. Each step takes the next `depth` words of `left`, and the words that
// start at right(step, vector).
template <int kVectors, typename Right>
INLINE void MultiplyPairs(Rows<const float> left, const Right& right, ptrdiff_t right_stride, int steps, int depth,
                          Rows<float> sums) {
  const auto for_each_vector = [](const auto& body) __attribute__((always_inline)) {
    body(Constant<0>{});
    if (kVectors > 1) body(Constant<1>{});
    if (kVectors > 2) body(Constant<2>{});
    if (kVectors > 3) body(Constant<3>{});
  };
  for_each_vector([](auto v) { ZeroRows<v.value>(); });
  for (int step = 0; step < steps; ++step) {
    LoadRows<4>(left.data + step * depth, left.stride * 4);
    for_each_vector([&](auto v) __attribute__((always_inline)) {
      LoadRows<6 + v.value % 2>(right(step, v.value), right_stride * 4);
      DotBFloat16Rows<v.value, 4, 6 + v.value % 2>();
    });
  }
  for_each_vector([&](auto v) { StoreRows<v.value>(sums.data + v.value * kLanes, sums.stride * 4); });
}

}  // namespace matrix_unit

// The unit rounds its sums in an order of its own, so it takes even a single row. A key keeps its place in a step.
template <>
class Summarizer<PairCoding> {
 public:
  static constexpr int kRows = matrix_unit::kRegisterRows;

  template <bool kPrefetch>
  void Run(const AttentionShape& shape, const Chunk<PairCoding>& chunk, Range keys, const float* queries,
           const View* views, int rows, Summaries summaries) {
    // The steps must divide the padded head.
    depth_ = chunk.padded_size % 32 ? 8 : 16;
    unit_.SetShape(rows, rows, depth_);
    const Range scored = {keys.begin & -2 * depth_, (keys.end + 2 * depth_ - 1) & -2 * depth_};
    Score<kPrefetch>(chunk, scored, queries);
    const Word* last_values = LastValues(chunk, scored.end - 2 * depth_, keys.end);
    Softmax(shape, chunk, scored, views, rows, scores_, summaries);
    Weigh<kPrefetch>(chunk, scored, last_values, summaries);
  }

 private:
  using Word = PairCoding::Word;
  static constexpr int kPassWidth = matrix_unit::kMostVectors * kLanes;

  INLINE void Prefetch(const Word* words) const {
    for (int i = 0; i < depth_; ++i) __builtin_prefetch(words + i * kLanes, 0, 2);
  }

  // Prefetches the keys' values.
  template <bool kPrefetch>
  void Score(const Chunk<PairCoding>& chunk, Range scored, const float* queries) {
    for (int key = scored.begin; key < scored.end; key += kPassWidth) {
      const auto keys_of = [&](int step, int v) __attribute__((always_inline)) {
        const Word* keys = chunk.Key(key + v * kLanes) + step * depth_ * kLanes;
        if (kPrefetch) Prefetch(keys + chunk.block_words);
        return keys;
      };
      WithConstant<matrix_unit::kMostVectors>((scored.end - key) / kLanes, [&](auto vectors) {
        matrix_unit::MultiplyPairs<vectors.value>({queries, chunk.padded_size}, keys_of, kLanes,
                                                  chunk.padded_size / 2 / depth_, depth_, {scores_ + key, kChunkKeys});
      });
    }
  }

  // The values of the last step, which starts at `first`. Past `end` the cache may hold NaN, which a weight of zero
  // would not hide.
  const Word* LastValues(const Chunk<PairCoding>& chunk, int first, int end) {
    const Word* values = chunk.Value(first);
    const int written = CeilDiv(end - first, 2) * chunk.padded_size, all = depth_ * chunk.padded_size;
    if (written == all) return values;
    for (int i = 0; i < all; i += kLanes) Store(last_values_ + i, i < written ? Load(values + i) : Floats{});
    return last_values_;
  }

  // Prefetches the keys that come next.
  template <bool kPrefetch>
  void Weigh(const Chunk<PairCoding>& chunk, Range scored, const Word* last_values, Summaries summaries) const {
    const int steps = (scored.end - scored.begin) / (2 * depth_);
    for (int column = 0; column < chunk.padded_size; column += kPassWidth) {
      const auto values_of = [&](int step, int v) __attribute__((always_inline)) {
        const int key = scored.begin + step * 2 * depth_, element = column + v * kLanes;
        const Word* const* next = key < chunk.later_keys ? chunk.later_blocks : chunk.next_head_blocks;
        if (kPrefetch) Prefetch(next[key / kBlockTokens] + chunk.Offset(key) + element * depth_);
        return (step == steps - 1 ? last_values : chunk.Value(key)) + element;
      };
      WithConstant<matrix_unit::kMostVectors>((chunk.padded_size - column) / kLanes, [&](auto vectors) {
        matrix_unit::MultiplyPairs<vectors.value>({scores_ + scored.begin / 2, kChunkKeys}, values_of,
                                                  chunk.padded_size, steps, depth_,
                                                  {summaries.data + column, summaries.stride});
      });
    }
  }

  matrix_unit::Unit unit_;
  int depth_;  // Words in a step.
  alignas(kCacheLine) float scores_[kRows * kChunkKeys];
  alignas(kCacheLine) Word last_values_[matrix_unit::kRegisterRows * kMaxHeadSize];
};

}  // namespace paddle_infer::ISA
