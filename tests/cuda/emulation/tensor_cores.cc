// It is built without sanitizers, for speed. The layouts are those of CUTLASS's mma_traits_sm80.hpp and
// copy_traits_sm75.hpp, and are kept in their form: a stride for each digit of the lane and of the number in it.
#include "tensor_cores.h"

#include "core/half.h"

namespace emulation {

bool tensor_cores_are_faulty = false;

namespace {

using paddle_infer::BitCast;

constexpr int kM = 16, kN = 8, kK = 16;

struct Layout {
  int lane_strides[2];    // Of lane % 4 and lane / 4.
  int number_strides[3];  // Of each bit of the number's index. A register's low half comes first.

  constexpr int At(int lane, int number) const {
    return lane % 4 * lane_strides[0] + lane / 4 * lane_strides[1] + number % 2 * number_strides[0] +
           number / 2 % 2 * number_strides[1] + number / 4 * number_strides[2];
  }
};

constexpr Layout kLeft = {{32, 1}, {16, 8, 128}};  // In [kK][kM].
constexpr Layout kRight = {{16, 1}, {8, 64}};      // In [kK][kN].
constexpr Layout kSums = {{32, 1}, {16, 8}};       // In [kN][kM].
constexpr Layout kDealt = {{2, 8}, {1, 64, 128}};  // In [the lane that brought the row][8].
constexpr Layout kDealtTransposed = {{16, 1}, {8, 64, 128}};

uint16_t NumberOf(const uint32_t* registers, int number) { return registers[number / 2] >> number % 2 * 16; }

// Toward zero, to the digits of a float32.
double Truncated(double value) { return BitCast<double>(BitCast<uint64_t>(value) >> 29 << 29); }

template <float (*kWiden)(uint16_t)>
void Multiply(Site, unsigned, void* const* parcels) {
  double left[kK * kM], right[kK * kN], sums[kN * kM];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Fragments& own = *static_cast<Fragments*>(parcels[lane]);
    for (int i = 0; i < 8; ++i) left[kLeft.At(lane, i)] = kWiden(NumberOf(own.left, i));
    for (int i = 0; i < 4; ++i) right[kRight.At(lane, i)] = kWiden(NumberOf(own.right, i));
    for (int i = 0; i < 4; ++i) sums[kSums.At(lane, i)] = own.sums[i];
  }
  // A fault that depends on the operands, since a softmax would cancel a constant one.
  for (int i = 0; tensor_cores_are_faulty && i < kK * kN / 2; ++i) right[i] = -right[i];

  constexpr int kAtOnce = 8;  // Products between two truncations.
  for (int first = 0; first < kK; first += kAtOnce) {
    for (int n = 0; n < kN; ++n) {
#pragma GCC unroll 1  // Or it is unrolled in place of being vectorised.
      for (int m = 0; m < kM; ++m) {
        double sum = sums[n * kM + m];
        for (int k = 0; k < kAtOnce; ++k) sum += left[(first + k) * kM + m] * right[(first + k) * kN + n];
        sums[n * kM + m] = Truncated(sum);
      }
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) static_cast<Fragments*>(parcels[lane])->sums[i] = sums[kSums.At(lane, i)];
  }
}

template <const Layout& kLayout>
void Deal(Site, unsigned, void* const* parcels) {
  uint16_t rows[kLanes * 8];
  for (int lane = 0; lane < kLanes; ++lane) std::memcpy(rows + lane * 8, parcels[lane], sizeof(Piece));
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t* const words = static_cast<Piece*>(parcels[lane])->words;
    for (int i = 0; i < 4; ++i) {
      words[i] = rows[kLayout.At(lane, 2 * i)] | uint32_t{rows[kLayout.At(lane, 2 * i + 1)]} << 16;
    }
  }
}

}  // namespace

void MultiplyHalves(Site site, Fragments& own) {
  MeetWarp(site, kWholeWarp, &own, Multiply<paddle_infer::HalfToFloat>);
}

void MultiplyBFloat16s(Site site, Fragments& own) {
  MeetWarp(site, kWholeWarp, &own, Multiply<paddle_infer::BFloat16ToFloat>);
}

Piece DealRows(Site site, Piece row, bool transposed) {
  MeetWarp(site, kWholeWarp, &row, transposed ? Deal<kDealtTransposed> : Deal<kDealt>);
  return row;
}

}  // namespace emulation
