#include "cpu/transformer.h"

#include <cstring>

#include "cpu/attention.h"
#include "cpu/linear.h"

namespace paddle_infer {
namespace {

// The feed-forward's first product, staged for its second.
Staged Expand(Context& context, const Transformer& transformer, const Layer& layer, const Staged& input) {
  const Branch& branch = layer.feed_forward;
  const Staged next = ReserveStaged(context, context.workspace.staged_intermediate, branch.output, input.rows);
  Multiply(context, {input, branch.input, transformer.activation, nullptr, false, next});
  return next;
}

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
    Staged intermediate = RunInner(layer, plan, drop_unwanted, transformer_.parallel_residual);
    AddBranch(layer.attention, StageAttended(layer));
    if (!transformer_.parallel_residual) {
      intermediate = Expand(context_, transformer_, layer, StageHidden(layer.feed_forward));
    }
    AddBranch(layer.feed_forward, intermediate);
  }

  void SumPart(const Part& part, const AttentionPlan& plan, bool drop_unwanted, float* output) {
    const Layer& layer = transformer_.layers[part.layer];
    const Staged intermediate = RunInner(layer, plan, drop_unwanted, part.feed_forward);
    Multiply(context_, {StageAttended(layer), layer.attention.output, Activation::kNone, output, false, {}});
    if (part.feed_forward) {
      Multiply(context_, {intermediate, layer.feed_forward.output, Activation::kNone, output, true, {}});
    }
  }

  void CopyHidden(float* output) const {
    if (rows_ > 0) std::memcpy(output, hidden_, sizeof(float) * rows_ * width_);
  }

 private:
  float* Reserve(Buffer& buffer, size_t width) const { return buffer.Reserve<float>(rows_ * width); }

  Staged StageHidden(const Branch& branch) { return Stage(context_, hidden_, rows_, branch.norm, branch.input); }

  Staged StageAttended(const Layer& layer) { return Stage(context_, attended_, rows_, {}, layer.attention.output); }

  // Attends and, with `expand`, returns the feed-forward's first product of the same input.
  Staged RunInner(const Layer& layer, const AttentionPlan& plan, bool drop_unwanted, bool expand) {
    const Staged input = StageHidden(layer.attention);
    Attend(layer, plan, input);
    if (drop_unwanted) {
      KeepWantedRows(hidden_, width_);
      KeepWantedRows(attended_, attended_width_);
      rows_ = step_.wanted_count;
    }
    if (!expand) return {};
    return Expand(context_, transformer_, layer, drop_unwanted ? StageHidden(layer.attention) : input);
  }

  void Attend(const Layer& layer, const AttentionPlan& plan, const Staged& input) {
    float* qkv = Reserve(context_.workspace.qkv, layer.attention.input.outputs);
    Multiply(context_, {input, layer.attention.input, Activation::kNone, qkv, false, {}});
    plan.Run(context_, {transformer_.attention, qkv, rotations_, layer.query_norm, layer.key_norm,
                        layer.attention_scale, layer.window, layer.cache, transformer_.cache_format, attended_});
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

void SumAttention(Context& context, const Transformer& transformer, const Part& part, const Step& step,
                  const float* input, float* output) {
  const bool drop_unwanted = part.layer + 1u == transformer.layers.size() && step.wanted_count < step.tokens;
  const AttentionPlan plan(step, transformer.attention, context.pool.threads(), drop_unwanted);
  Pass(context, transformer, step, input).SumPart(part, plan, drop_unwanted, output);
}

void SumFeedForward(Context& context, const Transformer& transformer, int index, const float* input, int rows,
                    float* output) {
  const Layer& layer = transformer.layers[index];
  const Branch& reader = transformer.parallel_residual ? layer.attention : layer.feed_forward;
  const Staged intermediate =
      Expand(context, transformer, layer, Stage(context, input, rows, reader.norm, reader.input));
  Multiply(context, {intermediate, layer.feed_forward.output, Activation::kNone, output, false, {}});
}

void AddSums(Context& context, const Branch& branch, int rows, int width, const float* hidden, const float* sums,
             float* output) {
  context.ForEachRow(rows, width, [&](size_t row, int) {
    const float* addend = sums + row * width;
    float* result = output + row * width;
    if (branch.branch_norm.weight) {
      context.kernels.normalize(addend, width, branch.branch_norm, result);
      addend = result;
    }
    for (int i = 0; i < width; ++i) result[i] = hidden[row * width + i] + addend[i];
    if (branch.post_norm.weight) context.kernels.normalize(result, width, branch.post_norm, result);
  });
}

}  // namespace paddle_infer
