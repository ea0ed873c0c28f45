// Checked views of the tensors that ops receive. A bad argument throws; nothing unchecked reaches a kernel.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/types.h"
#include "paddle/common/ddim.h"  // Paddle 3.2's op_meta_info.h only declares it.
#include "paddle/phi/api/ext/op_meta_info.h"

namespace paddle_infer {

using paddle::DataType;
using paddle::Tensor;
using Shape = std::vector<int64_t>;

constexpr int64_t kAnySize = -1;
// Keeps sums and small multiples of sizes within an int.
constexpr int kMaxSize = 1 << 24;

template <typename... Parts>
void Require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

// The message of the last op that failed on this thread. Paddle Inference drops it, so Python fetches it from here.
std::string& LastOpError();

// Paddle aborts the process on any exception that is not one of its own.
template <typename Body>
auto Guarded(const char* op, const Body& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    LastOpError() = std::string(op) + ": " + error.what();
    PD_THROW(op, ": ", error.what());
  }
}

// The data of a contiguous tensor of this type and shape; null if it has no elements. It is wherever the tensor is,
// so an op first asks DeviceOf (gpu/device.h) about all of its tensors.
const void* CheckedData(const Tensor& tensor, const std::string& name, DataType type, const Shape& shape);

inline const float* Floats(const Tensor& tensor, const std::string& name, const Shape& shape) {
  return static_cast<const float*>(CheckedData(tensor, name, DataType::FLOAT32, shape));
}

inline const int32_t* Integers(const Tensor& tensor, const std::string& name, const Shape& shape) {
  return static_cast<const int32_t*>(CheckedData(tensor, name, DataType::INT32, shape));
}

// The tiles of `count` packed matrices with the format and shape of `matrix`.
const uint8_t* PackedTiles(const Tensor& tensor, const std::string& name, const Matrix& matrix, int64_t count);

Tensor NewTensor(const Shape& shape, DataType type = DataType::FLOAT32);

}  // namespace paddle_infer
