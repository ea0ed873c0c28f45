#include "cpu/transformer.h"

#include <cstring>

#include "cpu/attention.h"
#include "cpu/linear.h"

namespace paddle_infer {
namespace {

class Pass {
 public:
  Pass(Context& context, const Transformer& transformer, const Step& step, const float* input)
      : context_(context),
        transformer_(transformer),
        step_(step),
        width_(transformer.width),
        attended_width_(transformer.attention.heads * transformer.attention.head_size),
        rows_(step.tokens),
        hidden_(Reserve(context.workspace.hidden, width_)),
        attended_(Reserve(context.workspace.attended, attended_width_)),
        rotations_(Reserve(context.workspace.rotations, transformer.attention.rotary_size)) {
    std::memcpy(hidden_, input, sizeof(float) * rows_ * width_);
    ComputeRotations(context, step, transformer.rotary_frequencies, transformer.attention.rotary_size / 2,
                     transformer.rotary_scale, rotations_);
  }

  // With `drop_unwanted`, only the wanted rows go on after attention.
  void RunLayer(const Layer& layer, const AttentionPlan& plan, bool drop_unwanted) {
    Staged input = StageHidden(layer.attention);
    Attend(layer, plan, input);
    if (drop_unwanted) {
      KeepWantedRows(hidden_, width_);
      KeepWantedRows(attended_, attended_width_);
      rows_ = step_.wanted_count;
    }
    Staged intermediate;
    if (transformer_.parallel_residual) {
      intermediate = Expand(layer.feed_forward, drop_unwanted ? StageHidden(layer.attention) : input);
    }
    AddBranch(layer.attention, Stage(context_, attended_, rows_, {}, layer.attention.output));
    if (!transformer_.parallel_residual) intermediate = Expand(layer.feed_forward, StageHidden(layer.feed_forward));
    AddBranch(layer.feed_forward, intermediate);
  }

  void CopyHidden(float* output) const {
    if (rows_ > 0) std::memcpy(output, hidden_, sizeof(float) * rows_ * width_);
  }

 private:
  float* Reserve(Buffer& buffer, size_t width) const { return buffer.Reserve<float>(rows_ * width); }

  Staged StageHidden(const Branch& branch) { return Stage(context_, hidden_, rows_, branch.norm, branch.input); }

  void Attend(const Layer& layer, const AttentionPlan& plan, const Staged& input) {
    float* qkv = Reserve(context_.workspace.qkv, layer.attention.input.outputs);
    Multiply(context_, {input, layer.attention.input, Activation::kNone, qkv, false, {}});
    plan.Run(context_, {transformer_.attention, qkv, rotations_, layer.query_norm, layer.key_norm,
                        layer.attention_scale, layer.window, layer.cache, transformer_.cache_format, attended_});
  }

  // The feed-forward's first product, staged for its second.
  Staged Expand(const Branch& branch, const Staged& input) {
    const Staged next = ReserveStaged(context_, context_.workspace.staged_intermediate, branch.output, rows_);
    Multiply(context_, {input, branch.input, transformer_.activation, nullptr, false, next});
    return next;
  }

  void AddBranch(const Branch& branch, const Staged& inner) {
    const bool direct = !branch.branch_norm.weight;
    float* result = direct ? hidden_ : Reserve(context_.workspace.branch, width_);
    Multiply(context_, {inner, branch.output, Activation::kNone, result, direct, {}});
    if (direct && !branch.post_norm.weight) return;
    context_.ForEachRow(rows_, width_, [&](size_t row, int) {
      float* hidden = hidden_ + row * width_;
      if (!direct) {
        float* addend = result + row * width_;
        context_.kernels.normalize(addend, width_, branch.branch_norm, addend);
        for (int i = 0; i < width_; ++i) hidden[i] += addend[i];
      }
      if (branch.post_norm.weight) context_.kernels.normalize(hidden, width_, branch.post_norm, hidden);
    });
  }

  void KeepWantedRows(float* values, size_t width) const {
    for (int row = 0; row < step_.wanted_count; ++row) {
      std::memmove(values + row * width, values + step_.wanted_rows[row] * width, sizeof(float) * width);
    }
  }

  Context& context_;
  const Transformer& transformer_;
  const Step& step_;
  const int width_;
  const int attended_width_;
  int rows_;
  float* const hidden_;
  float* const attended_;
  float* const rotations_;
};

}  // namespace

void RunTransformer(Context& context, const Transformer& transformer, const Step& step, const float* input,
                    float* output) {
  const int threads = context.pool.threads();
  const AttentionPlan plan(step, transformer.attention, threads, false);
  Pass pass(context, transformer, step, input);
  for (const Layer& layer : transformer.layers) {
    if (&layer == &transformer.layers.back() && step.wanted_count < step.tokens) {
      pass.RunLayer(layer, AttentionPlan(step, transformer.attention, threads, true), true);
    } else {
      pass.RunLayer(layer, plan, false);
    }
  }
  pass.CopyHidden(output);
}

}  // namespace paddle_infer
