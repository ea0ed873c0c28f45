// Stands in for the matrix unit's instructions. Like the unit, it stops a program whose shapes do not fit together.
#pragma once

#include <cstdlib>
#include <cstring>

namespace paddle_infer::ISA::matrix_unit {

inline thread_local Shapes shapes;
inline thread_local uint32_t registers[8][kRegisterRows][kRegisterBytes / 4];

inline void Configure(const Shapes& given) {
  shapes = given;
  std::memset(registers, 0, sizeof registers);
}
inline void Release() { Configure({}); }

inline int RowsOf(int index) {
  if (shapes.rows[index] == 0 || shapes.rows[index] > kRegisterRows) std::abort();
  return shapes.rows[index];
}

template <int kTo>
void ZeroRows() {
  std::memset(registers[kTo], 0, RowsOf(kTo) * kRegisterBytes);
}
template <int kTo>
void LoadRows(const void* address, ptrdiff_t stride) {
  for (int row = 0; row < RowsOf(kTo); ++row) {
    std::memcpy(registers[kTo][row], static_cast<const char*>(address) + row * stride, shapes.bytes[kTo]);
  }
}
template <int kTo>
void StreamRows(const void* address, ptrdiff_t stride) {
  LoadRows<kTo>(address, stride);
}
template <int kFrom>
void StoreRows(void* address, ptrdiff_t stride) {
  for (int row = 0; row < RowsOf(kFrom); ++row) {
    std::memcpy(static_cast<char*>(address) + row * stride, registers[kFrom][row], shapes.bytes[kFrom]);
  }
}

// The first and the second terms of the words are added up apart.
template <int kSums, int kLeft, int kRight>
void DotBFloat16Rows() {
  const int rows = RowsOf(kSums), depth = RowsOf(kRight);
  if (rows != RowsOf(kLeft) || shapes.bytes[kLeft] != 4 * depth) std::abort();
  if (shapes.bytes[kSums] != kRegisterBytes || shapes.bytes[kRight] != kRegisterBytes) std::abort();
  for (int row = 0; row < rows; ++row) {
    Floats first = {}, second = {};
    for (int word = 0; word < depth; ++word) {
      const Bits right = Load<Bits>(registers[kRight][word]);
      first += (Floats)(right << 16) * BFloat16ToFloat(registers[kLeft][row][word]);
      second += (Floats)(right & 0xffff0000u) * BFloat16ToFloat(registers[kLeft][row][word] >> 16);
    }
    Store(registers[kSums][row], Load(registers[kSums][row]) + (first + second));
  }
}

}  // namespace paddle_infer::ISA::matrix_unit
