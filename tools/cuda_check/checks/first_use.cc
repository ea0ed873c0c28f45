// A card on which the kernels pass their checks must also trust them all.
#include "cuda/first_use.h"

#include "tools/cuda_check/checks/attention_case.h"
#include "tools/cuda_check/device_matrix.h"

namespace paddle_infer::check {
namespace {

KERNEL_CHECK(FirstUseOfProducts) {
  cuda::Card card(cuda::DescribeCard(0));
  for (Format format : kQuantizedFormats) {
    for (size_t tile = 0; tile < std::size(cuda::kProductTiles); ++tile) {
      if (!ChecksTile(format, tile)) continue;
      Expect(cuda::TrustsProduct(OpResources(card), format, tile),
             cuda::FormatName(format) + " product tile " + std::to_string(tile) + " is trusted");
    }
  }
}

KERNEL_CHECK(FirstUseOfAttention) {
  // With one multiprocessor the taller tiles are planned, and with many the shorter ones.
  for (int multiprocessors : {1, 1000}) {
    cuda::Card card({"a card of " + std::to_string(multiprocessors), multiprocessors, cuda::CardAt(0).memory_bytes});
    int turn = multiprocessors;
    for (int size : {20, 80, 128, 256, 260}) {
      if (multiprocessors == 1 && size > 128) continue;
      const PagedCase c = {{8, 2, size, size / 4 * 2, turn % 3 * 20.0f}, {{1}, {40}}, kElements[1 + turn % 2]};
      ++turn;
      PagedJob paged(c, StepIndices(c.sequences));
      paged.job.cache.element = c.element;
      const cuda::AttentionPlan plan = cuda::TrustedPlan(OpResources(card), paged.job);
      Expect(plan.prefill_tile && (plan.decode_splits || size > 256), c.Name() + " is trusted");
    }
  }
}

KERNEL_CHECK(FirstUseRunsOnce) {
  cuda::Card card({"a card that is made to fail this check", 1, 0});
  int runs = 0;
  const auto trusts = [&](cuda::Stream stream) {
    return card.Trusts("a made-up job", stream, [&] { return ++runs, "fails as it should"; });
  };
  bool trusted = false;
  const cuda::Graph graph([&](cuda::Stream captured) { trusted = trusts(captured); });
  Expect(!trusted && runs == 0, "a kernel is neither checked nor used inside a capture");
  trusted = trusts(TheStream()) || trusts(TheStream());
  Expect(!trusted && runs == 1 && card.warnings() == 1, "a kernel that fails is tried once, and warned of once");
}

}  // namespace
}  // namespace paddle_infer::check
