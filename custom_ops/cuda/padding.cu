#include "cuda/padding.h"
#include "cuda/runs.cuh"

namespace paddle_infer::cuda {
namespace {

// Unsigned, so that sums of bad values wrap around, and one comparison guards an index on both sides.
__device__ uint64_t ReadInteger(const IntegerValues& values, size_t index) {
  return values.wide ? static_cast<const int64_t*>(values.data)[index]
                     : static_cast<const int32_t*>(values.data)[index];
}

__device__ void WriteInteger(const IntegerValues& values, size_t index, uint64_t value) {
  if (values.wide) {
    static_cast<int64_t*>(values.data)[index] = value;
  } else {
    static_cast<int32_t*>(values.data)[index] = static_cast<int32_t>(value);
  }
}

// A thread for each place in the padded batch. They are numbered along x alone, as a row may be very long.
__global__ void RemovePaddingKernel(const PaddingRemoval job) {
  const uint64_t place = static_cast<uint64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  const uint64_t row = place / job.width, column = place % job.width;
  if (row >= static_cast<uint64_t>(job.batch)) return;
  const uint64_t length = ReadInteger(job.lengths, row);
  const uint64_t before = ReadInteger(job.padding_so_far, row) - (job.width - length), token = place - before;
  if (column == 0) WriteInteger(job.padding_of_rows, row, before);
  if (column >= length || token >= static_cast<uint64_t>(job.tokens)) return;
  WriteInteger(job.ids, token, ReadInteger(job.padded_ids, place));
  WriteInteger(job.padding_of_tokens, token, before);
}

__global__ void GatherLastTokensKernel(const LastTokens job) {
  const int column = ThreadInRow();
  if (column >= job.hidden) return;
  const uint64_t row = blockIdx.x, length = ReadInteger(job.lengths, row);
  const uint64_t last = row * job.width - ReadInteger(job.padding_of_rows, row) + length - 1;
  float value = 0;
  if (length != 0) {
    value = last < static_cast<uint64_t>(job.tokens) ? Read(job.packed, last * job.hidden + column) : NotANumber();
  }
  Write(job.output, row * job.hidden + column, value);
}

}  // namespace

void RemovePadding(Stream stream, const PaddingRemoval& job) {
  constexpr int kThreads = 256;
  const size_t places = static_cast<size_t>(job.batch) * job.width;
  Launch(stream, RemovePaddingKernel, static_cast<unsigned>((places + kThreads - 1) / kThreads), kThreads, job);
}

void GatherLastTokens(Stream stream, const LastTokens& job) {
  const RowGrid shape(job.batch, job.hidden);
  Launch(stream, GatherLastTokensKernel, shape.grid, shape.block, job);
}

}  // namespace paddle_infer::cuda
