// The settings that the kernels of every device take.
#pragma once

#include "core/layout.h"

namespace paddle_infer {

struct Range {
  int begin;
  int end;
};

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kQuickGelu, kSilu };

struct Norm {
  const float* weight = nullptr;  // Null: no norm here.
  const float* bias = nullptr;
  float epsilon = 0;
  bool centered = true;  // LayerNorm if set, else RMSNorm.
};

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int rotary_size = 0;
  float soft_cap = 0;  // 0: none.
  // A position bias is [heads, 2 * reach + 1], and is added to the scaled scores before the soft cap. Its column is
  // reach + key index - query index, clamped to the table.
  int position_bias_reach = 0;
};

constexpr int kMaxHeadSize = 512;

// With kEither16 the cache is bfloat16 where that multiplies faster, and float16 elsewhere.
enum class CacheFormat { kFloat32, kFloat16, kEither16 };

}  // namespace paddle_infer
