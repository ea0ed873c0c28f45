// The weight-only product: quantised weights times bfloat16 rows on tensor cores, straight from the packed layout.
// It has not run on a GPU.
//
// The weights are the MMA's 16-row operand, and the rows its 8-column one, so one row wastes the least. With
// g = lane / 4 and t = lane % 4, a lane takes outputs 4g to 4g + 3 and input quads t and t + 4 of a tile. Those are
// 16 bytes as they are stored, and the MMA may sum its inputs in any order on which both operands agree.
//
// Tensor cores multiply the levels, which bfloat16 holds exactly. The scales are applied to their float32 sums,
// and a group's offset to the sum of its inputs.
//
// Grouped int8 runs in the kernels of uint8, which skip the offsets if the matrix has none.
#include <iterator>
#include <utility>

#include "cuda/activations.cuh"
#include "cuda/instructions.cuh"
#include "cuda/pieces.cuh"
#include "cuda/products.h"

namespace paddle_infer::cuda {
namespace {

using BFloat16 = __nv_bfloat16;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kWarpGroups = 2;  // The tiles of its panel that a warp multiplies in one stage.
constexpr int kMmaRows = 8;
constexpr int kPieceInputs = kPieceBytes / sizeof(BFloat16);
constexpr int kQuad = 4;

struct Job {
  PackedMatrix matrix;
  const BFloat16* input;
  int rows;
  const float* bias;
  Activation activation;
  Values output;
  bool output_holds_runs;
  float* partials;  // [blocks][splits][tile's rows][tile's outputs], if the inputs are split.
  int32_t* counters;
};

// Four levels of one output, as two pairs of bfloat16. A word of nibbles has two such quads; `half` picks one.
template <int kBits>
__device__ __forceinline__ void WidenLevels(uint32_t word, int half, uint32_t& first, uint32_t& second) {
  const auto widen = [half](uint32_t bytes) {
    constexpr uint32_t k128 = 0x43004300u;  // Its fraction's seven bits count ones.
    if constexpr (kBits == 4) {
      constexpr uint32_t kMinus136 = 0xc308c308u;
      return AddBFloat16Pairs(MaskAndFlip(bytes >> 4 * half, 0x000f000fu, k128), kMinus136);
    } else {
      constexpr uint32_t kMinus256 = 0xc380c380u;  // A byte's top bit makes -128 of it.
      return AddBFloat16Pairs(MaskAndFlip(bytes, 0x007f007fu, k128), MaskAndFlip(bytes, 0x00800080u, kMinus256));
    }
  };
  first = widen(__byte_perm(word, 0, 0x4140));
  second = widen(__byte_perm(word, 0, 0x4342));
}

// A tile in shared memory. The pieces of each line are permuted, so that lanes which read together use all banks.
template <Format kFormat>
struct SharedTile {
  static constexpr int kBytes = TileBytes(kFormat);
  static constexpr int kBits = ValueBits(kFormat);
  static constexpr int kRounds = kBits / 4;  // Of a piece for each lane.
  static constexpr bool kHasScales = HasGroupScales(kFormat);
  static constexpr bool kHasOffsets = HasOffsets(kFormat);

  // Of a tile in the matrix. It is a constant in all kernels but uint8's.
  __device__ static int StoredBytes(const PackedMatrix& matrix) {
    return kFormat == Format::kUInt8 ? matrix.tile_bytes : kBytes;
  }

  __device__ static int Place(int line, int piece) { return line * 8 + (piece ^ 2 * line); }

  __device__ __forceinline__ void Fetch(const uint8_t* tile, int bytes, int lane) {
    const uint4* const source = reinterpret_cast<const uint4*>(tile) + lane;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) CopyAsync(&pieces[i * kWarp + Place(lane / 8, lane % 8)], source + i * kWarp);
    const int last_pieces = bytes / kPieceBytes - kRounds * kWarp;  // The scales and the offsets.
    if (lane < last_pieces) CopyAsync(&pieces[kRounds * kWarp + lane], source + kRounds * kWarp);
  }

