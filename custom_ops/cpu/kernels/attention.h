// Tiled attention over the paged cache, with an online softmax. Memory does not grow with length.
#pragma once

#include "cpu/kernels/cache.h"
#include "cpu/kernels/functions.h"

namespace paddle_infer::ISA {

// Keys are taken in chunks that start at fixed indices, so a row's arithmetic does not depend on its tile.
constexpr int kChunkKeys = 128;

// sums[row] += left[row][k] * right[k], for `depth` values of k. With kPrefetch it also fetches what lies
// `ahead` of `right`: the values after the keys, and the next head's keys after the values.
template <bool kPrefetch, typename Coding, int kRows, int kVectors>
INLINE void AddProducts(const float* left, int left_stride, const typename Coding::Word* const (&right)[kVectors],
                        int right_stride, int depth, int ahead, Floats (&sums)[kRows][kVectors]) {
  for (ptrdiff_t k = 0, offset = 0; k < depth; ++k, offset += right_stride) {
    Floats cached[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      cached[v] = Coding::Read(right[v] + offset);
      if (kPrefetch && v * kLanes * sizeof(*right[v]) % kCacheLine == 0) {
        __builtin_prefetch(right[v] + offset + ahead);
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats factor = (Floats)SplatInt(Load<int32_t>(left + row * static_cast<ptrdiff_t>(left_stride) + k));
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = Coding::Add(sums[row][v], cached[v], factor);
    }
  }
}

// Scores of kRows queries against kVectors vectors of keys, from key `first` on.
template <bool kPrefetch, int kRows, int kVectors, typename Coding>
__attribute__((noinline)) void ScoreKeys(const float* queries, const HeadCache<Coding>& cache, int head_size, int first,
                                         float* scores) {
  const typename Coding::Word* keys[kVectors];
  Floats sums[kRows][kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    keys[v] = cache.Key(first + v * kLanes);
    UNROLL for (int row = 0; row < kRows; ++row) sums[row][v] = Floats{};
  }
  AddProducts<kPrefetch, Coding>(queries, cache.padded_size, keys, kBlockTokens, CeilDiv(head_size, Coding::kDepth),
                                 cache.block_words, sums);
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) Store(scores + row * kChunkKeys + v * kLanes, sums[row][v]);
  }
}

// outputs = outputs * decay + weights x values, for kVectors vectors of the head from element `column` on.
template <bool kPrefetch, int kRows, int kVectors, typename Coding>
__attribute__((noinline)) void WeighValues(const float* weights, const float* decays, const HeadCache<Coding>& cache,
                                           Range keys, int column, float* outputs) {
  const int stride = cache.padded_size;
  Floats sums[kRows][kVectors];
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = Load(outputs + row * stride + column + v * kLanes) * decays[row];
    }
  }
  for (int key = keys.begin - keys.begin % Coding::kDepth; key < keys.end;) {
    const int count = Min(keys.end - key, kBlockTokens - key % kBlockTokens);
    const typename Coding::Word* values[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) values[v] = cache.Value(key) + column + v * kLanes;
    AddProducts<kPrefetch, Coding>(weights + key % kChunkKeys / Coding::kDepth, kChunkKeys, values, stride,
                                   CeilDiv(count, Coding::kDepth), cache.block_words, sums);
    key += count;
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) Store(outputs + row * stride + column + v * kLanes, sums[row][v]);
  }
}

struct RunningSoftmax {
  Floats total;
  float largest;
  Range visible;
};

// Turns one row's scores for `keys`, which start on a vector, into weights. Scores are in powers of two.
// Returns the factor by which earlier chunks shrink.
template <typename Coding>
INLINE float UpdateSoftmax(RunningSoftmax& state, Range keys, float soft_cap, float* scores) {
  const int chunk = keys.begin - keys.begin % kChunkKeys;
  const Range visible = state.visible;
  Floats maxima = Splat(state.largest);
  for (int i = keys.begin - chunk; i < keys.end - chunk; i += kLanes) {
    Floats values = Load(scores + i);
    if (soft_cap > 0) values = Tanh(values * (1 / soft_cap)) * soft_cap;
    const int first = chunk + i;
    if (first < visible.begin || first + kLanes > visible.end) {
      values = LaneIndices(first) >= visible.begin ? values : Splat(-kInfinity);
      values = LaneIndices(first) < visible.end ? values : Splat(-kInfinity);
    }
    Store(scores + i, values);
    maxima = Larger(values, maxima);
  }
  const float largest = MaxLane(maxima);
  const Floats decay = Exp2(Splat(state.largest - largest));
  Floats total = state.total * decay;
  for (int i = keys.begin - chunk; i < keys.end - chunk; i += kLanes) {
    const Floats weights = Exp2(Load(scores + i) - largest);
    Coding::StoreFactors(scores, i, weights);
    total += weights;
  }
  state.total = total;
  state.largest = largest;
  return decay[0];
}

