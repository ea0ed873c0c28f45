#include "cpu/coarse_attention.h"

#include <algorithm>

namespace paddle_infer {

const CoarseKernels* CoarseKernelsFor(const Context& context, const Transformer& transformer) {
  const AttentionShape& shape = transformer.attention;
  const std::vector<Layer>& layers = transformer.layers;
  const bool plain = shape.heads == shape.kv_heads && shape.soft_cap == 0 && shape.position_bias_reach == 0;
  if (!transformer.coarse_attention || !plain || shape.head_size > kMostCoarseHeadSize) return nullptr;
  if (!context.kernels.coarse_attention) return nullptr;
  const auto kernels_of = [&](const Layer& layer) {
    return context.kernels.coarse_attention(layer.attention.input.format);
  };
  const CoarseKernels* kernels = kernels_of(layers.front());
  const auto agrees = [&](const Layer& layer) { return kernels_of(layer) == kernels; };
  return std::all_of(layers.begin(), layers.end(), agrees) ? kernels : nullptr;
}

bool SuitsCoarseAttention(const Step& step, int sequence) {
  constexpr int kFewestTokens = 256;  // With fewer, attention is too small a part of a layer to trade any accuracy.
  const int tokens = step.offsets[sequence + 1] - step.offsets[sequence];
  return tokens >= kFewestTokens && step.past_lengths[sequence] == 0 && step.prefix_lengths[sequence] == tokens;
}

void AttendCoarsely(Context& context, const CoarseKernels& kernels, const Step& step, const AttentionLayer& layer) {
  const int heads = layer.shape.heads, size = RoundUp(layer.shape.head_size, kHeadAlignment);
  for (int index = 0; index < step.sequences; ++index) {
    if (!SuitsCoarseAttention(step, index)) continue;
    const Range sequence = {step.offsets[index], step.offsets[index + 1]};
    const int tokens = sequence.end - sequence.begin;
    const size_t floats = CoarseHeadFloats(size, kernels.depth, tokens);
    float* const packed = context.workspace.coarse_heads.Reserve<float>(heads * floats);
    const auto run = [&](CoarseKernels::Kernel kernel, int task_rows) {
      const int parts = CeilDiv(tokens, task_rows);
      context.pool.Run(heads * parts, [&](int task, int) {
        const int head = task / parts, first = sequence.begin + task % parts * task_rows;
        kernel(layer, {sequence, {first, Min(first + task_rows, sequence.end)}, head, packed + head * floats});
      });
    };
    if (kernels.measure) run(kernels.measure, tokens);
    run(kernels.pack, kCoarseKeys);
    run(kernels.attend, kCoarseQueries);
  }
}

}  // namespace paddle_infer
