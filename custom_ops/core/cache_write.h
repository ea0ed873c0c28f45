// Keys and values that go into the cache as they are, such as an encoder's for a decoder's cross-attention.
#pragma once

#include "core/step.h"
#include "core/types.h"

namespace paddle_infer {

struct CacheWrite {
  int kv_heads = 0;
  int head_size = 0;
  Step step;                               // Only its counts, offsets, past lengths and block tables.
  const float* keys_and_values = nullptr;  // [tokens, 2 * kv heads * head size]: keys, then values.
  void* cache = nullptr;                   // One layer of it.
  CacheFormat cache_format = CacheFormat::kFloat32;
  int cache_blocks = 0;
};

}  // namespace paddle_infer
