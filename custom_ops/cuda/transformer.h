// Queues a stack of transformer layers over one packed step. It reads no device memory, and waits for nothing.
#pragma once

#include "core/transformer.h"
#include "cuda/linear.h"

namespace paddle_infer::cuda {

struct Stack {
  Transformer transformer;
  int cache_blocks = 0;
  // One for each layer. The host cannot read them, so they take the place of the layers' own numbers.
  const float* attention_scales = nullptr;
  const int32_t* windows = nullptr;
};

// Reads [tokens, width], updates the cache, and writes the wanted rows as [wanted, width].
// With a `part`, writes its partial sums instead: of all rows or, after the last layer's attention, of the wanted ones.
// A part without attention reads only `tokens` of the step.
void RunTransformer(const Resources& resources, const Stack& stack, const Step& step, const float* input, float* output,
                    const std::optional<Part>& part = std::nullopt);

}  // namespace paddle_infer::cuda
