#include <cstring>
#include <numeric>

#include "checks.h"
#include "core/half.h"
#include "cpu/linear.h"
#include "cpu/weights.h"

namespace paddle_infer {
namespace {

struct Packed {
  Packed(Context& context, const std::vector<float>& values, Format format, int outputs, int inputs, bool gated)
      : matrix{nullptr, nullptr, format, outputs, inputs, gated}, tiles(MatrixBytes(matrix)) {
    fits = PackMatrix(context, {values.data(), Format::kFloat32}, matrix, tiles.data());
    matrix.tiles = tiles.data();
  }

  // Tiles whose bytes of levels are all `levels`, or random if that is negative, with random scales and offsets.
  Packed(Format format, int outputs, int inputs, int levels)
      : matrix{nullptr, nullptr, format, outputs, inputs}, tiles(MatrixBytes(matrix)), fits(true) {
    matrix.tiles = tiles.data();
    for (uint8_t* tile = tiles.data(); tile < tiles.data() + tiles.size(); tile += TileBytes(format)) {
      for (int i = 0; i < TileScalesAt(format); ++i) tile[i] = levels < 0 ? random_engine() : levels;
      for (int i = TileScalesAt(format); i < TileBytes(format); i += 2) {
        const uint16_t half = FloatToHalf(RandomFloats(1)[0]);
        std::memcpy(tile + i, &half, sizeof half);
      }
    }
  }

  std::vector<float> Row(int row) const {
    std::vector<float> values(matrix.inputs);
    UnpackRow(matrix, row, values.data());
    return values;
  }

  Matrix matrix;
  std::vector<uint8_t> tiles;
  bool fits;
};

std::string Name(const std::string& check, const Matrix& matrix, int rows) {
  return check + ", format " + std::to_string(static_cast<int>(matrix.format)) + ", " + std::to_string(rows) + " x " +
         std::to_string(matrix.inputs) + " x " + std::to_string(matrix.outputs);
}

// Rounds a row as the kernels are meant to before they multiply it.
std::vector<double> AsStaged(const Context& context, const float* row, const Matrix& matrix) {
  std::vector<double> staged(row, row + matrix.inputs);
  const std::string name = context.kernels.name;
  const bool bfloat16 = matrix.format == Format::kBFloat16 && (name == "avx512bf16" || name == "amx");
  const bool short_sums = ValueBits(matrix.format) == 8 && (name == "avx2" || name == "avx512bw");
  for (int i = 0; i < matrix.inputs; ++i) {
    int exponent;
    const double fraction = std::frexp(row[i], &exponent);
    if (bfloat16) staged[i] = std::ldexp(std::nearbyint(fraction * 256) / 256, exponent);
    if (!IsQuantized(matrix.format)) continue;
    float largest = 0;
    const int first = i - i % kGroup;
    const auto at = [&](int k) { return k < matrix.inputs ? row[k] : 0.0f; };
    // Of the inputs that the same byte of a span's three quads multiplies. The last span has two.
    const auto byte_sum = [&](int k) {
      return std::fabs(at(k)) + std::fabs(at(k + 4)) + (k - first < 24 ? std::fabs(at(k + 8)) : 0);
    };
    for (int k = first; k < first + kGroup; ++k) {
      largest = std::fmax(largest, std::fabs(at(k)));
      if (!short_sums || k % 2) continue;
      largest = std::fmax(largest, std::fabs(at(k) + at(k + 1)));
      if ((k - first) % 12 < 4) largest = std::fmax(largest, (byte_sum(k) + byte_sum(k + 1)) * (127.0f / 252));
    }
    staged[i] = largest > 0 ? std::nearbyint(row[i] * (127 / largest)) * (largest / 127.0) : 0;
  }
  return staged;
}

std::vector<double> SlowProduct(const Context& context, const std::vector<float>& input, const Packed& packed) {
  const Matrix& matrix = packed.matrix;
  std::vector<std::vector<float>> weights;
  for (int output = 0; output < matrix.outputs; ++output) weights.push_back(packed.Row(output));
  std::vector<double> product;
  for (size_t start = 0; start < input.size(); start += matrix.inputs) {
    const std::vector<double> staged = AsStaged(context, &input[start], matrix);
    for (const std::vector<float>& row : weights) {
      product.push_back(std::inner_product(staged.begin(), staged.end(), row.begin(), 0.0));
    }
  }
  return product;
}

std::vector<float> FastProduct(Context& context, const std::vector<float>& input, const Matrix& matrix,
                               Activation activation = Activation::kNone, float residual = 0) {
  const int rows = input.size() / matrix.inputs;
  std::vector<float> output(rows * matrix.outputs, residual);
  Multiply(context,
           {Stage(context, input.data(), rows, {}, matrix), matrix, activation, output.data(), residual != 0, {}});
  return output;
}

void CheckPacking(Context& context, Format format) {
  constexpr double kStepOfLargest[] = {0, 0x1p-11, 0x1p-8, 0.51 / 127, 0.25, 0.25};
  std::vector<float> values = RandomFloats(35 * 70);
  const Packed packed(context, values, format, 35, 70, false);
  for (int row = 0; row < 35; ++row) {
    ExpectClose(packed.Row(row), {&values[row * 70], &values[row * 70] + 70}, kStepOfLargest[static_cast<int>(format)],
                Name("unpacking", packed.matrix, row));
  }
  Expect(packed.fits, Name("ordinary weights fit", packed.matrix, 0));
  for (float bad : {NAN, -INFINITY}) {
    values.back() = bad;
    Expect(!Packed(context, values, format, 35, 70, false).fits, Name("bad weights do not fit", packed.matrix, 0));
  }
}

// Every height of a vector tile and the edges of AMX's, with tails in both other dimensions. Each row must equal itself
// alone.
void CheckShapes(Context& context, Format format) {
  for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 17, 25, 32, 33, 250, 301}) {
    // One case has long rows.
    const int inputs = 1 + random_engine() % 200 + (rows == 17 ? 1400 : 0), outputs = 1 + random_engine() % 100;
    const Packed packed(context, RandomFloats(outputs * inputs), format, outputs, inputs, false);
    const std::vector<float> input = RandomFloats(rows * inputs);
    const std::vector<float> product = FastProduct(context, input, packed.matrix);
    ExpectClose(product, SlowProduct(context, input, packed), 2e-6, Name("product", packed.matrix, rows));
    const std::vector<float> alone = FastProduct(context, {input.end() - inputs, input.end()}, packed.matrix);
    Expect(std::equal(alone.begin(), alone.end(), product.end() - outputs), Name("row alone", packed.matrix, rows));
  }
}

