// Intel's matrix unit: eight registers of up to 16 rows by 64 bytes. The tests emulate each instruction's function.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "cpu/simd/types.h"

namespace paddle_infer::ISA::matrix_unit {

constexpr int kRegisterRows = 16;
constexpr int kRegisterBytes = 64;

// As `ldtilecfg` reads it. A register with no rows cannot be used.
struct alignas(64) Shapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

}  // namespace paddle_infer::ISA::matrix_unit

#if defined(__AVX512F__)
namespace paddle_infer::ISA::matrix_unit {

// These are assembly because GCC's intrinsics take no template constants, and do not say what memory they touch.
INLINE void Configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
INLINE void Release() { asm volatile("tilerelease"); }

template <int kTo>
INLINE void ZeroRows() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTo));
}
template <int kTo>
INLINE void LoadRows(const void* address, ptrdiff_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(address), "r"(stride), "i"(kTo) : "memory");
}
// LoadRows, for rows that should not take others' places in the L1 cache.
template <int kTo>
INLINE void StreamRows(const void* address, ptrdiff_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(address), "r"(stride), "i"(kTo) : "memory");
}
template <int kFrom>
INLINE void StoreRows(void* address, ptrdiff_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(address), "r"(stride), "i"(kFrom) : "memory");
}

// sums[row][column] += left[row][word] . right[word][column], over the words. A word is a pair.
template <int kSums, int kLeft, int kRight>
INLINE void DotBFloat16Rows() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace paddle_infer::ISA::matrix_unit
#else
#include <amx_instructions.h>
#endif

namespace paddle_infer::ISA::matrix_unit {

// Holds the unit for one task. Other libraries on the thread set shapes of their own, so none lasts between tasks.
class Unit {
 public:
  Unit() = default;
  Unit(const Unit&) = delete;
  ~Unit() {
    if (shape_) Release();
  }

  // Registers 0 and 1 are sums of `upper` rows, whose left factor is in 4. So are 2, 3 and 5 for `lower` rows.
  // Right factors are in 6 and 7, and a product adds `depth` words. A change clears the registers.
  INLINE void SetShape(int upper, int lower, int depth) {
    const int shape = upper | lower << 8 | depth << 16;
    if (std::exchange(shape_, shape) == shape) return;
    const int rows[] = {upper, upper, lower, lower, upper, lower, depth, depth};
    Shapes shapes;
    for (int i = 0; i < 8; ++i) {
      shapes.rows[i] = rows[i];
      shapes.bytes[i] = rows[i] == 0 ? 0 : i == 4 || i == 5 ? 4 * depth : kRegisterBytes;
    }
    Configure(shapes);
  }

 private:
  int shape_ = 0;
};

}  // namespace paddle_infer::ISA::matrix_unit
