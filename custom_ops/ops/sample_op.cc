// The ops that read a step's logits. One draws tokens; a draw is six doubles: row, temperature, top_k, top_p, min_p,
// uniform. The other answers a whole query on a GPU.
#include "cpu/context.h"
#include "cuda/readout.h"
#include "ops/gpu/device.h"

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
    const std::optional<Device> device = DeviceOf({&logits, &draws});
    const float* values = Floats(logits, "logits", {kAnySize, kAnySize});
    const double* fields =
        static_cast<const double*>(CheckedData(draws, "draws", DataType::FLOAT64, {kAnySize, kFields}));
    Require(values && fields, "there is nothing to draw");
    const int vocabulary = logits.dims()[1];
    const int count = draws.dims()[0];
    if (device) {
      Tensor output = device->NewTensor({count}, DataType::INT32);
      cuda::DrawTokens(device->stream(), cuda::PlainRows(values, logits.dims()[0], vocabulary),
                       reinterpret_cast<const cuda::DrawFields*>(fields), count, output.data<int32_t>());
      return std::vector<Tensor>{output};
    }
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

// `words` holds the tables of a cuda::Readout, end to end in their order. `sizes` has their counts, and then that of
// the picks. The output is the picks, and then the bits of the scores.
std::vector<Tensor> ReadOut(const Tensor& logits, const Tensor& words, const std::vector<int>& sizes) {
  return Guarded("paddle_infer_readout", [&] {
    const std::optional<Device> device = DeviceOf({&logits, &words});
    Require(device.has_value(), "the logits must be on a GPU");
    cuda::Readout job;
    job.logits = Floats(logits, "logits", {kAnySize, kAnySize});
    const int32_t* first_word = Integers(words, "words", {words.numel()});
    Require(job.logits && first_word, "there is nothing to read");
    Require(reinterpret_cast<uintptr_t>(first_word) % alignof(double) == 0, "words must be aligned for doubles");
    job.rows = logits.dims()[0];
    job.vocabulary = logits.dims()[1];

    Require(sizes.size() == 10, "sizes must have 10 counts, not ", sizes.size());
    auto size = sizes.begin();
    int64_t taken = 0;
    const auto take = [&](auto& table) {
      const int64_t start = taken;
      table.count = *size++;
      taken += table.count * static_cast<int64_t>(sizeof(*table.entries) / sizeof(int32_t));
      Require(table.count >= 0 && taken <= words.numel(), "the tables must lie within words");
      table.entries = reinterpret_cast<decltype(table.entries)>(first_word + start);
    };
    take(job.draws);
    take(job.biases);
    take(job.edited_rows);
    take(job.edit_tokens);
    take(job.mask_words);
    take(job.normalized_rows);
    take(job.whole_rows);
    take(job.rankings);
    take(job.lookups);
    job.pick_count = *size;
    Require(job.pick_count >= job.draws.count, "each draw must have a pick");

    const int64_t scores = job.lookups.count + int64_t{job.whole_rows.count} * job.vocabulary;
    Require(job.pick_count + scores > 0, "there is nothing to read");
    Tensor output = device->NewTensor({job.pick_count + scores}, DataType::INT32);
    const cuda::Memory scratch = device->Allocate(job.ScratchFloats() * sizeof(float));
    job.scratch = static_cast<float*>(scratch.get());
    job.picks = output.data<int32_t>();
    job.scores = reinterpret_cast<float*>(job.picks + job.pick_count);
    cuda::ReadOut(device->stream(), job);
    return std::vector<Tensor>{output};
  });
}

}  // namespace
}  // namespace paddle_infer

PD_BUILD_OP(paddle_infer_sample)
    .Inputs({"logits", "draws"})
    .Outputs({"tokens"})
    .SetKernelFn(PD_KERNEL(paddle_infer::Sample))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_infer::OutputShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_infer::OutputType));

// No program has it, so it needs no shapes or types ahead of a call.
PD_BUILD_OP(paddle_infer_readout)
    .Inputs({"logits", "words"})
    .Outputs({"results"})
    .Attrs({"sizes: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(paddle_infer::ReadOut));
