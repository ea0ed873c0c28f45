// The row kernels, against their definitions in double precision.
#include "cuda/rows.h"

#include <climits>
#include <limits>

#include "tools/cuda_check/offset_values.h"

namespace paddle_infer::check {
namespace {

constexpr Element kFloat = Element::kFloat32;
constexpr Activation kActivations[] = {Activation::kNone,     Activation::kRelu,      Activation::kGelu,
                                       Activation::kGeluTanh, Activation::kQuickGelu, Activation::kSilu};

// Numbers on the host and on the device.
struct Mirrored {
  Mirrored(const std::vector<float>& values, Element element, bool misaligned)
      : host(Rounded(values, element)), device(host, element, misaligned) {}

  const float* OnHost() const { return host.empty() ? nullptr : host.data(); }
  double OrZero(size_t index) const { return host.empty() ? 0 : host[index]; }

  std::vector<float> host;
  OffsetValues device;
};

enum class NormKind { kAbsent, kRms, kLayer, kLayerWithBias };

struct MirroredNorm {
  MirroredNorm(NormKind kind, int width, bool misaligned_weight, bool misaligned_bias)
      : weight(RandomFloats(kind == NormKind::kAbsent ? 0 : width), kFloat, misaligned_weight),
        bias(RandomFloats(kind == NormKind::kLayerWithBias ? width : 0), kFloat, misaligned_bias),
        centered(kind != NormKind::kRms) {}

  Norm OnHost() const { return {weight.OnHost(), bias.OnHost(), kEpsilon, centered}; }
  Norm OnDevice() const { return {weight.device.floats(), bias.device.floats(), kEpsilon, centered}; }

