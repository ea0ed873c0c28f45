// Into the packed layout and back out of it.
#pragma once

#include "cpu/context.h"

namespace paddle_infer {

// Row-major [outputs, inputs] floats; the gate's rows first, if gated.
struct Source {
  const void* values;
  Format format;
  const float* input_scales = nullptr;  // Optional: a factor for each input's weights.
};

// Packs into `tiles`, in the format and shape of `matrix`. False if a value is not finite or does not fit.
bool PackMatrix(Context& context, const Source& source, const Matrix& matrix, uint8_t* tiles);

// The weights of one output of an ungated matrix. An embedding table is read this way, so it can be the head.
void UnpackRow(const Matrix& matrix, int row, float* output);

}  // namespace paddle_infer
