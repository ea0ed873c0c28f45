// The few calls of the CUDA runtime that the launchers and the check program make. All of them finish at once.
#pragma once

#include "device_functions.h"

#define CUDA_IS_EMULATED

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t status);

// From then on, work on any other stream is refused.
cudaError_t cudaStreamCreate(cudaStream_t* stream);
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

// Of the exact size, and NaN in every float type. Under AddressSanitizer, host code cannot touch it.
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* target, int byte, size_t bytes, cudaStream_t stream);

namespace emulation {
cudaError_t Launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "a kernel's parameters are copied as bytes");
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters may take 4 KB");
  return emulation::Launch(*config, [&] { kernel(arguments...); });
}