  static constexpr float kEpsilon = 0.01f;  // Large enough to show.
  Mirrored weight, bias;
  bool centered;
};

struct NormCase {
  int rows, width;
  NormKind branch, post, next;
  bool adds = true, biased = true, writes_normed = true;
  int misaligned = -1;  // Which of the ten arrays.
  float mean = 0, deviation = 1;
  Element element = RandomElement();  // Of the normed rows.
};

void ExpectNormalized(const NormCase& test) {
  const int width = test.width, count = test.rows * width;
  const auto misaligned = [&](int array) { return test.misaligned == array; };
  std::vector<float> start = RandomFloats(count, test.deviation);
  for (float& value : start) value += test.mean;
  const Element element = test.element;
  const Mirrored hidden(start, kFloat, misaligned(0));
  const Mirrored addend(RandomFloats(test.adds ? count : 0), RandomElement(), misaligned(1));
  const Mirrored bias(RandomFloats(test.biased ? width : 0), kFloat, misaligned(2));
  const OffsetValues normed(Unwritten(test.writes_normed ? count : 0), element, misaligned(3));
  const MirroredNorm branch(test.branch, width, misaligned(4), misaligned(5));
  const MirroredNorm post(test.post, width, misaligned(6), misaligned(7));
  const MirroredNorm next(test.next, width, misaligned(8), misaligned(9));
  cuda::AddAndNormalize(TheStream(),
                        {test.rows, width, hidden.device.floats(), addend.device.values(), bias.device.floats(),
                         branch.OnDevice(), post.OnDevice(), next.OnDevice(), normed.values()});

  std::vector<double> expected_hidden, expected_normed;
  for (int first = 0; first < count; first += width) {
    std::vector<double> row(&start[first], &start[first] + width), added(width);
    if (test.adds) {
      for (int k = 0; k < width; ++k) added[k] = addend.host[first + k] + bias.OrZero(k);
      added = SlowNorm(added, branch.OnHost());
      for (int k = 0; k < width; ++k) row[k] += added[k];
      row = SlowNorm(row, post.OnHost());
    }
    expected_hidden.insert(expected_hidden.end(), row.begin(), row.end());
    if (!test.writes_normed) continue;
    for (double value : SlowNorm(row, next.OnHost())) expected_normed.push_back(value);
  }
  std::string what = std::to_string(test.rows) + " x " + std::to_string(width) + ", norms ";
  for (NormKind kind : {test.branch, test.post, test.next}) what += std::to_string(static_cast<int>(kind));
  // A float32 mean is only good to a rounding of its own size.
  const double tolerance = 2e-6 + 2 * RoundingOf(kFloat) * test.mean;
  ExpectClose(hidden.device.Download(), expected_hidden, test.adds ? tolerance : 0, "residual of " + what);
  double largest = std::numeric_limits<float>::min();
  for (double value : expected_normed) largest = std::fmax(largest, std::fabs(value));
  ExpectClose(normed.Download(), expected_normed, tolerance + RoundingErrorOf(largest, element) / largest,
              NameOf(element) + " of " + what);
}

NormKind RandomNorm() { return static_cast<NormKind>(RandomInt(0, 3)); }

KERNEL_CHECK(NormCombinations) {
  for (int kinds = 0; kinds < 4 * 4 * 4; ++kinds) {
    const auto kind = [&](int place) { return static_cast<NormKind>(kinds >> 2 * place & 3); };
    const int width = RandomInt(0, 1) ? 4 * RandomInt(2, 70) : RandomInt(5, 100);
    ExpectNormalized({2, width, kind(0), kind(1), kind(2), true, RandomInt(0, 2) > 0, RandomInt(0, 7) > 0});
    if (kinds % 5 == 0) ExpectNormalized({3, width, kind(0), kind(1), kind(2), false});
  }
}

KERNEL_CHECK(NormEdges) {
  constexpr NormKind kNone = NormKind::kAbsent, kFull = NormKind::kLayerWithBias;
  // The last three take a thread more than one turn.
  for (int width : {1, 3, 4, 128, 513, 2052, 8192}) ExpectNormalized({2, width, kFull, RandomNorm(), RandomNorm()});
  for (int array = 0; array < 10; ++array) ExpectNormalized({2, 24, kFull, kFull, kFull, true, true, true, array});
  ExpectNormalized({0, 8, kNone, kNone, kFull});
  if (OnHardware()) ExpectNormalized({70000, 64, kNone, kNone, kFull});
  for (NormKind kind : {NormKind::kRms, kFull}) {
    // A variance taken as the mean square less the squared mean would be lost in the first.
    ExpectNormalized({2, 200, kNone, kNone, kind, false, false, true, -1, 1000, 1});
    for (float deviation : {1e-30f, 1e15f, INFINITY}) {
      for (Element element : kElements) {
        ExpectNormalized({2, 200, kNone, kNone, kind, false, false, true, -1, 0, deviation, element});
      }
    }
  }
}

void ExpectActivated(int rows, int width, Activation activation, bool gated, int misaligned = -1) {
  const int input_width = gated ? 2 * width : width;
  const Element element = RandomElement();
  const Mirrored input(RandomFloats(rows * input_width, 2), RandomElement(), misaligned == 0);
  const Mirrored bias(RandomFloats(misaligned == 1 || RandomInt(0, 2) ? input_width : 0), kFloat, misaligned == 1);
  const OffsetValues output(Unwritten(rows * width), element, misaligned == 2);
  cuda::AddBiasAndActivate(
      TheStream(), {rows, width, input.device.values(), bias.device.floats(), activation, gated, output.values()});
  std::vector<double> expected;
  for (int i = 0; i < rows * width; ++i) {
    const auto at = [&](int column) { return input.host[i / width * input_width + column] + bias.OrZero(column); };
    expected.push_back(SlowActivation(at(i % width), activation) * (gated ? at(width + i % width) : 1));
  }
  ExpectClose(output.Download(), expected, 1e-6 + RoundingOf(element),
              (gated ? "gated activation " : "activation ") + std::to_string(static_cast<int>(activation)) + " of " +
                  std::to_string(rows) + " x " + std::to_string(width) + " as " + NameOf(element));
}

KERNEL_CHECK(Activations) {
  for (bool gated : {false, true}) {
    for (Activation activation : kActivations) {
      for (int width : {2 * RandomInt(5, 200) + 1, 4 * RandomInt(3, 300), 6}) {
        ExpectActivated(3, width, activation, gated);
      }
    }
    for (int array = 0; array < 3; ++array) ExpectActivated(2, 8, Activation::kSilu, gated, array);
    ExpectActivated(OnHardware() ? 70000 : 0, 8, Activation::kGelu, gated);
  }
}

KERNEL_CHECK(ActivationRange) {
  const std::vector<float> inputs = {-3e38f, -1e30f, -200, -69, -41,   -9,    -2.5f,    -0.3f, 0,
                                     1e-6f,  0.7f,   4,    30,  1e30f, 3e38f, INFINITY, NAN};
  const ValuesBuffer input(inputs, kFloat);
  const int width = inputs.size();
  for (Activation activation : kActivations) {
    const ValuesBuffer output(std::vector<float>(width, 1), kFloat);
    cuda::AddBiasAndActivate(TheStream(), {1, width, input.values(), nullptr, activation, false, output.values()});
    const std::vector<float> actual = output.Download();
    for (int i = 0; i < width; ++i) {
      const double expected = std::isnan(inputs[i]) ? NAN : SlowActivation(inputs[i], activation);
      const bool same = actual[i] == expected || (std::isnan(actual[i]) && std::isnan(expected));
      Expect(same || std::fabs(actual[i] - expected) <= 1e-6 * std::fabs(expected) + 1e-9,
             "activation " + std::to_string(static_cast<int>(activation)) + " of " + std::to_string(inputs[i]));
    }
  }
}

KERNEL_CHECK(GatherRows) {
  constexpr int kRows = 5;
  const std::vector<int32_t> indices = {4, 0, kRows, 2, -1, 2, INT_MAX, INT_MIN};
  const Buffer<int32_t> device_indices(indices);
  for (Element from : kElements) {
    for (Element to : kElements) {
      const int width = RandomInt(1, 600);
      const Mirrored source(RandomFloats(kRows * width), from, false);
      std::vector<float> expected;
      for (int row : indices) {
        for (int k = 0; k < width; ++k)
          expected.push_back(row >= 0 && row < kRows ? source.host[row * width + k] : NAN);
      }
      const ValuesBuffer output(std::vector<float>(expected.size()), to);
      cuda::GatherRows(TheStream(), source.device.values(), kRows, width, device_indices.data(), indices.size(),
                       output.values());
      ExpectClose(output.Download(), Rounded(expected, to), 0, "rows of " + NameOf(from) + " as " + NameOf(to));
    }
  }
}

// One decoded token and one prefill step of an 8B model in bfloat16.
KERNEL_TIMING(Rows) {
  constexpr Element kHalf = Element::kBFloat16;
  const int width = OnHardware() ? 4096 : 8, inner = OnHardware() ? 14336 : 8;
  for (int rows : {1, OnHardware() ? 2048 : 2}) {
    const Buffer<float> hidden(RandomFloats(rows * width));
    const ValuesBuffer addend(RandomFloats(rows * width), kHalf), normed(rows * width, kHalf);
    const MirroredNorm norm(NormKind::kRms, width, false, false);
    const cuda::ResidualNorm residual = {rows, width, hidden.data(),   addend.values(), nullptr,
                                         {},   {},    norm.OnDevice(), normed.values()};
    Time("residual and RMSNorm, " + std::to_string(rows) + " x " + std::to_string(width), 12.0 * rows * width, 0,
         [&] { cuda::AddAndNormalize(TheStream(), residual); });
    const ValuesBuffer input(RandomFloats(2 * rows * inner), kHalf), output(rows * inner, kHalf);
    const cuda::BiasActivation gate = {rows, inner, input.values(), nullptr, Activation::kSilu, true, output.values()};
    Time("gated SiLU, " + std::to_string(rows) + " x " + std::to_string(inner), 6.0 * rows * inner, 0,
         [&] { cuda::AddBiasAndActivate(TheStream(), gate); });
  }
}

}  // namespace
}  // namespace paddle_infer::check
