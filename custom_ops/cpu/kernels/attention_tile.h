// Attention of a few query rows to one chunk of keys.
#pragma once

#include "cpu/kernels/cache.h"
#include "cpu/kernels/functions.h"

namespace paddle_infer::ISA {

// What query rows have made of some keys. Each row has its largest score, its weights' total by lane, and the
// weighted sum of the values. Scores are in powers of two, and the largest has a weight of 1.
struct Summaries {
  float* data;
  int stride;

  float* values(int row) const { return data + row * stride; }
  float* totals(int row) const { return values(row + 1) - 2 * kHeadAlignment; }
  float& largest(int row) const { return values(row + 1)[-kHeadAlignment]; }
  Summaries From(int row) const { return {values(row), stride}; }
};

constexpr float kNoScore = -1e38f;  // The largest score of a row that has seen no key.

// sums[row][v] += left[row * left_stride] * right[offsets[v]]
template <typename Coding, int kRows, int kVectors>
INLINE void AddProducts(const float* left, ptrdiff_t left_stride, const typename Coding::Word* right,
                        const ptrdiff_t (&offsets)[kVectors], Floats (&sums)[kRows][kVectors]) {
  Floats factors[kRows], cached[kVectors];
  const auto add = [&](int row, int v) __attribute__((always_inline)) {
    if (v == 0) factors[row] = (Floats)SplatInt(Load<int32_t>(left + row * left_stride));
    if (row == 0) cached[v] = Coding::Read(right + offsets[v]);
    sums[row][v] = Coding::Add(sums[row][v], cached[v], factors[row]);
  };
  // The shorter side stays in registers while the longer one passes by.
  UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
    kRows < kVectors ? add(i % kRows, i / kRows) : add(i / kVectors, i % kVectors);
  }
}

// Scores of kRows queries against kVectors vectors of keys, from key `first` on. Prefetches their values.
template <bool kPrefetch, int kRows, int kVectors, typename Coding>
__attribute__((noinline)) void ScoreKeys(const float* queries, const Chunk<Coding>& chunk, int head_size, int first,
                                         float* scores) {
  constexpr int kLineWords = kCacheLine / sizeof(typename Coding::Word);
  constexpr int kLineSteps = kLineWords / kLanes;
  constexpr int kTogether = Min(kVectors, kBlockTokens / kLanes);  // Vectors in one block, prefetched as one run.
  const auto* keys = chunk.Key(first);
  const auto* values = keys + chunk.block_words;
  ptrdiff_t offsets[kVectors];
  Floats sums[kRows][kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    offsets[v] = v == 0 ? 0 : chunk.Key(first + v * kLanes) - keys;
    UNROLL for (int row = 0; row < kRows; ++row) sums[row][v] = Floats{};
  }
  // Queries and keys are padded with zeros to whole lines.
  const float* const end = queries + CeilDiv(head_size, Coding::kDepth);
  while (queries < end) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      if (kPrefetch) __builtin_prefetch(values + offsets[v - v % kTogether] + v % kTogether * kLineWords);
    }
    values += kTogether * kLineWords;
    // The first step stands apart, as GCC 12 passes the UNROLL of a one-step loop to the loop around it.
    AddProducts<Coding>(queries, chunk.padded_size, keys, offsets, sums);
    UNROLL for (int step = 1; step < kLineSteps; ++step) {
      AddProducts<Coding>(queries + step, chunk.padded_size, keys + step * kLanes, offsets, sums);
    }
    queries += kLineSteps;
    keys += kLineWords;
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) Store(scores + row * kChunkKeys + first + v * kLanes, sums[row][v]);
  }
}

// weights x values, for kVectors vectors of the head from element `column` on. Prefetches the keys that come next.
template <bool kPrefetch, int kRows, int kVectors, typename Coding>
__attribute__((noinline)) void WeighValues(const float* weights, const Chunk<Coding>& chunk, Range keys, int column,
                                           Summaries summaries) {
  constexpr int kLineWords = kCacheLine / sizeof(typename Coding::Word);
  ptrdiff_t offsets[kVectors];
  Floats sums[kRows][kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    offsets[v] = v * kLanes;
    UNROLL for (int row = 0; row < kRows; ++row) sums[row][v] = Floats{};
  }
  for (int key = keys.begin - keys.begin % Coding::kDepth, end; key < keys.end; key = end) {
    const int block = key / kBlockTokens;
    const bool continues = kPrefetch && key < chunk.later_keys;
    end = Min(continues ? Min(keys.end, chunk.later_keys) : keys.end, (block + 1) * kBlockTokens);
    const int steps = CeilDiv(end - key, Coding::kDepth);
    const auto* values = chunk.Value(key) + column;
    // The passes over the columns take turns, so that together they prefetch in the order of addresses.
    const auto* next =
        (continues ? chunk.later_blocks : chunk.next_head_blocks)[block] + chunk.Offset(key) + column * steps;
    const float* factors = weights + key / Coding::kDepth;
    for (const float* const last = factors + steps; factors < last; ++factors) {
      UNROLL for (int word = 0; word < kVectors * kLanes; word += kLineWords) {
        if (kPrefetch) __builtin_prefetch(next + word);
      }
      next += kVectors * kLanes;
      AddProducts<Coding>(factors, kChunkKeys, values, offsets, sums);
      values += chunk.padded_size;
    }
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) Store(summaries.values(row) + column + v * kLanes, sums[row][v]);
  }
}

