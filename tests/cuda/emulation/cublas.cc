// The few functions of cuBLAS that the ops look up. It is built without sanitizers, for speed, and reaches device
// memory only through memcpy and memset, which AddressSanitizer checks all the same.
#include <algorithm>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/blas.h"
#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "runtime.h"

namespace emulation {
namespace {

// As in cublas_api.h and library_types.h.
enum Status { kSuccess = 0, kNotInitialized = 1, kInvalidValue = 7, kExecutionFailed = 13, kNotSupported = 15 };
enum Type { kFloat32 = 0, kFloat16 = 2, kBFloat16 = 14 };
constexpr int kOpN = 0, kOpC = 2, kCompute32F = 68, kGemmDefault = -1, kDisallowReducedPrecisionReduction = 16;

struct Handle {
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

// Stored by columns.
struct Matrix {
  const void* data;
  int type;
  int stride;
  int rows;
  int columns;

  size_t ElementBytes() const { return type == kFloat32 ? 4 : 2; }
  char* Column(size_t column) const {
    return static_cast<char*>(const_cast<void*>(data)) + column * stride * ElementBytes();
  }
  bool HasLegalStride() const { return stride >= std::max(1, rows); }
  bool IsAligned() const { return reinterpret_cast<uintptr_t>(data) % ElementBytes() == 0; }
};

// Column after column, or row after row.
std::vector<float> Read(const Matrix& matrix, bool by_rows) {
  const size_t rows = matrix.rows, columns = matrix.columns;
  std::vector<float> values(rows * columns), column(rows);
  std::vector<uint16_t> narrow(rows);
  for (size_t j = 0; rows > 0 && j < columns; ++j) {
    if (matrix.type == kFloat32) {
      memcpy(column.data(), matrix.Column(j), rows * sizeof(float));
    } else {
      memcpy(narrow.data(), matrix.Column(j), rows * sizeof(uint16_t));
      for (size_t i = 0; i < rows; ++i) {
        column[i] = matrix.type == kFloat16 ? __half2float({narrow[i]}) : __bfloat162float({narrow[i]});
      }
    }
    for (size_t i = 0; i < rows; ++i) values[by_rows ? i * columns + j : j * rows + i] = column[i];
  }
  return values;
}

void WriteColumn(const Matrix& matrix, int j, const std::vector<float>& column) {
  std::vector<uint16_t> narrow;
  for (size_t i = 0; matrix.type != kFloat32 && i < column.size(); ++i) {
    narrow.push_back(matrix.type == kFloat16 ? __float2half_rn(column[i]).bits : __float2bfloat16_rn(column[i]).bits);
  }
  const void* const source = matrix.type == kFloat32 ? static_cast<const void*>(column.data()) : narrow.data();
  memcpy(matrix.Column(j), source, column.size() * matrix.ElementBytes());
}

float Dot(const float* a, const float* b, int count) {
  constexpr int kParts = 16;
  float parts[kParts] = {};
  int i = 0;
  for (; i + kParts <= count; i += kParts) {
    for (int part = 0; part < kParts; ++part) parts[part] += a[i + part] * b[i + part];
  }
  for (; i < count; ++i) parts[i % kParts] += a[i] * b[i];
  return std::accumulate(parts, parts + kParts, 0.0f);
}

// c = alpha * op(a) x op(b) + beta * c
struct Product {
  Handle settings;
  Matrix a, b, c;
  bool transposes_a, transposes_b;
  float alpha, beta;

