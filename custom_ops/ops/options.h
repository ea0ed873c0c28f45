// Ops take their settings as one string of `key=value` words, and their weights as one list of tensors that
// the option `tensors` names. A release can add a key or a tensor without changing any op's signature, so
// programs that were exported earlier still load. A key or tensor that an op does not read is an error.
#pragma once

#include <string_view>

#include "ops/gpu/device.h"

namespace paddle_infer {

class Options {
 public:
  // The arguments must outlive this object.
  Options(const std::string& text, const std::vector<Tensor>& tensors,
          const std::optional<Device>& device = std::nullopt);

  // For shape inference, which has no tensors.
  explicit Options(const std::string& text);

  bool Has(std::string_view key) { return Find(key, false); }
  int Size(std::string_view key);              // Required and positive.
  int Index(std::string_view key, int count);  // Required, and from 0 to count - 1.
  bool Flag(std::string_view key);
  // The index of the key's value among `names`; 0 if the key is absent.
  int Choice(std::string_view key, std::initializer_list<std::string_view> names);
  float Number(std::string_view key, float fallback);
  Format WeightFormat();
  Activation ActivationFunction();

  const Tensor* OptionalTensor(const std::string& name);
  const Tensor& RequiredTensor(const std::string& name);

  // The first of `count` stacked norms, from NAME.weight and NAME.bias; no norm if there is no weight.
  Norm StackedNorm(const std::string& name, int64_t count, int width);
  // `count` stacked matrices, from NAME.weight, NAME.bias and NAME.input_order. On a device, float ones come out plain.
  // They have the op's `format`, unless the option NAME.weight.format gives another, or a list with one for each
  // matrix. With a list, the tensor NAME.weight.FORMAT holds the matrices of each format, in order.
  std::vector<Matrix> StackedMatrices(const std::string& name, int count, int outputs, int inputs, bool gated = false);

  void RequireAllRead() const;

 private:
  struct Entry {
    std::string_view key;
    std::string_view value;
    const Tensor* tensor;
    bool read;
  };

  const Entry* Find(std::string_view key, bool tensor);
  // The bytes of `count` matrices like this one.
  const uint8_t* StackedTiles(const std::string& name, const Matrix& matrix, int count);

  std::vector<Entry> entries_;
  const Device* device_ = nullptr;
  bool stored_plain_ = false;  // The option `plain`, for float matrices that were stored for a GPU.
};

// CUDA kernels read packed matrices and the cache this many bytes at a time.
constexpr size_t kDeviceAlignment = 16;

inline void RequireAligned(const void* data, const std::string& name, size_t bytes) {
  Require(reinterpret_cast<uintptr_t>(data) % bytes == 0, name, " must start at a multiple of ", bytes, " bytes");
}

inline Norm AtLayer(Norm norm, size_t layer, int width) {
  if (norm.weight) norm.weight += layer * width;
  if (norm.bias) norm.bias += layer * width;
  return norm;
}

}  // namespace paddle_infer