// All levels at their limits at once, which is where 16-bit integer sums would saturate.
void CheckExtremes(Context& context, Format format) {
  constexpr int kInputs = 256, kOutputs = 3;
  std::vector<float> weights(kOutputs * kInputs, 3), input(7 * kInputs, 1e4f);
  for (int k = 0; k < kInputs; ++k) {
    weights[kInputs + k] = -3;
    weights[2 * kInputs + k] = k % kGroup ? 3 : -3.4f;
    input[kInputs + k] = -1e4f;
    input[2 * kInputs + k] = k % 2 ? 1e4f : -1e4f;
    input[3 * kInputs + k] = 0;
    input[4 * kInputs + k] = k == 7 ? 1e4f : 1e-36f;
    // Halves that both round outwards, to the largest pair that there can be.
    input[5 * kInputs + k] = 63.5f;
    input[6 * kInputs + k] = k % 2 ? -1.5f : -125.5f;
  }
  const Packed packed(context, weights, format, kOutputs, kInputs, false);
  ExpectClose(FastProduct(context, input, packed.matrix), SlowProduct(context, input, packed), 4e-6,
              Name("extremes", packed.matrix, 7));
  for (float bad : {NAN, INFINITY}) {
    input[9] = bad;
    const std::vector<float> product = FastProduct(context, input, packed.matrix);
    Expect(!std::isfinite(product[0]) && std::isfinite(product[kOutputs]), Name("non-finite input", packed.matrix, 7));
  }
}

// The layouts with a scale for each group, whose levels may come from a file and use all their bits.
void CheckGivenLevels(Context& context, Format format) {
  constexpr int kInputs = 70;
  for (int rows = 1; rows <= 7; ++rows) {
    for (int levels : {-1, 0x00, 0xff}) {
      const Packed packed(format, 33, kInputs, levels);
      std::vector<float> input = RandomFloats(rows * kInputs);
      // Like magnitudes fill a short sum to its bound: of one sign, and with pairs that cancel.
      for (int k = 0; k < kInputs && rows > 2; ++k) {
        input[k] = k < kGroup ? 1 : -1;
        input[kInputs + k] = (k % 2 ? -1 : 1) * (k % 12 < 4 ? 41.0f : 42.5f);
      }
      ExpectClose(FastProduct(context, input, packed.matrix), SlowProduct(context, input, packed), 2e-6,
                  Name("given levels", packed.matrix, rows));
    }
  }
}