  // As left operands: [half of the inputs][pair of the lane's outputs].
  __device__ __forceinline__ void Levels(int lane, uint32_t (&levels)[2][2][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 piece = pieces[half % kRounds * kWarp + Place(lane % 4, lane / 4)];
      const uint32_t words[kQuad] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        WidenLevels<kBits>(words[i], half, levels[half][i / 2][i % 2], levels[half][i / 2][2 + i % 2]);
      }
    }
  }

  __device__ const __half* Scales(int lane) const {
    return reinterpret_cast<const __half*>(&pieces[kRounds * kWarp]) + lane / 4 * kQuad;
  }
  __device__ const __half* Offsets(int lane) const { return Scales(lane) + kPanel; }

  uint4 pieces[kBytes / kPieceBytes];
};

// A lane's sums: [8 rows at a time][pair of its outputs][output * 2 + row], for the rows 2t and 2t + 1.
template <int kRows>
using LaneSums = float[kRows / kMmaRows][2][4];

// `inputs` points to the lane's first quad of row g.
template <Format kFormat, int kRows, int kStride>
__device__ __forceinline__ void MultiplyTile(const SharedTile<kFormat>& tile, bool has_offsets, const BFloat16* inputs,
                                             int lane, LaneSums<kRows>& sums) {
  uint32_t levels[2][2][4];
  tile.Levels(lane, levels);
  [[maybe_unused]] Run<kQuad> scales, offsets = {};
  if constexpr (SharedTile<kFormat>::kHasScales) scales = ReadRun<kQuad>(tile.Scales(lane));
  if (has_offsets) offsets = ReadRun<kQuad>(tile.Offsets(lane));
#pragma unroll
  for (int j = 0; j < kRows / kMmaRows; ++j) {
    const uint2* const row = reinterpret_cast<const uint2*>(inputs + j * kMmaRows * kStride);
    const uint2 low = row[0], high = row[kGroup / 2 / kQuad];
    const auto add_products = [&](int pair, float (&target)[4]) {
      Mma<BFloat16>(target, levels[0][pair], low.x, low.y);
      Mma<BFloat16>(target, levels[1][pair], high.x, high.y);
    };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      if constexpr (kFormat == Format::kInt8) {
        add_products(pair, sums[j][pair]);
      } else {
        float products[4] = {};
        add_products(pair, products);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[j][pair][i] = fmaf(products[i], scales.at[2 * pair + i / 2], sums[j][pair][i]);
      }
    }
    if (has_offsets) {
      // With ones for levels, each lane gets the sums of its own two rows.
      constexpr uint32_t kOnes = 0x3f803f80u;
      const uint32_t ones[4] = {kOnes, kOnes, kOnes, kOnes};
      float totals[4] = {};
      Mma<BFloat16>(totals, ones, low.x, low.y);
      Mma<BFloat16>(totals, ones, high.x, high.y);
#pragma unroll
      for (int i = 0; i < 2 * kQuad; ++i) {
        float& sum = sums[j][i / 4][i % 4];
        sum = fmaf(totals[i % 2], offsets.at[i / 2], sum);
      }
    }
  }
}

// Not inlined, so that the activations are compiled once and not for each tile.
__device__ __noinline__ Run<kQuad> ActivateRun(Run<kQuad> run, Activation activation) {
#pragma unroll
  for (float& value : run.at) value = Activate(value, activation);
  return run;
}

// One block's work. Its warps stand side by side over its panels, and behind each other along the inputs.
template <Format kFormat, int kRows, int kOutputs>
struct Block {
  static constexpr int kPanels = kOutputs / kPanel;
  static constexpr int kDepth = kWarps / kPanels;
  static constexpr int kStageGroups = kDepth * kWarpGroups;
  static constexpr int kStageInputs = kStageGroups * kGroup;
  static constexpr int kInputStride = kStageInputs + 16;  // Neighbouring rows start 8 banks apart.
  static constexpr int kQuads = kOutputs / kQuad;

