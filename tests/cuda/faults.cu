// Small programs with one fault each, which the emulation must catch. The first argument names a program, and the
// second a fault; with "none", the program is sound.
#include <cstdio>
#include <map>
#include <string_view>
#include <vector>

#include "cuda/blas.h"
#include "cuda/instructions.cuh"

using namespace paddle_infer::cuda;

extern "C" long cuda_emulation_graph_launches();
extern "C" long cuda_emulation_kernel_launches(const char* part);

namespace {

using Fault = std::string_view;

cudaStream_t stream;

void Require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

template <typename T>
T* NewBuffer(size_t count) {
  void* memory;
  Check(cudaMalloc(&memory, count * sizeof(T)));
  return static_cast<T*>(memory);
}

template <typename T>
T* OnDevice(const std::vector<float>& values) {
  std::vector<T> host(values.size());
  for (size_t i = 0; i < host.size(); ++i) Narrow(values[i], &host[i]);
  T* const buffer = NewBuffer<T>(host.size());
  Upload(stream, buffer, host.data(), host.size() * sizeof(T));
  return buffer;
}

void Expect(const float* results, const std::vector<float>& expected) {
  std::vector<float> host(expected.size());
  Download(stream, host.data(), results, host.size() * sizeof(float));
  Require(host == expected, "wrong result");
}

// Small, so that their products and sums are exact.
std::vector<float> Integers(int count, unsigned seed) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<int>((seed = seed * 1664525 + 1013904223) >> 28) - 8;
  return values;
}

// left [m, k] x the transpose of right [n, k]
std::vector<float> PlainProduct(const std::vector<float>& left, const std::vector<float>& right, size_t k) {
  const size_t m = left.size() / k, n = right.size() / k;
  std::vector<float> sums(m * n);
  for (size_t i = 0; i < sums.size(); ++i) {
    for (size_t j = 0; j < k; ++j) sums[i] += left[i / n * k + j] * right[i % n * k + j];
  }
  return sums;
}

constexpr int kThreads = 64;

// Every thread ends with 1.
template <typename T>
__global__ void PassValues(Fault fault, float* results) {
  __shared__ T values[kThreads];
  alignas(16) __shared__ T of_lanes[kThreads];
  const int thread = threadIdx.x;
  if (fault == "early-exit" && thread == 5) return;
  if (fault != "unwritten-shared" || blockIdx.x == 0) values[thread] = 1;
  if (fault == "divergent-barrier" && thread < 7) {
    __syncthreads();
  } else if (fault == "missing-barrier") {
    __syncwarp();
  } else {
    __syncthreads();
  }
  const T* const volatile hidden = values;
  float value = hidden[fault == "shared-overrun" ? thread + 1 : kThreads - 1 - thread];
  if (fault == "divergent-shuffle" && thread % 2) {
    value = __shfl_xor_sync(kAllLanes, value, 1);
  } else {
    value = __shfl_xor_sync(kAllLanes, value, 1);
  }

  of_lanes[thread] = value;
  if (fault != "missing-warp-barrier") __syncwarp();
  value = of_lanes[thread ^ 1];

  if (fault == "misaligned-vector") value = reinterpret_cast<const float4*>(of_lanes + thread % 2)->x;
  if (fault != "unwritten-output") results[blockIdx.x * kThreads + thread + (fault == "global-overrun")] = value;
}

void Threads(Fault fault) {
  float* const results = NewBuffer<float>(2 * kThreads);
  const dim3 grid(2, fault == "tall-grid" ? 65536 : 1);
  Launch(fault == "default-stream" ? nullptr : stream, PassValues<float>, grid, kThreads, fault, results);
  if (fault == "host-read") std::printf("%f\n", *results);
  Expect(results, std::vector<float>(2 * kThreads, 1));
}

// Each thread copies a quad in each of two groups, and adds those of a thread in the other warp. The second quad is
// zeros, from beyond the source.
__global__ void CopyQuads(Fault fault, float* source, float* results) {
  const int thread = threadIdx.x, other = kThreads - 1 - thread;
  float* const first = fault == "global-target" ? results : static_cast<float*>(DynamicShared());
  float* const second = first + 4 * kThreads;
  if (fault != "unwritten-shared" || blockIdx.x == 0) {
    CopyAsync(first + 4 * thread + (fault == "misaligned-target"),
              source + 4 * thread + (fault == "misaligned-source"));
  }
  CommitCopies();
  CopyAsync(second + 4 * thread, source + 4 * (kThreads + thread), fault == "source-overrun");
  if (fault != "missing-commit") CommitCopies();
  if (fault == "changed-source") source[4 * thread] += 1;
  if (fault == "written-target") first[4 * thread] = 0;

  if (fault == "group-left-open") {
    WaitForCopies<2>();
  } else if (fault != "missing-wait") {
    WaitForCopies<1>();
  }
  if (fault != "missing-barrier") __syncthreads();
  const float value = first[4 * other + 3];

  if (fault != "missing-last-barrier") __syncthreads();
  WaitForCopies<0>();
  CopyAsync(first + 4 * thread, source + 4 * thread);  // The same bytes again, so only a spoiled target can show.
  CommitCopies();
  __syncthreads();
  results[blockIdx.x * kThreads + thread] = value + second[4 * other + 3];
  if (fault != "never-finished") WaitForCopies<0>();
}

