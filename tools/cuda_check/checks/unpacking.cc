// Unpacking and embedding, which must give exactly the weights that the CPU ops read.
#include <climits>

#include "tools/cuda_check/device_matrix.h"
#include "tools/cuda_check/offset_values.h"

namespace paddle_infer::check {
namespace {

void ExpectUnpacked(const Matrix& shape, Element element, int offset = 0) {
  const DeviceMatrix packed(shape);
  const OffsetValues output(Unwritten(packed.weights.size()), element, offset);
  cuda::Unpack(TheStream(), packed.matrix, output.values());
  ExpectClose(output.Download(), Rounded(packed.weights, element), 0, NameOf(shape) + " as " + NameOf(element));
}

KERNEL_CHECK(Unpack) {
  for (Format format : kAllFormats) {
    for (Element element : kElements) {
      ExpectUnpacked(ShapeOf(format, RandomInt(1, 70), 2 * RandomInt(0, 70) + 1, RandomInt(0, 1)), element);
      ExpectUnpacked(ShapeOf(format, RandomInt(33, 70), 4 * RandomInt(1, 90), true), element);
      ExpectUnpacked(ShapeOf(format, 3, 32), element, 1);
    }
    ExpectUnpacked(OnHardware() ? ShapeOf(format, 4096, 4864) : ShapeOf(format, 1, 1), cuda::InputElementOf(format));
  }
}

void ExpectLookedUp(const Matrix& shape, bool scaled, int override_rows) {
  const int width = shape.inputs;
  const DeviceMatrix table(shape);
  const std::vector<float> factors = RandomFloats(scaled ? width : 0), overrides = RandomFloats(override_rows * width);
  std::vector<int32_t> ids = {0, shape.outputs - 1, shape.outputs, -1, -override_rows, -1 - override_rows};
  ids.insert(ids.end(), {INT_MAX, INT_MIN, RandomInt(0, shape.outputs - 1), RandomInt(0, shape.outputs - 1)});
  std::vector<float> expected;
  for (int64_t id : ids) {
    for (int k = 0; k < width; ++k) {
      if (id < -override_rows || id >= shape.outputs) {
        expected.push_back(NAN);
      } else {
        expected.push_back(id < 0 ? overrides[(-1 - id) * width + k]
                                  : table.weights[id * width + k] * (scaled ? factors[k] : 1));
      }
    }
  }
  const Buffer<int32_t> device_ids(ids);
  // Zeros, so that NaN has to be written.
  const Buffer<float> device_factors(factors), device_overrides(overrides), output(std::vector<float>(expected.size()));
  const cuda::Lookup job = {
      table.Usable(),          device_factors.data(), device_ids.data(), static_cast<int>(ids.size()),
      device_overrides.data(), override_rows,         output.data()};
  cuda::LookUpRows(TheStream(), job);
  ExpectClose(output.Download(), expected, 0, "rows of " + NameOf(shape));
}

KERNEL_CHECK(Embedding) {
  for (Format format : kAllFormats) {
    ExpectLookedUp(ShapeOf(format, RandomInt(33, 100), RandomInt(33, 100)), false, 0);
    ExpectLookedUp(ShapeOf(format, 64, RandomInt(257, 300)), true, 3);
    ExpectLookedUp(ShapeOf(format, 1, 1), false, 1);
  }
}

KERNEL_TIMING(Unpack) {
  for (Format format : kAllFormats) {
    Matrix matrix = OnHardware() ? ShapeOf(format, 14336, 4096, true) : ShapeOf(format, 32, 32);
    const Buffer<uint8_t> tiles(MatrixBytes(matrix));
    matrix.tiles = tiles.data();
    const Element element = cuda::InputElementOf(format);
    const ValuesBuffer output(WeightCount(matrix), element);
    Time(NameOf(matrix), tiles.size() + WeightCount(matrix) * BytesOf(element), 0,
         [&] { cuda::Unpack(TheStream(), matrix, output.values()); });
  }
}

KERNEL_TIMING(Embedding) {
  const int count = OnHardware() ? 2048 : 2;
  Matrix table = OnHardware() ? ShapeOf(Format::kInt8, 128256, 4096) : ShapeOf(Format::kInt8, 32, 32);
  const Buffer<uint8_t> tiles(MatrixBytes(table));
  table.tiles = tiles.data();
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = RandomInt(0, table.outputs - 1);
  const Buffer<int32_t> device_ids(ids);
  const Buffer<float> output(count * table.inputs);
  const cuda::Lookup job = {table, nullptr, device_ids.data(), count, nullptr, 0, output.data()};
  Time(std::to_string(count) + " rows of " + NameOf(table), output.size() * (1 + sizeof(float)), 0,
       [&] { cuda::LookUpRows(TheStream(), job); });
}

}  // namespace
}  // namespace paddle_infer::check
