// The device of the emulated library: CPU tensors stand for device memory.
#include <cstring>

#include "ops/gpu/device.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"

namespace paddle_infer {

bool Device::Holds(const Tensor& tensor) { return tensor.is_cpu(); }

Device::Device(const Tensor& resident) : place_(resident.place()) {}

Tensor Device::NewTensor(const Shape& shape, DataType type) const {
  Tensor tensor = paddle::experimental::empty(shape, type, place_);
  // NaN in every float type, so that reading what was never written shows.
  if (tensor.numel() > 0) std::memset(tensor.data(), 0xff, tensor.numel() * phi::SizeOf(type));
  return tensor;
}

// Paddle's CPU build has no 16-bit matmul. Widening and rounding the result is what a GPU's does.
cuda::Memory Device::MultiplyDense(cuda::Values input, int rows, cuda::Values matrix, int outputs, int inputs) const {
  using paddle::experimental::cast;
  Require(input.element == matrix.element, "a dense product takes one element type");
  Require(rows > 0, "a dense product takes at least one row");
  const DataType type = DataTypeOf(input.element);
  const auto widened = [&](cuda::Values values, int count) {
    const Tensor view = paddle::from_blob(values.data, Shape{count, inputs}, type, phi::DataLayout::NCHW, place_);
    return type == DataType::FLOAT32 ? view : cast(view, DataType::FLOAT32);
  };
  const Tensor product = paddle::experimental::matmul(widened(input, rows), widened(matrix, outputs), false, true);
  return MemoryOf(type == DataType::FLOAT32 ? product : cast(product, type));
}

}  // namespace paddle_infer
