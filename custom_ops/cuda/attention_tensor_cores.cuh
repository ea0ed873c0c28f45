// The launchers of the tensor-core kernels, which are compiled apart because they take long.
#pragma once

#include "cuda/attention_pass.cuh"

namespace paddle_infer::cuda::attention {

// Attends for the sequences that have several tokens, after StoreHeads.
void PrefillOnTensorCores(Stream stream, const Pass& pass, int tile);

constexpr int kMostDecodeDepth = 256;  // The keys of a wider head leave no room for a second warp's.
constexpr int kDecodeRows = 16;        // Query heads in a block. The blocks of a larger group share reads through L2.

int DecodeSplits(const Card& card, const Pass& pass);

// Attends for the lone tokens. If the pass has no `queries`, it does the work of StoreHeads too, for which every
// sequence must have one token and a group must fit a block.
void DecodeOnTensorCores(const Resources& resources, const Pass& pass, int splits);

}  // namespace paddle_infer::cuda::attention
