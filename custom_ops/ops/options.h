// Ops take their settings as one string of `key=value` words, and their weights as one list of tensors that
// the option `tensors` names. A release can add a key or a tensor without changing any op's signature, so
// programs that were exported earlier still load. A key or tensor that an op does not read is an error.
#pragma once

#include <string_view>

#include "ops/arguments.h"

namespace paddle_infer {

class Options {
 public:
  // Both arguments must outlive this object.
  Options(const std::string& text, const std::vector<Tensor>& tensors);

  int Size(std::string_view key);  // Required and positive.
  bool Flag(std::string_view key);
  float Number(std::string_view key, float fallback);
  Format WeightFormat();
  Activation ActivationFunction();

  const Tensor* OptionalTensor(const std::string& name);
  const Tensor& RequiredTensor(const std::string& name);

  // The first of `count` stacked norms, from NAME.weight and NAME.bias; no norm if there is no weight.
  Norm StackedNorm(const std::string& name, int64_t count, int width);
  // The first of `count` stacked matrices, from NAME.weight and NAME.bias.
  Matrix StackedMatrix(const std::string& name, int64_t count, int outputs, int inputs, bool gated = false);

  void RequireAllRead() const;

 private:
  struct Entry {
    std::string_view key;
    std::string_view value;
    const Tensor* tensor;
    bool read;
  };

  const Entry* Find(std::string_view key, bool tensor);
  // The index of the key's value among `names`; 0 if the key is absent.
  int Choice(std::string_view key, std::initializer_list<std::string_view> names);

  std::vector<Entry> entries_;
};

// For shape inference, which has no tensors.
int SizeOption(const std::string& text, std::string_view key);

}  // namespace paddle_infer
