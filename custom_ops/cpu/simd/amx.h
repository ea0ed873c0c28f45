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

// These are given as bytes, as the assemblers of some supported systems do not know them. In each one's third byte,
// 0x78 is "no register", and the low bits choose among instructions. An address is (%rax), or (%rax,%rdx).
INLINE void Configure(const Shapes& shapes) {
  asm volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0x00  # ldtilecfg" ::"a"(&shapes), "m"(shapes));
}
INLINE void Release() { asm volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0xc0  # tilerelease"); }

template <int kTo>
INLINE void ZeroRows() {
  asm volatile(".byte 0xc4, 0xe2, 0x7b, 0x49, %c0  # tilezero" ::"i"(0xc0 | kTo << 3));
}

template <int kInstruction, int kRegister>
INLINE void MoveRows(const void* address, ptrdiff_t stride) {
  asm volatile(".byte 0xc4, 0xe2, %c2, 0x4b, %c3, 0x10" ::"a"(address), "d"(stride), "i"(0x78 | kInstruction),
               "i"(0x04 | kRegister << 3)
               : "memory");
}
template <int kTo>
INLINE void LoadRows(const void* address, ptrdiff_t stride) {
  MoveRows<3, kTo>(address, stride);  // tileloadd
}
// LoadRows, for rows that should not take others' places in the L1 cache.
template <int kTo>
INLINE void StreamRows(const void* address, ptrdiff_t stride) {
  MoveRows<1, kTo>(address, stride);  // tileloaddt1
}
template <int kFrom>
INLINE void StoreRows(void* address, ptrdiff_t stride) {
  MoveRows<2, kFrom>(address, stride);  // tilestored
}

// sums[row][column] += left[row][word] . right[word][column], over the words. A word is a pair.
template <int kSums, int kLeft, int kRight>
INLINE void DotBFloat16Rows() {
  asm volatile(".byte 0xc4, 0xe2, %c0, 0x5c, %c1  # tdpbf16ps" ::"i"(0x7a ^ kRight << 3),
               "i"(0xc0 | kSums << 3 | kLeft));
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
