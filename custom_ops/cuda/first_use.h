// Before a tensor-core kernel is first used on a card, it must agree with the plain kernel on a small input.
// Only that first call waits for the card. A kernel that fails is never used, and a warning says so.
#pragma once

#include "cuda/attention.h"
#include "cuda/products.h"

namespace paddle_infer::cuda {

bool TrustsProduct(const Resources& resources, Format format, int tile);

// PlanAttention, without the kernels that failed.
AttentionPlan TrustedPlan(const Resources& resources, const PagedAttention& job);

}  // namespace paddle_infer::cuda
