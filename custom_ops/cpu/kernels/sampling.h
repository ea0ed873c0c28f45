// Draws a token from a row of logits, without sorting it.
#pragma once

#include "cpu/kernels/functions.h"

namespace paddle_infer::ISA {

// Rows are padded to whole segments. Floats are summed within a segment, and doubles across them.
constexpr int kSegment = 256;

// Integers in the order of the floats that they come from.
INLINE Ints OrderKeys(Floats values) {
  const Ints bits = (Ints)(values + 0.0f);  // Adding zero turns -0 into 0.
  return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// Sums amount(i) over a segment's vectors, in four chains so that the additions overlap.
template <typename Amount>
INLINE Floats SumSegment(int start, const Amount& amount) {
  Floats sums[4] = {};
  for (int i = start; i < start + kSegment; i += 4 * kLanes) {
    UNROLL for (int chain = 0; chain < 4; ++chain) sums[chain] += amount(i + chain * kLanes);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// A row's tokens, as order keys and as probabilities relative to the likeliest one.
struct Candidates {
  int32_t* keys;
  float* weights;
  int count;

  // The number of tokens in a segment from key `floor` up, or their weight.
  template <bool kWeighted>
  INLINE float SegmentAmount(int start, int32_t floor) const {
    return SumLanes(SumSegment(start, [&](int i) {
      return Load<Ints>(keys + i) >= floor ? (kWeighted ? Load(weights + i) : Splat(1)) : Floats{};
    }));
  }

  template <bool kWeighted>
  double Amount(int32_t floor) const {
    double total = 0;
    for (int start = 0; start < count; start += kSegment) total += SegmentAmount<kWeighted>(start, floor);
    return total;
  }

  // The highest floor, from `low` to `high`, that leaves at least `target`. `low` itself must.
  template <bool kWeighted>
  int32_t HighestFloor(int64_t low, int64_t high, double target) const {
    while (low < high) {
      const int64_t middle = low + (high - low + 1) / 2;
      const double amount = Amount<kWeighted>(middle);
      if (amount == target) return middle;
      if (amount > target) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // The token at which the running weight, from key `floor` up, passes `uniform` of its total.
  int Pick(int32_t floor, double uniform) const {
    double left = uniform * Amount<true>(floor);
    int chosen = 0;
    for (int start = 0; start < count; start += kSegment) {
      const float weight = SegmentAmount<true>(start, floor);
      if (weight > 0) chosen = start;
      if (left < weight) break;
      left -= weight;
    }
    // Rounding may leave a little over, which goes to the segment's last candidate.
    int token = chosen;
    for (int i = chosen; i < chosen + kSegment && left >= 0; ++i) {
      if (keys[i] < floor || weights[i] == 0) continue;
      token = i;
      left -= weights[i];
    }
    return token;
  }
};

inline int FirstIndexOf(const float* logits, int vocabulary, float value) {
  int start = 0;
  while (start + kSegment < vocabulary &&
         SumLanes(SumSegment(start, [&](int i) { return Load(logits + i) == value ? Splat(1) : Floats{}; })) == 0) {
    start += kSegment;
  }
  while (logits[start] != value) ++start;
  return start;
}

inline int DrawToken(const float* logits, int vocabulary, const Draw& draw, float* scratch) {
  Floats maxima = Splat(logits[0]);
  Ints magnitudes = {};
  for (int i = 0; i < vocabulary; i += kLanes) {
    const Floats values = LoadUpTo(logits + i, vocabulary - i, logits[0]);
    maxima = Larger(values, maxima);
    magnitudes = Larger(magnitudes, MagnitudeBits(values));
  }
  const float magnitude = BitCast<float>(MaxLane(magnitudes));
  if (!(magnitude < kInfinity)) return -1;
  const float largest = MaxLane(maxima);
  if (draw.temperature == 0) return FirstIndexOf(logits, vocabulary, largest);

  const int count = RoundUp(vocabulary, kSegment);
  const Candidates candidates = {reinterpret_cast<int32_t*>(scratch), scratch + count, count};
  const float slope = kLog2E / draw.temperature;
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = LoadUpTo(logits + i, vocabulary - i, -kInfinity);
    Store(candidates.keys + i, OrderKeys(values));
    Store(candidates.weights + i, Exp2((values - largest) * slope));
  }
  const int32_t top = OrderKeys(Splat(largest))[0];
  int32_t floor = OrderKeys(Splat(-magnitude))[0];
  if (draw.top_k > 0 && draw.top_k < vocabulary) floor = candidates.HighestFloor<false>(floor, top, draw.top_k);
  if (draw.top_p < 1) floor = candidates.HighestFloor<true>(floor, top, draw.top_p * candidates.Amount<true>(floor));
  for (int i = 0; draw.min_p > 0 && i < count; i += kLanes) {
    const Floats weights = Load(candidates.weights + i);
    Store(candidates.weights + i, weights >= draw.min_p ? weights : Floats{});
  }
  return candidates.Pick(floor, draw.uniform);
}

}  // namespace paddle_infer::ISA
