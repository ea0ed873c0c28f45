// What the checks of the CUDA kernels share. It needs no CUDA header, so one object serves a GPU and the emulation.
#pragma once

#include <functional>
#include <memory>

#include "cpu/context.h"
#include "cuda/resources.h"
#include "tests/kernels/checks.h"

// Each defines a function that main() finds. Its random numbers do not depend on which others run.
#define KERNEL_CHECK(name) CUDA_CHECK_REGISTER(name, false)
#define KERNEL_TIMING(name) CUDA_CHECK_REGISTER(name, true)
#define CUDA_CHECK_REGISTER(name, timing)                                                              \
  static void Run##name##timing();                                                                     \
  static const bool k##name##timing = paddle_infer::check::Register(#name, timing, Run##name##timing); \
  static void Run##name##timing()

namespace paddle_infer::check {

using cuda::Element;

constexpr Element kElements[] = {Element::kFloat32, Element::kFloat16, Element::kBFloat16};

bool Register(const char* name, bool timing, void (*body)());

// False in the emulation, which is for small sizes only.
bool OnHardware();

// All work goes on it.
cuda::Stream TheStream();

// For the CPU's kernels.
Context& Cpu();

// It starts as NaN in every float type, and as -1 in integers.
std::shared_ptr<void> Allocate(size_t bytes);
void CopyToDevice(void* target, const void* source, size_t bytes);
void CopyToHost(void* target, const void* source, size_t bytes);

// As one op has them.
class OpResources final : public cuda::Resources {
 public:
  explicit OpResources(cuda::Card& card = cuda::CardAt(0)) : card_(card) {}

  cuda::Card& card() const override { return card_; }
  cuda::Stream stream() const override { return TheStream(); }
  cuda::Memory Allocate(size_t bytes) const override { return check::Allocate(bytes); }

 private:
  cuda::Card& card_;
};

// Device memory. That of an empty one is null.
template <typename T>
class Buffer {
 public:
  explicit Buffer(size_t count = 0) : count_(count), memory_(Allocate(count * sizeof(T))) {}
  Buffer(const T* host, size_t count) : Buffer(count) { CopyToDevice(data(), host, count * sizeof(T)); }
  explicit Buffer(const std::vector<T>& host) : Buffer(host.data(), host.size()) {}

  T* data() const { return static_cast<T*>(memory_.get()); }
  size_t size() const { return count_; }

  std::vector<T> Download() const {
    std::vector<T> host(count_);
    CopyToHost(host.data(), data(), count_ * sizeof(T));
    return host;
  }

 private:
  size_t count_;
  std::shared_ptr<void> memory_;
};

// Device memory for numbers of any element type, which the host sees as floats.
class ValuesBuffer {
 public:
  ValuesBuffer(size_t count, Element element) : bytes_(count * BytesOf(element)), element_(element) {}
  ValuesBuffer(const std::vector<float>& host, Element element);

  cuda::Values values() const { return {bytes_.data(), element_}; }
  std::vector<float> Download() const;

 private:
  Buffer<uint8_t> bytes_;
  Element element_;
};

// The floats of `count` numbers in device memory.
std::vector<float> Download(cuda::Values values, size_t count);

// As an element of that type holds them.
std::vector<float> Rounded(const std::vector<float>& values, Element element);

// The largest relative error of one rounding.
constexpr double RoundingOf(Element element) {
  return element == Element::kFloat32 ? 0x1p-24 : element == Element::kFloat16 ? 0x1p-11 : 0x1p-8;
}

std::string NameOf(Element element);

// Both ends are included.
inline int RandomInt(int low, int high) { return low + random_engine() % (high - low + 1); }

// The tolerance is relative to the largest finite expected value. NaN and infinities must be where they are expected.
void ExpectClose(const std::vector<float>& actual, const std::vector<double>& expected, double tolerance,
                 const std::string& what);
void ExpectClose(const std::vector<float>& actual, const std::vector<float>& expected, double tolerance,
                 const std::string& what);

// Prints the median time of the work that `queue` queues, with a cold cache, and its share of the card's bandwidth.
// `bytes` is the least that the work must move. The emulation runs it once, and prints no figure.
void Time(const std::string& what, double bytes, double operations, const std::function<void()>& queue);

}  // namespace paddle_infer::check