// What one query row sees, counted from the sequence's start.
struct View {
  Range keys;
  const float* biases;  // Its head's position bias, if there is one.
  int first_column;     // Of key 0 in `biases`, before clamping.
};

// Adds columns of `biases` to one row's scores for `keys`, which start on a vector. Key 0 has `first_column`.
INLINE void AddPositionBias(Range keys, const float* biases, int first_column, int last_column, float* scores) {
  for (int i = keys.begin; i < keys.end; i += kLanes) {
    const int column = first_column + i;
    Floats addend = {};
    if (column >= 0 && column + kLanes - 1 <= last_column) {
      addend = Load(biases + column);
    } else if (column + kLanes - 1 <= 0 || column >= last_column) {
      addend = Splat(biases[column < 0 ? 0 : last_column]);
    } else {
      UNROLL for (int lane = 0; lane < kLanes; ++lane) addend[lane] = biases[Max(0, Min(column + lane, last_column))];
    }
    Store(scores + i, MulAdd(addend, Splat(kLog2E), Load(scores + i)));
  }
}

// Caps one row's scores for `keys`, which start on a vector, and masks those outside `visible`. Returns the largest.
INLINE float MaskScores(Range keys, Range visible, float soft_cap, float* scores) {
  for (int i = keys.begin; soft_cap > 0 && i < keys.end; i += kLanes) {
    Store(scores + i, Tanh(Load(scores + i) * (1 / soft_cap)) * soft_cap);
  }
  for (int i = keys.begin; i < Min(keys.end, visible.begin); i += kLanes) {
    Store(scores + i, LaneIndices(i) >= visible.begin ? Load(scores + i) : Splat(-kInfinity));
  }
  for (int i = Max(keys.begin, visible.end - visible.end % kLanes); i < keys.end; i += kLanes) {
    Store(scores + i, LaneIndices(i) < visible.end ? Load(scores + i) : Splat(-kInfinity));
  }
  Floats maxima = Splat(kNoScore);
  _Pragma("GCC unroll 4") for (int i = keys.begin; i < keys.end; i += kLanes) maxima = Larger(maxima, Load(scores + i));
  return MaxLane(maxima);
}

// Turns one row's scores into weights, and returns their totals.
template <typename Coding>
INLINE Floats WeighScores(Range keys, float largest, float* scores) {
  Floats totals = {};
  for (int i = keys.begin; i < keys.end; i += kLanes) {
    const Floats weights = Exp2<Coding::kCoarse>(Load(scores + i) - largest);
    Coding::StoreFactors(scores, i, weights);
    totals += weights;
  }
  return totals;
}

// Turns the rows' scores into weights in place, and notes their largest and their totals.
template <typename Coding>
INLINE void Softmax(const AttentionShape& shape, const Chunk<Coding>& chunk, Range scored, const View* views, int rows,
                    float* scores, Summaries summaries) {
  for (int row = 0; row < rows; ++row) {
    const View& view = views[row];
    const Range seen = {view.keys.begin - chunk.first, view.keys.end - chunk.first};
    if (view.biases) {
      AddPositionBias(scored, view.biases, view.first_column + chunk.first, 2 * shape.position_bias_reach,
                      scores + row * kChunkKeys);
    }
    summaries.largest(row) = MaskScores(scored, seen, shape.soft_cap * kLog2E, scores + row * kChunkKeys);
  }
  for (int row = 0; row < rows; ++row) {
    Store(summaries.totals(row), WeighScores<Coding>(scored, summaries.largest(row), scores + row * kChunkKeys));
  }
}

// `keys` count from the chunk's start and cover what the rows see of it.
template <bool kPrefetch, int kRows, typename Coding>
void SummarizeTile(const AttentionShape& shape, const Chunk<Coding>& chunk, Range keys, const float* queries,
                   const View* views, Summaries summaries) {
  // With few rows there are registers for more vectors, and more sums hide the latency of each.
  constexpr int kVectors = 2 * kRows <= kAttentionRows ? 4 : kAttentionVectors;
  alignas(kCacheLine) float scores[kRows * kChunkKeys];
  const Range scored = {keys.begin - keys.begin % kLanes, keys.end};
  for (int key = scored.begin; key < scored.end; key += kVectors * kLanes) {
    WithConstant<kVectors>(CeilDiv(scored.end - key, kLanes), [&](auto vectors) {
      ScoreKeys<kPrefetch, kRows, vectors.value>(queries, chunk, shape.head_size, key, scores);
    });
  }
  Softmax(shape, chunk, scored, views, kRows, scores, summaries);
  for (int column = 0; column < shape.head_size;) {
    // Even passes: five vectors go as three and two, not as four and a slow one.
    const int left = CeilDiv(shape.head_size - column, kLanes);
    const int count = CeilDiv(left, CeilDiv(left, kVectors));
    WithConstant<kVectors>(count, [&](auto vectors) {
      WeighValues<kPrefetch, kRows, vectors.value>(scores, chunk, keys, column, summaries);
    });
    column += count * kLanes;
  }
}

// Makes the summaries of a task's tiles.
template <typename Coding>
struct Summarizer {
  static constexpr int kRows = kAttentionRows;

  template <bool kPrefetch, typename ChunkCoding>
  void Run(const AttentionShape& shape, const Chunk<ChunkCoding>& chunk, Range keys, const float* queries,
           const View* views, int rows, Summaries summaries) {
    WithConstant<kRows>(rows, [&](auto constant) {
      SummarizeTile<kPrefetch, constant.value>(shape, chunk, keys, queries, views, summaries);
    });
  }
};

}  // namespace paddle_infer::ISA
