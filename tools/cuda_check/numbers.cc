// Element types on the host, and comparison.
#include "core/half.h"
#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {
namespace {

uint16_t Encode(float value, Element element) {
  if (element == Element::kFloat16) return FloatToHalf(value);
  const uint32_t bits = BitCast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float Decode(uint16_t bits, Element element) {
  return element == Element::kFloat16 ? HalfToFloat(bits) : BFloat16ToFloat(bits);
}

}  // namespace

ValuesBuffer::ValuesBuffer(const std::vector<float>& host, Element element) : ValuesBuffer(host.size(), element) {
  std::vector<uint16_t> narrow(element == Element::kFloat32 ? 0 : host.size());
  for (size_t i = 0; i < narrow.size(); ++i) narrow[i] = Encode(host[i], element);
  CopyToDevice(bytes_.data(), narrow.empty() ? static_cast<const void*>(host.data()) : narrow.data(), bytes_.size());
}

std::vector<float> ValuesBuffer::Download() const {
  return check::Download(values(), bytes_.size() / BytesOf(element_));
}

std::vector<float> Download(cuda::Values values, size_t count) {
  std::vector<float> host(count);
  std::vector<uint16_t> narrow(values.element == Element::kFloat32 ? 0 : count);
  CopyToHost(narrow.empty() ? static_cast<void*>(host.data()) : narrow.data(), values.data,
             count * BytesOf(values.element));
  for (size_t i = 0; i < narrow.size(); ++i) host[i] = Decode(narrow[i], values.element);
  return host;
}

std::vector<float> Rounded(const std::vector<float>& values, Element element) {
  std::vector<float> rounded = values;
  if (element == Element::kFloat32) return rounded;
  for (float& value : rounded) value = Decode(Encode(value, element), element);
  return rounded;
}

std::string NameOf(Element element) {
  return element == Element::kFloat32 ? "float32" : element == Element::kFloat16 ? "float16" : "bfloat16";
}

void ExpectClose(const std::vector<float>& actual, const std::vector<double>& expected, double tolerance,
                 const std::string& what) {
  if (actual.size() != expected.size()) return Expect(false, what + ": the sizes differ");
  double largest = 0;
  for (double value : expected) largest = std::fmax(largest, std::isfinite(value) ? std::fabs(value) : 0);
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    if (std::fabs(actual[i] - expected[i]) <= tolerance * largest) continue;
    char difference[128];
    std::snprintf(difference, sizeof difference, ": at %zu got %.9g, not %.9g within %.3g", i, actual[i], expected[i],
                  tolerance * largest);
    return Expect(false, what + difference);
  }
  Expect(true, what);
}

void ExpectClose(const std::vector<float>& actual, const std::vector<float>& expected, double tolerance,
                 const std::string& what) {
  ExpectClose(actual, std::vector<double>(expected.begin(), expected.end()), tolerance, what);
}

}  // namespace paddle_infer::check
