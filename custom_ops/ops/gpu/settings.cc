// The C functions that only a library with CUDA kernels has.
#include "cuda/graphs.h"
#include "ops/gpu/lasting.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Returns null, or why the ops would refuse the environment's settings.
EXPORTED const char* paddle_infer_cuda_setting_error() {
  thread_local std::string message;
  try {
    paddle_infer::cuda::GraphsAreOn();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return (message = error.what()).c_str();
  }
}

EXPORTED void paddle_infer_set_weights_private(bool are_private) { paddle_infer::WeightsArePrivate() = are_private; }
