// For the kernels that choose their loads and stores by how a pointer is aligned.
#pragma once

#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {

// Values in device memory that start `offset` elements after an aligned address. Empty ones are null.
class OffsetValues {
 public:
  OffsetValues(const std::vector<float>& host, Element element, int offset)
      : count_(host.size()), offset_(offset), buffer_(Shifted(host, offset), element) {}

  cuda::Values values() const {
    const cuda::Values whole = buffer_.values();
    return {count_ ? static_cast<char*>(whole.data) + offset_ * BytesOf(whole.element) : nullptr, whole.element};
  }
  float* floats() const { return static_cast<float*>(values().data); }
  std::vector<float> Download() const { return check::Download(values(), count_); }

 private:
  static std::vector<float> Shifted(std::vector<float> host, int offset) {
    host.insert(host.begin(), offset, NAN);
    return host;
  }

  size_t count_;
  int offset_;
  ValuesBuffer buffer_;
};

// The most that rounding to the type can change a number. Below float16's normal range, that stops shrinking with it.
inline double RoundingErrorOf(double value, Element element) {
  return std::fmax(RoundingOf(element) * std::fabs(value), element == Element::kFloat16 ? 0x1p-25 : 0);
}

inline std::vector<float> Unwritten(size_t count) { return std::vector<float>(count, NAN); }

inline Element RandomElement() { return kElements[RandomInt(0, 2)]; }

}  // namespace paddle_infer::check
