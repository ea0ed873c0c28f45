// mma.sync.m16n8k16 and ldmatrix.x4. All lanes of a warp must make each call together.
#pragma once

#include "emulation.h"

namespace emulation {

// One lane's registers.
struct Fragments {
  uint32_t left[4];
  uint32_t right[2];
  float sums[4];
};

void MultiplyHalves(Site site, Fragments& own);
void MultiplyBFloat16s(Site site, Fragments& own);

// Each lane brings a row of one of four 8 x 8 matrices, and gets two numbers of each matrix.
Piece DealRows(Site site, Piece row, bool transposed);

// While it is set, every product is wrong.
extern bool tensor_cores_are_faulty;

}  // namespace emulation