  using Tile = SharedTile<kFormat>;
  struct Stage {
    Tile tiles[kWarps][kWarpGroups];
    BFloat16 inputs[kRows][kInputStride];  // Rows past the last hold anything, and reach only their own sums.
  };
  static constexpr int kStages = Min<int>(4, kMostSharedBytes / sizeof(Stage));
  static_assert(kStages >= 2);

  union Shared {
    Stage stages[kStages];
    Run<kQuad> sums[kRows][kQuads + 1];
  };

  // Blocks that read the same panels are neighbours, so they run together and all but one find them in the cache.
  __device__ explicit Block(const Job& job)
      : job(job),
        shared(*static_cast<Shared*>(DynamicShared())),
        first_row(blockIdx.x % ((job.rows + kRows - 1) / kRows) * kRows),
        rows(Lesser(kRows, job.rows - first_row)),
        first_panel(blockIdx.x / ((job.rows + kRows - 1) / kRows) * kPanels),
        lane(threadIdx.x % kWarp),
        warp(threadIdx.x / kWarp) {}

  __device__ __forceinline__ void Multiply(LaneSums<kRows>& sums) const {
    const PackedMatrix& matrix = job.matrix;
    const int steps = (matrix.groups + kStageGroups - 1) / kStageGroups;
    const int begin = steps * blockIdx.y / gridDim.y, end = steps * (blockIdx.y + 1) / gridDim.y;
    const int panel = first_panel + warp % kPanels, own_group = warp / kPanels * kWarpGroups;
    const int groups = panel < matrix.panels ? matrix.groups : 0;
    const uint8_t* const tiles = matrix.Panel(panel);
    const int tile_bytes = Tile::StoredBytes(matrix);
    const bool has_offsets = Tile::kHasOffsets && tile_bytes == Tile::kBytes;

    const auto fetch = [&](int step) {
      if (step < end) {
        Stage& stage = shared.stages[static_cast<unsigned>(step) % kStages];
#pragma unroll
        for (int k = 0; k < kWarpGroups; ++k) {
          const int group = step * kStageGroups + own_group + k;
          if (group < groups) stage.tiles[warp][k].Fetch(tiles + group * tile_bytes, tile_bytes, lane);
        }
        FetchInputs(step * kStageInputs, stage);
      }
      CommitCopies();
    };
#pragma unroll 1
    for (int step = begin; step < begin + kStages - 1; ++step) fetch(step);
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      WaitForCopies<kStages - 2>();
      __syncthreads();  // This stage has arrived for all, and all are done with the last, which is filled next.
      fetch(step + kStages - 1);
      const Stage& stage = shared.stages[static_cast<unsigned>(step) % kStages];
#pragma unroll
      for (int k = 0; k < kWarpGroups; ++k) {
        if (step * kStageGroups + own_group + k >= groups) break;
        MultiplyTile<kFormat, kRows, kInputStride>(stage.tiles[warp][k], has_offsets,
                                                   &stage.inputs[lane / 4][(own_group + k) * kGroup + lane % 4 * kQuad],
                                                   lane, sums);
      }
    }
  }

  // Inputs past the last become zeros.
  __device__ __forceinline__ void FetchInputs(int first_input, Stage& stage) const {
    constexpr int kRowThreads = kStageInputs / kPieceInputs, kRowsAtOnce = kThreads / kRowThreads;
    const int column = threadIdx.x % kRowThreads * kPieceInputs, width = job.matrix.inputs;
#pragma unroll
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kRowThreads;
      const BFloat16* const source = job.input + static_cast<size_t>(first_row + row) * width + column;
      if (row < rows) CopyAsync(&stage.inputs[row][column], source + first_input, first_input + column < width);
    }
  }

  // Here and for the splits the order is fixed, so that answers repeat.
  __device__ __forceinline__ void AddWarps(const LaneSums<kRows>& sums) const {
#pragma unroll 1
    for (int turn = 0; turn < kDepth; ++turn) {
      __syncthreads();
      if (warp / kPanels != turn) continue;
#pragma unroll
      for (int i = 0; i < 2 * kRows / kMmaRows; ++i) {
        const int j = i / 2, odd = i % 2;
        const Run<kQuad> own = {{sums[j][0][odd], sums[j][0][2 + odd], sums[j][1][odd], sums[j][1][2 + odd]}};
        Run<kQuad>& total = shared.sums[j * kMmaRows + lane % 4 * 2 + odd][warp % kPanels * 8 + lane / 4];
        total = Plus(own, turn > 0 ? total.at : nullptr, 0);
      }
    }
    __syncthreads();
  }

  // True in the one block that is left with the sums of all splits.
  __device__ __forceinline__ bool AddSplits() const {
    const int splits = gridDim.y;
    if (splits == 1) return true;
    Run<kQuad>* const partials = reinterpret_cast<Run<kQuad>*>(job.partials) + blockIdx.x * splits * (kRows * kQuads);
    for (int i = threadIdx.x; i < rows * kQuads; i += kThreads) {
      partials[blockIdx.y * (kRows * kQuads) + i] = shared.sums[i / kQuads][i % kQuads];
    }
    if (!IsLastToArrive(job.counters + blockIdx.x, splits)) return false;
#pragma unroll 1
    for (int i = threadIdx.x; i < rows * kQuads; i += kThreads) {
      Run<kQuad> parts[kMostProductSplits], total = {};
#pragma unroll
      for (int k = 0; k < kMostProductSplits; ++k) parts[k] = k < splits ? partials[k * kRows * kQuads + i] : total;
#pragma unroll
      for (int k = 0; k < kMostProductSplits; ++k) total = Plus(total, parts[k].at, 0);
      shared.sums[i / kQuads][i % kQuads] = total;
    }
    __syncthreads();
    return true;
  }

  // Applies int8's scales, the bias, the activation and the gate.
  __device__ __forceinline__ void Finish() const {
    const PackedMatrix& matrix = job.matrix;
    const int halves = matrix.halves, row_quads = kQuads / halves;
#pragma unroll 1
    for (int i = threadIdx.x; i < rows * row_quads; i += kThreads) {
      const int row = i / row_quads, strip = i % row_quads / 8, quad = i % 8;
      const int first = (first_panel / halves + strip) * kPanel + quad * kQuad;
      if (first >= matrix.outputs) continue;
      const auto read = [&](int half) {
        const int panel = strip * halves + half;
        Run<kQuad> run = shared.sums[row][panel * 8 + quad];
#pragma unroll
        for (int k = 0; k < kQuad; ++k) {
          if constexpr (kFormat == Format::kInt8) run.at[k] *= matrix.Int8Scales(first_panel + panel)[quad * kQuad + k];
          if (job.bias && first + k < matrix.outputs) run.at[k] += job.bias[half * matrix.outputs + first + k];
        }
        return run;
      };
      Run<kQuad> run = read(0);
      if (job.activation != Activation::kNone) run = ActivateRun(run, job.activation);
      if (halves == 2) {
        const Run<kQuad> factors = read(1);
        for (int k = 0; k < kQuad; ++k) run.at[k] *= factors.at[k];
      }
      WriteRunWithin(job.output, static_cast<size_t>(first_row + row) * matrix.outputs + first, run,
                     matrix.outputs - first, job.output_holds_runs);
    }
  }

  const Job& job;
  Shared& shared;
  const int first_row, rows, first_panel, lane, warp;
};

