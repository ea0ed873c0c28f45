// CUDA's vector types, with its alignments.
#pragma once

#include <cstdint>

#define EMULATION_VECTORS(name, T)                           \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct name##3 { T x, y, z; };                             \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

EMULATION_VECTORS(float, float)
EMULATION_VECTORS(int, int)
EMULATION_VECTORS(uint, unsigned)
#undef EMULATION_VECTORS

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}

  unsigned x, y, z;
};
