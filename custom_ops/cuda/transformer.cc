#include "cuda/transformer.h"

#include "cuda/attention.h"
#include "cuda/first_use.h"
#include "cuda/rows.h"

namespace paddle_infer::cuda {
namespace {

Element CacheElementOf(CacheFormat format) {
  if (format == CacheFormat::kFloat32) return Element::kFloat32;
  // Where either will do, the type of the products that fill it, so that nothing overflows on the way.
  return format == CacheFormat::kFloat16 ? Element::kFloat16 : Element::kBFloat16;
}

Values Floats(const float* data) { return {const_cast<float*>(data), Element::kFloat32}; }

// A branch goes in three parts: its inner values (Attend or Expand), their Project, and its Add to the residual stream.
Rows Attend(const Resources& resources, const Stack& stack, const Step& step, size_t index, const Rows& normed,
            bool wanted_only) {
  const Transformer& transformer = stack.transformer;
  const Layer& layer = transformer.layers[index];
  const Rows qkv = Multiply(resources, normed, step.tokens, layer.attention.input);
  const Rows attended = NewRows(resources, step.tokens, layer.attention.output.inputs, normed.element);
  PagedAttention job;
  job.shape = transformer.attention;
  job.step = step;
  job.qkv = qkv;
  job.bias = layer.attention.input.bias;
  job.query_norm = layer.query_norm;
  job.key_norm = layer.key_norm;
  job.rotary_frequencies = transformer.rotary_frequencies;
  job.rotary_scale = transformer.rotary_scale;
  job.scale = stack.attention_scales + index;
  job.window = stack.windows + index;
  job.cache = {layer.cache, CacheElementOf(transformer.cache_format)};
  job.cache_blocks = stack.cache_blocks;
  job.output = attended;
  job.wanted_only = wanted_only;
  cuda::Attend(resources, job, TrustedPlan(resources, job));
  return attended;
}

Rows Expand(const Resources& resources, const Stack& stack, const Branch& branch, const Rows& normed, int rows) {
  const Rows inner = NewRows(resources, rows, branch.input.outputs, normed.element);
  MultiplyAndActivate(resources, {normed, rows, branch.input, stack.transformer.activation, inner});
  return inner;
}

Rows WantedRows(const Resources& resources, const Step& step, const Rows& source, int width) {
  const Rows target = NewRows(resources, step.wanted_count, width, source.element);
  GatherRows(resources.stream(), source, step.tokens, width, step.wanted_rows, step.wanted_count, target);
  return target;
}

class Pass {
 public:
  Pass(const Resources& resources, const Stack& stack, const Step& step, const float* input, float* output)
      : resources_(resources),
        stream_(resources.stream()),
        stack_(stack),
        transformer_(stack.transformer),
        step_(step),
        width_(transformer_.width),
        output_(output),
        rows_(step.tokens),
        all_rows_(DropsRows() ? resources.Allocate(sizeof(float) * rows_ * width_) : nullptr),
        hidden_(DropsRows() ? static_cast<float*>(all_rows_.get()) : output) {
    // The caller's rows must stay as they are, so the residual stream starts as a copy.
    AddBiasAndActivate(stream_, {rows_, width_, Floats(input), nullptr, Activation::kNone, false, Floats(hidden_)});
    const Branch& first = transformer_.layers.front().attention;
    normed_ = Normalize(resources, input, rows_, first.norm, first.input);
  }

  void RunLayer(size_t index) {
    const Layer& layer = transformer_.layers[index];
    const bool last = index + 1 == transformer_.layers.size();
    Rows attended = Attend(resources_, stack_, step_, index, normed_, last && DropsRows());
    if (last && DropsRows()) {
      if (step_.wanted_count == 0) return;
      attended = WantedRows(resources_, step_, attended, layer.attention.output.inputs);
      KeepWantedRows();
    }
    const Norm* feed_forward_norm = transformer_.parallel_residual ? nullptr : &layer.feed_forward.norm;
    Add(layer.attention, Project(layer.attention, attended), feed_forward_norm);
    const Norm* next_norm = last ? nullptr : &transformer_.layers[index + 1].attention.norm;
    const Branch& branch = layer.feed_forward;
    Add(branch, Project(branch, Expand(resources_, stack_, branch, normed_, rows_)), next_norm);
  }

