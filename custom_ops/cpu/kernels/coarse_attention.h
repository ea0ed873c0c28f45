// Attention within a long bidirectional sequence, in bytes or bfloat16. Each lane is a query, so no step crosses
// lanes, and a head is padded only to 8 elements. A query's arithmetic depends only on its own sequence.
#pragma once

#include "cpu/kernels/coarse_packing.h"

namespace paddle_infer::ISA::coarse {

constexpr int kVectors = kCoarseQueries / kLanes;
constexpr int kTileWords = 8;  // Keys or elements of a value. With kVectors, 24 sums.

template <typename Words>
using Tile = typename Words::Sum[kTileWords][kVectors];

// sums[i][v] += lanes[step][v] * words[step * stride + i], over the steps.
template <typename Words>
INLINE void AddProducts(const Ints (*lanes)[kVectors], const float* words, int stride, int steps, Tile<Words>& sums) {
  const auto* const end = lanes + steps;
  do {
    Ints own[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) own[v] = (*lanes)[v];
    UNROLL for (int i = 0; i < kTileWords; ++i) {
      const Ints word = SplatInt(Load<int32_t>(words + i));
      UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] = Words::Add(sums[i][v], own[v], word);
    }
    words += stride;
  } while (++lanes < end);
}

template <typename Words>
class Queries {
 public:
  Queries(const AttentionLayer& layer, const CoarseTask& task) : layer_(layer), task_(task), head_(layer, task) {
    PrefetchHeads(layer, task.rows, head_.kQuery, task.head);
    for (int v = 0; v < kVectors; ++v) {
      float* const words = reinterpret_cast<float*>(&queries_[0][v]);
      scales_[v] = RoundRows<Words>(layer, task, RowsOf(v), head_.kQuery, words, kCoarseQueries).scales;
      largest_[v] = Splat(kPaddingScore);
      totals_[v] = Floats{};
    }
    for (int row = task.rows.begin; row < task.rows.end; ++row) PrefetchFloats(OutputOf(row), head_.size);
    std::memset(outputs_, 0, head_.size * sizeof outputs_[0]);
  }

  void Attend() {
    const int tokens = task_.sequence.end - task_.sequence.begin;
    for (int chunk = 0; chunk * kCoarseKeys < tokens; ++chunk) {
      const int keys = RoundUp(Min(kCoarseKeys, tokens - chunk * kCoarseKeys), kTileWords);
      Score(chunk, keys);
      Weigh(keys);
      AddValues(chunk, keys);
    }
    for (int v = 0; v < kVectors; ++v) WriteOutputs(v);
  }

 private:
  using Sum = typename Words::Sum;

  Range RowsOf(int v) const {
    const int first = task_.rows.begin + v * kLanes;
    return {first, Min(first + kLanes, task_.rows.end)};
  }

  float* OutputOf(size_t row) const {
    return layer_.output + (row * layer_.shape.heads + task_.head) * layer_.shape.head_size;
  }

