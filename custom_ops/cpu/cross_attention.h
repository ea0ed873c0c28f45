// Cross-attention on the CPU.
#pragma once

#include "core/cross_attention.h"
#include "cpu/context.h"

namespace paddle_infer {

void RunCrossAttention(Context& context, const CrossAttention& attention, float* output);

}  // namespace paddle_infer
