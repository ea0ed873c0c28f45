// Rounds a whole sequence's queries, keys and values to the words that coarse attention multiplies.
#pragma once

#include "cpu/kernels/cache.h"
#include "cpu/kernels/functions.h"

namespace paddle_infer::ISA::coarse {

constexpr float kPaddingScore = -1e38f;

// Four terms in a word. Queries and weights are unsigned, and keys and values signed.
struct Bytes {
  using Sum = Ints;
  static constexpr int kDepth = 4;
  static constexpr bool kScaled = true;
  static constexpr int32_t kOnes = 0x01010101;
  // A chunk's largest weight, and the power of two by which one that rounds to nothing is smaller.
  static constexpr float kMostWeight = 255, kLeastPower = -10;

  static INLINE Ints Add(Ints sum, Ints lanes, Ints word) { return DotBytes(sum, lanes, word); }
  static INLINE Floats Total(Ints sum) { return ToFloats(sum); }
  // Of terms * factors + offset, which must round to 0 to 255.
  static INLINE Ints Pack(const Floats* terms, const Floats* factors, float offset) {
    const Bits shift = (Bits)Splat(kRoundingShift);
    Bits word = -(shift + (shift << 8));  // In the upper two terms, its bits fall off the word.
    UNROLL for (int i = 0; i < kDepth; ++i) {
      word += (Bits)MulAdd(terms[i], factors[i], Splat(kRoundingShift + offset)) << 8 * i;
    }
    return (Ints)word;
  }
  static INLINE Ints Round(const Floats* terms, Floats factor, bool is_signed) {
    const Floats factors[] = {factor, factor, factor, factor};
    return (Ints)((Bits)Pack(terms, factors, 128) ^ (is_signed ? 0x80808080u : 0));
  }
};

#if defined(ISA_HAS_BFLOAT16_DOT)
// Two bfloat16 terms in a word.
struct Pairs {
  using Sum = Floats;
  static constexpr int kDepth = 2;
  static constexpr bool kScaled = false;
  static constexpr int32_t kOnes = 0x3f803f80;
  static constexpr float kMostWeight = 1, kLeastPower = -60;

  static INLINE Floats Add(Floats sum, Ints lanes, Ints word) { return DotBFloat16(sum, lanes, word); }
  static INLINE Floats Total(Floats sum) { return sum; }
  // It truncates. Weights are divided by their own total, which takes the bias out.
  static INLINE Ints Pack(const Floats* terms, const Floats* factors, float) {
    return (Ints)((Bits)(terms[0] * factors[0]) >> 16 | ((Bits)(terms[1] * factors[1]) & 0xffff0000u));
  }
  static INLINE Ints Round(const Floats* terms, Floats, bool) {
    const auto widened = [](Floats term) { return __builtin_convertvector(ToBFloat16(term), Bits); };
    return (Ints)(widened(terms[0]) | widened(terms[1]) << 16);
  }
};
#endif

// Where one head of one sequence has what, in its CoarseHeadFloats.
template <typename Words>
struct PackedHead {
  PackedHead(const AttentionLayer& layer, const CoarseTask& task)
      : size(RoundUp(layer.shape.head_size, kHeadAlignment)), data(task.packed) {}

  // Bytes hold only what differs from a centre, and the factors even out the ranges of queries and keys.
  enum Kind { kQuery, kKey, kValue };
  float* centres(int kind) const { return data + kind * size; }
  float* factors(int kind) const { return data + (3 + kind) * size; }

  // [vectors of keys][words of a key][kLanes], and [words of the chunk's keys][size]
  float* keys(size_t chunk) const {
    return data + kCoarseHeadRows * size + chunk * CoarseChunkFloats(size, Words::kDepth);
  }
  int KeyOffset(int key) const { return key / kLanes * kLanes * (size / Words::kDepth) + key % kLanes; }
  float* values(int chunk) const { return keys(chunk) + kCoarseKeys * size / Words::kDepth; }
  // For each key: where its sums start, and with bytes, what they are multiplied by and what is added then.
  float* starts(int chunk) const { return values(chunk) + kCoarseKeys * size / Words::kDepth; }
  float* key_scales(int chunk) const { return starts(chunk) + kCoarseKeys; }
  float* key_biases(int chunk) const { return key_scales(chunk) + kCoarseKeys; }
  float* value_scales(int chunk) const { return key_biases(chunk) + kCoarseKeys; }

