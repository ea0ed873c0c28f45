// Attention to a memory that is given whole, such as an image's keys and values.
#pragma once

#include "core/types.h"

namespace paddle_infer {

struct CrossAttention {
  int heads = 0;
  int head_size = 0;
  float scale = 1;
  Norm query_norm;
  Norm key_norm;
  int tokens = 0;
  const float* queries = nullptr;  // [tokens, heads * head size]
  const float* memory = nullptr;   // [rows, 2 * heads * head size]: keys, then values.
  const int32_t* spans = nullptr;  // [tokens, 2]: the first row that a token sees, and how many. None gives zeros.
};

}  // namespace paddle_infer
