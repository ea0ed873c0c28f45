// The weight-only product, against sums in double precision of the weights that the CPU ops read.
#include <algorithm>
#include <stdexcept>

#include "tools/cuda_check/device_matrix.h"
#include "tools/cuda_check/offset_values.h"

namespace paddle_infer::check {
namespace {

std::vector<float> Product(const Matrix& matrix, const std::vector<float>& input, Element element, int offset = 0) {
  const int rows = input.size() / matrix.inputs;
  const OffsetValues on_device(input, element, offset);
  const Buffer<float> output(rows * cuda::PlainRowCount(matrix));
  cuda::MultiplyPacked(TheStream(), on_device.values(), rows, matrix, output.data());
  return output.Download();
}

// Each sum is judged against its own terms, so that a large output hides no error in a small one.
void ExpectProduct(const DeviceMatrix& packed, const std::vector<float>& unrounded, Element element, int offset = 0) {
  const size_t inputs = packed.matrix.inputs, outputs = cuda::PlainRowCount(packed.matrix);
  const std::vector<float> input = Rounded(unrounded, element);
  const std::vector<float> product = Product(packed.matrix, input, element, offset);
  const std::string what = NameOf(packed.matrix) + ", " + std::to_string(input.size() / inputs) + " rows of " +
                           NameOf(element) + " at offset " + std::to_string(offset);
  for (size_t i = 0; i < product.size(); ++i) {
    double sum = 0, magnitude = 0;
    for (size_t k = 0; k < inputs; ++k) {
      const double term = double{input[i / outputs * inputs + k]} * packed.weights[i % outputs * inputs + k];
      sum += term;
      magnitude += std::fabs(term);
    }
    if (std::isfinite(sum) ? std::fabs(product[i] - sum) <= 1e-6 * magnitude : !std::isfinite(product[i])) continue;
    return Expect(false, what + ": at " + std::to_string(i) + " got " + std::to_string(product[i]) + ", not " +
                             std::to_string(sum));
  }
  Expect(true, what);
}

void ExpectRandomProduct(const Matrix& shape, int rows, Element element, int offset = 0) {
  ExpectProduct(DeviceMatrix(shape), RandomFloats(rows * shape.inputs), element, offset);
}

// Every height of a block and every input type, with tails in all three dimensions.
KERNEL_CHECK(ProductShapes) {
  for (Format format : kFormats) {
    int turn = 0;
    for (int rows : {1, 2, 3, 4, 5, 8, 9, cuda::kMostPackedProductRows}) {
      const int inputs = turn % 2 ? 4 * RandomInt(1, 50) : RandomInt(1, 200), outputs = RandomInt(1, 70);
      ExpectRandomProduct(ShapeOf(format, outputs, inputs, rows % 3 == 0), rows, kElements[turn++ % 3]);
    }
    ExpectRandomProduct(ShapeOf(format, 1, 1), 1, Element::kFloat32);
    ExpectRandomProduct(ShapeOf(format, 33, 64, true), 2, RandomElement(), RandomInt(1, 3));
    ExpectRandomProduct(ShapeOf(format, 5, 8), 0, Element::kFloat32);
  }
}

// These cut a panel into slices of every width, and the inputs into several chunks.
KERNEL_CHECK(ProductLongRows) {
  for (Format format : kFormats) {
    const int per_line = format == Format::kInt4       ? 8
                         : format == Format::kInt8     ? 4
                         : format == Format::kBFloat16 ? 2
                                                       : 1;
    ExpectRandomProduct(ShapeOf(format, 31, 130 * per_line), 5, RandomElement());
    ExpectRandomProduct(ShapeOf(format, 30, 4100), 1, cuda::InputElementOf(format));
    ExpectRandomProduct(ShapeOf(format, 9, 2085), 3, RandomElement());
  }
  // Enough panels that they stay whole.
  ExpectRandomProduct(ShapeOf(Format::kInt8, 4065, 520, true), 1, Element::kBFloat16);
  ExpectRandomProduct(ShapeOf(Format::kInt4, 8161, 1060), 5, Element::kBFloat16);
}

KERNEL_CHECK(ProductOfModelSizes) {
  for (Format format : kFormats) {
    const DeviceMatrix packed(OnHardware() ? ShapeOf(format, 4864, 4160, true) : ShapeOf(format, 32, 96, true));
    for (int rows : {1, 2, 4, 11}) {
      ExpectProduct(packed, RandomFloats(rows * packed.matrix.inputs), cuda::InputElementOf(format));
    }
  }
}

KERNEL_CHECK(ProductRowsAreIndependent) {
  for (Format format : kFormats) {
    constexpr int kRows = 7, kInputs = 2200, kOutputs = 8;
    const DeviceMatrix packed(ShapeOf(format, kOutputs, kInputs));
    const std::vector<float> input = RandomFloats(kRows * kInputs);
    const std::vector<float> together = Product(packed.matrix, input, Element::kBFloat16);
    for (int rows : {1, 2, 4}) {
      const std::vector<float> last(input.end() - rows * kInputs, input.end());
      const std::vector<float> apart = Product(packed.matrix, last, Element::kBFloat16, rows == 2);
      Expect(std::equal(apart.begin(), apart.end(), together.end() - apart.size()),
             NameOf(packed.matrix) + ": the last " + std::to_string(rows) + " rows have the same bits by themselves");
    }
  }
}

// Levels at their limits, scales that are huge, subnormal and zero, and inputs that are not finite.
KERNEL_CHECK(ProductExtremes) {
  constexpr int kInputs = 70;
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
  for (Format format : kFormats) {
    ExpectProduct(DeviceMatrix(ShapeOf(format, std::size(kWeightSizes), kInputs), weights), input, Element::kBFloat16);
  }
}

KERNEL_CHECK(ProductRefusesMisalignedTiles) {
  const DeviceMatrix packed(ShapeOf(Format::kInt8, 64, 32));
  Matrix shifted = ShapeOf(Format::kInt8, 32, 32);
  shifted.tiles = packed.matrix.tiles + 8;
  try {
    Product(shifted, RandomFloats(32), Element::kFloat32);
    Expect(false, "misaligned tiles are refused");
  } catch (const std::invalid_argument&) {
    Expect(true, "misaligned tiles are refused");
  }
}

void TimeProduct(Matrix matrix, int rows) {
  const Buffer<uint8_t> tiles(MatrixBytes(matrix));
  matrix.tiles = tiles.data();
  const ValuesBuffer input(RandomFloats(rows * matrix.inputs), cuda::InputElementOf(matrix.format));
  const Buffer<float> output(rows * cuda::PlainRowCount(matrix));
  Time(NameOf(matrix) + ", " + std::to_string(rows) + " rows", tiles.size(), 2.0 * rows * WeightCount(matrix),
       [&] { cuda::MultiplyPacked(TheStream(), input.values(), rows, matrix, output.data()); });
}

// The feed-forward matrices of an 8B model, and the smallest matrix of a 0.5B one.
KERNEL_TIMING(Product) {
  for (Format format : kFormats) {
    if (!OnHardware()) {
      TimeProduct(ShapeOf(format, 32, 32), 1);
      continue;
    }
    for (int rows : {1, 4, 8, cuda::kMostPackedProductRows}) TimeProduct(ShapeOf(format, 14336, 4096, true), rows);
    TimeProduct(ShapeOf(format, 4096, 14336), 1);
    TimeProduct(ShapeOf(format, 896, 896), 1);
  }
}

}  // namespace
}  // namespace paddle_infer::check