 private:
  bool DropsRows() const { return step_.wanted_count < step_.tokens; }

  Rows Project(const Branch& branch, const Rows& inner) const {
    return Multiply(resources_, inner, rows_, branch.output);
  }

  // With a `next_norm`, the same kernel makes the next branch's input. Without one, the last input stays.
  void Add(const Branch& branch, const Rows& projected, const Norm* next_norm) const {
    AddAndNormalize(stream_, {rows_, width_, hidden_, projected, branch.output.bias, branch.branch_norm,
                              branch.post_norm, next_norm ? *next_norm : Norm{}, next_norm ? normed_ : Values{}});
  }

  // From here on the residual stream is the output itself.
  void KeepWantedRows() {
    GatherRows(stream_, Floats(hidden_), rows_, width_, step_.wanted_rows, step_.wanted_count, Floats(output_));
    if (transformer_.parallel_residual) normed_ = WantedRows(resources_, step_, normed_, width_);
    hidden_ = output_;
    rows_ = step_.wanted_count;
  }

  const Resources& resources_;
  const Stream stream_;
  const Stack& stack_;
  const Transformer& transformer_;
  const Step& step_;
  const int width_;
  float* const output_;
  int rows_;
  const Memory all_rows_;
  float* hidden_;
  Rows normed_;
};

}  // namespace

void RunTransformer(const Resources& resources, const Stack& stack, const Step& step, const float* input,
                    float* output) {
  Pass pass(resources, stack, step, input, output);
  for (size_t layer = 0; layer < stack.transformer.layers.size(); ++layer) pass.RunLayer(layer);
}

void SumAttention(const Resources& resources, const Stack& stack, const Part& part, const Step& step,
                  const float* input, float* output) {
  const Transformer& transformer = stack.transformer;
  const Layer& layer = transformer.layers[part.layer];
  const bool drop_unwanted = part.layer + 1u == transformer.layers.size() && step.wanted_count < step.tokens;
  const int rows = drop_unwanted ? step.wanted_count : step.tokens;
  Rows normed = Normalize(resources, input, step.tokens, layer.attention.norm, layer.attention.input);
  Rows attended = Attend(resources, stack, step, part.layer, normed, drop_unwanted);
  if (rows == 0) return;
  if (drop_unwanted) attended = WantedRows(resources, step, attended, layer.attention.output.inputs);
  MultiplyAndActivate(resources, {attended, rows, layer.attention.output, Activation::kNone, Floats(output)});
  if (!part.feed_forward) return;
  if (drop_unwanted) normed = WantedRows(resources, step, normed, transformer.width);
  const Branch& branch = layer.feed_forward;
  const Rows projected = Multiply(resources, Expand(resources, stack, branch, normed, rows), rows, branch.output);
  AddAndNormalize(resources.stream(), {rows, transformer.width, output, projected, branch.output.bias, {}, {}, {}, {}});
}

void SumFeedForward(const Resources& resources, const Stack& stack, int index, const float* input, int rows,
                    float* output) {
  const Layer& layer = stack.transformer.layers[index];
  const Branch& reader = stack.transformer.parallel_residual ? layer.attention : layer.feed_forward;
  const Rows normed = Normalize(resources, input, rows, reader.norm, reader.input);
  MultiplyAndActivate(resources, {Expand(resources, stack, layer.feed_forward, normed, rows), rows,
                                  layer.feed_forward.output, Activation::kNone, Floats(output)});
}

}  // namespace paddle_infer::cuda
