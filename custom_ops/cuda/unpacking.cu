// Out of the packed layout: a whole matrix, or some rows of an embedding table.
#include "cuda/pieces.cuh"
#include "cuda/unpacking.h"

namespace paddle_infer::cuda {
namespace {

// A piece for each thread. A warp takes two neighbouring pieces of 16 lines, so that it both reads and writes whole
// sectors of 32 bytes, and the transposition needs no shared memory.
template <Format kFormat>
__global__ void UnpackKernel(const PackedMatrix matrix, Values output, bool output_holds_runs) {
  using P = Piece<kFormat>;
  constexpr int kWarpsAcross = P::kPerLine / 2;
  const int panel = blockIdx.x, warp = ThreadInRow() / kWarp, lane = threadIdx.x % kWarp;
  const int line = warp / kWarpsAcross * (kWarp / 2) + lane / 2, place = warp % kWarpsAcross * 2 + lane % 2;
  if (line >= matrix.groups * P::kLinesPerTile) return;
  const P piece = P::Load(matrix.Panel(panel), line, place);
#pragma unroll
  for (int each = 0; each < P::kOutputs * P::kRuns; ++each) {
    const int column = place * P::kOutputs + each / P::kRuns, row = matrix.PlainRow(panel, column);
    const int first = P::FirstInput(line, each % P::kRuns);
    if (row < 0 || first >= matrix.inputs) continue;
    Run<P::kRunLength> weights = piece.Weights(each / P::kRuns, each % P::kRuns);
    if constexpr (kFormat == Format::kInt8) {
      const float scale = matrix.Int8Scales(panel)[column];
      for (float& weight : weights.at) weight *= scale;
    }
    const size_t start = static_cast<size_t>(row) * matrix.inputs + first;
    if constexpr (P::kRunLength == kLongestRun) {
      WriteRunWithin(output, start, weights, matrix.inputs - first, output_holds_runs);
    } else {
#pragma unroll
      for (int i = 0; i < P::kRunLength; ++i) {
        if (first + i < matrix.inputs) Write(output, start + i, weights.at[i]);
      }
    }
  }
}

struct TableReader {
  __device__ float Weight(int row, int input) const {
    if (plain.data) return Read(plain, static_cast<size_t>(row) * packed.inputs + input);
    const int panel = row / kPanel, column = row % kPanel, k = input % kGroup;
    const uint8_t* tile = packed.Panel(panel) + static_cast<size_t>(input / kGroup) * packed.tile_bytes;
    const int level = bits == 8 ? tile[(k / 4 * kPanel + column) * 4 + k % 4] - 128
                                : (tile[(k % 16 / 4 * kPanel + column) * 4 + k % 4] >> (k / 16 * 4) & 15) - 8;
    if (!has_group_scales) return packed.Int8Scales(panel)[column] * level;
    const __half* const scale = reinterpret_cast<const __half*>(tile + kPanel * kGroup * bits / 8) + column;
    return has_offsets ? fmaf(Widen(*scale), level, Widen(scale[kPanel])) : Widen(*scale) * level;
  }

  PackedMatrix packed;
  int bits;
  bool has_group_scales, has_offsets;
  Values plain;  // If the table is not packed.
};

__global__ void LookUpRowsKernel(const Lookup job, const TableReader table) {
  const int width = job.table.inputs, column = ThreadInRow();
  if (column >= width) return;
  const int id = job.ids[blockIdx.x];
  float value = NotANumber();
  if (id >= 0 && id < job.table.outputs) {
    value = table.Weight(id, column) * (job.factors ? job.factors[column] : 1);
  } else if (id < 0 && job.overrides && -1 - id < job.override_rows) {
    value = job.overrides[static_cast<size_t>(-1 - id) * width + column];
  }
  job.output[static_cast<size_t>(blockIdx.x) * width + column] = value;
}

}  // namespace

void Unpack(Stream stream, const Matrix& matrix, Values output) {
  WithFormat(matrix.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    using P = Piece<kFormat>;
    const int pieces = RoundUp(GroupCount(matrix) * P::kLinesPerTile, kWarp / 2) * P::kPerLine;
    const RowGrid shape(PanelCount(matrix), pieces);
    Launch(stream, UnpackKernel<kFormat>, shape.grid, shape.block, PackedMatrix(matrix), output,
           HoldsRuns(output, matrix.inputs));
  });
}

void LookUpRows(Stream stream, const Lookup& job) {
  const Format format = job.table.format;
  const Values plain = {IsQuantized(format) ? nullptr : const_cast<uint8_t*>(job.table.tiles), InputElementOf(format)};
  const RowGrid shape(job.count, job.table.inputs);
  Launch(stream, LookUpRowsKernel, shape.grid, shape.block, job,
         TableReader{PackedMatrix(job.table), ValueBits(format), HasGroupScales(format), HasOffsets(format), plain});
}

}  // namespace paddle_infer::cuda
