// What the tensor-core kernels for prefill and decoding share: the copying of cache blocks, and a warp's step through
// some keys with an online softmax. Its scores, weights and outputs stay in registers. It has not run on a GPU.
#pragma once

#include "cuda/attention_pass.cuh"

namespace paddle_infer::cuda::attention {

constexpr int kMmaRows = 16;
constexpr int kCopyElements = 8;  // In one asynchronous copy.

// A row in shared memory. Its 16 spare bytes make neighbouring rows start in different banks.
template <typename T, int kWidth>
struct alignas(16) SharedRow {
  T at[kWidth + kCopyElements];
};

// Starts to copy rows, which kThreads share. Rows that are not real become zeros, as do the columns from `columns` on.
template <int kRows, int kThreads, typename T, int kWidth, typename Source>
__device__ __forceinline__ void FetchRows(SharedRow<T, kWidth>* rows, int columns, int thread,
                                          const Source& source_of) {
  constexpr int kRowThreads = kWidth % 64 == 0 ? 8 : 4, kRowsAtOnce = kThreads / kRowThreads;
  static_assert(kRows % kRowsAtOnce == 0 && kWidth % (kRowThreads * kCopyElements) == 0);
#pragma unroll
  for (int first_row = 0; first_row < kRows; first_row += kRowsAtOnce) {
    const int row = first_row + static_cast<unsigned>(thread) / kRowThreads;
    const auto [source, real] = source_of(row);
#pragma unroll
    for (int first = 0; first < kWidth; first += kRowThreads * kCopyElements) {
      const int column = first + static_cast<unsigned>(thread) % kRowThreads * kCopyElements;
      CopyAsync(&rows[row].at[column], source + column, real && column < columns);
    }
  }
}

template <typename T>
struct RowSource {
  const T* first;
  bool real;
};

// The cache blocks of one sequence and KV head.
template <typename T>
struct CacheReader {
  // What the table says of the block that starts at key `start`, unchecked. Past the last key, no block.
  __device__ int BlockAt(int start) const { return start < keys.end ? table[start / kBlockTokens] : -1; }

  template <int kThreads, int kWidth>
  __device__ __forceinline__ void FetchKeys(SharedRow<T, kWidth>* rows, int start, int block, int thread) const {
    Fetch<kThreads>(rows, start, block, 0, 0, thread);
  }

  template <int kThreads, int kWidth>
  __device__ __forceinline__ void FetchValues(SharedRow<T, kWidth>* rows, int start, int block, int first_column,
                                              int thread) const {
    Fetch<kThreads>(rows, start, block, pass.BlockElements(), first_column, thread);
  }

  // Rows outside `keys` become zeros: the cache may hold NaN there, which a weight of zero would not hide.
  template <int kThreads, int kWidth>
  __device__ __forceinline__ void Fetch(SharedRow<T, kWidth>* rows, int start, int block, int offset, int first_column,
                                        int thread) const {
    const bool exists = pass.HasBlock(block);
    const T* const first =
        static_cast<const T*>(pass.cache.data) + pass.KeysIndex(exists ? block : 0, kv_head) + offset + first_column;
    FetchRows<kBlockTokens, kThreads>(rows, pass.padded_size - first_column, thread, [&](int row) {
      return RowSource<T>{first + row * pass.padded_size, exists && Contains(keys, start + row)};
    });
  }

  const Pass& pass;
  const int32_t* table;
  int kv_head;
  Range keys;
};

// One query's attention to some of its keys. Such parts can be merged, and dividing by the total finishes one.
template <int kColumns>
struct alignas(16) Partial {
  float sums[kColumns];
  float largest;   // Of the scores, to which the weights are relative.
  float total;     // Of the weights.
  float spare[6];  // Neighbouring rows start 8 banks apart.
};

// `index` is that of the head's first output.
__device__ inline void WriteOutputs(const Pass& pass, size_t index, int column, Run<kLongestRun> sums, float total) {
  if (column >= pass.shape.head_size) return;
  const float share = 1 / total;
  for (float& sum : sums.at) sum *= share;
  WriteRunWithin(pass.output, index + column, sums, pass.shape.head_size - column, pass.output_holds_runs);
}

// A warp's 16 * kTiles queries, which take kKeys keys a step and keep kColumns of their outputs. A lane has the rows
// lane / 4 + 8r, and of every 8 keys or outputs the pair lane % 4.
template <typename T, int kDepth, int kColumns, int kTiles, int kKeys>
class WarpAttention {
 public:
  __device__ __forceinline__ WarpAttention() {
#pragma unroll
    for (float& largest : largest_) largest = kNoScore;
  }

  // Starts the products with the keys from `start` on, at their position bias, which is loaded straight into place.
  template <typename Bias>
  __device__ __forceinline__ void Start(const Pass& pass, int start, const Bias& bias_of) {
    const int first = start + threadIdx.x % 4 * 2;
    if (pass.position_bias) {
      ForEachScore([&](int r, int key, float& score) { score = pass.BiasAt(bias_of(Row(r)), first + key); });
    } else {
      ForEachScore([&](int, int, float& score) { score = 0; });
    }
  }

