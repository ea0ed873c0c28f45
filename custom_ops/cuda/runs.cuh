// Neighbouring numbers that one instruction loads or stores.
#pragma once

#include "cuda/common.cuh"

namespace paddle_infer::cuda {

template <int kCount, typename T = float>
struct alignas(kCount * sizeof(T)) Run {
  T at[kCount];
};

constexpr int kLongestRun = 4;

// Whether rows of `width` can be cut into aligned runs of the longest kind. Absent values can.
inline bool HoldsRuns(const Values& values, int width) {
  return width % kLongestRun == 0 &&
         reinterpret_cast<uintptr_t>(values.data) % (kLongestRun * BytesOf(values.element)) == 0;
}
inline bool HoldsRuns(const float* values, int width) { return HoldsRuns(Values{const_cast<float*>(values)}, width); }
inline bool HoldsRuns(const Norm& norm, int width) {
  return HoldsRuns(norm.weight, width) && HoldsRuns(norm.bias, width);
}

template <int kCount, typename T>
__device__ Run<kCount> ReadRun(const T* source) {
  const Run<kCount, T> stored = *reinterpret_cast<const Run<kCount, T>*>(source);
  Run<kCount> run;
  for (int i = 0; i < kCount; ++i) run.at[i] = Widen(stored.at[i]);
  return run;
}

template <int kCount, typename T>
__device__ void WriteRun(T* target, const Run<kCount>& run) {
  Run<kCount, T> stored;
  for (int i = 0; i < kCount; ++i) Narrow(run.at[i], &stored.at[i]);
  *reinterpret_cast<Run<kCount, T>*>(target) = stored;
}

template <int kCount>
__device__ Run<kCount> ReadRun(const Values& values, size_t index) {
  if (values.element == Element::kFloat32) return ReadRun<kCount>(static_cast<const float*>(values.data) + index);
  if (values.element == Element::kFloat16) return ReadRun<kCount>(static_cast<const __half*>(values.data) + index);
  return ReadRun<kCount>(static_cast<const __nv_bfloat16*>(values.data) + index);
}

template <int kCount>
__device__ void WriteRun(const Values& values, size_t index, const Run<kCount>& run) {
  if (values.element == Element::kFloat32) return WriteRun(static_cast<float*>(values.data) + index, run);
  if (values.element == Element::kFloat16) return WriteRun(static_cast<__half*>(values.data) + index, run);
  WriteRun(static_cast<__nv_bfloat16*>(values.data) + index, run);
}

// Writes no more than `room` numbers, which must be positive. `aligned` is what HoldsRuns says of the values.
__device__ inline void WriteRunWithin(const Values& values, size_t index, const Run<kLongestRun>& run, int room,
                                      bool aligned) {
  if (aligned) return WriteRun(values, index, run);
#pragma unroll
  for (int i = 0; i < kLongestRun; ++i) {
    if (i < room) Write(values, index + i, run.at[i]);
  }
}

template <int kCount>
__device__ Run<kCount> Plus(Run<kCount> run, const float* optional, size_t index) {
  if (!optional) return run;
  const Run<kCount> other = ReadRun<kCount>(optional + index);
  for (int i = 0; i < kCount; ++i) run.at[i] += other.at[i];
  return run;
}

__device__ inline float NotANumber() { return __uint_as_float(0x7fc00000u); }

// For kernels with no loop: block (x, y) has the y-th stretch of row x. Only x may exceed 65,535.
struct RowGrid {
  RowGrid(int rows, int threads_per_row)
      : block(Min(256, RoundUp(Max(threads_per_row, 1), kWarp))), grid(rows, CeilDiv(threads_per_row, block.x)) {}

  dim3 block;
  dim3 grid;
};

__device__ inline int ThreadInRow() { return blockIdx.y * blockDim.x + threadIdx.x; }

}  // namespace paddle_infer::cuda
