// The weight-only product.
//
// A block takes a panel, or a slice of its outputs, and up to 8 rows. It keeps a chunk of those rows' inputs in shared
// memory as float32, while its threads share out the panel's lines. Which thread adds which line depends only on the
// matrix, so a row's result has the same bits whatever rows come with it.
#include "cuda/pieces.cuh"
#include "cuda/products.h"

namespace paddle_infer::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kMostBlockRows = 8;
constexpr int kWantedBlocks = 256;   // About two for each multiprocessor of a large card.
constexpr int kNarrowestSlice = 2;   // In pieces: memory is read in sectors of 32 bytes.
constexpr int kStagedFloats = 8192;  // At most.

struct PackedProduct {
  PackedMatrix matrix;
  Values input;
  bool input_holds_runs;
  int rows;
  int slice_pieces;  // Of each line, for one block. A power of two.
  float* output;
};

template <int kRows>
struct Chunk {
  static constexpr int kInputs = Min(4096, kStagedFloats / kRows);
  static_assert(kInputs % (kThreads * kLongestRun) == 0);

  // All loads are issued before the first is waited for.
  template <typename T>
  __device__ void FillByRuns(const T* source, int rows, int width, int count) {
    constexpr int kSteps = kInputs / (kThreads * kLongestRun);
    using Stored = Run<kLongestRun, T>;
    Stored loaded[kRows * kSteps];
#pragma unroll
    for (int i = 0; i < kRows * kSteps; ++i) {
      const int row = i / kSteps, column = (i % kSteps * kThreads + threadIdx.x) * kLongestRun;
      loaded[i] = {};
      if (row < rows && column < count) loaded[i] = *reinterpret_cast<const Stored*>(source + row * width + column);
    }
#pragma unroll
    for (int i = 0; i < kRows * kSteps; ++i) {
      Run<kLongestRun> run;
      for (int k = 0; k < kLongestRun; ++k) run.at[k] = Widen(loaded[i].at[k]);
      WriteRun(&values[i / kSteps][(i % kSteps * kThreads + threadIdx.x) * kLongestRun], run);
    }
  }

  // What lies past the last row or input becomes zeros, as far as the end of its tile.
  __device__ void Fill(const PackedProduct& job, int first_row, int first_input) {
    const int width = job.matrix.inputs, rows = job.rows - first_row, count = width - first_input;
    const size_t start = static_cast<size_t>(first_row) * width + first_input;
    const void* data = job.input.data;
    if (!job.input_holds_runs) {
      const int padded = job.matrix.groups * kGroup - first_input;
#pragma unroll 1
      for (int row = 0; row < kRows; ++row) {
#pragma unroll 1
        for (int column = threadIdx.x; column < kInputs && column < padded; column += kThreads) {
          values[row][column] = row < rows && column < count ? Read(job.input, start + row * width + column) : 0;
        }
      }
    } else if (job.input.element == Element::kFloat32) {
      FillByRuns(static_cast<const float*>(data) + start, rows, width, count);
    } else if (job.input.element == Element::kFloat16) {
      FillByRuns(static_cast<const __half*>(data) + start, rows, width, count);
    } else {
      FillByRuns(static_cast<const __nv_bfloat16*>(data) + start, rows, width, count);
    }
  }

  alignas(16) float values[kRows][kInputs];
};

// `line` counts from the start of the chunk.
template <typename P, int kRows>
__device__ void Accumulate(const P& piece, int line, const Chunk<kRows>& chunk, float (&sums)[kRows][P::kOutputs]) {
#pragma unroll
  for (int run = 0; run < P::kRuns; ++run) {
    Run<P::kRunLength> weights[P::kOutputs];
#pragma unroll
    for (int output = 0; output < P::kOutputs; ++output) weights[output] = piece.Weights(output, run);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto inputs = ReadRun<P::kRunLength>(&chunk.values[row][P::FirstInput(line, run)]);
#pragma unroll
      for (int output = 0; output < P::kOutputs; ++output) {
        float& sum = sums[row][output];
        for (int i = 0; i < P::kRunLength; ++i) sum = fmaf(weights[output].at[i], inputs.at[i], sum);
      }
    }
  }
}

