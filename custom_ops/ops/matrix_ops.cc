// The ops on one packed matrix: pack it, look rows up in it, multiply by it.
#include <cstring>

#include "cpu/linear.h"
#include "cpu/weights.h"
#include "cuda/unpacking.h"
#include "ops/gpu/device.h"
#include "ops/options.h"

namespace paddle_infer {
namespace {

using Tensors = std::vector<Tensor>;
using Shapes = std::vector<Shape>;
using DataTypes = std::vector<DataType>;

Format FormatOf(DataType type) {
  if (type == DataType::FLOAT16) return Format::kFloat16;
  if (type == DataType::BFLOAT16) return Format::kBFloat16;
  Require(type == DataType::FLOAT32, "source must be float32, float16 or bfloat16, not ", type);
  return Format::kFloat32;
}

// Returns whether every value fits the format.
Tensors Pack(const Tensor& source, const paddle::optional<Tensor>& input_scales, Tensor& packed,
             const std::string& text) {
  return Guarded("paddle_infer_pack", [&] {
    Require(source.is_cpu() && packed.is_cpu() && (!input_scales || input_scales->is_cpu()),
            "packing takes tensors on the CPU");
    Options options(text, {});
    const Matrix matrix = {nullptr,
                           nullptr,
                           options.WeightFormat(),
                           options.Size("outputs"),
                           options.Size("inputs"),
                           options.Flag("gated")};
    options.RequireAllRead();
    Require(!HasGroupScales(matrix.format) || ValueBits(matrix.format) == 4,
            "8 bits with a scale for each group are only for matrices that come quantised");
    const void* values =
        CheckedData(source, "source", source.dtype(), {matrix.outputs * PanelsPerStrip(matrix), matrix.inputs});
    uint8_t* tiles = const_cast<uint8_t*>(PackedTiles(packed, "packed", matrix, 1));
    const float* scales = input_scales ? Floats(*input_scales, "input_scales", {matrix.inputs}) : nullptr;
    Tensor fits = NewTensor({1}, DataType::BOOL);
    Context context;
    *fits.data<bool>() = PackMatrix(context, {values, FormatOf(source.dtype()), scales}, matrix, tiles);
    return Tensors{fits};
  });
}

// The table's row for each id, times `row_factors` if there are any. The id -1 - n stands for row n of `overrides`.
Tensors Embed(const Tensor& ids, const paddle::optional<Tensor>& overrides, const Tensors& tensors,
              const std::string& text) {
  return Guarded("paddle_infer_embed", [&] {
    const std::optional<Device> device = DeviceOf({&ids, overrides.get_ptr()}, tensors);
    Options options(text, tensors, device);
    const Matrix table = options.StackedMatrices("matrix", 1, options.Size("outputs"), options.Size("inputs"))[0];
    Require(!table.input_order, "a table cannot have an input_order");
    const Tensor* row_factors = options.OptionalTensor("row_factors");
    const float* factors = row_factors ? Floats(*row_factors, "row_factors", {1, table.inputs}) : nullptr;
    options.RequireAllRead();
    const size_t width = table.inputs;
    const int32_t* rows = Integers(ids, "ids", {kAnySize});
    const float* given = overrides ? Floats(*overrides, "overrides", {kAnySize, table.inputs}) : nullptr;
    const int given_rows = overrides ? overrides->dims()[0] : 0;
    if (device) {
      const int count = ids.numel();
      Tensor output = device->NewTensor({count, table.inputs});
      if (count == 0) return Tensors{output};
      cuda::LookUpRows(device->stream(), {table, factors, rows, count, given, given_rows, output.data<float>()});
      return Tensors{output};
    }

    const int lowest = -given_rows;
    for (int64_t i = 0; i < ids.numel(); ++i) {
      Require(rows[i] >= lowest && rows[i] < table.outputs, "id ", rows[i], " is outside ", lowest, " to ",
              table.outputs - 1);
    }
    Tensor output = NewTensor({ids.numel(), table.inputs});
    if (ids.numel() == 0) return Tensors{output};
    float* values = output.data<float>();
    Context context;
    context.ForEachRow(ids.numel(), width, [&](int i, int) {
      float* row = values + i * width;
      if (rows[i] < 0) {
        std::memcpy(row, given + (-1 - rows[i]) * width, sizeof(float) * width);
        return;
      }
      UnpackRow(table, rows[i], row);
      for (size_t k = 0; factors && k < width; ++k) row[k] *= factors[k];
    });
    return Tensors{output};
  });
}

// activation(norm(input) x matrix + bias)
Tensors Linear(const Tensor& input, const Tensors& tensors, const std::string& text) {
  return Guarded("paddle_infer_linear", [&] {
    const std::optional<Device> device = DeviceOf({&input}, tensors);
    Options options(text, tensors, device);
    const Matrix matrix =
        options.StackedMatrices("matrix", 1, options.Size("outputs"), options.Size("inputs"), options.Flag("gated"))[0];
    const Norm norm = options.StackedNorm("norm", 1, matrix.inputs);
    const Activation activation = options.ActivationFunction();
    options.RequireAllRead();
    const float* values = Floats(input, "input", {kAnySize, matrix.inputs});
    const int rows = input.dims()[0];
    Tensor output = device ? device->NewTensor({rows, matrix.outputs}) : NewTensor({rows, matrix.outputs});
    if (rows == 0) return Tensors{output};
    if (device) {
      cuda::RunLinear(*device, values, rows, norm, matrix, activation, output.data<float>());
      return Tensors{output};
    }
    Context context;
    const Staged staged = Stage(context, values, rows, norm, matrix);
    Multiply(context, {staged, matrix, activation, output.data<float>(), false, {}});
    return Tensors{output};
  });
}

Shapes PackShape(const Shape&, const paddle::optional<Shape>&, const Shape&, const std::string&) { return {{1}}; }
DataTypes PackType(const DataType&, const paddle::optional<DataType>&, const DataType&) { return {DataType::BOOL}; }

Shapes EmbedShape(const Shape& ids, const paddle::optional<Shape>&, const Shapes&, const std::string& text) {
  return Guarded("paddle_infer_embed", [&] { return Shapes{{ids.at(0), Options(text).Size("inputs")}}; });
}
DataTypes EmbedType(const DataType&, const paddle::optional<DataType>&, const DataTypes&) {
  return {DataType::FLOAT32};
}

Shapes LinearShape(const Shape& input, const Shapes&, const std::string& text) {
  return Guarded("paddle_infer_linear", [&] { return Shapes{{input.at(0), Options(text).Size("outputs")}}; });
}
DataTypes LinearType(const DataType&, const DataTypes&) { return {DataType::FLOAT32}; }

}  // namespace
}  // namespace paddle_infer

PD_BUILD_OP(paddle_infer_pack)
    .Inputs({"source", paddle::Optional("input_scales"), "packed"})
    .Outputs({"fits", "packed_out"})
    .Attrs({"options: std::string"})
    .SetInplaceMap({{"packed", "packed_out"}})
    .SetKernelFn(PD_KERNEL(paddle_infer::Pack))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_infer::PackShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_infer::PackType));

PD_BUILD_OP(paddle_infer_embed)
    .Inputs({"ids", paddle::Optional("overrides"), paddle::Vec("tensors")})
    .Outputs({"output"})
    .Attrs({"options: std::string"})
    .SetKernelFn(PD_KERNEL(paddle_infer::Embed))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_infer::EmbedShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_infer::EmbedType));

PD_BUILD_OP(paddle_infer_linear)
    .Inputs({"input", paddle::Vec("tensors")})
    .Outputs({"output"})
    .Attrs({"options: std::string"})
    .SetKernelFn(PD_KERNEL(paddle_infer::Linear))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_infer::LinearShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_infer::LinearType));
