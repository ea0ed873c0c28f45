#include "ops/gpu/lasting.h"

#include <algorithm>

#include "cuda/graph_inputs.h"
#include "cuda/graphs.h"
#include "cuda/unpacking.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_infer {
namespace {

// Names some tensors and numbers. A tensor's address alone would not do, as a later tensor may get the same one.
class Key {
 public:
  explicit Key(std::string text = "") : text_(std::move(text)) {}

  template <typename... Numbers>
  Key& AddNumbers(Numbers... numbers) {
    (text_.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
    return *this;
  }

  Key& Add(const Tensor& tensor) {
    if (tensor.numel() == 0) return *this;
    allocations_.push_back(static_cast<const phi::DenseTensor&>(*tensor.impl()).Holder());
    for (int axis = 0; axis < tensor.dims().size(); ++axis) AddNumbers(tensor.dims()[axis]);
    return AddNumbers(tensor.data(), tensor.dtype());
  }

  bool IsStale() const {
    return std::any_of(allocations_.begin(), allocations_.end(), [](const auto& each) { return each.expired(); });
  }

  bool operator<(const Key& other) const { return text_ < other.text_; }

 private:
  std::string text_;
  std::vector<std::weak_ptr<phi::Allocation>> allocations_;
};

template <typename Value>
class Registry {
 public:
  template <typename Make>
  Value Find(const Key& key, const Make& make) {
    const std::lock_guard lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = entry->first.IsStale() ? entries_.erase(entry) : std::next(entry);
    }
    const auto known = entries_.find(key);
    return (known != entries_.end() ? known : entries_.emplace(key, make()).first)->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> entries_;
};

// Never destroyed: at exit, Paddle's allocator and the CUDA runtime may be gone first.
auto& unpacked_weights = *new Registry<cuda::Memory>;
auto& stack_graphs = *new Registry<std::shared_ptr<cuda::DecodeGraphs>>;

cuda::Memory UnpackAll(const Device& device, const Tensor& packed, Matrix matrix, int64_t count) {
  matrix.tiles = static_cast<const uint8_t*>(packed.data());
  const size_t bytes = cuda::DeviceBytes(matrix);
  const bool in_place = WeightsArePrivate();
  const cuda::Memory fresh = device.Allocate(in_place ? bytes : count * bytes);
  uint8_t* const target = in_place ? const_cast<uint8_t*>(matrix.tiles) : static_cast<uint8_t*>(fresh.get());
  for (int64_t layer = 0; layer < count; ++layer, matrix.tiles += MatrixBytes(matrix)) {
    // Plain rows have no padding, so in place they never reach a matrix that is still packed.
    uint8_t* const rows = target + layer * bytes;
    cuda::Unpack(device.stream(), matrix, {in_place ? fresh.get() : rows, cuda::InputElementOf(matrix.format)});
    if (in_place) cuda::CopyOnDevice(device.stream(), rows, fresh.get(), bytes);
  }
  cuda::Synchronize(device.stream());  // The next reader may be on another stream.
  return in_place ? cuda::Memory(target, [](void*) {}) : fresh;
}

// Only called under the lock of stack_graphs.
std::shared_ptr<cuda::GraphBuffers> BuffersOfStream(const Device& device) {
  static auto& of_streams = *new std::map<std::pair<cuda::Card*, cuda::Stream>, std::weak_ptr<cuda::GraphBuffers>>;
  std::weak_ptr<cuda::GraphBuffers>& known = of_streams[{&device.card(), device.stream()}];
  std::shared_ptr<cuda::GraphBuffers> buffers = known.lock();
  if (!buffers) known = buffers = std::make_shared<cuda::GraphBuffers>();
  return buffers;
}

// A step's extras travel among the weights, but are new tensors in each call.
bool IsOfStep(const Tensor& tensor, const Step& step) {
  return tensor.numel() > 0 &&
         std::any_of(std::begin(cuda::kStepTables), std::end(cuda::kStepTables),
                     [&](const cuda::StepTable& table) { return step.*table.data == tensor.data(); });
}

}  // namespace

const uint8_t* UnpackedOnce(const Device& device, const Tensor& packed, const Matrix& first, int64_t count) {
  const Key key = Key().Add(packed).AddNumbers(first.format, first.outputs, first.inputs, first.gated);
  const auto unpack = [&] { return UnpackAll(device, packed, first, count); };
  return static_cast<uint8_t*>(unpacked_weights.Find(key, unpack).get());
}

void RunWithGraphs(const Device& device, const StackArguments& arguments, const cuda::Stack& stack, const Step& step,
                   const float* input, float* output) {
  Key key(arguments.options);
  for (const Tensor& weight : arguments.weights) {
    if (!IsOfStep(weight, step)) key.Add(weight);
  }
  key.Add(arguments.cache).AddNumbers(device.stream());
  const auto make = [&] { return std::make_shared<cuda::DecodeGraphs>(BuffersOfStream(device)); };
  stack_graphs.Find(key, make)->Run(device, stack, step, input, output);
}

}  // namespace paddle_infer
