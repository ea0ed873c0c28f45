// Work across several vectors at once, which takes far fewer shuffles than one vector at a time.
#pragma once

#include <utility>

#include "cpu/simd/vector.h"

namespace paddle_infer::ISA {

// Every second lane of `a` and then of `b`, from lane kFirst on.
template <int kFirst, int... kLane>
INLINE Ints Alternate(Ints a, Ints b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + 2 * kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + 2 * kLane)...});
#endif
}
INLINE Ints Evens(Ints a, Ints b) { return Alternate<0>(a, b, std::make_integer_sequence<int, kLanes>{}); }
INLINE Ints Odds(Ints a, Ints b) { return Alternate<1>(a, b, std::make_integer_sequence<int, kLanes>{}); }

// Lane n of the result combines all lanes of vectors[n].
template <int kCount, int kLanesEach = kLanes, typename Combine>
INLINE Ints ReduceEach(const Ints (&vectors)[kCount], const Combine& combine) {
  static_assert(kCount <= kLanesEach);
  if constexpr (kLanesEach == 1) {
    return vectors[0];
  } else {
    Ints halved[CeilDiv(kCount, 2)];
    UNROLL for (int i = 0; i < kCount; i += 2) {
      const Ints a = vectors[i], b = vectors[Min(i + 1, kCount - 1)];
      halved[i / 2] = combine(Evens(a, b), Odds(a, b));
    }
    return ReduceEach<CeilDiv(kCount, 2), kLanesEach / 2>(halved, combine);
  }
}

INLINE void Transpose(Ints (&rows)[kLanes]) {
  UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Ints dealt[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      dealt[i] = Evens(rows[2 * i], rows[2 * i + 1]);
      dealt[kLanes / 2 + i] = Odds(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = dealt[i];
  }
}

}  // namespace paddle_infer::ISA