  void operator()() const {
    // What cuBLAS may write is spoiled before the operands are read, so that an overlap shows.
    if (settings.workspace_bytes) memset(settings.workspace, 0xff, settings.workspace_bytes);
    const std::vector<float> old = beta != 0 ? Read(c, false) : std::vector<float>();
    for (int j = 0; j < c.columns; ++j) memset(c.Column(j), 0xff, c.rows * c.ElementBytes());

    const std::vector<float> left = Read(a, !transposes_a), right = Read(b, transposes_b);
    const size_t depth = transposes_a ? a.rows : a.columns;
    std::vector<float> column(c.rows);
    for (size_t j = 0; j < static_cast<size_t>(c.columns); ++j) {
      for (size_t i = 0; i < column.size(); ++i) {
        column[i] = alpha * Dot(left.data() + i * depth, right.data() + j * depth, depth);
        if (beta != 0) column[i] += beta * old[j * c.rows + i];
      }
      WriteColumn(c, j, column);
    }
  }
};

// It allocates and waits, which a capture cannot hold.
int Create(Handle** handle) {
  if (Synchronize() != cudaSuccess) return kNotInitialized;
  *handle = new Handle;
  return kSuccess;
}

// The other modes trade precision, and are not emulated.
int SetMathMode(Handle* handle, int mode) {
  if (!handle) return kNotInitialized;
  return mode & ~kDisallowReducedPrecisionReduction ? kInvalidValue : kSuccess;
}

// It drops the workspace, as the real one does.
int SetStream(Handle* handle, cudaStream_t stream) {
  if (!handle) return kNotInitialized;
  *handle = {stream};
  return kSuccess;
}

int SetWorkspace(Handle* handle, void* workspace, size_t bytes) {
  if (!handle) return kNotInitialized;
  if (reinterpret_cast<uintptr_t>(workspace) % 256) return kInvalidValue;
  *handle = {handle->stream, workspace, bytes};
  return kSuccess;
}

int GemmEx(Handle* handle, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a_data, int a_type,
           int lda, const void* b_data, int b_type, int ldb, const void* beta, void* c_data, int c_type, int ldc,
           int compute_type, int algorithm) {
  if (!handle) return kNotInitialized;
  if (std::min({op_a, op_b, m, n, k}) < 0 || std::max(op_a, op_b) > kOpC || !alpha || !beta) return kInvalidValue;
  const Matrix a = {a_data, a_type, lda, op_a == kOpN ? m : k, op_a == kOpN ? k : m};
  const Matrix b = {b_data, b_type, ldb, op_b == kOpN ? k : n, op_b == kOpN ? n : k};
  const Matrix c = {c_data, c_type, ldc, m, n};
  if (!a.HasLegalStride() || !b.HasLegalStride() || !c.HasLegalStride()) return kInvalidValue;
  const bool has_types = (a_type == kFloat32 || a_type == kFloat16 || a_type == kBFloat16) && b_type == a_type &&
                         (c_type == a_type || c_type == kFloat32);
  if (!has_types || compute_type != kCompute32F || algorithm != kGemmDefault) return kNotSupported;
  if (!a.IsAligned() || !b.IsAligned() || !c.IsAligned()) return kNotSupported;
  if (m == 0 || n == 0) return kSuccess;
  const auto factor = [](const void* on_host) { return *static_cast<const float*>(on_host); };
  const Product product = {*handle, a, b, c, op_a != kOpN, op_b != kOpN, factor(alpha), factor(beta)};
  return Queue(handle->stream, product) == cudaSuccess ? kSuccess : kExecutionFailed;
}

}  // namespace
}  // namespace emulation

void* paddle_infer::cuda::FindBlasFunction(const char* name) {
  using namespace emulation;
  const std::map<std::string, void*> functions = {
      {"cublasCreate_v2", reinterpret_cast<void*>(Create)},
      {"cublasSetMathMode", reinterpret_cast<void*>(SetMathMode)},
      {"cublasSetStream_v2", reinterpret_cast<void*>(SetStream)},
      {"cublasSetWorkspace_v2", reinterpret_cast<void*>(SetWorkspace)},
      {"cublasGemmEx", reinterpret_cast<void*>(GemmEx)},
  };
  if (const auto found = functions.find(name); found != functions.end()) return found->second;
  throw std::runtime_error(std::string("the emulated cuBLAS has no ") + name);
}