void Copies(Fault fault) {
  const std::vector<float> source = Integers(4 * kThreads, 1);
  float* const results = NewBuffer<float>(2 * 4 * kThreads);
  const size_t bytes = 2 * source.size() * sizeof(float) - (fault == "shared-overrun" ? 16 : 0);
  const SharedKernel<Fault, float*, float*> kernel = {CopyQuads, kThreads, bytes};
  Launch(stream, kernel, 2, fault, OnDevice<float>(source), results);
  std::vector<float> expected(2 * kThreads);
  for (int i = 0; i < 2 * kThreads; ++i) expected[i] = source[4 * (kThreads - 1 - i % kThreads) + 3];
  Expect(results, expected);
}

__global__ void UseLastFloat(size_t bytes, float* result) {
  volatile float* const last = static_cast<float*>(DynamicShared()) + bytes / sizeof(float) - 1;
  *last = 1;
  *result = *last;
}

void SharedLimits(Fault fault) {
  float* const result = NewBuffer<float>(1);
  const auto launch = [&](size_t bytes, size_t used) {
    const cudaLaunchConfig_t config = {1, 1, bytes, stream};
    FillWithZeros(stream, result, sizeof(float));
    Check(cudaLaunchKernelEx(&config, UseLastFloat, used, result));
    Expect(result, {1});
  };
  constexpr int kUsual = 48 << 10, kMost = 99 << 10;
  launch(kUsual + (fault == "limit-not-raised"), kUsual);
  Check(cudaFuncSetAttribute(UseLastFloat, cudaFuncAttributeMaxDynamicSharedMemorySize, kMost + (fault == "too-much")));
  launch(kMost + (fault == "above-own-limit"), kMost + (fault == "overrun" ? sizeof(float) : 0));
}

constexpr int kSide = 16;

// sums = left x the transpose of right, all square. With `by_columns`, the right one is stored as its transpose.
template <typename T>
__global__ void MultiplySquares(Fault fault, const T* left, const T* right, bool by_columns, float* sums) {
  alignas(16) __shared__ T tiles[2][kSide + 1][kSide];
  const int lane = threadIdx.x;
  for (int i = lane; i < kSide * kSide; i += kWarp) {
    tiles[0][i / kSide][i % kSide] = left[i];
    (by_columns ? tiles[1][i % kSide][i / kSide] : tiles[1][i / kSide][i % kSide]) = right[i];
  }
  if (fault != "missing-warp-barrier") __syncwarp();

  uint32_t a[4], b[4];
  const T* const row = fault == "global-row" ? left : &tiles[0][lane % 16][lane / 16 * 8];
  LoadMatrices(a, row + (fault == "misaligned-row" ? 4 : 0));
  if (by_columns) {
    LoadMatricesTransposed(b, &tiles[1][lane % 16][lane / 16 * 8]);
  } else {
    LoadMatrices(b, &tiles[1][lane / 16 * 8 + lane % 8][lane / 8 % 2 * 8]);
  }
  if (fault == "absent-lane" && lane == 31) return;
  for (int half = 0; half < 2; ++half) {
    float c[4] = {};
    if (fault == "divergent-mma" && lane % 2) {
      Mma<T>(c, a, b[2 * half], b[2 * half + 1]);
    } else {
      Mma<T>(c, a, b[2 * half], b[2 * half + 1]);
    }
    for (int i = 0; i < 4; ++i) sums[(lane / 4 + i / 2 * 8) * kSide + half * 8 + lane % 4 * 2 + i % 2] = c[i];
  }
}

