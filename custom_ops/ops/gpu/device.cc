// A CUDA GPU under Paddle. Compiled with PADDLE_WITH_CUDA and CUDA's headers. It has not run on hardware.
#include "ops/gpu/device.h"

#include <cuda_runtime.h>

#include "paddle/phi/api/include/api.h"

namespace paddle_infer {

bool Device::Holds(const Tensor& tensor) { return tensor.is_gpu(); }

Device::Device(const Tensor& resident) : place_(resident.place()) {
  const cudaError_t status = cudaSetDevice(place_.GetDeviceId());
  if (status != cudaSuccess) Require(false, "CUDA cannot use ", place_, ": ", cudaGetErrorString(status));
  // This is the current device's stream, whatever the tensor: the one that Paddle's ops and allocator use too.
  stream_ = resident.stream();
  card_ = &cuda::CardAt(place_.GetDeviceId());
  // Only Paddle knows where its wheels keep cuBLAS, and it loads the library for its own first product.
  static std::once_flag blas_is_loaded;
  std::call_once(blas_is_loaded, [&] {
    const Tensor ones = paddle::experimental::full({8, 8}, 1, DataType::FLOAT32, place_);
    paddle::experimental::matmul(ones, ones);
  });
}

Tensor Device::NewTensor(const Shape& shape, DataType type) const {
  return paddle::experimental::empty(shape, type, place_);
}

}  // namespace paddle_infer
