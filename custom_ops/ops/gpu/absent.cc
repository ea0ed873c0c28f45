// Takes the place of the device and of the CUDA kernels, in a build that has neither.
#include "cuda/attention.h"
#include "cuda/readout.h"
#include "cuda/rows.h"
#include "cuda/unpacking.h"
#include "ops/gpu/lasting.h"

namespace paddle_infer {
namespace {

[[noreturn]] void Refuse() {
  throw std::invalid_argument(
      "the tensors are on a GPU, but the native ops were built without CUDA; put nvcc on the PATH and reinstall "
      "paddle-infer");
}

}  // namespace

bool Device::Holds(const Tensor& tensor) { return tensor.is_gpu(); }
Device::Device(const Tensor&) { Refuse(); }
Tensor Device::NewTensor(const Shape&, DataType) const { Refuse(); }

// With no Device these cannot be reached, but the linker needs them.
const uint8_t* UnpackedOnce(const Device&, const Tensor&, const Matrix&, int64_t) { Refuse(); }
void RunWithGraphs(const Device&, const StackArguments&, const cuda::Stack&, const Step&, const float*, float*) {
  Refuse();
}

namespace cuda {

void LookUpRows(Stream, const Lookup&) { Refuse(); }
void AttendToMemory(Stream, const CrossAttention&, const float*, int, float*) { Refuse(); }
void WriteCache(Stream, const CacheWrite&) { Refuse(); }
void DrawTokens(Stream, const ScoreRows&, const DrawFields*, int, int32_t*) { Refuse(); }
void ReadOut(Stream, const Readout&) { Refuse(); }
void RunLinear(const Resources&, const float*, int, const Norm&, const Matrix&, Activation, float*) { Refuse(); }
void RunTransformer(const Resources&, const Stack&, const Step&, const float*, float*, const std::optional<Part>&) {
  Refuse();
}
void AddAndNormalize(Stream, const ResidualNorm&) { Refuse(); }
void AddBiasAndActivate(Stream, const BiasActivation&) { Refuse(); }

}  // namespace cuda
}  // namespace paddle_infer
