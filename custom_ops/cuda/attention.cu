// Lays out attention's scratch and picks its kernels. They are compiled together, which parses CUDA's headers once.
#include "cuda/attention.h"
#include "cuda/attention_cache.cuh"
#include "cuda/attention_decode.cuh"
#include "cuda/attention_float_prefill.cuh"
#include "cuda/attention_memory.cuh"
#include "cuda/attention_tensor_cores.cuh"

namespace paddle_infer::cuda {
namespace {

constexpr size_t kScratchAlignment = 256;
constexpr int64_t kMostIndices = 1 << 30;  // Kernels count query rows and keys in an int.

// Byte offsets into the aligned scratch, which starts with the queries.
struct ScratchLayout {
  int splits;
  size_t split_sums;
  size_t split_softmaxes;
  size_t end;
};

ScratchLayout LayOutScratch(const AttentionShape& shape, const Step& step) {
  if (int64_t{step.tokens} * shape.heads > kMostIndices || int64_t{step.sequences} * shape.heads > kMostIndices) {
    throw std::invalid_argument("the step has too many tokens for attention on the GPU; use smaller steps");
  }
  if (int64_t{step.table_width} * kBlockTokens > kMostIndices) {
    throw std::invalid_argument("block_tables is too wide for attention on the GPU; use shorter sequences");
  }
  const size_t row_bytes = sizeof(float) * RoundUp(shape.head_size, kHeadAlignment);
  const int lone_tokens = attention::Route(step).lone_tokens;
  const int splits = attention::SplitCount(shape, lone_tokens, step.table_width);
  const size_t slots = splits > 1 ? static_cast<size_t>(lone_tokens) * shape.heads * splits : 0;
  // Tensor cores read whole fragments of queries, past the last one.
  const size_t sums = (static_cast<size_t>(step.tokens) * shape.heads + attention::kFragment) * row_bytes;
  const size_t softmaxes = sums + slots * row_bytes;
  return {splits, sums, softmaxes, softmaxes + slots * sizeof(float2)};
}

}  // namespace

size_t AttentionScratchBytes(const AttentionShape& shape, const Step& step) {
  return LayOutScratch(shape, step).end + kScratchAlignment - 1;
}

void Attend(Stream stream, const PagedAttention& job) {
  const Step& step = job.step;
  if (step.tokens == 0) return;
  if (step.sequences == 0) throw std::invalid_argument("the step has tokens but no sequences");
  const ScratchLayout layout = LayOutScratch(job.shape, step);
  uint8_t* const scratch =
      static_cast<uint8_t*>(job.scratch) + -reinterpret_cast<uintptr_t>(job.scratch) % kScratchAlignment;
  const attention::Pass pass = {job,
                                attention::Route(step),
                                job.shape.heads / job.shape.kv_heads,
                                RoundUp(job.shape.head_size, kHeadAlignment),
                                {scratch, job.cache.element}};

  attention::Store(stream, pass);
  if (job.wanted_only && step.wanted_count == 0) return;
  if (pass.route.prefills) {
    attention::FitsTensorCores(pass) ? attention::PrefillWithTensorCores(stream, pass)
                                     : attention::PrefillWithFloats(stream, pass);
  }
  if (pass.route.lone_tokens > 0) {
    attention::Decode(stream, pass,
                      {layout.splits, reinterpret_cast<float*>(scratch + layout.split_sums),
                       reinterpret_cast<float2*>(scratch + layout.split_softmaxes)});
  }
}

void AttendToMemory(Stream stream, const CrossAttention& job, const float* scale, int memory_rows, float* output) {
  const dim3 grid(job.tokens, job.heads, CeilDiv(job.head_size, attention::kFloatColumns));
  Launch(stream, attention::AttendToSpans, grid, dim3(attention::kFloatThreads), job, scale, memory_rows, output);
}

}  // namespace paddle_infer::cuda
