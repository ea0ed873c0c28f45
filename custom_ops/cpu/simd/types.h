// Vector types of ISA_LANES lanes. Arithmetic, comparisons and ?: come from the compiler's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/half.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace paddle_infer::ISA {

constexpr int kLanes = ISA_LANES;

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Shorts __attribute__((vector_size(kLanes * 2)));

// How an instruction set's DotBytes multiplies four 8-bit weights by four signed inputs, in each lane.
enum class DotStyle {
  kSigned,         // Signed weights, into a 32-bit sum.
  kOffsetWeights,  // Weights plus 128, as they are packed, into a 32-bit sum.
  kShortSums,      // Weights plus 128, into two 16-bit sums of a pair each. A pair saturates, and a sum wraps.
};

template <typename Vector = Floats>
INLINE Vector Load(const void* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <typename Vector>
INLINE void Store(void* address, Vector vector) {
  std::memcpy(address, &vector, sizeof vector);
}

// Subtracting zero is exact even for -0, so this compiles to a bare broadcast.
INLINE Floats Splat(float value) { return value - Floats{}; }
INLINE Ints SplatInt(int32_t value) { return value + Ints{}; }

}  // namespace paddle_infer::ISA