  const int size;
  float* const data;
};

// A token's query, key or value, padded with zeros.
inline void ReadHead(const AttentionLayer& layer, int row, int kind, int head, float* output) {
  const int size = layer.shape.head_size, index = kind * layer.shape.heads + head;
  if (kind == 0) return PrepareHead(layer, row, index, layer.query_norm, layer.scale * kLog2E, output);
  if (kind == 1) return PrepareHead(layer, row, index, layer.key_norm, 1, output);
  const float* const input = HeadOf(layer, row, index);
  for (int i = 0; i < RoundUp(size, kHeadAlignment); i += kLanes) Store(output + i, LoadUpTo(input + i, size - i));
}

INLINE void PrefetchHeads(const AttentionLayer& layer, Range rows, int kind, int head) {
  for (int row = rows.begin; row < rows.end; ++row) {
    PrefetchFloats(HeadOf(layer, row, kind * layer.shape.heads + head), layer.shape.head_size + kLanes - 1);
  }
}

// Any centres and factors give the same attention but for rounding, so a sample of the tokens is enough.
inline void Measure(const AttentionLayer& layer, const CoarseTask& task) {
  constexpr int kSamples = 61;  // A prime, so that they do not fall in a few of an image's columns.
  using Head = PackedHead<Bytes>;
  const Head head(layer, task);
  const int64_t tokens = task.sequence.end - task.sequence.begin;
  alignas(kCacheLine) float samples[kSamples][kMostCoarseHeadSize];
  alignas(kCacheLine) float variances[3][kMostCoarseHeadSize];
  float floors[3];  // A channel that is still in the sample must not get an extreme factor.
  for (int kind : {Head::kQuery, Head::kKey, Head::kValue}) {
    for (int i = 0; i < kSamples; ++i) {
      ReadHead(layer, task.sequence.begin + (2 * i + 1) * tokens / (2 * kSamples), kind, task.head, samples[i]);
    }
    Floats all = {};
    for (int column = 0; column < head.size; column += kLanes) {
      Floats mean = {}, variance = {};
      for (const float* sample : samples) mean += Load(sample + column) * (1.0f / kSamples);
      for (const float* sample : samples) variance += (Load(sample + column) - mean) * (Load(sample + column) - mean);
      Store(head.centres(kind) + column, mean);
      Store(variances[kind] + column, variance);
      all += variance;
    }
    floors[kind] = SumLanes(all) / head.size / 16 + 1e-12f;
  }
  for (int i = 0; i < head.size; ++i) {
    const auto deviation = [&](int kind) { return __builtin_sqrtf(variances[kind][i] + floors[kind]); };
    head.factors(Head::kQuery)[i] = __builtin_sqrtf(deviation(Head::kKey) / deviation(Head::kQuery));
    head.factors(Head::kKey)[i] = 1 / head.factors(Head::kQuery)[i];
  }
}

// The factor that takes each lane's largest magnitude to 127.
INLINE Floats FactorFor(Ints largest) { return (Floats)largest > 1e-30f ? 127 / (Floats)largest : Floats{}; }

struct Rounded {
  Floats scales;
  Floats centre_products;  // With the queries' centre, before rounding.
};

// Rounds the queries or keys of up to kLanes rows, a lane for each, into vectors of words that lie `stride` apart.
template <typename Words>
Rounded RoundRows(const AttentionLayer& layer, const CoarseTask& task, Range rows, int kind, float* words, int stride) {
  const PackedHead<Words> head(layer, task);
  alignas(kCacheLine) float heads[kLanes][kMostCoarseHeadSize];
  Floats columns[kMostCoarseHeadSize];
  for (int i = 0; i < kLanes; ++i) ReadHead(layer, Min(rows.begin + i, rows.end - 1), kind, task.head, heads[i]);
  for (int column = 0; column < head.size; column += kLanes) {
    Ints square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Load<Ints>(heads[i] + column);
    Transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) columns[column + i] = (Floats)square[i];
  }
  Ints largest = {};
  Floats products = {};
  for (int i = 0; Words::kScaled && i < layer.shape.head_size; ++i) {
    const Floats centred = columns[i] - head.centres(kind)[i];
    products = MulAdd(centred, Splat(head.centres(head.kQuery)[i]), products);
    columns[i] = centred * head.factors(kind)[i];
    largest = Larger(largest, MagnitudeBits(columns[i]));
  }
  const Floats factor = FactorFor(largest);
  for (int i = 0; i < head.size; i += Words::kDepth, words += stride) {
    Store(words, Words::Round(columns + i, factor, kind == head.kKey));
  }
  return {(Floats)largest * (1.0f / 127), products};
}