template <typename T>
void MultiplyAs(Fault fault) {
  const auto multiply = [&](const std::vector<float>& left, const std::vector<float>& right, bool by_columns) {
    float* const sums = NewBuffer<float>(kSide * kSide);
    Launch(stream, MultiplySquares<T>, 1, kWarp, fault, OnDevice<T>(left), OnDevice<T>(right), by_columns, sums);
    return sums;
  };
  std::vector<float> left = Integers(kSide * kSide, 1), right = Integers(kSide * kSide, 2);
  for (const bool by_columns : {false, true})
    Expect(multiply(left, right, by_columns), PlainProduct(left, right, kSide));

  // Each sum is 1 - 2^-28 or its negative, which rounding to nearest would make whole.
  left = right = std::vector<float>(kSide * kSide);
  std::vector<float> truncated;
  for (int i = 0; i < kSide; ++i) {
    const float sign = i % 2 ? -1 : 1;
    left[i * kSide] = sign, left[i * kSide + 1] = -sign * 0x1p-14f;
    right[i * kSide] = 1, right[i * kSide + 1] = 0x1p-14f;
    truncated.insert(truncated.end(), kSide, sign * (1 - 0x1p-24f));
  }
  Expect(multiply(left, right, false), truncated);
}

void TensorCores(Fault fault) {
  MultiplyAs<__half>(fault);
  MultiplyAs<__nv_bfloat16>(fault);
}

struct Addend {
  float value;
};

__global__ void Add(Addend addend, float* target) { *target += addend.value; }

// The graph computes values[1] = values[0] + 1 and values[2] = 2.
void Graphs(Fault fault) {
  float* const values = OnDevice<float>({10, 20, 30});
  const Graph graph([&](Stream capturing) {
    Require(IsCapturing(capturing) && !IsCapturing(stream), "the wrong stream captures");
    CopyOnDevice(capturing, values + 1, values, sizeof(float));
    FillWithZeros(capturing, values + 2, sizeof(float));
    for (Addend addend = {1}; addend.value <= 2; ++addend.value) {
      Launch(fault == "other-stream" ? stream : capturing, Add, 1, 1, addend, values + static_cast<int>(addend.value));
    }
    if (fault == "sync") Synchronize(capturing);
    if (fault == "ignored-sync") cudaStreamSynchronize(stream);
  });
  Expect(values, {10, 20, 30});
  if (fault == "freed-buffer") cudaFree(values);
  graph.Launch(stream);
  Expect(values, {10, 11, 2});
  Launch(stream, Add, 1, 1, Addend{5}, values);
  graph.Launch(stream);
  Expect(values, {15, 16, 2});
  Require(cuda_emulation_graph_launches() == 2 && cuda_emulation_kernel_launches("Addend") == 5 &&
              cuda_emulation_kernel_launches("Absent") == 0,
          "wrong counts");
}

void Cublas(Fault fault) {
  constexpr int kRows = 3, kOutputs = 5, kInputs = 19, kWorkspaceBytes = 1024;
  const std::vector<float> input = Integers(kRows * kInputs, 1), matrix = Integers(kOutputs * kInputs, 2);
  float* const output = NewBuffer<float>(kRows * kOutputs - (fault == "output-overrun"));
  DenseProduct product = {kRows,
                          kOutputs,
                          kInputs,
                          {OnDevice<__half>(input), fault == "mixed-types" ? Element::kBFloat16 : Element::kFloat16},
                          {OnDevice<__half>(matrix), Element::kFloat16},
                          {output, Element::kFloat32},
                          kOutputs - (fault == "short-stride")};
  const Blas::Workspace workspace = {NewBuffer<char>(kWorkspaceBytes), kWorkspaceBytes};
  if (fault == "input-in-workspace") {
    CopyOnDevice(stream, workspace.memory, product.input.data, input.size() * sizeof(__half));
    product.input.data = workspace.memory;
  }
  if (fault == "misaligned-workspace") {
    void* handle;
    reinterpret_cast<int (*)(void**)>(FindBlasFunction("cublasCreate_v2"))(&handle);
    const auto set = reinterpret_cast<int (*)(void*, void*, size_t)>(FindBlasFunction("cublasSetWorkspace_v2"));
    Require(set(handle, static_cast<char*>(workspace.memory) + 128, 512) == 0, "the workspace is refused");
  }

  Blas blas;
  if (fault != "first-use-in-capture") {
    blas.Multiply(stream, workspace, product);
    Expect(output, PlainProduct(input, matrix, kInputs));
  }
  FillWithZeros(stream, output, kRows * kOutputs * sizeof(float));
  const Graph graph([&](Stream capturing) { blas.Multiply(capturing, workspace, product); });
  Expect(output, std::vector<float>(kRows * kOutputs));
  graph.Launch(stream);
  Expect(output, PlainProduct(input, matrix, kInputs));
}

}  // namespace

int main(int, char** arguments) try {
  const std::map<std::string_view, void (*)(Fault)> programs = {
      {"threads", Threads},          {"copies", Copies}, {"shared-limits", SharedLimits},
      {"tensor-cores", TensorCores}, {"graphs", Graphs}, {"cublas", Cublas}};
  Check(cudaStreamCreate(&stream));
  programs.at(arguments[1])(arguments[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
