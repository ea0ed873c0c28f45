// The activation functions.
#pragma once

#include "cuda/common.cuh"

namespace paddle_infer::cuda {

// numerator * sigmoid(x), with the CPU kernels' cut-off, so that minus infinity gives 0 here too.
__device__ inline float TimesSigmoid(float numerator, float x) { return x < -69.3f ? 0 : numerator / (1 + expf(-x)); }

// All of them pass NaN through.
__device__ inline float Activate(float x, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      return x;
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kGelu:
      return 0.5f * x * erfcf(x * -0.70710678f);
    case Activation::kGeluTanh:
      return TimesSigmoid(x, x * fmaf(x * x, 1.59576912f * 0.044715f, 1.59576912f));
    case Activation::kQuickGelu:
      return TimesSigmoid(x, x * 1.702f);
    case Activation::kSilu:
      return TimesSigmoid(x, x);
  }
  return x;
}

}  // namespace paddle_infer::cuda
