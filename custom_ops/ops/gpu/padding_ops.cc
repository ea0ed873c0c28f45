// The padding ops, for tensors on a GPU in eager mode. paddle_infer/ops/padding.py has checked their values, and uses
// stock ops everywhere else, so a build with no CUDA leaves this file out.
#include "cuda/padding.h"
#include "ops/gpu/device.h"

namespace paddle_infer {
namespace {

using Tensors = std::vector<Tensor>;

Device RequiredDevice(std::initializer_list<const Tensor*> inputs) {
  const std::optional<Device> device = DeviceOf(inputs);
  Require(device.has_value(), "the tensors must be on a GPU");
  return *device;
}

cuda::IntegerValues AnyIntegers(const Tensor& tensor, const std::string& name, const Shape& shape) {
  const bool wide = tensor.defined() && tensor.dtype() == DataType::INT64;
  return {const_cast<void*>(CheckedData(tensor, name, wide ? DataType::INT64 : DataType::INT32, shape)), wide};
}

Tensors RemovePadding(const Tensor& padded_ids, const Tensor& padding_so_far, const Tensor& lengths, int tokens) {
  return Guarded("paddle_infer_remove_padding", [&] {
    const Device device = RequiredDevice({&padded_ids, &padding_so_far, &lengths});
    cuda::PaddingRemoval job;
    job.padded_ids = AnyIntegers(padded_ids, "padded_ids", {kAnySize, kAnySize});
    job.batch = padded_ids.dims()[0];
    job.width = padded_ids.dims()[1];
    job.tokens = tokens;
    Require(job.width > 0, "padded_ids must have a column");
    Require(tokens >= 0 && tokens <= padded_ids.numel(), "tokens must be 0 to ", padded_ids.numel(), ", not ", tokens);
    job.lengths = AnyIntegers(lengths, "lengths", {job.batch});
    job.padding_so_far = AnyIntegers(padding_so_far, "padding_so_far", {job.batch});
    Tensors outputs;
    const auto add_output = [&](int count, DataType type) {
      return AnyIntegers(outputs.emplace_back(device.NewTensor({count}, type)), "an output", {count});
    };
    job.ids = add_output(tokens, padded_ids.dtype());
    job.padding_of_rows = add_output(job.batch, lengths.dtype());
    job.padding_of_tokens = add_output(tokens, lengths.dtype());
    cuda::RemovePadding(device.stream(), job);
    return outputs;
  });
}

Tensors GatherLastTokens(const Tensor& packed, const Tensor& padding_of_rows, const Tensor& lengths, int width) {
  return Guarded("paddle_infer_last_tokens", [&] {
    const Device device = RequiredDevice({&packed, &padding_of_rows, &lengths});
    cuda::LastTokens job;
    job.packed = AnyFloats(packed, "packed", {kAnySize, kAnySize});
    job.lengths = AnyIntegers(lengths, "lengths", {kAnySize});
    job.batch = lengths.dims()[0];
    job.width = width;
    job.tokens = packed.dims()[0];
    job.hidden = packed.dims()[1];
    job.padding_of_rows = AnyIntegers(padding_of_rows, "padding_of_rows", {job.batch});
    const Tensor output = device.NewTensor({job.batch, job.hidden}, packed.dtype());
    job.output = AnyFloats(output, "the output", {job.batch, job.hidden});
    cuda::GatherLastTokens(device.stream(), job);
    return Tensors{output};
  });
}

}  // namespace
}  // namespace paddle_infer

// They are never traced, so they need no functions that infer shapes and types.
PD_BUILD_OP(paddle_infer_remove_padding)
    .Inputs({"padded_ids", "padding_so_far", "lengths"})
    .Outputs({"ids", "padding_of_rows", "padding_of_tokens"})
    .Attrs({"tokens: int"})
    .SetKernelFn(PD_KERNEL(paddle_infer::RemovePadding));

PD_BUILD_OP(paddle_infer_last_tokens)
    .Inputs({"packed", "padding_of_rows", "lengths"})
    .Outputs({"output"})
    .Attrs({"width: int"})
    .SetKernelFn(PD_KERNEL(paddle_infer::GatherLastTokens));
