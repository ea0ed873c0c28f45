// Queues a stack of transformer layers over one packed step. It reads no device memory, and waits for nothing.
#pragma once

#include "cpu/transformer.h"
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
void RunTransformer(const Resources& resources, const Stack& stack, const Step& step, const float* input,
                    float* output);

// A tensor-parallel rank's partial sums, as cpu/transformer.h describes them.
void SumAttention(const Resources& resources, const Stack& stack, const Part& part, const Step& step,
                  const float* input, float* output);
void SumFeedForward(const Resources& resources, const Stack& stack, int layer, const float* input, int rows,
                    float* output);

}  // namespace paddle_infer::cuda
