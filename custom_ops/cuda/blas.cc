#include "cuda/blas.h"

#include "cuda/runtime.h"

namespace paddle_infer::cuda {
namespace {

// Values of cuBLAS's enums, which are the same in releases 11 to 13. A toolkit need not have its header.
constexpr int kAsStored = 0, kTransposed = 1;  // cublasOperation_t
constexpr int kFloat32Sums = 68;               // CUBLAS_COMPUTE_32F, which rules out TF32.
constexpr int kNoNarrowReductions = 16;        // CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
constexpr int kDefaultAlgorithm = -1;          // CUBLAS_GEMM_DEFAULT
constexpr uintptr_t kWorkspaceAlignment = 256;

// As a cudaDataType.
int TypeOf(const Values& values) {
  return values.element == Element::kFloat32 ? 0 : values.element == Element::kFloat16 ? 2 : 14;
}

template <typename... Parameters>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(FindBlasFunction(name))) {}

  void operator()(Parameters... arguments) const {
    constexpr int kAllocationFailed = 3;
    if (const int status = function_(arguments...)) {
      throw CudaError(std::string(name_) + " failed with status " + std::to_string(status) +
                      (status == kAllocationFailed ? ": the GPU is out of memory" : ""));
    }
  }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

struct Functions {
  Function<void**> create{"cublasCreate_v2"};
  Function<void*, int> set_math_mode{"cublasSetMathMode"};
  Function<void*, Stream> set_stream{"cublasSetStream_v2"};
  Function<void*, void*, size_t> set_workspace{"cublasSetWorkspace_v2"};
  Function<void*, int, int, int, int, int, const void*, const void*, int, int, const void*, int, int, const void*,
           void*, int, int, int, int>
      gemm{"cublasGemmEx"};
};

}  // namespace

void Blas::Multiply(Stream stream, Workspace workspace, const DenseProduct& product) {
  if (product.rows == 0) return;
  static const Functions cublas;
  const std::lock_guard lock(mutex_);
  if (!handle_) {
    void* handle;
    cublas.create(&handle);
    cublas.set_math_mode(handle, kNoNarrowReductions);
    handle_ = handle;
  }
  cublas.set_stream(handle_, stream);
  // After the stream, which resets it. With a workspace of its own, cuBLAS would allocate inside a graph.
  const size_t skipped = -reinterpret_cast<uintptr_t>(workspace.memory) % kWorkspaceAlignment;
  cublas.set_workspace(handle_, static_cast<uint8_t*>(workspace.memory) + skipped, workspace.bytes - skipped);
  // cuBLAS reads by columns, so to it each of the three is its own transpose.
  const float one = 1, zero = 0;
  cublas.gemm(handle_, kTransposed, kAsStored, product.outputs, product.rows, product.inputs, &one, product.matrix.data,
              TypeOf(product.matrix), product.inputs, product.input.data, TypeOf(product.input), product.inputs, &zero,
              product.output.data, TypeOf(product.output), product.output_stride, kFloat32Sums, kDefaultAlgorithm);
}

}  // namespace paddle_infer::cuda
