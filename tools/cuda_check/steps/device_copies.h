// Copies of the host's data on the device, which last for as long as their keeper.
#pragma once

#include "tools/cuda_check/steps/random_data.h"

namespace paddle_infer::check::steps {

class DeviceCopies {
 public:
  void* Keep(cuda::Memory memory) { return kept_.emplace_back(std::move(memory)).get(); }

  // That of null is null.
  template <typename T>
  T* Of(const T* host, size_t count) {
    if (!host) return nullptr;
    void* const copy = Keep(Allocate(count * sizeof(T)));
    CopyToDevice(copy, host, count * sizeof(T));
    return static_cast<T*>(copy);
  }

  template <typename T>
  T* Of(const std::vector<T>& host) {
    return Of(host.data(), host.size());
  }

  Norm Of(const Norm& norm, int width) {
    return {Of(norm.weight, width), Of(norm.bias, width), norm.epsilon, norm.centered};
  }

  Matrix Of(const RandomMatrix& host) {
    Matrix matrix = host.on_cpu();
    matrix.tiles = Of(host.device_layout(), cuda::DeviceBytes(matrix));
    matrix.bias = Of(matrix.bias, cuda::PlainRowCount(matrix));
    return matrix;
  }

  // A second copy of what is on the device already.
  void* Again(const void* original, size_t bytes) {
    void* const copy = Keep(Allocate(bytes));
    cuda::CopyOnDevice(TheStream(), copy, original, bytes);
    return copy;
  }

 private:
  std::vector<cuda::Memory> kept_;
};

}  // namespace paddle_infer::check::steps
