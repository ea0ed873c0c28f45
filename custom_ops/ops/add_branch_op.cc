// The end of a branch whose output was summed over tensor-parallel ranks. Its norms need the whole sums.
#include "cpu/transformer.h"
#include "cuda/rows.h"
#include "ops/gpu/device.h"
#include "ops/options.h"

namespace paddle_infer {
namespace {

using Tensors = std::vector<Tensor>;
using Shapes = std::vector<Shape>;

// post_norm(hidden + branch_norm(sums)), with the norms of one of the stacked layers.
Tensors AddBranch(const Tensor& hidden, const Tensor& sums, const Tensors& tensors, const std::string& text) {
  return Guarded("paddle_infer_add_branch", [&] {
    const std::optional<Device> device = DeviceOf({&hidden, &sums}, tensors);
    Options options(text, tensors, device);
    const int layers = options.Size("layers");
    const int layer = options.Index("layer", layers);
    const int width = options.Size("width");
    Branch branch;
    branch.branch_norm = AtLayer(options.StackedNorm("branch_norm", layers, width), layer, width);
    branch.post_norm = AtLayer(options.StackedNorm("post_norm", layers, width), layer, width);
    options.RequireAllRead();
    float* input = const_cast<float*>(Floats(hidden, "hidden", {kAnySize, width}));
    const int rows = hidden.dims()[0];
    float* addend = const_cast<float*>(Floats(sums, "sums", {rows, width}));
    Tensor output = device ? device->NewTensor({rows, width}) : NewTensor({rows, width});
    if (rows == 0) return Tensors{output};
    float* values = output.data<float>();
    if (device) {
      constexpr cuda::Element kFloat = cuda::Element::kFloat32;
      cuda::AddBiasAndActivate(device->stream(),
                               {rows, width, {input, kFloat}, nullptr, Activation::kNone, false, {values, kFloat}});
      cuda::AddAndNormalize(
          device->stream(),
          {rows, width, values, {addend, kFloat}, nullptr, branch.branch_norm, branch.post_norm, {}, {}});
      return Tensors{output};
    }
    Context context;
    AddSums(context, branch, rows, width, input, addend, values);
    return Tensors{output};
  });
}

Shapes OutputShape(const Shape& hidden, const Shape&, const Shapes&, const std::string&) { return {hidden}; }

std::vector<DataType> OutputType(const DataType&, const DataType&, const std::vector<DataType>&) {
  return {DataType::FLOAT32};
}

}  // namespace
}  // namespace paddle_infer

PD_BUILD_OP(paddle_infer_add_branch)
    .Inputs({"hidden", "sums", paddle::Vec("tensors")})
    .Outputs({"output"})
    .Attrs({"options: std::string"})
    .SetKernelFn(PD_KERNEL(paddle_infer::AddBranch))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_infer::OutputShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_infer::OutputType));
