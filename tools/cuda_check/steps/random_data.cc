#include "tools/cuda_check/steps/random_data.h"

#include "core/half.h"
#include "cpu/weights.h"

namespace paddle_infer::check::steps {
namespace {

std::vector<uint16_t> AsBFloat16(const std::vector<float>& values) {
  std::vector<uint16_t> narrow(values.size());
  for (size_t i = 0; i < values.size(); ++i) narrow[i] = BitCast<uint32_t>(values[i]) >> 16;
  return narrow;
}

// Long enough that few rows are the same.
std::vector<float> RunFor(int rows, int width, float deviation) { return RandomFloats(8 * rows + width, deviation); }

template <typename T>
void CopyRows(const std::vector<T>& run, int rows, int width, T* target) {
  std::vector<int> starts(rows);
  for (int& start : starts) start = RandomInt(0, run.size() - width);
  Cpu().ForEachRow(rows, width,
                   [&](size_t row, int) { std::memcpy(target + row * width, &run[starts[row]], sizeof(T) * width); });
}

}  // namespace

std::vector<float> RandomRows(int rows, int width, float deviation) {
  std::vector<float> values(static_cast<size_t>(rows) * width);
  CopyRows(RunFor(rows, width, deviation), rows, width, values.data());
  return values;
}

cuda::Memory RandomBFloat16(size_t count) {
  constexpr size_t kPeriod = 100003;  // A prime, so that no two rows or blocks are the same.
  const std::vector<uint16_t> run = AsBFloat16(RandomFloats(Min(count, kPeriod)));
  const cuda::Memory memory = Allocate(count * sizeof(uint16_t));
  uint16_t* const values = static_cast<uint16_t*>(memory.get());
  CopyToDevice(values, run.data(), run.size() * sizeof(uint16_t));
  for (size_t done = run.size(); done < count; done *= 2) {
    cuda::CopyOnDevice(TheStream(), values + done, values, Min(done, count - done) * sizeof(uint16_t));
  }
  return memory;
}

RandomMatrix::RandomMatrix(const Matrix& shape, bool biased) : matrix_(shape) {
  const int rows = cuda::PlainRowCount(shape);
  uint16_t* const plain = plain_memory_.Reserve<uint16_t>(static_cast<size_t>(rows) * shape.inputs);
  CopyRows(AsBFloat16(RunFor(rows, shape.inputs, 1 / std::sqrt(shape.inputs))), rows, shape.inputs, plain);
  uint8_t* const tiles = packed_memory_.Reserve<uint8_t>(MatrixBytes(shape));
  if (!PackMatrix(Cpu(), {plain, Format::kBFloat16}, shape, tiles)) throw std::logic_error("a weight does not fit");
  plain_ = reinterpret_cast<const uint8_t*>(plain);
  matrix_.tiles = tiles;
  if (biased) matrix_.bias = (bias_ = RandomFloats(rows, 0.2f)).data();
}

}  // namespace paddle_infer::check::steps
