// Checked views of the paged cache, and of where a step's sequences lie in it.
#pragma once

#include "core/step.h"
#include "ops/arguments.h"

namespace paddle_infer {

struct PagedCache {
  uint8_t* data = nullptr;
  CacheFormat format = CacheFormat::kFloat32;
  int layers = 0;
  int blocks = 0;
  size_t layer_bytes = 0;

  void* Layer(int layer) const { return data + layer * layer_bytes; }
};

// `weight_format` is that of the stack that attends to the cache.
PagedCache ReadCache(Tensor& cache, int kv_heads, int head_size, Format weight_format);

// Fills in the sequences of a step that has its number of tokens. On a device it checks only what shapes tell, as that
// is all the host can know, and the kernels guard the rest.
void ReadSequences(const Tensor& offsets, const Tensor& past_lengths, const Tensor& block_tables, int cache_blocks,
                   bool on_device, Step& step);

// Likewise, for the encoder's rows that each of those sequences attends to.
void ReadCrossBlocks(const Tensor& block_tables, const Tensor& lengths, int cache_blocks, bool on_device, Step& step);

}  // namespace paddle_infer
