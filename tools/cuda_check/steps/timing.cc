#include "tools/cuda_check/steps/timing.h"

#include <algorithm>
#include <chrono>

#include "cuda/products.h"
#include "tools/cuda_check/device.h"
#include "tools/cuda_check/steps/random_data.h"

namespace paddle_infer::check::steps {
namespace {

constexpr int kFillerWidth = 4096;

double Median(int count, const std::function<double()>& measure) {
  if (!OnHardware()) return measure(), NAN;
  std::vector<double> values(count);
  for (double& value : values) value = measure();
  std::sort(values.begin(), values.end());
  return values[count / 2];
}

double WallSecondsOnce(const std::function<void()>& queue) {
  Synchronize();
  const auto start = std::chrono::steady_clock::now();
  queue();
  Synchronize();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// All three are bfloat16.
void MultiplyByBlas(Pool& pool, void* input, int rows, const void* weights, int outputs, int inputs, void* output) {
  const Matrix matrix = {static_cast<const uint8_t*>(weights), nullptr, Format::kBFloat16, outputs, inputs};
  cuda::MultiplyDensely(PoolResources(pool),
                        {{input, Element::kBFloat16}, rows, matrix, Activation::kNone, {output, Element::kBFloat16}});
}

// The median of the card's times, after a first run that loads the kernels.
double WarmSeconds(const std::function<void()>& queue) {
  queue();
  return Median(9, [&] {
    queue();  // It keeps the card busy while the host queues the one that is timed.
    return SecondsOnDevice(queue);
  });
}

}  // namespace

double WallSeconds(const std::function<void()>& queue) {
  // An idle card has lowered its clocks.
  for (double busy = 0; OnHardware() && busy < 0.05;) busy += WallSecondsOnce(queue);
  return Median(9, [&] { return WallSecondsOnce(queue); });
}

double CopyBandwidth() {
  const size_t bytes = OnHardware() ? Min<size_t>(2ull << 30, FreeBytes() / 4 >> 20 << 20) : 1024;
  const cuda::Memory source = RandomBFloat16(bytes / 2), target = Allocate(bytes);
  return 2.0 * bytes / WarmSeconds([&] { cuda::CopyOnDevice(TheStream(), target.get(), source.get(), bytes); });
}

double ProductRate() {
  const size_t size = OnHardware() ? 8192 : 16;
  const cuda::Memory left = RandomBFloat16(size * size), right = RandomBFloat16(size * size);
  const cuda::Memory product = Allocate(2 * size * size);
  Pool pool;
  return 2.0 * size * size * size /
         WarmSeconds([&] { MultiplyByBlas(pool, left.get(), size, right.get(), size, size, product.get()); });
}

ColdTimer::ColdTimer()
    : bytes_(OnHardware() ? Max<size_t>(4 * CacheBytes(), 128 << 20) : 2 * kFillerWidth),
      written_(Allocate(bytes_)),
      read_(RandomBFloat16(bytes_ / 2)) {
  EmptyCache();
}

double ColdTimer::Seconds(const std::function<void()>& queue) {
  if (!OnHardware()) return NAN;
  return Median(7, [&] {
    EmptyCache();  // It also keeps the card busy while the host queues the work.
    return SecondsOnDevice(queue);
  });
}

// Writing evicts everything, but leaves dirty lines, which the timed work would have to write back. Reading clears
// them.
void ColdTimer::EmptyCache() {
  cuda::FillWithZeros(TheStream(), written_.get(), bytes_);
  MultiplyByBlas(pool_, read_.get(), 1, read_.get(), bytes_ / 2 / kFillerWidth, kFillerWidth, written_.get());
}

}  // namespace paddle_infer::check::steps