// The grid is [blocks of rows * blocks of outputs, splits]. The most rows leave no registers for a second block.
template <Format kFormat, int kRows, int kOutputs>
__global__ void __launch_bounds__(kThreads, kRows < 64 ? 2 : 1) WeightOnlyKernel(const Job job) {
  const Block<kFormat, kRows, kOutputs> block(job);
  LaneSums<kRows> sums = {};
  block.Multiply(sums);
  block.AddWarps(sums);
  if (block.AddSplits()) block.Finish();
}

template <Format kFormat, size_t... kTiles>
SharedKernel<Job> KernelOf(int tile, std::index_sequence<kTiles...>) {
  const SharedKernel<Job> kernels[] = {
      {WeightOnlyKernel<kFormat, kProductTiles[kTiles].rows, kProductTiles[kTiles].outputs>, kThreads,
       sizeof(typename Block<kFormat, kProductTiles[kTiles].rows, kProductTiles[kTiles].outputs>::Shared)}...};
  return kernels[tile];
}

SharedKernel<Job> KernelOf(Format format, int tile) {
  constexpr auto kTiles = std::make_index_sequence<std::size(kProductTiles)>();
  if (format == Format::kInt8) return KernelOf<Format::kInt8>(tile, kTiles);
  if (format == Format::kInt4) return KernelOf<Format::kInt4>(tile, kTiles);
  if (format == Format::kUInt4) return KernelOf<Format::kUInt4>(tile, kTiles);
  return KernelOf<Format::kUInt8>(tile, kTiles);
}

