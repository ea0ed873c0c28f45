// Runs a stack of transformer layers over one packed step.
#pragma once

#include "core/transformer.h"
#include "cpu/context.h"

namespace paddle_infer {

// Reads [tokens, width], updates the cache, and writes the wanted rows as [wanted, width].
// With a `part`, writes its partial sums instead: of all rows or, after the last layer's attention, of the wanted ones.
// A part without attention reads only `tokens` of the step.
void RunTransformer(Context& context, const Transformer& transformer, const Step& step, const float* input,
                    float* output, const std::optional<Part>& part = std::nullopt);

// output = post_norm(hidden + branch_norm(sums))
void AddSums(Context& context, const Branch& branch, int rows, int width, const float* hidden, const float* sums,
             float* output);

}  // namespace paddle_infer
