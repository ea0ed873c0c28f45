// Launching, element types and reductions, for all kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/types.h"

namespace paddle_infer::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// A function call rather than <<< >>>, so that a host compiler can read the kernels too.
template <typename... Parameters, typename... Arguments>
void Launch(Stream stream, void (*kernel)(Parameters...), dim3 grid, dim3 block, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = static_cast<cudaStream_t>(stream);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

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

}  // namespace paddle_infer::cuda
