// Tensor cores. CUDA does not say which lane holds which element of a fragment, so here they are scrambled.
#pragma once

#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int kM, int kN, int kK, typename T, typename Order = void>
struct fragment {
  static_assert(kK == 16 && kM * kN == 256 && kM >= 8 && kN >= 8, "no such shape");
  static constexpr int kRows = std::is_same_v<Use, matrix_b> ? kK : kM;
  static constexpr int kColumns = std::is_same_v<Use, matrix_a> ? kK : kN;
  static constexpr int num_elements = kRows * kColumns / emulation::kLanes;

  // In row-major order.
  static unsigned Place(unsigned lane, unsigned i) {
    return ((lane * num_elements + i) * (std::is_same_v<Use, accumulator> ? 77 : 45) + 19) % (kRows * kColumns);
  }

  static size_t Offset(unsigned lane, unsigned i, size_t stride, layout_t layout) {
    const unsigned row = Place(lane, i) / kColumns, column = Place(lane, i) % kColumns;
    return layout == mem_row_major ? row * stride + column : column * stride + row;
  }

  T x[num_elements];
};

namespace emulated {

using emulation::kLanes, emulation::kWholeWarp, emulation::Site;

inline float Widen(float value) { return value; }
inline float Widen(__half value) { return __half2float(value); }
inline float Widen(__nv_bfloat16 value) { return __bfloat162float(value); }

inline void AgreeOnMatrix(Site site, const void* start, size_t stride_bytes) {
  if (reinterpret_cast<uintptr_t>(start) % 32 || stride_bytes % 16) {
    Fail(site, "wmma needs a matrix aligned to 32 bytes, and rows to 16");
  }
  const uint64_t own = reinterpret_cast<uintptr_t>(start) ^ stride_bytes << 44;
  if (Exchange(site, kWholeWarp, own, 0) != own) Fail(site, "the lanes pass wmma different matrices");
}

template <typename Fragment>
void Gather(void* const* parcels, int operand, float* matrix) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto* part = static_cast<const Fragment*>(static_cast<const void**>(parcels[lane])[operand]);
    for (int i = 0; i < Fragment::num_elements; ++i) matrix[Fragment::Place(lane, i)] = Widen(part->x[i]);
  }
}

}  // namespace emulated

template <typename Fragment, typename T>
void fill_fragment(Fragment& target, T value) {
  for (auto& element : target.x) element = value;
}

// Lanes load before they meet, and store after, so neither can stand in for a __syncwarp.
template <typename Fragment, typename T>
__attribute__((noinline)) void load_matrix_sync(Fragment& target, const T* source, unsigned stride, layout_t layout,
                                                emulation::Site site = {}) {
  const int lane = emulation::Lane();
  for (int i = 0; i < target.num_elements; ++i) target.x[i] = source[target.Offset(lane, i, stride, layout)];
  emulated::AgreeOnMatrix(site, source, stride * sizeof(T));
}

template <typename Use, int kM, int kN, int kK, typename T, typename Order>
void load_matrix_sync(fragment<Use, kM, kN, kK, T, Order>& target, const T* source, unsigned stride,
                      emulation::Site site = {}) {
  load_matrix_sync(target, source, stride, std::is_same_v<Order, row_major> ? mem_row_major : mem_col_major, site);
}

template <int kM, int kN, int kK>
__attribute__((noinline)) void store_matrix_sync(float* target, const fragment<accumulator, kM, kN, kK, float>& source,
                                                 unsigned stride, layout_t layout, emulation::Site site = {}) {
  emulated::AgreeOnMatrix(site, target, stride * sizeof(float));
  const int lane = emulation::Lane();
  for (int i = 0; i < source.num_elements; ++i) target[source.Offset(lane, i, stride, layout)] = source.x[i];
}

template <typename Sums, typename Left, typename Right>
__attribute__((noinline)) void mma_sync(Sums& result, const Left& left, const Right& right, const Sums& sums,
                                        emulation::Site site = {}) {
  using namespace emulated;
  constexpr int kM = Left::kRows, kN = Right::kColumns, kK = Left::kColumns;
  const void* operands[] = {&left, &right, &sums, &result};
  MeetWarp(site, kWholeWarp, operands, [](Site, unsigned, void* const* parcels) {
    float a[kM * kK], b[kK * kN], c[kM * kN];
    Gather<Left>(parcels, 0, a);
    Gather<Right>(parcels, 1, b);
    Gather<Sums>(parcels, 2, c);
    emulation::MultiplyAdd(a, b, c, kM, kN, kK);
    for (int lane = 0; lane < kLanes; ++lane) {
      Sums* const part = static_cast<Sums*>(static_cast<void**>(parcels[lane])[3]);
      for (int i = 0; i < Sums::num_elements; ++i) part->x[i] = c[Sums::Place(lane, i)];
    }
  });
}

}  // namespace nvcuda::wmma