  __device__ __forceinline__ void Score(const SharedRow<T, kDepth>* queries, const SharedRow<T, kDepth>* keys) {
    const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      uint32_t left[kTiles][4];
#pragma unroll
      for (int m = 0; m < kTiles; ++m) LoadMatrices(left[m], &queries[m * kMmaRows + lane % 16].at[k + lane / 16 * 8]);
#pragma unroll
      for (int n = 0; n < kKeys / 8; n += 2) {
        uint32_t right[4];
        LoadMatrices(right, &keys[8 * n + lane / 16 * 8 + lane % 8].at[k + lane / 8 % 2 * 8]);
#pragma unroll
        for (int m = 0; m < kTiles; ++m) {
          Mma<T>(scores_[m][n], left[m], right[0], right[1]);
          Mma<T>(scores_[m][n + 1], left[m], right[2], right[3]);
        }
      }
    }
  }

  // Turns the products with the keys from `start` on into weights. Every row sees the keys `common`.
  template <typename Visible>
  __device__ __forceinline__ void Weigh(const Scorer& scorer, int start, Range common, const Visible& visible_to) {
    if (scorer.caps()) {
      ForEachScore([&](int, int, float& score) { score = scorer.Capped(score); });
    } else {
      ForEachScore([&](int, int, float& score) { score = scorer.Uncapped(score); });
    }
    if (start < common.begin || start + kKeys > common.end) {
      Range visible[kRows];
      const int first = start + threadIdx.x % 4 * 2;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Range keys = visible_to(Row(r));
        visible[r] = {keys.begin - first, keys.end - first};
      }
      ForEachScore([&](int r, int key, float& score) { score = Contains(visible[r], key) ? score : -INFINITY; });
    }

    float next[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) next[r] = largest_[r];
    ForEachScore([&](int r, int, float& score) { next[r] = fmaxf(next[r], score); });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      next[r] = fmaxf(next[r], __shfl_xor_sync(kAllLanes, next[r], 1));
      next[r] = fmaxf(next[r], __shfl_xor_sync(kAllLanes, next[r], 2));
      const float decay = FastExp2(largest_[r] - next[r]);
      largest_[r] = next[r];
      totals_[r] *= decay;
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i) sums_[r / 2][i / 2][r % 2 * 2 + i % 2] *= decay;
    }
    ForEachScore([&](int r, int, float& score) { totals_[r] += score = FastExp2(score - largest_[r]); });
  }

  // The block that starts at key `start` is outside the cache, so the rows that see it get NaN.
  template <typename Visible>
  __device__ __forceinline__ void Spoil(int start, const Visible& visible_to) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Range keys = visible_to(Row(r));
      if (keys.begin < start + kBlockTokens && start < keys.end) totals_[r] = NAN;
    }
  }

  __device__ __forceinline__ void AddValues(const SharedRow<T, kColumns>* values) {
    const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      // Two neighbouring results of an MMA lie in the lanes exactly as the next one's left operand does.
      uint32_t left[kTiles][4];
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const float (&weights)[4] = scores_[i / 4][2 * k + i % 4 / 2];
        left[i / 4][i % 4] = RoundPair<T>(weights[i % 2 * 2], weights[i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int n = 0; n < kColumns / 8; n += 2) {
        uint32_t right[4];
        LoadMatricesTransposed(right, &values[16 * k + lane % 16].at[8 * n + lane / 16 * 8]);
#pragma unroll
        for (int m = 0; m < kTiles; ++m) {
          Mma<T>(sums_[m][n], left[m], right[0], right[1]);
          Mma<T>(sums_[m][n + 1], left[m], right[2], right[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void WriteTo(Partial<kColumns>* rows) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Partial<kColumns>& row = rows[Row(r)];
#pragma unroll
      for (int n = 0; n < kColumns / 8; ++n) {
        const float (&sums)[4] = sums_[r / 2][n];
        WriteRun<2>(&row.sums[8 * n + threadIdx.x % 4 * 2], {{sums[r % 2 * 2], sums[r % 2 * 2 + 1]}});
      }
      float total = totals_[r] + __shfl_xor_sync(kAllLanes, totals_[r], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (threadIdx.x % 4 == 0) WriteRun<2>(&row.largest, {{largest_[r], total}});
    }
  }

 private:
  static constexpr int kRows = 2 * kTiles;  // Of a lane.

  __device__ static int Row(int r) { return 8 * r + threadIdx.x % kWarp / 4; }

  // Calls body(r, key, score). The key counts from the lane's first one.
  template <typename Body>
  __device__ __forceinline__ void ForEachScore(const Body& body) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) body(r, i / 2 * 8 + i % 2, scores_[r / 2][i / 2][r % 2 * 2 + i % 2]);
    }
  }

  float scores_[kTiles][kKeys / 8][4];
  float sums_[kTiles][kColumns / 8][4] = {};
  float largest_[kRows];
  float totals_[kRows] = {};  // Of this lane's keys.
};

}  // namespace paddle_infer::cuda::attention