template <Format kFormat, int kRows>
__global__ void __launch_bounds__(kThreads, 2) MultiplyPackedKernel(const PackedProduct job) {
  using P = Piece<kFormat>;
  constexpr int kChunkLines = Chunk<kRows>::kInputs / P::kInputs;
  static_assert(kChunkLines % (kThreads / kNarrowestSlice) == 0, "a thread's lines must not depend on the chunks");
  // For each thread; 4 is 16 KB for a block. With the most rows, int4 waits for arithmetic and is short of registers.
  constexpr int kLoadsInFlight = kFormat == Format::kInt4 && kRows == kMostBlockRows ? 1 : 4;
  __shared__ Chunk<kRows> chunk;
  __shared__ float of_warps[kWarps][kRows][kPanel];

  // Blocks that read the same panel are neighbours, so they run together and all but one find it in the cache.
  const PackedMatrix& matrix = job.matrix;
  const unsigned row_blocks = (job.rows + kRows - 1) / kRows, across = job.slice_pieces;
  const unsigned slice = blockIdx.x / row_blocks;
  const int first_row = blockIdx.x % row_blocks * kRows;
  const int panel = slice * across / P::kPerLine, first_place = slice * across % P::kPerLine;
  const uint8_t* const tiles = matrix.Panel(panel);
  const int place = first_place + threadIdx.x % across, step = kThreads / across;
  const int lines = matrix.groups * P::kLinesPerTile;

  float sums[kRows][P::kOutputs] = {};
  for (int begin = 0; begin < lines; begin += kChunkLines) {
    const int end = begin + kChunkLines < lines ? begin + kChunkLines : lines;
    int line = begin + threadIdx.x / across;
    // The first weights are on their way while the inputs are staged, and each is replaced as soon as it is used.
    P pieces[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (line + i * step < end) pieces[i] = P::Load(tiles, line + i * step, place);
    }
    if (begin > 0) __syncthreads();
    chunk.Fill(job, first_row, begin * P::kInputs);
    __syncthreads();
#pragma unroll 1
    while (line < end) {
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, line += step) {
        const P piece = pieces[i];
        const int ahead = line + kLoadsInFlight * step;
        if (ahead < end) pieces[i] = P::Load(tiles, ahead, place);
        if (line < end) Accumulate(piece, line - begin, chunk, sums);
      }
    }
  }

  const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const bool warp_has_lines = static_cast<int>(warp * kWarp / across) < lines;
#pragma unroll 1
  for (unsigned distance = kWarp / 2; warp_has_lines && distance >= across; distance /= 2) {
#pragma unroll
    for (int i = 0; i < kRows * P::kOutputs; ++i) {
      float& sum = sums[i / P::kOutputs][i % P::kOutputs];
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
  }
  if (lane < across) {
#pragma unroll
    for (int i = 0; i < kRows * P::kOutputs; ++i) {
      of_warps[warp][i / P::kOutputs][lane * P::kOutputs + i % P::kOutputs] = sums[i / P::kOutputs][i % P::kOutputs];
    }
  }
  __syncthreads();

  static_assert(kRows <= kWarps, "a warp finishes each row");
  const int row = first_row + warp, column = first_place * P::kOutputs + lane;
  if (warp >= kRows || row >= job.rows || lane >= across * P::kOutputs) return;
  const int plain_row = matrix.PlainRow(panel, column);
  if (plain_row < 0) return;
  float sum = 0;
  for (int each = 0; each < kWarps; ++each) sum += of_warps[each][warp][lane];
  if (kFormat == Format::kInt8) sum *= matrix.Int8Scales(panel)[column];
  job.output[static_cast<size_t>(row) * matrix.outputs * matrix.halves + plain_row] = sum;
}

// Narrower slices give a matrix with few outputs enough blocks, for as long as each thread keeps two pieces.
template <typename P>
int SlicePieces(const Matrix& matrix) {
  const int lines = GroupCount(matrix) * P::kLinesPerTile;
  int pieces = P::kPerLine;
  while (pieces > kNarrowestSlice && PanelCount(matrix) * (P::kPerLine / pieces) < kWantedBlocks &&
         lines * (pieces / 2) >= 2 * kThreads) {
    pieces /= 2;
  }
  return pieces;
}

template <Format kFormat, int kRows>
void LaunchProduct(Stream stream, Values input, int rows, const Matrix& matrix, float* output) {
  const int pieces = SlicePieces<Piece<kFormat>>(matrix);
  const int blocks = PanelCount(matrix) * (Piece<kFormat>::kPerLine / pieces) * CeilDiv(rows, kRows);
  Launch(stream, MultiplyPackedKernel<kFormat, kRows>, blocks, kThreads,
         PackedProduct{PackedMatrix(matrix), input, HoldsRuns(input, matrix.inputs), rows, pieces, output});
}

}  // namespace

void MultiplyPacked(Stream stream, Values input, int rows, const Matrix& matrix, float* output) {
  WithFormat(matrix.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    // Float weights take long enough to arrive that spare rows cost nothing, so fewer kernels are built for them.
    if constexpr (IsQuantized(kFormat)) {
      if (rows == 1) return LaunchProduct<kFormat, 1>(stream, input, rows, matrix, output);
      if (rows == 3 || rows == 4) return LaunchProduct<kFormat, 4>(stream, input, rows, matrix, output);
    }
    if (rows <= 2) return LaunchProduct<kFormat, 2>(stream, input, rows, matrix, output);
    LaunchProduct<kFormat, kMostBlockRows>(stream, input, rows, matrix, output);
  });
}

}  // namespace paddle_infer::cuda
