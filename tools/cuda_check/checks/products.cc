// Both ways to multiply, against sums in double precision of the weights that the CPU ops read.
#include <algorithm>
#include <optional>
#include <stdexcept>

#include "cuda/linear.h"
#include "tools/cuda_check/device_matrix.h"
#include "tools/cuda_check/offset_values.h"

namespace paddle_infer::check {
namespace {

using cuda::kProductTiles;
using cuda::ProductPlan;

constexpr int kTileCount = std::size(kProductTiles);

struct ProductCase {
  std::optional<ProductPlan> plan;  // Of the weight-only product. Without one, the dense way.
  Element output = Element::kFloat32;
  Activation activation = Activation::kNone;
  std::vector<float> bias = {};
  int output_offset = 0;
  cuda::Card* card = &cuda::CardAt(0);
};

std::vector<float> Product(const Matrix& matrix, const std::vector<float>& input, const ProductCase& c) {
  const int rows = input.size() / matrix.inputs;
  const ValuesBuffer on_device(input, cuda::InputElementOf(matrix.format));
  const Buffer<float> bias(c.bias);
  const OffsetValues output(Unwritten(rows * matrix.outputs), c.output, c.output_offset);
  cuda::Linear job = {on_device.values(), rows, matrix, c.activation, output.values()};
  job.matrix.bias = bias.data();
  const OpResources resources(*c.card);
  c.plan ? cuda::MultiplyWeightOnly(resources, job, *c.plan) : cuda::MultiplyDensely(resources, job);
  return output.Download();
}

struct Bounded {
  double value, error;
};

// Each sum is judged against its own terms, so that a large output hides no error in a small one.
void ExpectProduct(const DeviceMatrix& stored, const std::vector<float>& unrounded, const ProductCase& c) {
  const Matrix& matrix = stored.matrix;
  const size_t inputs = matrix.inputs, outputs = matrix.outputs;
  const Element element = cuda::InputElementOf(matrix.format);
  const std::vector<float> input = Rounded(unrounded, element), product = Product(stored.Usable(), input, c);
  // The dense way rounds quantised weights, and for a 16-bit output its sums too.
  const std::vector<float> weights = c.plan ? stored.weights : Rounded(stored.weights, element);
  const double sum_rounding = c.plan || c.output == Element::kFloat32 ? 0 : RoundingOf(element);
  const auto biased_sum = [&](size_t row, size_t output) {
    double sum = 0, magnitude = 0;
    for (size_t k = 0; k < inputs; ++k) {
      const double term = double{input[row * inputs + k]} * weights[output * inputs + k];
      sum += term;
      magnitude += std::fabs(term);
    }
    const double bias = c.bias.empty() ? 0 : c.bias[output];
    return Bounded{sum + bias, 1e-6 * (magnitude + std::fabs(bias)) + sum_rounding * std::fabs(sum)};
  };
  std::string what = NameOf(matrix) + ", " + std::to_string(input.size() / inputs) + " rows to " + NameOf(c.output);
  if (c.plan) what += ", tile " + std::to_string(c.plan->tile) + " in " + std::to_string(c.plan->splits) + " splits";
  for (size_t i = 0; i < product.size(); ++i) {
    constexpr double kSteepest = 1.13;  // Of any activation.
    const Bounded sum = biased_sum(i / outputs, i % outputs);
    const Bounded factor = matrix.gated ? biased_sum(i / outputs, outputs + i % outputs) : Bounded{1, 0};
    const double activated = SlowActivation(sum.value, c.activation), expected = activated * factor.value;
    const double bound = kSteepest * sum.error * (std::fabs(factor.value) + factor.error) +
                         factor.error * std::fabs(activated) + RoundingErrorOf(expected, c.output);
    if (std::isfinite(expected) ? std::fabs(product[i] - expected) <= bound : !std::isfinite(product[i])) continue;
    return Expect(false, what + ": at " + std::to_string(i) + " got " + std::to_string(product[i]) + ", not " +
                             std::to_string(expected));
  }
  Expect(true, what);
}

// With a random bias, activation and output.
void ExpectRandomProduct(const Matrix& shape, int rows, ProductCase c) {
  c.output = RandomInt(0, 1) ? Element::kFloat32 : cuda::InputElementOf(shape.format);
  c.activation = static_cast<Activation>(RandomInt(0, 1) * RandomInt(1, 5));
  c.bias = RandomFloats(RandomInt(0, 1) * cuda::PlainRowCount(shape));
  c.output_offset = RandomInt(0, 3) == 0;
  ExpectProduct(DeviceMatrix(shape), RandomFloats(rows * shape.inputs, 1 / std::sqrt(shape.inputs)), c);
}

// Tails in all three dimensions, and more splits than stages.
KERNEL_CHECK(ProductTiles) {
  for (Format format : kQuantizedFormats) {
    for (int tile = 0; tile < kTileCount; ++tile) {
      if (!ChecksTile(format, tile)) continue;
      const auto [rows, outputs] = kProductTiles[tile];
      const auto check = [&](const Matrix& shape, int count, int splits) {
        ExpectRandomProduct(shape, count, {ProductPlan{tile, splits}});
      };
      check(ShapeOf(format, 1, 8), 1, 1);
      check(ShapeOf(format, outputs, 64), rows, 1);
      check(ShapeOf(format, outputs + RandomInt(1, 40), 8 * RandomInt(1, 30)), rows + RandomInt(1, 7), 2);
      check(ShapeOf(format, RandomInt(1, outputs), 8 * RandomInt(1, 30), true), RandomInt(1, rows), 8);
      check(ShapeOf(format, 4 * RandomInt(1, 9), 8 * RandomInt(250, 300), tile % 2), RandomInt(1, 9), RandomInt(1, 3));
      check(ShapeOf(format, 5, 8), 0, 1);
    }
  }
}

KERNEL_CHECK(ProductRandomPlans) {
  for (int round = 0; round < (OnHardware() ? 1000 : 15); ++round) {
    const int reach = OnHardware() ? 4 : 1;
    const Matrix shape = ShapeOf(kQuantizedFormats[round % std::size(kQuantizedFormats)], RandomInt(1, 100 * reach),
                                 8 * RandomInt(1, 90 * reach), RandomInt(0, 1));
    const ProductPlan plan = {RandomInt(0, kTileCount - 1), RandomInt(1, cuda::kMostProductSplits)};
    ExpectRandomProduct(shape, RandomInt(1, 33 * reach), {plan});
  }
}

KERNEL_CHECK(ProductDense) {
  cuda::Card small({"a card that unpacks 16 KB at a time", 1, 1 << 20});
  for (Format format : kAllFormats) {
    for (int rows : {0, 1, 2, 9, 40}) {
      ExpectRandomProduct(ShapeOf(format, RandomInt(1, 70), RandomInt(1, 200), rows % 2), rows, {});
    }
    for (bool gated : {false, true}) {
      ProductCase sliced;
      sliced.card = &small;
      ExpectRandomProduct(ShapeOf(format, RandomInt(130, 170), RandomInt(100, 120), gated), 3, sliced);
    }
  }
}

KERNEL_CHECK(ProductOfModelSizes) {
  for (Format format : kAllFormats) {
    const DeviceMatrix stored(OnHardware() ? ShapeOf(format, 2432, 4160, true) : ShapeOf(format, 32, 96, true));
    for (int rows : {1, 11, 40}) {
      ProductCase c;
      if (IsQuantized(format)) c.plan = cuda::PlanProduct(*c.card, stored.matrix, rows);
      ExpectProduct(stored, RandomFloats(rows * stored.matrix.inputs), c);
    }
  }
}

KERNEL_CHECK(ProductRowsAreIndependent) {
  for (Format format : kQuantizedFormats) {
    constexpr int kRows = 21, kInputs = 1200, kOutputs = 8;
    const DeviceMatrix stored(ShapeOf(format, kOutputs, kInputs));
    const std::vector<float> input = RandomFloats(kRows * kInputs);
    const ProductCase c = {ProductPlan{2, 3}};
    const std::vector<float> together = Product(stored.matrix, input, c);
    for (int rows : {1, 2, 9}) {
      const std::vector<float> apart = Product(stored.matrix, {input.end() - rows * kInputs, input.end()}, c);
      Expect(std::equal(apart.begin(), apart.end(), together.end() - apart.size()),
             NameOf(stored.matrix) + ": the last " + std::to_string(rows) + " rows have the same bits by themselves");
    }
  }
}

// Levels at their limits, scales that are huge, subnormal and zero, and inputs that are not finite.
KERNEL_CHECK(ProductExtremes) {
  constexpr int kInputs = 72;
  constexpr float kWeightSizes[] = {3, -3, 65000, 2e-6f, 0}, kInputSizes[] = {1e25f, -1e-20f, 0, 1, 1, 1};
  std::vector<float> weights, input;
  for (float size : kWeightSizes) {
    for (int k = 0; k < kInputs; ++k) weights.push_back(k % 5 ? size : -size);
  }
  for (float size : kInputSizes) {
    for (int k = 0; k < kInputs; ++k) input.push_back(size * (1 + k % 3));
  }
  input[4 * kInputs - 1] = NAN;
  input[5 * kInputs] = INFINITY;  // Just past the tail of a row that must stay finite.
  for (Format format : kQuantizedFormats) {
    const DeviceMatrix stored(ShapeOf(format, std::size(kWeightSizes), kInputs), weights);
    ExpectProduct(stored, input, {ProductPlan{}});
    ExpectProduct(stored, input, {});
  }
}

KERNEL_CHECK(ProductRefusesMisalignedTiles) {
  const DeviceMatrix stored(ShapeOf(Format::kInt8, 64, 32));
  Matrix shifted = ShapeOf(Format::kInt8, 32, 32);
  shifted.tiles = stored.matrix.tiles + 8;
  try {
    Product(shifted, RandomFloats(32), {ProductPlan{}});
    Expect(false, "misaligned tiles are refused");
  } catch (const std::invalid_argument&) {
    Expect(true, "misaligned tiles are refused");
  }
}

}  // namespace
}  // namespace paddle_infer::check
