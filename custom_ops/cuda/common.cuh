// Launching, element types and reductions, for all kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cuda/runtime.h"

namespace paddle_infer::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
// Of dynamic shared memory, for a block. It leaves 3 KB of static on the cards that have the least, such as sm_86.
constexpr int kMostSharedBytes = 96 << 10;

inline void Check(cudaError_t status) {
  if (status != cudaSuccess) throw CudaError(std::string("CUDA: ") + cudaGetErrorString(status));
}

// A kernel with the block that it is written for.
template <typename... Parameters>
struct SharedKernel {
  void (*function)(Parameters...);
  dim3 block;
  size_t shared_bytes;  // For DynamicShared.
};

// A function call rather than <<< >>>, so that a host compiler can read the kernels too.
template <typename... Parameters, typename... Arguments>
void Launch(Stream stream, const SharedKernel<Parameters...>& kernel, dim3 grid, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (kernel.shared_bytes > 0) {
    Check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = kernel.block;
  config.dynamicSmemBytes = kernel.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  Check(cudaLaunchKernelEx(&config, kernel.function, arguments...));
}

template <typename... Parameters, typename... Arguments>
void Launch(Stream stream, void (*kernel)(Parameters...), dim3 grid, dim3 block, const Arguments&... arguments) {
  Launch(stream, SharedKernel<Parameters...>{kernel, block, 0}, grid, arguments...);
}

__device__ inline int Lesser(int a, int b) { return b < a ? b : a; }
__device__ inline int Greater(int a, int b) { return a < b ? b : a; }

__device__ inline float Widen(float value) { return value; }
__device__ inline float Widen(__half value) { return __half2float(value); }
__device__ inline float Widen(__nv_bfloat16 value) { return __bfloat162float(value); }

__device__ inline void Narrow(float value, float* target) { *target = value; }
__device__ inline void Narrow(float value, __half* target) { *target = __float2half_rn(value); }
__device__ inline void Narrow(float value, __nv_bfloat16* target) { *target = __float2bfloat16_rn(value); }

// All threads take the same branch, so outside inner loops these cost less than a kernel for each type would.
__device__ inline float Read(const Values& values, size_t index) {
  if (values.element == Element::kFloat32) return static_cast<const float*>(values.data)[index];
  if (values.element == Element::kFloat16) return Widen(static_cast<const __half*>(values.data)[index]);
  return Widen(static_cast<const __nv_bfloat16*>(values.data)[index]);
}

__device__ inline void Write(const Values& values, size_t index, float value) {
  if (values.element == Element::kFloat32) return Narrow(value, static_cast<float*>(values.data) + index);
  if (values.element == Element::kFloat16) return Narrow(value, static_cast<__half*>(values.data) + index);
  Narrow(value, static_cast<__nv_bfloat16*>(values.data) + index);
}

// Calls body with a value of the element's type.
template <typename Body>
void WithType(Element element, const Body& body) {
  if (element == Element::kFloat32) return body(float{});
  element == Element::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

// Every lane of the warp must call it, and gets the result.
template <typename T, typename Combine>
__device__ T ReduceWarp(T value, Combine combine) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Every thread of a one-dimensional block of whole warps must call it, and gets the result.
template <typename T, typename Combine>
__device__ T ReduceBlock(T value, Combine combine) {
  __shared__ T of_warps[kWarp];
  value = ReduceWarp(value, combine);
  __syncthreads();  // The previous call may still be reading.
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warps[warp]);
  return value;
}

// True in the last of `count` blocks to get here, which then sees what the others wrote before. Every thread of the
// block must call it. The counter is left at zero.
__device__ inline bool IsLastToArrive(int32_t* counter, int count) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(counter, 1) == count - 1;
    if (last) *counter = 0;
    __threadfence();
  }
  return __syncthreads_or(last);
}

}  // namespace paddle_infer::cuda
