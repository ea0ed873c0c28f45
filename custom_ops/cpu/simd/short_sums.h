// Integer dot products for x86 processors without VNNI, which multiply bytes into 16-bit sums of pairs.
// The vector layer that includes this defines MultiplyPairs and WidenSums.
#pragma once

namespace paddle_infer::ISA {

// Widening takes a multiplier, as the products do, so sums stay in 16 bits for as long as they can: for a group of
// 4-bit weights, and for a third of a group of 8-bit ones. Staging scales the inputs so that they fit.
constexpr DotStyle kDotStyle = DotStyle::kShortSums;

INLINE Ints LoadInt8(const void* address) { return Load<Ints>(address); }

INLINE Ints DotBytes(Ints sum, Ints weights, Ints inputs) {
  typedef uint16_t Halves __attribute__((vector_size(sizeof(Ints))));
  sum = (Ints)((Halves)sum + (Halves)MultiplyPairs(weights, inputs));
#if defined(__AVX2__)
  asm("" : "+v"(sum));  // GCC would reorder the chain of sums into a tree, which runs out of registers.
#endif
  return sum;
}

}  // namespace paddle_infer::ISA
