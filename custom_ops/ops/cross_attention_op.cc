// The op that attends to a given memory.
#include "cpu/cross_attention.h"
#include "cuda/attention.h"
#include "ops/gpu/device.h"
#include "ops/options.h"

namespace paddle_infer {
namespace {

constexpr const char* kOpName = "paddle_infer_cross_attention";

std::vector<Tensor> Attend(const Tensor& queries, const Tensor& memory, const Tensor& spans,
                           const std::vector<Tensor>& tensors, const std::string& text) {
  return Guarded(kOpName, [&] {
    const std::optional<Device> device = DeviceOf({&queries, &memory, &spans}, tensors);
    Options options(text, tensors, device);
    CrossAttention attention;
    attention.heads = options.Size("heads");
    attention.head_size = options.Size("head_size");
    Require(attention.head_size <= kMaxHeadSize, "head_size must be at most ", kMaxHeadSize);
    Require(attention.heads <= kMaxSize / attention.head_size, "there are too many heads");
    const float* scale = Floats(options.RequiredTensor("scale"), "scale", {1});
    attention.query_norm = options.StackedNorm("query_norm", 1, attention.head_size);
    attention.key_norm = options.StackedNorm("key_norm", 1, attention.head_size);
    options.WeightFormat();  // Every op is given one; this one has no matrix.
    options.RequireAllRead();

    const int width = attention.heads * attention.head_size;
    attention.queries = Floats(queries, "queries", {kAnySize, width});
    attention.memory = Floats(memory, "memory", {kAnySize, 2 * width});
    attention.tokens = queries.dims()[0];
    attention.spans = Integers(spans, "spans", {attention.tokens, 2});
    if (device) {
      Tensor output = device->NewTensor({attention.tokens, width});
      if (attention.tokens > 0) {
        cuda::AttendToMemory(device->stream(), attention, scale, memory.dims()[0], output.data<float>());
      }
      return std::vector<Tensor>{output};
    }

    attention.scale = *scale;
    for (int token = 0; token < attention.tokens; ++token) {
      const int64_t first = attention.spans[2 * token], count = attention.spans[2 * token + 1];
      Require(first >= 0 && count >= 0 && first + count <= memory.dims()[0], "span ", token, " is outside the memory");
    }
    Tensor output = NewTensor({attention.tokens, width});
    Context context;
    if (attention.tokens > 0) RunCrossAttention(context, attention, output.data<float>());
    return std::vector<Tensor>{output};
  });
}

std::vector<Shape> OutputShape(const Shape& queries, const Shape&, const Shape&, const std::vector<Shape>&,
                               const std::string&) {
  return {queries};
}

std::vector<DataType> OutputType(const DataType&, const DataType&, const DataType&, const std::vector<DataType>&) {
  return {DataType::FLOAT32};
}

}  // namespace
}  // namespace paddle_infer

PD_BUILD_OP(paddle_infer_cross_attention)
    .Inputs({"queries", "memory", "spans", paddle::Vec("tensors")})
    .Outputs({"output"})
    .Attrs({"options: std::string"})
    .SetKernelFn(PD_KERNEL(paddle_infer::Attend))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_infer::OutputShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_infer::OutputType));
