#include "cpu/weights.h"

#include <algorithm>

#include "core/half.h"

namespace paddle_infer {
namespace {

template <typename T>
T ElementOf(const uint8_t* bytes, int index) {
  T value;
  std::memcpy(&value, bytes + index * sizeof(T), sizeof value);
  return value;
}

void UnpackGroup(const uint8_t* tile, Format format, int column, float row_scale, int count, float* output) {
  const auto fill = [&](const auto& weight) {
    for (int k = 0; k < count; ++k) output[k] = weight(k);
  };
  const auto byte = [&](int k) { return tile[(k / 4 * kPanel + column) * 4 + k % 4]; };
  const auto nibble = [&](int k) { return byte(k % 16) >> (k / 16 * 4) & 15; };
  const auto half_at = [&](int start) { return HalfToFloat(ElementOf<uint16_t>(tile + start, column)); };
  const float scale = HasGroupScales(format) ? half_at(TileScalesAt(format)) : row_scale;
  const float offset = HasOffsets(format) ? half_at(TileOffsetsAt(format)) : 0;
  switch (format) {
    case Format::kFloat32:
      return fill([&](int k) { return ElementOf<float>(tile, k * kPanel + column); });
    case Format::kFloat16:
      return fill([&](int k) { return HalfToFloat(ElementOf<uint16_t>(tile, k * kPanel + column)); });
    case Format::kBFloat16:
      return fill(
          [&](int k) { return BFloat16ToFloat(ElementOf<uint16_t>(tile, (k / 2 * kPanel + column) * 2 + k % 2)); });
    case Format::kInt8:
    case Format::kGroupedInt8:
      return fill([&](int k) { return scale * (byte(k) - 128); });
    case Format::kInt4:
      return fill([&](int k) { return scale * (nibble(k) - 8); });
    case Format::kUInt4:
      return fill([&](int k) { return scale * (nibble(k) - 8) + offset; });
    case Format::kUInt8:
      return fill([&](int k) { return scale * (byte(k) - 128) + offset; });
  }
}

}  // namespace

bool PackMatrix(Context& context, const Source& source, const Matrix& matrix, uint8_t* tiles) {
  const size_t stride = GroupCount(matrix) * kGroup;
  const size_t row_bytes = static_cast<size_t>(matrix.inputs) * ValueBits(source.format) / 8;
  const ThreadScratch scratch = context.Scratch(kPanel * stride);
  std::atomic<bool> fits{true};
  context.pool.Run(PanelCount(matrix), [&](int panel, int thread) {
    const int first = panel / PanelsPerStrip(matrix) * kPanel;
    const size_t first_row = panel % PanelsPerStrip(matrix) * matrix.outputs + first;
    float* rows = scratch[thread];
    std::fill_n(rows, kPanel * stride, 0.0f);
    for (int row = 0; row < Min(kPanel, matrix.outputs - first); ++row) {
      const uint8_t* values = static_cast<const uint8_t*>(source.values) + (first_row + row) * row_bytes;
      context.kernels.widen(values, source.format, matrix.inputs, rows + row * stride);
      for (int k = 0; source.input_scales && k < matrix.inputs; ++k) rows[row * stride + k] *= source.input_scales[k];
    }
    uint8_t* packed = tiles + panel * PanelBytes(matrix);
    if (!context.kernels.pack_panel(rows, GroupCount(matrix), matrix.format, packed)) fits = false;
  });
  return fits;
}

void UnpackRow(const Matrix& matrix, int row, float* output) {
  const uint8_t* tile = matrix.tiles + row / kPanel * PanelBytes(matrix);
  const uint8_t* scales = tile + PanelBytes(matrix) - kPanelScaleBytes;
  const float row_scale = matrix.format == Format::kInt8 ? ElementOf<float>(scales, row % kPanel) : 1;
  for (int first = 0; first < matrix.inputs; first += kGroup, tile += TileBytes(matrix.format)) {
    UnpackGroup(tile, matrix.format, row % kPanel, row_scale, Min(kGroup, matrix.inputs - first), output + first);
  }
}

}  // namespace paddle_infer