// Bias, activation, gate and residual, and a result that is staged straight away for the next product.
void CheckEpilogue(Context& context, Format format, Activation activation) {
  constexpr int kRows = 15, kInputs = 40, kOutputs = 77, kCount = kOutputs * kInputs;
  const std::vector<float> weights = RandomFloats(2 * kCount), bias = RandomFloats(2 * kOutputs);
  const std::vector<float> input = RandomFloats(kRows * kInputs);
  Packed gated(context, weights, format, kOutputs, kInputs, true);
  gated.matrix.bias = bias.data();
  const auto half = [&](int index) {
    const std::vector<float> rows(&weights[index * kCount], &weights[index * kCount] + kCount);
    return SlowProduct(context, input, Packed(context, rows, format, kOutputs, kInputs, false));
  };
  std::vector<double> expected = half(0);
  const std::vector<double> values = half(1);
  for (size_t i = 0; i < expected.size(); ++i) {
    expected[i] =
        5 + SlowActivation(expected[i] + bias[i % kOutputs], activation) * (values[i] + bias[kOutputs + i % kOutputs]);
  }
  ExpectClose(FastProduct(context, input, gated.matrix, activation, 5), expected, 2e-6,
              Name("epilogue", gated.matrix, kRows));

  for (Format next_format : {format, IsQuantized(format) ? Format::kInt8 : Format::kBFloat16}) {
    const Packed second(context, RandomFloats(9 * kOutputs), next_format, 9, kOutputs, false);
    const Staged next = ReserveStaged(context, context.workspace.staged_intermediate, second.matrix, kRows);
    Multiply(context,
             {Stage(context, input.data(), kRows, {}, gated.matrix), gated.matrix, activation, nullptr, false, next});
    std::vector<float> chained(kRows * 9);
    Multiply(context, {next, second.matrix, Activation::kNone, chained.data(), false, {}});
    Expect(chained == FastProduct(context, FastProduct(context, input, gated.matrix, activation), second.matrix),
           Name("chained", gated.matrix, kRows));
  }
}

void CheckActivationRange(Context& context, Activation activation) {
  const Packed identity(context, {1}, Format::kFloat32, 1, 1, false);
  for (float x : {-1e30f, -200.f, -9.f, -2.5f, -0.3f, 0.f, 1e-6f, 0.7f, 4.f, 30.f, 200.f, 1e30f}) {
    const double actual = FastProduct(context, {x}, identity.matrix, activation)[0];
    const double expected = SlowActivation(x, activation);
    Expect(std::fabs(actual - expected) <= 1e-6 * Max(1.0, std::fabs(expected)), "activation of " + std::to_string(x));
  }
  Expect(std::isnan(FastProduct(context, {NAN}, identity.matrix, activation)[0]), "activation of NaN");
}

void CheckNorms(Context& context) {
  for (int width : {1, 7, 16, 33, 576}) {
    for (bool centered : {false, true}) {
      const std::vector<float> weight = RandomFloats(width), bias = RandomFloats(width);
      std::vector<float> values = RandomFloats(width);
      for (float& value : values) value += 100;
      const Norm norm = {weight.data(), centered ? bias.data() : nullptr, 1e-5f, centered};
      const std::vector<double> expected = SlowNorm({values.begin(), values.end()}, norm);
      context.kernels.normalize(values.data(), width, norm, values.data());
      ExpectClose(values, expected, 3e-5, "norm of width " + std::to_string(width));
    }
  }
}

void CheckHalves(const Context& context) {
  std::vector<uint16_t> halves;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    if ((bits & 0x7fff) <= 0x7c00) halves.push_back(bits);
  }
  std::vector<float> widened(halves.size());
  context.kernels.widen(halves.data(), Format::kFloat16, halves.size(), widened.data());
  bool right = true;
  for (size_t i = 0; i < halves.size(); ++i) {
    const int exponent = halves[i] >> 10 & 31, fraction = halves[i] & 1023;
    const float magnitude =
        exponent == 31 ? INFINITY : std::ldexp(fraction + (exponent ? 1024 : 0), Max(exponent, 1) - 25);
    right &= widened[i] == (halves[i] >> 15 ? -magnitude : magnitude) && FloatToHalf(widened[i]) == halves[i];
  }
  Expect(right, "every float16 widens, and narrows back");
}

}  // namespace

void CheckProducts(Context& context) {
  for (Format format : kFormats) {
    CheckPacking(context, format);
    CheckShapes(context, format);
    CheckExtremes(context, format);
    CheckEpilogue(context, format, Activation::kSilu);
  }
  for (Format format : {Format::kInt4, Format::kUInt4, Format::kGroupedInt8, Format::kUInt8})
    CheckGivenLevels(context, format);
  for (int activation = 0; activation <= static_cast<int>(Activation::kSilu); ++activation) {
    CheckEpilogue(context, Format::kFloat32, static_cast<Activation>(activation));
    CheckActivationRange(context, static_cast<Activation>(activation));
  }
  CheckNorms(context);
  CheckHalves(context);
}

}  // namespace paddle_infer
