// Kernels with one fault each, which the emulation must catch. The argument names one, and "none" has them all mended.
#include <mma.h>

#include <cstdio>
#include <string_view>

#include "cuda/common.cuh"

using namespace paddle_infer::cuda;
namespace wmma = nvcuda::wmma;

constexpr int kThreads = 64;

// Every thread ends with 1, if there is no fault.
template <typename T>
__global__ void Kernel(std::string_view fault, float* results) {
  __shared__ T values[kThreads];
  alignas(32) __shared__ float tiles[2][16 * 16 + 8];
  const int thread = threadIdx.x;
  if (fault == "early-exit" && thread == 5) return;
  if (fault != "unwritten-shared" || blockIdx.x == 0) values[thread] = 1;
  if (fault == "divergent-barrier" && thread < 7) {
    __syncthreads();
  } else if (fault == "missing-barrier") {
    __syncwarp();
  } else {
    __syncthreads();
  }
  const T* const volatile hidden = values;
  float value = hidden[fault == "shared-overrun" ? thread + 1 : kThreads - 1 - thread];
  if (fault == "divergent-shuffle" && thread % 2) {
    value = __shfl_xor_sync(kAllLanes, value, 1);
  } else {
    value = __shfl_xor_sync(kAllLanes, value, 1);
  }

  float* const tile = tiles[thread / kWarp];
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums;
  wmma::fill_fragment(sums, value);
  wmma::store_matrix_sync(tile + (fault == "misaligned-fragment" ? 4 : 0), sums, 16, wmma::mem_row_major);
  if (fault != "missing-warp-barrier") __syncwarp();
  value = tile[thread];

  if (fault == "misaligned-vector") value = reinterpret_cast<const float4*>(tile + thread % 2)->x;
  if (fault != "unwritten-output") results[blockIdx.x * kThreads + thread + (fault == "global-overrun")] = value;
}

int main(int, char** arguments) try {
  const std::string_view fault = arguments[1];
  float host[2 * kThreads], *results;
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  cudaMalloc(reinterpret_cast<void**>(&results), sizeof host);
  const dim3 grid(2, fault == "tall-grid" ? 65536 : 1);
  Launch(fault == "default-stream" ? nullptr : stream, Kernel<float>, grid, kThreads, fault, results);
  if (fault == "host-read") std::printf("%f\n", *results);
  cudaMemcpyAsync(host, results, sizeof host, cudaMemcpyDeviceToHost, stream);
  for (float value : host) {
    if (value != 1) throw std::runtime_error("wrong result");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
