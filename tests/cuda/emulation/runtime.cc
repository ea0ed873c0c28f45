// The card, and launches on it.
#include "runtime.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "tensor_cores.h"

namespace {

// Of dynamic shared memory. The most is sm_86's, which counts a kernel's static memory too; the emulation cannot.
constexpr int kDefaultSharedBytes = 48 << 10, kMostSharedBytes = 99 << 10;

std::mutex mutex;
std::map<const void*, int> shared_limits;  // By kernel.
std::map<const char*, long> launches;      // By signature.

bool IsLegal(dim3 grid, dim3 block) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  return threads > 0 && threads <= emulation::kMostThreads && block.z <= 64 && grid.x > 0 && grid.x <= INT32_MAX &&
         grid.y > 0 && grid.y <= 65535 && grid.z > 0 && grid.z <= 65535;
}

size_t SharedLimit(const void* kernel) {
  const std::lock_guard lock(mutex);
  return shared_limits.try_emplace(kernel, kDefaultSharedBytes).first->second;
}

void CountLaunch(const char* signature) {
  const std::lock_guard lock(mutex);
  ++launches[signature];
}

}  // namespace

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
      return "invalid stream";
    case cudaErrorIllegalState:
      return "the operation cannot be performed in the present state";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
  }
  return "unrecognized error code";
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0) return cudaErrorInvalidDevice;
  *properties = {"Emulated GPU", 64 << 20, 8, 0, 6};
  return cudaSuccess;
}

bool emulation::HasFault(const char* name) {
  const char* const fault = std::getenv("CUDA_EMULATION_FAULT");
  return fault && strcmp(fault, name) == 0;
}

cudaError_t emulation::LimitSharedBytes(const void* kernel, int bytes) {
  if (bytes < 0 || bytes > kMostSharedBytes) return cudaErrorInvalidValue;
  const std::lock_guard lock(mutex);
  shared_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t emulation::Launch(const cudaLaunchConfig_t& config, const void* kernel, const char* signature,
                              Work thread) {
  if (!IsLegal(config.gridDim, config.blockDim)) return cudaErrorInvalidConfiguration;
  if (config.dynamicSmemBytes > SharedLimit(kernel)) return cudaErrorInvalidValue;
  return Queue(config.stream, [config, signature, thread = std::move(thread)] {
    CountLaunch(signature);
    tensor_cores_are_faulty = HasFault("mma");
    RunGrid(config.gridDim, config.blockDim, config.dynamicSmemBytes, thread);
  });
}

// For tests: how often kernels have run, in graphs too, that have `part` in the mangled types of their parameters.
extern "C" __attribute__((visibility("default"))) long cuda_emulation_kernel_launches(const char* part) {
  const std::lock_guard lock(mutex);
  long total = 0;
  for (const auto& [signature, count] : launches) total += strstr(signature, part) ? count : 0;
  return total;
}
