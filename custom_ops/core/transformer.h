// A stack of transformer layers, and the order in which every device runs their branches.
#pragma once

#include <optional>
#include <vector>

#include "core/step.h"
#include "core/types.h"

namespace paddle_infer {

// One of the two or three parts of a layer: hidden = post_norm(hidden +
// branch_norm(output(inner(input(norm(hidden)))))), where `inner` is attention or the activation. Every norm is
// optional.
struct Branch {
  Norm norm;
  Matrix input;
  Matrix output;
  Norm branch_norm;
  Norm post_norm;
};

enum class BranchKind { kAttention, kCrossAttention, kFeedForward };

struct Layer {
  Branch attention;
  Branch feed_forward;
  Norm query_norm;
  Norm key_norm;
  float attention_scale = 1;
  int window = 0;
  void* cache = nullptr;
  const float* position_bias = nullptr;  // Optional; see AttentionShape.
  // Its input matrix makes only queries. They attend to the step's cross blocks in this layer's cache, with its scale,
  // and no rotary, head norms, position bias, window or soft cap.
  Branch cross_attention;

  const Branch& branch(BranchKind kind) const {
    if (kind == BranchKind::kCrossAttention) return cross_attention;
    return kind == BranchKind::kAttention ? attention : feed_forward;
  }
};

struct Transformer {
  int width = 0;
  AttentionShape attention;
  Activation activation = Activation::kNone;
  bool parallel_residual = false;  // The feed-forward reads the attention branch's normalised input.
  bool cross_attention = false;    // Never with a parallel residual, nor in parts.
  bool coarse_attention = false;   // Attention may round as the weights' format does, and leave the cache unwritten.
  CacheFormat cache_format = CacheFormat::kFloat32;
  const float* rotary_frequencies = nullptr;
  const float* long_rotary_frequencies = nullptr;  // If set, the position -1 - n stands for position n in this table.
  const float* rotary_axes = nullptr;              // If set, each frequency's column in the step's rotary_positions.
  float rotary_scale = 1;
  std::vector<Layer> layers;
};

// A tensor-parallel rank holds some of the heads and of the feed-forward's width, so it runs a layer in parts. A part
// gives partial sums of its branches' outputs, before their last norms and the residual, to be added over the ranks.
struct Part {
  int layer = 0;
  bool attention = false;
  bool feed_forward = false;  // Together with attention only for a parallel residual.
};

// Calls run(layer, kind) for each branch of the part or, with no part, of the whole stack.
template <typename Run>
void ForEachBranch(const Transformer& transformer, const std::optional<Part>& part, const Run& run) {
  const int end = part ? part->layer + 1 : static_cast<int>(transformer.layers.size());
  for (int layer = part ? part->layer : 0; layer < end; ++layer) {
    if (!part || part->attention) run(layer, BranchKind::kAttention);
    if (transformer.cross_attention) run(layer, BranchKind::kCrossAttention);
    if (!part || part->feed_forward) run(layer, BranchKind::kFeedForward);
  }
}

// The branch after this one. After the last layer's comes the first layer's.
inline const Branch& NextBranch(const Transformer& transformer, int layer, BranchKind kind) {
  const std::vector<Layer>& layers = transformer.layers;
  if (kind == BranchKind::kFeedForward) return layers[(layer + 1) % layers.size()].attention;
  const bool cross = kind == BranchKind::kAttention && transformer.cross_attention;
  return cross ? layers[layer].cross_attention : layers[layer].feed_forward;
}

// The branch whose norm makes this one's input.
inline const Branch& NormingBranch(const Transformer& transformer, int layer, BranchKind kind) {
  return transformer.layers[layer].branch(transformer.parallel_residual ? BranchKind::kAttention : kind);
}

// Whether the feed-forward finds its input already made, by the attention branch of the same call.
inline bool SharesInput(const Transformer& transformer, const std::optional<Part>& part) {
  return transformer.parallel_residual && (!part || (part->attention && part->feed_forward));
}

// After the last layer's attention, only the wanted rows go on.
inline bool DropsRows(const Transformer& transformer, const Step& step, int layer) {
  return layer + 1u == transformer.layers.size() && step.wanted_count < step.tokens;
}

}  // namespace paddle_infer