// Packs the keys and values of the task's rows, which are one chunk. The last token's fill it up, with no weight.
template <typename Words>
void PackChunk(const AttentionLayer& layer, const CoarseTask& task) {
  const PackedHead<Words> head(layer, task);
  const int chunk = (task.rows.begin - task.sequence.begin) / kCoarseKeys, count = task.rows.end - task.rows.begin;
  Floats faults = {};  // NaN if a key is not finite, which its bytes cannot tell.
  PrefetchHeads(layer, {task.rows.begin, Min(task.rows.begin + kLanes, task.rows.end)}, head.kKey, task.head);
  for (int key = 0; key < count; key += kLanes) {
    const Range rows = {task.rows.begin + key, Min(task.rows.begin + key + kLanes, task.rows.end)};
    PrefetchHeads(layer, {rows.end, Min(rows.end + kLanes, task.rows.end)}, head.kKey, task.head);
    PrefetchHeads(layer, rows, head.kValue, task.head);
    float* const words = head.keys(chunk) + head.KeyOffset(key);
    const Rounded rounded = RoundRows<Words>(layer, task, rows, head.kKey, words, kLanes);
    const Floats biases = LaneIndices(key) < count ? rounded.centre_products : Splat(kPaddingScore);
    Store((Words::kScaled ? head.key_biases(chunk) : head.starts(chunk)) + key, biases);
    if constexpr (Words::kScaled) {
      Ints sums = {};
      for (int i = 0; i < head.size / Words::kDepth; ++i) {
        sums = Words::Add(sums, SplatInt(Words::kOnes), Load<Ints>(words + i * kLanes));
      }
      Store(head.starts(chunk) + key, sums * -128);  // The queries have 128 added.
      Store(head.key_scales(chunk) + key, rounded.scales);
      faults += rounded.scales * 0.0f;
    }
  }
  const int padded_count = RoundUp(count, kLanes);
  for (int column = 0; column < head.size; column += kLanes) {
    const Floats centre = Words::kScaled ? Load(head.centres(head.kValue) + column) : Floats{};
    Floats values[kCoarseKeys];
    Ints largest = {};
    for (int key = 0; key < padded_count; ++key) {
      const float* value = HeadOf(layer, task.rows.begin + Min(key, count - 1), 2 * layer.shape.heads + task.head);
      values[key] = LoadUpTo(value + column, layer.shape.head_size - column) - centre;
      largest = Larger(largest, MagnitudeBits(values[key]));
    }
    const Floats factor = FactorFor(largest);
    for (int key = 0; key < padded_count; key += Words::kDepth) {
      Store(head.values(chunk) + key / Words::kDepth * head.size + column, Words::Round(values + key, factor, true));
    }
    Store(head.value_scales(chunk) + column, (Floats)largest * (1.0f / 127) + SumLanes(faults));
  }
}

}  // namespace paddle_infer::ISA::coarse
