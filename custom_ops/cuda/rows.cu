#include "cuda/activations.cuh"
#include "cuda/rows.h"
#include "cuda/runs.cuh"

namespace paddle_infer::cuda {
namespace {

constexpr int kMostNormThreads = 512;

// Calls write(column, run) for the normalised row that read(column) gives. A thread has the same columns in every
// pass and every call, so it reads back only what it wrote itself. All passes but the first hit the cache.
template <int kCount, typename Reader, typename Writer>
__device__ void Normalize(const Norm& norm, int width, const Reader& read, const Writer& write) {
  const int first = threadIdx.x * kCount, step = blockDim.x * kCount;
  float mean = 0, scale = 1;
  if (norm.weight && norm.centered) {
    for (int column = first; column < width; column += step) {
      const Run<kCount> run = read(column);
      for (int i = 0; i < kCount; ++i) mean += run.at[i];
    }
    mean = ReduceBlock(mean, Sum{}) / width;
  }
  if (norm.weight) {
    float squares = 0;
    for (int column = first; column < width; column += step) {
      const Run<kCount> run = read(column);
      for (int i = 0; i < kCount; ++i) squares = fmaf(run.at[i] - mean, run.at[i] - mean, squares);
    }
    scale = 1 / sqrtf(ReduceBlock(squares, Sum{}) / width + norm.epsilon);
  }
  for (int column = first; column < width; column += step) {
    Run<kCount> run = read(column);
    if (norm.weight) {
      const Run<kCount> weight = ReadRun<kCount>(norm.weight + column);
      for (int i = 0; i < kCount; ++i) run.at[i] = (run.at[i] - mean) * scale * weight.at[i];
      run = Plus(run, norm.bias, column);
    }
    write(column, run);
  }
}

// A block for each row.
template <int kCount>
__global__ void __launch_bounds__(kMostNormThreads) AddAndNormalizeKernel(const ResidualNorm job) {
  const size_t start = static_cast<size_t>(blockIdx.x) * job.width;
  float* const hidden = job.hidden + start;
  const auto read_hidden = [&](int column) { return ReadRun<kCount>(hidden + column); };
  if (job.addend.data) {
    Normalize<kCount>(
        job.branch_norm, job.width,
        [&](int column) { return Plus(ReadRun<kCount>(job.addend, start + column), job.bias, column); },
        [&](int column, const Run<kCount>& run) { WriteRun(hidden + column, Plus(run, hidden, column)); });
    if (job.post_norm.weight) {
      Normalize<kCount>(job.post_norm, job.width, read_hidden,
                        [&](int column, const Run<kCount>& run) { WriteRun(hidden + column, run); });
    }
  }
  if (job.normed.data) {
    Normalize<kCount>(job.next_norm, job.width, read_hidden,
                      [&](int column, const Run<kCount>& run) { WriteRun(job.normed, start + column, run); });
  }
}

template <int kCount>
__global__ void AddBiasAndActivateKernel(const BiasActivation job) {
  const int column = ThreadInRow() * kCount;
  if (column >= job.width) return;
  const size_t start = static_cast<size_t>(blockIdx.x) * job.width;
  const auto read = [&](int offset) {
    return Plus(ReadRun<kCount>(job.input, start * (job.gated ? 2 : 1) + offset), job.bias, offset);
  };
  Run<kCount> run = read(column);
  const Run<kCount> factors = job.gated ? read(job.width + column) : run;
#pragma unroll
  for (int i = 0; i < kCount; ++i) run.at[i] = Activate(run.at[i], job.activation) * (job.gated ? factors.at[i] : 1);
  WriteRun(job.output, start + column, run);
}

__global__ void GatherRowsKernel(Values source, int source_rows, int width, const int32_t* indices, Values output) {
  const int column = ThreadInRow();
  if (column >= width) return;
  const int row = indices[blockIdx.x];
  const bool exists = row >= 0 && row < source_rows;
  Write(output, static_cast<size_t>(blockIdx.x) * width + column,
        exists ? Read(source, static_cast<size_t>(row) * width + column) : NotANumber());
}

__global__ void GatherColumnsKernel(Values source, int width, const int32_t* order, Values output) {
  const int column = ThreadInRow();
  if (column >= width) return;
  const size_t start = static_cast<size_t>(blockIdx.x) * width;
  const int from = order[column];
  Write(output, start + column, from >= 0 && from < width ? Read(source, start + from) : NotANumber());
}

}  // namespace

void AddAndNormalize(Stream stream, const ResidualNorm& job) {
  const int width = job.width;
  const bool runs = HoldsRuns(job.hidden, width) && HoldsRuns(job.addend, width) && HoldsRuns(job.bias, width) &&
                    HoldsRuns(job.normed, width) && HoldsRuns(job.branch_norm, width) &&
                    HoldsRuns(job.post_norm, width) && HoldsRuns(job.next_norm, width);
  const int threads = Min(kMostNormThreads, RoundUp(Max(1, runs ? width / kLongestRun : width), kWarp));
  Launch(stream, runs ? AddAndNormalizeKernel<kLongestRun> : AddAndNormalizeKernel<1>, job.rows, threads, job);
}

void AddBiasAndActivate(Stream stream, const BiasActivation& job) {
  const int width = job.width;
  const bool runs = HoldsRuns(job.input, width) && HoldsRuns(job.bias, width) && HoldsRuns(job.output, width);
  const RowGrid shape(job.rows, runs ? width / kLongestRun : width);
  Launch(stream, runs ? AddBiasAndActivateKernel<kLongestRun> : AddBiasAndActivateKernel<1>, shape.grid, shape.block,
         job);
}

void GatherRows(Stream stream, Values source, int source_rows, int width, const int32_t* indices, int count,
                Values output) {
  const RowGrid shape(count, width);
  Launch(stream, GatherRowsKernel, shape.grid, shape.block, source, source_rows, width, indices, output);
}

void GatherColumns(Stream stream, Values source, int rows, int width, const int32_t* order, Values output) {
  const RowGrid shape(rows, width);
  Launch(stream, GatherColumnsKernel, shape.grid, shape.block, source, width, order, output);
}

}  // namespace paddle_infer::cuda