  __attribute__((noinline)) void Score(int chunk, int keys) {
    const float *words = head_.keys(chunk), *starts = head_.starts(chunk);
    const float *scales = head_.key_scales(chunk), *biases = head_.key_biases(chunk);
    const int steps = CeilDiv(layer_.shape.head_size, Words::kDepth);
    UNROLL for (int v = 0; v < kVectors; ++v) peaks_[v] = Splat(kPaddingScore);
    for (int key = 0; key < keys; key += kTileWords) {
      Tile<Words> sums;
      UNROLL for (int i = 0; i < kTileWords; ++i) {
        UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] = (Sum)SplatInt(Load<int32_t>(starts + key + i));
      }
      AddProducts<Words>(queries_, words + head_.KeyOffset(key), kLanes, steps, sums);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats peak = peaks_[v];
        UNROLL for (int i = 0; i < kTileWords; ++i) {
          Floats score = Words::Total(sums[i][v]);
          if (Words::kScaled) score = MulAdd(score * scales[key + i], scales_[v], Splat(biases[key + i]));
          scores_[key + i][v] = score;
          peak = Larger(peak, score);
        }
        peaks_[v] = peak;
      }
    }
  }

  // Weights are relative to the chunk's own largest, so that a peak elsewhere does not round them away.
  __attribute__((noinline)) void Weigh(int keys) {
    // A minimax fit of 2^x on [-0.5, 0.5], times the largest weight. It is good to 1e-4.
    constexpr float kMost = Words::kMostWeight;
    constexpr float kTerms[] = {kMost * 0.05517167f, kMost * 0.24261113f, kMost * 0.69326099f, kMost * 0.99992807f};
    constexpr float kShift = kRoundingShift + 127;
    for (int v = 0; v < kVectors; ++v) {
      const Floats peak = peaks_[v];
      Sum total = {};
      for (int key = 0; key < keys; key += kTileWords) {
        Floats fractions[kTileWords], powers[kTileWords], terms[kTileWords];
        UNROLL for (int i = 0; i < kTileWords; ++i) {
          const Floats x = Larger(Splat(Words::kLeastPower), scores_[key + i][v] - peak);
          const Floats shifted = x + kShift;
          fractions[i] = x - (shifted - kShift);
          powers[i] = (Floats)((Bits)shifted << 23);
        }
        Evaluate(kTerms, fractions, terms);
        UNROLL for (int i = 0; i < kTileWords; i += Words::kDepth) {
          const Ints word = weights_[(key + i) / Words::kDepth][v] = Words::Pack(terms + i, powers + i, 0);
          total = Words::Add(total, word, SplatInt(Words::kOnes));
        }
      }
      const Floats largest = Larger(largest_[v], peak);
      old_shares_[v] = Exp2(largest_[v] - largest);
      new_shares_[v] = Exp2(peak - largest);
      largest_[v] = largest;
      totals_[v] = MulAdd(totals_[v], old_shares_[v], Words::Total(total) * new_shares_[v]);
    }
  }

  __attribute__((noinline)) void AddValues(int chunk, int keys) {
    const float *words = head_.values(chunk), *scales = head_.value_scales(chunk);
    for (int column = 0; column < layer_.shape.head_size; column += kTileWords) {
      Tile<Words> sums;
      UNROLL for (int i = 0; i < kTileWords; ++i) { UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] = Sum{}; }
      AddProducts<Words>(weights_, words + column, head_.size, keys / Words::kDepth, sums);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats old_share = old_shares_[v], new_share = new_shares_[v];
        UNROLL for (int i = 0; i < kTileWords; ++i) {
          Floats sum = Words::Total(sums[i][v]);
          if (Words::kScaled) sum *= scales[column + i];
          outputs_[column + i][v] = MulAdd(sum, new_share, outputs_[column + i][v] * old_share);
        }
      }
    }
  }

  void WriteOutputs(int v) const {
    const int size = layer_.shape.head_size;
    const Range rows = RowsOf(v);
    const Floats inverse = 1 / totals_[v];
    for (int column = 0; column < size; column += kLanes) {
      Ints square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = (Ints)(outputs_[column + i][v] * inverse);
      Transpose(square);
      const Floats centre = Words::kScaled ? Load(head_.centres(head_.kValue) + column) : Floats{};
      for (int row = rows.begin; row < rows.end; ++row) {
        StoreUpTo(OutputOf(row) + column, size - column, (Floats)square[row - rows.begin] + centre);
      }
    }
  }

  const AttentionLayer& layer_;
  const CoarseTask& task_;
  const PackedHead<Words> head_;
  Floats scales_[kVectors];
  // Of all chunks so far. Scores are in powers of two.
  Floats largest_[kVectors], totals_[kVectors];
  // Of the current chunk.
  Floats peaks_[kVectors], old_shares_[kVectors], new_shares_[kVectors];
  Floats scores_[kCoarseKeys][kVectors];
  Ints weights_[kCoarseKeys / Words::kDepth][kVectors];
  Ints queries_[kMostCoarseHeadSize / Words::kDepth][kVectors];
  Floats outputs_[kMostCoarseHeadSize][kVectors];
};

template <typename Words>
void Attend(const AttentionLayer& layer, const CoarseTask& task) {
  Queries<Words>(layer, task).Attend();
}

inline const CoarseKernels* KernelsFor(Format format) {
  static constexpr CoarseKernels kBytes = {Bytes::kDepth, Measure, PackChunk<Bytes>, Attend<Bytes>};
  // On the matrix unit, ordinary attention is faster than this one in bfloat16.
#if defined(ISA_HAS_BFLOAT16_DOT) && !defined(ISA_HAS_AMX)
  static constexpr CoarseKernels kPairs = {Pairs::kDepth, nullptr, PackChunk<Pairs>, Attend<Pairs>};
  if (format == Format::kBFloat16) return &kPairs;
#endif
  return IsQuantized(format) ? &kBytes : nullptr;
}

}  // namespace paddle_infer::ISA::coarse
