// A packed matrix on the device, and the weights that it holds.
#pragma once

#include <algorithm>
#include <optional>

#include "core/half.h"
#include "cpu/weights.h"
#include "cuda/unpacking.h"
#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {

constexpr Format kAllFormats[] = {Format::kFloat32, Format::kFloat16, Format::kBFloat16,    Format::kInt8,
                                  Format::kInt4,    Format::kUInt4,   Format::kGroupedInt8, Format::kUInt8};
constexpr Format kQuantizedFormats[] = {Format::kInt8, Format::kInt4, Format::kUInt4, Format::kGroupedInt8,
                                        Format::kUInt8};

// Grouped int8 and uint8 share their product kernels, so the emulation, which is slow, takes each tile in one of them.
inline bool ChecksTile(Format format, int tile) {
  return OnHardware() || format != (tile % 3 ? Format::kGroupedInt8 : Format::kUInt8);
}

inline std::string NameOf(const Matrix& matrix) {
  return cuda::FormatName(matrix.format) + (matrix.gated ? " 2 x " : " ") + std::to_string(matrix.outputs) + " x " +
         std::to_string(matrix.inputs);
}

inline Matrix ShapeOf(Format format, int outputs, int inputs, bool gated = false) {
  return {nullptr, nullptr, format, outputs, inputs, gated};
}

inline size_t WeightCount(const Matrix& matrix) {
  return static_cast<size_t>(cuda::PlainRowCount(matrix)) * matrix.inputs;
}

// As other programs' files do, it gives every group the lowest level, which our own quantiser may avoid.
inline void RoundToAllLevels(const Matrix& shape, const float* source, uint8_t* tiles) {
  const Format format = shape.format;
  const int bits = ValueBits(format), middle = 1 << (bits - 1);
  for (int row = 0; row < cuda::PlainRowCount(shape); ++row) {
    const int output = row % shape.outputs, column = output % kPanel;
    uint8_t* tile = tiles + (output / kPanel * PanelsPerStrip(shape) + row / shape.outputs) * PanelBytes(shape);
    for (int first = 0; first < shape.inputs; first += kGroup, tile += TileBytes(format)) {
      const float* const group = source + static_cast<size_t>(row) * shape.inputs + first;
      const int count = Min(kGroup, shape.inputs - first);
      const auto store = [&](int at, float value) {
        return HalfToFloat(reinterpret_cast<uint16_t*>(tile + at)[column] = FloatToHalf(value));
      };
      const auto [least, most] = std::minmax_element(group, group + count);
      const float span =
          HasOffsets(format) ? (*most - *least) / (2 * middle - 1) : (*most > -*least ? *most : *least) / -middle;
      const float scale = store(TileScalesAt(format), span);
      const float offset = HasOffsets(format) ? store(TileOffsetsAt(format), *least + middle * scale) : 0;
      for (int k = 0; k < count; ++k) {
        const int stored =
            std::clamp<long>(scale ? std::lround((group[k] - offset) / scale) + middle : 0, 0, 2 * middle - 1);
        tile[(k / 4 % bits * kPanel + column) * 4 + k % 4] |= stored << (k / 4 / bits * 4);
      }
    }
  }
}

struct DeviceMatrix {
  explicit DeviceMatrix(const Matrix& shape) : DeviceMatrix(shape, RandomFloats(WeightCount(shape))) {}

  DeviceMatrix(const Matrix& shape, const std::vector<float>& source)
      : matrix(shape), tiles(Pack(shape, source.data())), weights(source.size()) {
    matrix.tiles = tiles.data();
    // Each half is packed again by itself, so that the reference knows nothing of how they alternate.
    Matrix half = ShapeOf(shape.format, shape.outputs, shape.inputs);
    for (size_t start = 0; start < source.size(); start += WeightCount(half)) {
      const std::vector<uint8_t> packed = Pack(half, &source[start]);
      half.tiles = packed.data();
      for (int row = 0; row < half.outputs; ++row) UnpackRow(half, row, &weights[start + row * half.inputs]);
    }
  }

  // As the products and the embedding take it: float weights are plain.
  Matrix Usable() const {
    if (IsQuantized(matrix.format)) return matrix;
    if (!plain_) plain_.emplace(weights, cuda::InputElementOf(matrix.format));
    Matrix usable = matrix;
    usable.tiles = static_cast<const uint8_t*>(plain_->values().data);
    return usable;
  }

  static std::vector<uint8_t> Pack(const Matrix& shape, const float* source) {
    std::vector<uint8_t> packed(MatrixBytes(shape));
    if (shape.format > Format::kInt4) {
      RoundToAllLevels(shape, source, packed.data());
    } else if (!PackMatrix(Cpu(), {source, Format::kFloat32}, shape, packed.data())) {
      Expect(false, NameOf(shape) + " fits");
    }
    return packed;
  }

  Matrix matrix;
  Buffer<uint8_t> tiles;
  std::vector<float> weights;  // [PlainRowCount, inputs], as the CPU ops read them.

 private:
  mutable std::optional<ValuesBuffer> plain_;
};

}  // namespace paddle_infer::check
