// The device of the emulated library: CPU tensors stand for device memory.
#include <cstring>

#include "ops/gpu/device.h"
#include "paddle/phi/api/include/api.h"

namespace paddle_infer {

bool Device::Holds(const Tensor& tensor) { return tensor.is_cpu(); }

Device::Device(const Tensor& resident) : place_(resident.place()), card_(&cuda::CardAt(0)) {}

Tensor Device::NewTensor(const Shape& shape, DataType type) const {
  Tensor tensor = paddle::experimental::empty(shape, type, place_);
  // NaN in every float type, so that reading what was never written shows.
  if (tensor.numel() > 0) std::memset(tensor.data(), 0xff, tensor.numel() * phi::SizeOf(type));
  return tensor;
}

}  // namespace paddle_infer
