// A stack of transformer layers over one packed step.
#pragma once

#include <vector>

#include "cpu/context.h"
#include "cpu/step.h"

namespace paddle_infer {

// Half of a layer: hidden = post_norm(hidden + branch_norm(output(inner(input(norm(hidden)))))), where
// `inner` is attention or the activation. Every norm is optional.
struct Branch {
  Norm norm;
  Matrix input;
  Matrix output;
  Norm branch_norm;
  Norm post_norm;
};

struct Layer {
  Branch attention;
  Branch feed_forward;
  Norm query_norm;
  Norm key_norm;
  float attention_scale = 1;
  int window = 0;
  void* cache = nullptr;
};

struct Transformer {
  int width = 0;
  AttentionShape attention;
  Activation activation = Activation::kNone;
  bool parallel_residual = false;  // The feed-forward reads the attention branch's normalised input.
  CacheFormat cache_format = CacheFormat::kFloat32;
  const float* rotary_frequencies = nullptr;
  float rotary_scale = 1;
  std::vector<Layer> layers;
};

// Reads [tokens, width], updates the cache, and writes the wanted rows as [wanted, width].
void RunTransformer(Context& context, const Transformer& transformer, const Step& step, const float* input,
                    float* output);

// A tensor-parallel rank holds some of the heads and of the feed-forward's width, so it runs a layer in parts. Each
// gives its share of the branches' outputs, before their last norms and the residual, to be summed over the ranks.
struct Part {
  int layer = 0;
  bool attention = false;
  bool feed_forward = false;  // Together with attention only for a parallel residual.
};

// For a part with attention. Updates the cache, and writes all rows or, in the last layer, the wanted ones.
void SumAttention(Context& context, const Transformer& transformer, const Part& part, const Step& step,
                  const float* input, float* output);

void SumFeedForward(Context& context, const Transformer& transformer, int layer, const float* input, int rows,
                    float* output);

// output = post_norm(hidden + branch_norm(sums))
void AddSums(Context& context, const Branch& branch, int rows, int width, const float* hidden, const float* sums,
             float* output);

}  // namespace paddle_infer
