// The op that draws tokens. A draw is six doubles: row, temperature, top_k, top_p, min_p, uniform.
#include "cpu/context.h"
#include "ops/arguments.h"

namespace paddle_infer {
namespace {

constexpr const char* kOpName = "paddle_infer_sample";
constexpr int kFields = 6;

Draw ReadDraw(const double* fields, int64_t rows) {
  const double temperature = fields[1], top_k = fields[2], top_p = fields[3], min_p = fields[4];
  Require(fields[0] >= 0 && fields[0] < rows, "row ", fields[0], " is outside the logits");
  Require(temperature >= 0 && top_k >= 0, "temperature and top_k must not be negative");
  Require(top_p > 0 && top_p <= 1 && min_p >= 0 && min_p <= 1, "top_p and min_p must be probabilities");
  Require(fields[5] >= 0 && fields[5] < 1, "uniform must be from 0 up to 1");
  // Clamped to what a float holds, and its inverse too.
  return {static_cast<float>(temperature > 0 ? Min(Max(temperature, 1e-30), 1e30) : 0),
          static_cast<int>(Min<double>(top_k, kMaxSize)), static_cast<float>(Max(top_p, 1e-30)),
          static_cast<float>(min_p), fields[5]};
}

std::vector<Tensor> Sample(const Tensor& logits, const Tensor& draws) {
  return Guarded(kOpName, [&] {
    const float* values = Floats(logits, "logits", {kAnySize, kAnySize});
    const double* fields =
        static_cast<const double*>(CheckedData(draws, "draws", DataType::FLOAT64, {kAnySize, kFields}));
    Require(values && fields, "there is nothing to draw");
    const int vocabulary = logits.dims()[1];
    const int count = draws.dims()[0];
    std::vector<Draw> settings;
    for (int i = 0; i < count; ++i) settings.push_back(ReadDraw(fields + i * kFields, logits.dims()[0]));

    Tensor output = NewTensor({count}, DataType::INT32);
    int32_t* tokens = output.data<int32_t>();
    Context context;
    const ThreadScratch scratch = context.Scratch(DrawScratchFloats(vocabulary));
    context.pool.Run(count, [&](int i, int thread) {
      const float* row = values + static_cast<size_t>(fields[i * kFields]) * vocabulary;
      tokens[i] = context.kernels.draw_token(row, vocabulary, settings[i], scratch[thread]);
    });
    return std::vector<Tensor>{output};
  });
}

std::vector<Shape> OutputShape(const Shape&, const Shape& draws) {
  return Guarded(kOpName, [&] { return std::vector<Shape>{{draws.at(0)}}; });
}

std::vector<DataType> OutputType(const DataType&, const DataType&) { return {DataType::INT32}; }

}  // namespace
}  // namespace paddle_infer

PD_BUILD_OP(paddle_infer_sample)
    .Inputs({"logits", "draws"})
    .Outputs({"tokens"})
    .SetKernelFn(PD_KERNEL(paddle_infer::Sample))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_infer::OutputShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_infer::OutputType));
