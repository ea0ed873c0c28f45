// The PTX instructions that the kernels need beyond plain CUDA, one function each. All exist from sm_80 on.
// The tests' emulation has its own version of each function.
#pragma once

#include <type_traits>

#include "cuda/common.cuh"

#ifdef CUDA_IS_EMULATED
#include <emulated_instructions.h>
#else

namespace paddle_infer::cuda {

// The shared memory that the launch asked for, aligned to 16 bytes.
__device__ __forceinline__ void* DynamicShared() {
  extern __shared__ uint4 dynamic_shared[];
  return dynamic_shared;
}

__device__ __forceinline__ unsigned SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy 16 aligned bytes into shared memory. Unless `real`, it writes zeros and does not read the source.
__device__ __forceinline__ void CopyAsync(void* target, const void* source, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(target)), "l"(source), "r"(real ? 16 : 0)
               : "memory");
}

// Closes a group of this thread's copies, which may be empty.
__device__ __forceinline__ void CommitCopies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all but this thread's latest groups. Other threads see the bytes only after a barrier.
template <int kStillOpen>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kStillOpen) : "memory");
}

// The warp computes c[16, 8] += a[16, 16] x b[16, 8], for 16-bit numbers of type T in pairs along the summed axis.
// With g = lane / 4 and t = lane % 4, a lane holds these (row, column):
//   a   (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), each with the next column
//   b   (2t, g), (2t + 8, g), each with the next row
//   c   (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <typename T>
__device__ __forceinline__ void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// The warp reads four 8 x 8 matrices of 16-bit numbers from shared memory. Lane 8i + r points to row r of matrix i,
// and pairs[i] gets that matrix's (g, 2t) and (g, 2t + 1).
__device__ __forceinline__ void LoadMatrices(uint32_t (&pairs)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// The same, but pairs[i] gets (2t, g) and (2t + 1, g).
__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&pairs)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// Rounds two numbers to T, the first into the low half.
template <typename T>
__device__ __forceinline__ uint32_t RoundPair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// As a * 1 + b, since sm_80 cannot add bfloat16 otherwise.
__device__ __forceinline__ uint32_t AddBFloat16Pairs(uint32_t a, uint32_t b) {
  uint32_t sums;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sums) : "r"(a), "r"(0x3f803f80u), "r"(b));
  return sums;
}

// (bits & mask) ^ flip. With two constants, the compiler would make two instructions of it.
__device__ __forceinline__ uint32_t MaskAndFlip(uint32_t bits, uint32_t mask, uint32_t flip) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flip), "n"((0xf0 & 0xcc) ^ 0xaa));
  return result;
}

// These two are good to about two roundings, and flush subnormal numbers to zero.
__device__ __forceinline__ float FastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float FastReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace paddle_infer::cuda

#endif