int BlockCount(const Matrix& matrix, int rows, ProductTile tile) {
  return CeilDiv(rows, tile.rows) * CeilDiv(PanelCount(matrix), tile.outputs / kPanel);
}

}  // namespace

bool CanMultiplyWeightOnly(const Linear& job) {
  return IsQuantized(job.matrix.format) && job.matrix.inputs % kPieceInputs == 0 &&
         reinterpret_cast<uintptr_t>(job.input.data) % kPieceBytes == 0;
}

// These rules are reasoned, not measured. `cuda_check --plans` times the alternatives.
ProductPlan PlanProduct(const Card& card, const Matrix& matrix, int rows) {
  constexpr int kTiles = std::size(kProductTiles), kLeastSplitInputs = 512;
  int tile = 0;
  while (tile + 2 < kTiles && kProductTiles[tile].rows < rows) tile += 2;
  // A wide tile reads the inputs half as often, which pays if it still leaves work for most of the card.
  if (4 * BlockCount(matrix, rows, kProductTiles[tile + 1]) >= 3 * card.multiprocessors) ++tile;
  // Few rows need two blocks on each multiprocessor to keep the memory busy. Many rows make splits dear.
  const int wanted_blocks = card.multiprocessors * (rows <= 32 ? 2 : 1);
  const int splits = wanted_blocks / Max(1, BlockCount(matrix, rows, kProductTiles[tile]));
  return {tile, Max(1, Min(Min(splits, kMostProductSplits), matrix.inputs / kLeastSplitInputs))};
}

void MultiplyWeightOnly(const Resources& resources, const Linear& linear, ProductPlan plan) {
  const ProductTile tile = kProductTiles[plan.tile];
  const int blocks = BlockCount(linear.matrix, linear.rows, tile);
  const int splits = blocks <= kCounters ? plan.splits : 1;
  const Rows partials =
      NewRows(resources, splits > 1 ? blocks * splits * tile.rows : 0, tile.outputs, Element::kFloat32);
  const Job job = {PackedMatrix(linear.matrix),
                   static_cast<const BFloat16*>(linear.input.data),
                   linear.rows,
                   linear.matrix.bias,
                   linear.activation,
                   linear.output,
                   HoldsRuns(linear.output, linear.matrix.outputs),
                   partials.floats(),
                   splits > 1 ? resources.Counters() : nullptr};
  Launch(resources.stream(), KernelOf(linear.matrix.format, plan.tile), dim3(blocks, splits), job);
}

}  // namespace paddle_infer::cuda
