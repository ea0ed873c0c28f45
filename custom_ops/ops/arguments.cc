#include "ops/arguments.h"

#include <atomic>
#include <memory>

#include "cpu/memory.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_infer {
namespace {

// A batch's logits take megabytes, which malloc would return to the system and fault in again at each step.
constexpr size_t kRecycledFrom = 2 << 20;
constexpr size_t kRecycledUpTo = 32 << 20;
std::atomic<Buffer*> spare_buffer{nullptr};

std::string Describe(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  return "[" + text + "]";
}

bool Matches(const phi::DDim& actual, const Shape& wanted) {
  if (actual.size() != static_cast<int>(wanted.size())) return false;
  for (int axis = 0; axis < actual.size(); ++axis) {
    if (wanted[axis] == kAnySize ? actual[axis] > kMaxSize : actual[axis] != wanted[axis]) return false;
  }
  return true;
}

}  // namespace

std::string& LastOpError() {
  thread_local std::string message;
  return message;
}

const void* CheckedData(const Tensor& tensor, const std::string& name, DataType type, const Shape& shape) {
  Require(tensor.defined() && tensor.is_dense_tensor(), name, " must be a dense tensor");
  Require(tensor.dtype() == type, name, " must be ", type, ", not ", tensor.dtype());
  if (!Matches(tensor.dims(), shape)) {
    Require(false, name, " must have shape ", Describe(shape), ", not ", Describe(tensor.shape()));
  }
  if (tensor.numel() == 0) return nullptr;
  Require(tensor.initialized(), name, " has no data");
  Require(static_cast<const phi::DenseTensor&>(*tensor.impl()).meta().is_contiguous(), name, " must be contiguous");
  return tensor.data();
}

const uint8_t* PackedTiles(const Tensor& tensor, const std::string& name, const Matrix& matrix, int64_t count) {
  Require(matrix.inputs > 0 && matrix.outputs > 0, name, " must have inputs and outputs");
  const Shape shape = {count, PanelCount(matrix), static_cast<int64_t>(PanelBytes(matrix))};
  return static_cast<const uint8_t*>(CheckedData(tensor, name, DataType::UINT8, shape));
}

Tensor NewTensor(const Shape& shape, DataType type) {
  size_t bytes = phi::SizeOf(type);
  for (int64_t size : shape) bytes *= size;
  if (bytes < kRecycledFrom || bytes > kRecycledUpTo)
    return paddle::experimental::empty(shape, type, paddle::CPUPlace());
  std::unique_ptr<Buffer> buffer(spare_buffer.exchange(nullptr));
  if (!buffer) buffer = std::make_unique<Buffer>();
  void* data = buffer->Reserve<char>(bytes);
  return paddle::from_blob(data, shape, type, phi::DataLayout::NCHW, paddle::CPUPlace(),
                           [owner = buffer.release()](void*) { delete spare_buffer.exchange(owner); });
}

}  // namespace paddle_infer
