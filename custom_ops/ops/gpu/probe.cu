// Asks the driver whether this build's kernels load on a GPU. It has run only where there is none.
#include <cuda_runtime.h>

#include <string>

namespace {

// Built for the same architectures as all other kernels.
__global__ void Nothing() {}

std::string FindProblem(int device) {
  int major = 0, minor = 0;
  cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (status == cudaSuccess) status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (status != cudaSuccess) {
    return "The CUDA kernels were built with CUDA " + std::to_string(CUDART_VERSION / 1000) + ", which cannot start (" +
           cudaGetErrorString(status) + "). Update the driver, or reinstall paddle-infer with an older nvcc.";
  }
  const std::string architecture = std::to_string(10 * major + minor);
  if (major < 8) {
    return "The CUDA kernels need sm_80 (Ampere) or later, and this GPU is sm_" + architecture +
           ". Use the backend 'portable' or 'cpu'.";
  }
  cudaFuncAttributes attributes;
  status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, Nothing);
  if (status == cudaSuccess) return "";
  return std::string("The CUDA kernels do not load on this GPU (") + cudaGetErrorString(status) +
         "). Reinstall paddle-infer with PADDLE_INFER_CUDA_ARCHS=" + architecture + ".";
}

}  // namespace

// Returns null, or the cause and the remedy. Like an op, it makes the GPU the calling thread's current one.
extern "C" __attribute__((visibility("default"))) const char* paddle_infer_cuda_problem(int device) {
  static thread_local std::string problem;
  problem = FindProblem(device);
  return problem.empty() ? nullptr : problem.c_str();
}
