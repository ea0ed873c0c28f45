// A CUDA GPU under Paddle. Compiled with PADDLE_WITH_CUDA and CUDA's headers. It has not run on hardware.
#include "ops/gpu/device.h"

#include <cuda_runtime.h>

#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"

namespace paddle_infer {

bool Device::Holds(const Tensor& tensor) { return tensor.is_gpu(); }

Device::Device(const Tensor& resident) : place_(resident.place()) {
  const cudaError_t status = cudaSetDevice(place_.GetDeviceId());
  if (status != cudaSuccess) Require(false, "CUDA cannot use ", place_, ": ", cudaGetErrorString(status));
  // This is the current device's stream, whatever the tensor: the one that Paddle's matmul and allocator use too.
  stream_ = resident.stream();
}

Tensor Device::NewTensor(const Shape& shape, DataType type) const {
  return paddle::experimental::empty(shape, type, place_);
}

// Whether Paddle may use TF32, or sum in float16, is a setting of the process: paddle_infer/ops/gpu.py turns both off.
cuda::Memory Device::MultiplyDense(cuda::Values input, int rows, cuda::Values matrix, int outputs, int inputs) const {
  const auto view = [&](cuda::Values values, int count) {
    return paddle::from_blob(values.data, Shape{count, inputs}, DataTypeOf(values.element), phi::DataLayout::NCHW,
                             place_);
  };
  return MemoryOf(paddle::experimental::matmul(view(input, rows), view(matrix, outputs), false, true));
}

}  // namespace paddle_infer
