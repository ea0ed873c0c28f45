// Plans attention that rounds as coarsely as the weights do, for a step's long bidirectional sequences. Their keys
// and values go to scratch memory in a layout of its own, and not to the cache.
#pragma once

#include "core/transformer.h"
#include "cpu/context.h"

namespace paddle_infer {

// Null if the stack does not allow it, or if this processor has none for its shape and format.
const CoarseKernels* CoarseKernelsFor(const Context& context, const Transformer& transformer);

// It depends on that sequence alone, so batching changes no bit.
bool SuitsCoarseAttention(const Step& step, int sequence);

// Writes the rows of `layer.output` that belong to such sequences.
void AttendCoarsely(Context& context, const CoarseKernels& kernels, const Step& step, const AttentionLayer& layer);

}  // namespace paddle_infer
