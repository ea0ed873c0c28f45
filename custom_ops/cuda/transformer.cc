#include "cuda/transformer.h"

#include "cuda/attention.h"
#include "cuda/rows.h"

namespace paddle_infer::cuda {
namespace {

Element CacheElementOf(CacheFormat format) {
  if (format == CacheFormat::kFloat32) return Element::kFloat32;
  // Where either will do, the type of the products that fill it, so that nothing overflows on the way.
  return format == CacheFormat::kFloat16 ? Element::kFloat16 : Element::kBFloat16;
}

// A branch goes in three parts: its inner values (Attend or Expand), their Project, and its Add to the residual stream.
class Pass {
 public:
  Pass(const Resources& resources, const Stack& stack, const Step& step, const float* input, float* output)
      : resources_(resources),
        stream_(resources.stream()),
        stack_(stack),
        transformer_(stack.transformer),
        step_(step),
        width_(transformer_.width),
        attended_width_(transformer_.attention.heads * transformer_.attention.head_size),
        element_(InputElementOf(transformer_.layers.front().attention.input.format)),
        output_(output),
        rows_(step.tokens),
        all_rows_(DropsRows() ? resources.Allocate(sizeof(float) * rows_ * width_) : nullptr),
        hidden_(DropsRows() ? static_cast<float*>(all_rows_.get()) : output),
        scratch_(resources.Allocate(AttentionScratchBytes(transformer_.attention, step))) {
    // The caller's rows must stay as they are, so the residual stream starts as a copy.
    AddBiasAndActivate(stream_, {rows_, width_, Floats(input), nullptr, Activation::kNone, false, Floats(hidden_)});
    const Branch& first = transformer_.layers.front().attention;
    normed_ = Normalize(resources, input, rows_, first.norm, first.input);
  }

  void RunLayer(size_t index) {
    const Layer& layer = transformer_.layers[index];
    const bool last = index + 1 == transformer_.layers.size();
    Rows attended = Attend(index, last && DropsRows());
    if (last && DropsRows()) {
      if (step_.wanted_count == 0) return;
      KeepWantedRows(attended);
    }
    const Norm* feed_forward_norm = transformer_.parallel_residual ? nullptr : &layer.feed_forward.norm;
    Add(layer.attention, Project(layer.attention, attended), feed_forward_norm);
    const Norm* next_norm = last ? nullptr : &transformer_.layers[index + 1].attention.norm;
    Add(layer.feed_forward, Project(layer.feed_forward, Expand(layer.feed_forward)), next_norm);
  }

 private:
  static Values Floats(const float* data) { return {const_cast<float*>(data), Element::kFloat32}; }

  bool DropsRows() const { return step_.wanted_count < step_.tokens; }

  Rows Attend(size_t index, bool wanted_only) const {
    const Layer& layer = transformer_.layers[index];
    const Rows qkv = Multiply(resources_, normed_, rows_, layer.attention.input, stack_.storage);
    const Rows attended = NewRows(resources_, rows_, attended_width_, element_);
    PagedAttention job;
    job.shape = transformer_.attention;
    job.step = step_;
    job.qkv = qkv;
    job.bias = layer.attention.input.bias;
    job.query_norm = layer.query_norm;
    job.key_norm = layer.key_norm;
    job.rotary_frequencies = transformer_.rotary_frequencies;
    job.rotary_scale = transformer_.rotary_scale;
    job.scale = stack_.attention_scales + index;
    job.window = stack_.windows + index;
    job.cache = {layer.cache, CacheElementOf(transformer_.cache_format)};
    job.cache_blocks = stack_.cache_blocks;
    job.output = attended;
    job.wanted_only = wanted_only;
    job.scratch = scratch_.get();
    cuda::Attend(stream_, job);
    return attended;
  }

  Rows Expand(const Branch& branch) const {
    const Rows inner = NewRows(resources_, rows_, branch.input.outputs, element_);
    MultiplyAndActivate(resources_, normed_, rows_, branch.input, stack_.storage, transformer_.activation, inner);
    return inner;
  }

  Rows Project(const Branch& branch, const Rows& inner) const {
    return Multiply(resources_, inner, rows_, branch.output, stack_.storage);
  }

  // With a `next_norm`, the same kernel makes the next branch's input. Without one, the last input stays.
  void Add(const Branch& branch, const Rows& projected, const Norm* next_norm) const {
    AddAndNormalize(stream_, {rows_, width_, hidden_, projected, branch.output.bias, branch.branch_norm,
                              branch.post_norm, next_norm ? *next_norm : Norm{}, next_norm ? normed_ : Values{}});
  }

  // From here on the residual stream is the output itself.
  void KeepWantedRows(Rows& attended) {
    const auto gather = [&](Values source, int width, Values target) {
      GatherRows(stream_, source, rows_, width, step_.wanted_rows, step_.wanted_count, target);
    };
    const auto gathered = [&](const Rows& source, int width) {
      const Rows target = NewRows(resources_, step_.wanted_count, width, source.element);
      gather(source, width, target);
      return target;
    };
    gather(Floats(hidden_), width_, Floats(output_));
    attended = gathered(attended, attended_width_);
    if (transformer_.parallel_residual) normed_ = gathered(normed_, width_);
    hidden_ = output_;
    rows_ = step_.wanted_count;
  }

  const Resources& resources_;
  const Stream stream_;
  const Stack& stack_;
  const Transformer& transformer_;
  const Step& step_;
  const int width_;
  const int attended_width_;
  const Element element_;  // Of the products' inputs.
  float* const output_;
  int rows_;
  const Memory all_rows_;
  float* hidden_;
  const Memory scratch_;
  Rows normed_;
};

}  // namespace

void RunTransformer(const Resources& resources, const Stack& stack, const Step& step, const float* input,
                    float* output) {
  Pass pass(resources, stack, step, input, output);
  for (size_t layer = 0; layer < stack.transformer.layers.size(); ++layer) pass.RunLayer(layer);
}

}  // namespace paddle_infer::cuda
