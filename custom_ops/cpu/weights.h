// Into the packed layout and back out of it.
#pragma once

#include "cpu/context.h"

namespace paddle_infer {

// Packs row-major [outputs, inputs] floats of type `source_format` (the gate's rows first, if gated) into
// `tiles`, in the format and shape of `matrix`. False if a value is not finite or does not fit the format.
bool PackMatrix(Context& context, const void* source, Format source_format, const Matrix& matrix, uint8_t* tiles);

// The weights of one output of an ungated matrix. An embedding table is read this way, so it can be the head.
void UnpackRow(const Matrix& matrix, int row, float* output);

}  // namespace paddle_infer
