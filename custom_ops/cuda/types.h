// What the CUDA kernels' callers and the kernels share. It needs no CUDA header.
//
// Every pointer is to device memory. A launcher queues work on its stream and never waits for it, so it sizes its
// grid from shapes alone, and a kernel guards the indices that the host could not check.
#pragma once

#include <string>

#include "core/types.h"

namespace paddle_infer::cuda {

using Stream = void*;  // A cudaStream_t.

enum class Element { kFloat32, kFloat16, kBFloat16 };

constexpr int BytesOf(Element element) { return element == Element::kFloat32 ? 4 : 2; }

// Contiguous rows of numbers. Kernels read any element type, and compute in float32.
struct Values {
  void* data = nullptr;
  Element element = Element::kFloat32;
};

inline std::string FormatName(Format format) { return kFormatNames[static_cast<int>(format)]; }

// The type in which a matrix meets its inputs. Quantised ones take bfloat16, which cannot overflow.
constexpr Element InputElementOf(Format format) {
  if (format == Format::kFloat32) return Element::kFloat32;
  return format == Format::kFloat16 ? Element::kFloat16 : Element::kBFloat16;
}

constexpr Element CacheElementOf(CacheFormat format) {
  if (format == CacheFormat::kFloat32) return Element::kFloat32;
  // Where either will do, the type of the products that fill it, so that nothing overflows on the way.
  return format == CacheFormat::kFloat16 ? Element::kFloat16 : Element::kBFloat16;
}

// On the device a quantised matrix is packed, and a float one is plain: its `tiles` are [PlainRowCount, inputs].
// If it is gated, all of the gate's rows come first, and then all of the values'.
constexpr int PlainRowCount(const Matrix& matrix) { return matrix.outputs * PanelsPerStrip(matrix); }

constexpr size_t PlainRowBytes(const Matrix& matrix) {
  return static_cast<size_t>(matrix.inputs) * BytesOf(InputElementOf(matrix.format));
}

constexpr size_t DeviceBytes(const Matrix& matrix) {
  return IsQuantized(matrix.format) ? MatrixBytes(matrix) : PlainRowCount(matrix) * PlainRowBytes(matrix);
}

}  // namespace paddle_infer::cuda
