// The functions of cuda/instructions.cuh. What touches a kernel's memory is here, where the sanitizers see it.
#pragma once

#include "async_copies.h"
#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "shared_memory.h"
#include "tensor_cores.h"

namespace emulation {

inline void RequireAligned(Site site, const void* address, const char* fault) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Piece)) Fail(site, fault);
}

// A lane reads before it meets the others, so this cannot stand in for a __syncwarp.
__attribute__((noinline)) inline void LoadMatrices(Site site, uint32_t (&pairs)[4], const void* row, bool transposed) {
  RequireAligned(site, row, "a row of ldmatrix is not aligned to 16 bytes");
  const Piece own = *static_cast<const Piece*>(row);
  if (!IsShared(row)) Fail(site, "a row of ldmatrix is not in shared memory");
  const Piece dealt = DealRows(site, own, transposed);
  for (int i = 0; i < 4; ++i) pairs[i] = dealt.words[i];
}

inline float Flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }

// Without its last bit, so that no bound counts on a correctly rounded result.
inline float Approximate(float value) { return Flushed(__uint_as_float(__float_as_uint(value) & ~1u)); }

}  // namespace emulation

namespace paddle_infer::cuda {

inline void* DynamicShared() { return emulation::DynamicSharedMemory(); }

__attribute__((noinline)) inline void CopyAsync(void* target, const void* source, bool real = true,
                                                emulation::Site site = {}) {
  using namespace emulation;
  RequireAligned(site, target, "the target of an asynchronous copy is not aligned to 16 bytes");
  RequireAligned(site, source, "the source of an asynchronous copy is not aligned to 16 bytes");
  const Piece bytes = real ? *static_cast<const Piece*>(source) : Piece{};
  *static_cast<Piece*>(target) = kInFlight;
  StartCopy({site, target, real ? source : nullptr, bytes});
}

inline void CommitCopies() { emulation::CloseCopyGroup(); }

template <int kStillOpen>
void WaitForCopies() {
  static_assert(kStillOpen >= 0);
  emulation::FinishCopies(kStillOpen);
}

template <typename T>
__attribute__((noinline)) void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                   emulation::Site site = {}) {
  static_assert(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>);
  emulation::Fragments own = {{a[0], a[1], a[2], a[3]}, {b0, b1}, {c[0], c[1], c[2], c[3]}};
  std::is_same_v<T, __half> ? MultiplyHalves(site, own) : MultiplyBFloat16s(site, own);
  for (int i = 0; i < 4; ++i) c[i] = own.sums[i];
}

inline void LoadMatrices(uint32_t (&pairs)[4], const void* row, emulation::Site site = {}) {
  emulation::LoadMatrices(site, pairs, row, false);
}

inline void LoadMatricesTransposed(uint32_t (&pairs)[4], const void* row, emulation::Site site = {}) {
  emulation::LoadMatrices(site, pairs, row, true);
}

template <typename T>
uint32_t RoundPair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(low).bits | uint32_t{__float2half_rn(high).bits} << 16;
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    return __float2bfloat16_rn(low).bits | uint32_t{__float2bfloat16_rn(high).bits} << 16;
  }
}

// A float32 has more than twice the digits, so rounding twice changes nothing.
inline uint32_t AddBFloat16Pairs(uint32_t a, uint32_t b) {
  return RoundPair<__nv_bfloat16>(BFloat16ToFloat(a) + BFloat16ToFloat(b),
                                  BFloat16ToFloat(a >> 16) + BFloat16ToFloat(b >> 16));
}

inline uint32_t MaskAndFlip(uint32_t bits, uint32_t mask, uint32_t flip) { return (bits & mask) ^ flip; }

inline float FastExp2(float x) { return emulation::Approximate(exp2f(x)); }
inline float FastReciprocal(float x) { return emulation::Approximate(1 / emulation::Flushed(x)); }

}  // namespace paddle_infer::cuda