template <bool kPrefetch, int kRows, typename Coding>
void AttendToChunk(const AttentionShape& shape, const HeadCache<Coding>& cache, Range keys, const float* queries,
                   RunningSoftmax* states, float* outputs) {
  // With few rows there are registers for more vectors, and more sums hide the latency of each.
  constexpr int kVectors = 2 * kRows <= kAttentionRows ? 4 : kAttentionVectors;
  alignas(kCacheLine) float scores[kRows * kChunkKeys];
  const Range scored = {keys.begin - keys.begin % kLanes, keys.end};
  for (int key = scored.begin; key < scored.end; key += kVectors * kLanes) {
    WithConstant<kVectors>(CeilDiv(scored.end - key, kLanes), [&](auto vectors) {
      ScoreKeys<kPrefetch, kRows, vectors.value>(queries, cache, shape.head_size, key, scores + key % kChunkKeys);
    });
  }
  float decays[kRows];
  for (int row = 0; row < kRows; ++row) {
    decays[row] = UpdateSoftmax<Coding>(states[row], scored, shape.soft_cap * kLog2E, scores + row * kChunkKeys);
  }
  for (int column = 0; column < shape.head_size;) {
    // Even passes: five vectors go as three and two, not as four and a slow one.
    const int left = CeilDiv(shape.head_size - column, kLanes);
    const int count = CeilDiv(left, CeilDiv(left, kVectors));
    WithConstant<kVectors>(count, [&](auto vectors) {
      WeighValues<kPrefetch, kRows, vectors.value>(scores, decays, cache, keys, column, outputs);
    });
    column += count * kLanes;
  }
}

INLINE Range VisibleKeys(int index, int prefix_length, int window) {
  if (index < prefix_length) return {0, prefix_length};
  return {window > 0 ? Max(0, index + 1 - window) : 0, index + 1};
}

INLINE float* OutputOf(const AttentionLayer& layer, size_t row, int head) {
  return layer.output + (row * layer.shape.heads + head) * layer.shape.head_size;
}

template <typename Coding>
void AttendAs(const AttentionLayer& layer, const AttentionTask& task, float* scratch) {
  const AttentionShape shape = layer.shape;
  const HeadCache<Coding> cache(layer, task);
  const int stride = cache.padded_size;
  const int heads = task.heads.end - task.heads.begin;
  const int rows = (task.rows.end - task.rows.begin) * heads;
  float* const queries = scratch;
  float* const outputs = scratch + rows * stride;
  RunningSoftmax states[kMaxQueryRows];
  // A head's rows lie too far apart for the processor to foresee them.
  for (int token = task.rows.begin; token < task.rows.end; ++token) {
    PrefetchFloats(HeadOf(layer, token, task.heads.begin), heads * shape.head_size);
  }
  std::memset(outputs, 0, sizeof(float) * rows * stride);
  for (int token = task.rows.begin, row = 0; token < task.rows.end; ++token) {
    const Range visible = VisibleKeys(task.first_index + token - task.rows.begin, task.prefix_length, layer.window);
    PrefetchFloats(OutputOf(layer, token, task.heads.begin), heads * shape.head_size);
    for (int head = task.heads.begin; head < task.heads.end; ++head, ++row) {
      PrepareHead(layer, token, head, layer.query_norm, layer.scale * kLog2E, queries + row * stride);
      for (int i = 0; Coding::kDepth > 1 && i < stride; i += kLanes) {
        Coding::StoreFactors(queries + row * stride, i, Load(queries + row * stride + i));
      }
      states[row] = {Floats{}, -1e38f, visible};
    }
  }

  // Both ends of the visible range only ever move forward from row to row.
  const int first_key = states[0].visible.begin;
  for (int chunk = first_key - first_key % kChunkKeys; chunk < states[rows - 1].visible.end; chunk += kChunkKeys) {
    for (int row = 0; row < rows; row += kAttentionRows) {
      const int count = Min(kAttentionRows, rows - row);
      const Range keys = {Max(chunk, states[row].visible.begin),
                          Min(chunk + kChunkKeys, states[row + count - 1].visible.end)};
      if (keys.begin >= keys.end) continue;
      WithConstant<kAttentionRows>(count, [&](auto tile_rows) {
        const auto attend =
            row == 0 ? AttendToChunk<true, tile_rows.value, Coding> : AttendToChunk<false, tile_rows.value, Coding>;
        attend(shape, cache, keys, queries + row * stride, states + row, outputs + row * stride);
      });
    }
  }

  for (int token = task.rows.begin, row = 0; token < task.rows.end; ++token) {
    for (int head = task.heads.begin; head < task.heads.end; ++head, ++row) {
      float* output = OutputOf(layer, token, head);
      const float inverse = 1 / SumLanes(states[row].total);
      for (int i = 0; i < shape.head_size; i += kLanes) {
        StoreUpTo(output + i, shape.head_size - i, Load(outputs + row * stride + i) * inverse);
      }
    }
  }
}

inline void Attend(const AttentionLayer& layer, const AttentionTask& task, float* scratch) {
  WithCoding(layer.cache_format, [&](auto coding) { AttendAs<decltype(coding)>(layer, task, scratch); });
}

}  // namespace paddle_infer::ISA
