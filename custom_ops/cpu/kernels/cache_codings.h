// The ways to hold keys and values in the cache, and to multiply by them.
//
// A Word fills one lane, and holds kDepth consecutive terms of a sum: elements of a key, or the same element
// of consecutive values. The other factor, a query or a row of attention weights, has kDepth terms in 32 bits.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace paddle_infer::ISA {

template <typename Element, bool kHalfPrecision = sizeof(Element) == 2>
struct FloatCoding {
  using Word = Element;
  static constexpr int kDepth = 1;
  static constexpr bool kCoarse = kHalfPrecision;  // Its rounding dwarfs that of a coarse exponential.

  static INLINE Floats Read(const Word* words) { return sizeof(Word) == 4 ? Load(words) : LoadHalves(words); }
  static INLINE Floats Add(Floats sum, Floats cached, Floats factor) { return MulAdd(cached, factor, sum); }
  // `first` counts terms, not words.
  static INLINE void StoreFactors(float* words, int first, Floats terms) { Store(words + first, terms); }
  static INLINE void Write(Word* words, Floats factors) {
    sizeof(Word) == 4 ? Store(words, factors) : Store(words, ToHalves(factors));
  }
  static INLINE void StoreValue(Word* words, int, Floats elements) { Write(words, elements); }
};

// A copy of float16 words in float32, which gives the same results.
using WidenedCoding = FloatCoding<float, true>;

#if defined(ISA_HAS_BFLOAT16_DOT)
struct PairCoding {
  using Word = uint32_t;
  static constexpr int kDepth = 2;
  static constexpr bool kCoarse = true;

  static INLINE Floats Read(const Word* words) { return Load(words); }
  static INLINE Floats Add(Floats sum, Floats cached, Floats factor) {
    return DotBFloat16(sum, (Ints)cached, (Ints)factor);
  }
  static INLINE void StoreFactors(void* words, int first, Floats terms) {
    Store(static_cast<uint16_t*>(words) + first, ToBFloat16(terms));
  }
  static INLINE void Write(Word* words, Floats factors) { Store(words, factors); }
  // An even token clears its partner's half, which is multiplied by zero and so must not be NaN.
  static INLINE void StoreValue(Word* words, int token, Floats elements) {
    const Bits rounded = __builtin_convertvector(ToBFloat16(elements), Bits);
    Store(words, token % 2 ? (Load<Bits>(words) & 0xffffu) | rounded << 16 : rounded);
  }
};
#endif

template <typename Body>
INLINE void WithCoding(CacheFormat format, const Body& body) {
#if defined(ISA_HAS_BFLOAT16_DOT)
  if (format == CacheFormat::kEither16) return body(PairCoding{});
#endif
  format == CacheFormat::kFloat32 ? body(FloatCoding<float>{}) : body(FloatCoding<uint16_t>{});
}

}  // namespace paddle_infer::ISA
