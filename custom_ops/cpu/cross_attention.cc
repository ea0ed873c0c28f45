#include "cpu/cross_attention.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace paddle_infer {
namespace {

// Lays a span of the memory out as cache blocks, and lets `tokens` attend to all of it.
void AttendToSpan(Context& context, const CrossAttention& attention, Range tokens, Range span, float* output) {
  const int heads = attention.heads;
  const int width = heads * attention.head_size;
  const int length = span.end - span.begin;
  std::vector<int32_t> blocks(CeilDiv(length, kBlockTokens));
  std::iota(blocks.begin(), blocks.end(), 0);
  const size_t block_floats = size_t{2} * heads * kBlockTokens * RoundUp(attention.head_size, kHeadAlignment);

  AttentionLayer layer;
  layer.query_norm = attention.query_norm;
  layer.key_norm = attention.key_norm;
  layer.scale = attention.scale;
  layer.cache = context.workspace.qkv.Reserve<float>(blocks.size() * block_floats);
  layer.output = output;

  // The memory reads as fused rows with no query heads.
  layer.shape = {0, heads, attention.head_size, 0, 0};
  layer.qkv = attention.memory;
  layer.row_width = 2 * width;
  context.pool.Run(heads, [&](int head, int) {
    context.kernels.store_keys_and_values(layer, {blocks.data(), span, 0, length, head, {}});
  });

  layer.shape.heads = heads;
  layer.qkv = attention.queries;
  layer.row_width = width;
  const ThreadScratch scratch = context.Scratch(AttentionScratchFloats(attention.head_size));
  const int tiles = CeilDiv(tokens.end - tokens.begin, kMaxQueryRows);
  context.pool.Run(heads * tiles, [&](int task, int thread) {
    const int head = task / tiles;
    const int first = tokens.begin + task % tiles * kMaxQueryRows;
    const Range rows = {first, Min(tokens.end, first + kMaxQueryRows)};
    context.kernels.attend(layer, {blocks.data(), rows, kBeforeAllKeys, length, head, {head, head + 1}},
                           scratch[thread]);
  });
}

}  // namespace

void RunCrossAttention(Context& context, const CrossAttention& attention, float* output) {
  const size_t width = attention.heads * attention.head_size;
  for (int first = 0, end = 0; first < attention.tokens; first = end) {
    const int32_t* span = attention.spans + 2 * first;
    while (end < attention.tokens && std::equal(span, span + 2, attention.spans + 2 * end)) ++end;
    if (span[1] == 0) {
      std::fill(output + first * width, output + end * width, 0.0f);
    } else {
      AttendToSpan(context, attention, {first, end}, {span[0], span[0] + span[1]}, output);
    }
  }
}

}  // namespace paddle_infer
