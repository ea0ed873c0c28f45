// The glue's only way to a GPU. One of three files implements it, chosen at link time: device.cc; absent.cc, in a
// build with no CUDA; and the tests' emulated_device.cc, in which CPU tensors stand for device memory.
//
// An op asks DeviceOf where its tensors are, checks them as on the host (Floats, Integers ...), and hands the pointers
// to launchers without reading through them. Each launcher that an op of every build calls has a line in absent.cc.
#pragma once

#include <optional>

#include "cuda/linear.h"
#include "ops/arguments.h"

namespace paddle_infer {

class Device final : public cuda::Resources {
 public:
  static bool Holds(const Tensor& tensor);

  // Makes the device that holds the tensor the calling thread's current one, as Paddle's own ops do.
  explicit Device(const Tensor& resident);

  cuda::Card& card() const override { return *card_; }
  cuda::Stream stream() const override { return stream_; }

  // Uninitialised, from Paddle's allocator.
  Tensor NewTensor(const Shape& shape, DataType type = DataType::FLOAT32) const;

  cuda::Memory Allocate(size_t bytes) const override {
    return bytes ? MemoryOf(NewTensor({static_cast<int64_t>(bytes)}, DataType::UINT8)) : nullptr;
  }

 private:
  static cuda::Memory MemoryOf(Tensor tensor) {
    return {tensor.data(), [tensor](void*) {}};
  }

  phi::Place place_;
  cuda::Card* card_ = nullptr;
  cuda::Stream stream_ = nullptr;
};

// The device that holds an op's tensors, or none if they are on the host. Throws if they are in different places.
// Null pointers, for optional inputs, and empty tensors are skipped.
inline std::optional<Device> DeviceOf(std::initializer_list<const Tensor*> inputs,
                                      const std::vector<Tensor>& more = {}) {
  const Tensor* first = nullptr;
  const auto check = [&](const Tensor* tensor) {
    if (!tensor || !tensor->defined() || !tensor->initialized() || tensor->numel() == 0) return;
    if (!first) first = tensor;
    Require(tensor->place() == first->place(), "all tensors must be in one place, but one is in ", first->place(),
            " and another in ", tensor->place());
  };
  for (const Tensor* tensor : inputs) check(tensor);
  for (const Tensor& tensor : more) check(&tensor);
  if (!first) return std::nullopt;
  if (Device::Holds(*first)) return Device(*first);
  Require(first->is_cpu(), "tensors must be on the CPU or a CUDA GPU, not in ", first->place());
  return std::nullopt;
}

constexpr DataType DataTypeOf(cuda::Element element) {
  if (element == cuda::Element::kFloat32) return DataType::FLOAT32;
  return element == cuda::Element::kFloat16 ? DataType::FLOAT16 : DataType::BFLOAT16;
}

// A checked tensor of any of the three float types.
inline cuda::Values AnyFloats(const Tensor& tensor, const std::string& name, const Shape& shape) {
  cuda::Element element = cuda::Element::kFloat32;
  if (tensor.defined() && tensor.dtype() == DataType::FLOAT16) element = cuda::Element::kFloat16;
  if (tensor.defined() && tensor.dtype() == DataType::BFLOAT16) element = cuda::Element::kBFloat16;
  return {const_cast<void*>(CheckedData(tensor, name, DataTypeOf(element), shape)), element};
}

}  // namespace paddle_infer
