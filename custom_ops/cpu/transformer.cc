#include "cpu/transformer.h"

#include <cstring>
#include <utility>

#include "cpu/attention.h"
#include "cpu/coarse_attention.h"
#include "cpu/linear.h"

namespace paddle_infer {
namespace {

// One call's way through its branches. A branch's input is staged in the workspace's staged_input, and its inner
// values in staged_intermediate, so that a parallel residual's feed-forward still finds the attention's input.
class Pass {
 public:
  Pass(Context& context, const Transformer& transformer, const Step& step, const float* input, float* output,
       const std::optional<Part>& part)
      : context_(context),
        workspace_(context.workspace),
        transformer_(transformer),
        step_(step),
        width_(transformer.width),
        gives_sums_(part.has_value()),
        shares_input_(SharesInput(transformer, part)),
        coarse_(CoarseKernelsFor(context, transformer)),
        output_(output),
        rows_(step.tokens),
        own_hidden_(Reserve(workspace_.hidden, width_)),
        hidden_(gives_sums_ ? input : own_hidden_) {
    if (!gives_sums_) std::memcpy(own_hidden_, input, sizeof(float) * rows_ * width_);
  }

  void RunBranch(int layer, BranchKind kind) {
    const Branch& branch = transformer_.layers[layer].branch(kind);
    const bool attention = kind == BranchKind::kAttention;
    if (!std::exchange(input_is_staged_, false) && (attention || !shares_input_)) StageInput(layer, kind);
    Foresee(context_, branch.output, rows_);
    const Staged inner = attention                          ? Attend(layer)
                         : kind == BranchKind::kFeedForward ? Expand(branch)
                                                            : CrossAttend(layer);
    Foresee(context_, NextBranch(transformer_, layer, kind).input, rows_);
    if (gives_sums_) {
      Multiply(context_, {inner, branch.output, Activation::kNone, output_, !attention && shares_input_, {}});
    } else {
      const bool is_last = kind == BranchKind::kFeedForward && layer + 1u == transformer_.layers.size();
      AddToResidual(branch, inner, is_last ? nullptr : &NextBranch(transformer_, layer, kind));
    }
  }

  void Finish() const {
    if (!gives_sums_ && rows_ > 0) std::memcpy(output_, hidden_, sizeof(float) * rows_ * width_);
  }

 private:
  float* Reserve(Buffer& buffer, size_t width) const { return buffer.Reserve<float>(rows_ * width); }

  void StageInput(int layer, BranchKind kind) {
    const Branch& branch = NormingBranch(transformer_, layer, kind);
    const Matrix& matrix = transformer_.layers[layer].branch(kind).input;
    normed_ = Stage(context_, hidden_, rows_, branch.norm, matrix);
    if (!shares_input_) return;
    // The attention branch changes the residual stream, so the feed-forward's input is staged now too.
    const Matrix& other = transformer_.layers[layer].feed_forward.input;
    shared_ = StagesAlike(matrix, other)
                  ? normed_
                  : Stage(context_, hidden_, rows_, branch.norm, other, &workspace_.staged_shared);
  }

  // The attended values, staged for the output product.
  Staged Attend(int index) {
    const Layer& layer = transformer_.layers[index];
    const AttentionShape& shape = transformer_.attention;
    const bool drops_rows = DropsRows(transformer_, step_, index);
    if (!plan_) {
      rotations_ = Reserve(workspace_.rotations, shape.rotary_size);
      ComputeRotations(context_, step_, transformer_, rotations_);
    }
    if (!plan_ || drops_rows) plan_.emplace(step_, shape, context_.pool.threads(), drops_rows, coarse_);

    const int attended_width = layer.attention.output.inputs;
    float* qkv = Reserve(workspace_.qkv, layer.attention.input.outputs);
    Multiply(context_, {normed_, layer.attention.input, Activation::kNone, qkv, false, {}});
    AttentionLayer attention = {shape,
                                qkv,
                                rotations_,
                                layer.query_norm,
                                layer.key_norm,
                                layer.attention_scale,
                                layer.window,
                                layer.cache,
                                transformer_.cache_format};
    attention.position_bias = layer.position_bias;
    if (!drops_rows) return RunAndStage(*plan_, attention, layer.attention.output);
    float* attended = attention.output = Reserve(workspace_.attended, attended_width);
    plan_->Run(context_, attention);
    GatherWantedRows(attended, attended_width, attended);
    GatherWantedRows(hidden_, width_, own_hidden_);
    hidden_ = own_hidden_;
    rows_ = step_.wanted_count;
    if (shares_input_) StageInput(index, BranchKind::kAttention);
    return Stage(context_, attended, rows_, {}, layer.attention.output, &workspace_.staged_intermediate);
  }

  Staged CrossAttend(int index) {
    const Layer& layer = transformer_.layers[index];
    const Branch& branch = layer.cross_attention;
    const AttentionShape& shape = transformer_.attention;
    const bool drops_rows = DropsRows(transformer_, step_, index);
    if (!cross_plan_ || drops_rows) cross_plan_.emplace(step_, shape, drops_rows);

    float* queries = Reserve(workspace_.qkv, branch.input.outputs);
    Multiply(context_, {normed_, branch.input, Activation::kNone, queries, false, {}});
    AttentionLayer attention;
    attention.shape = {shape.heads, shape.kv_heads, shape.head_size};
    attention.qkv = queries;
    attention.row_width = branch.input.outputs;
    attention.scale = layer.attention_scale;
    attention.cache = layer.cache;
    attention.cache_format = transformer_.cache_format;
    return RunAndStage(*cross_plan_, attention, branch.output);
  }

  template <typename Plan>
  Staged RunAndStage(const Plan& plan, AttentionLayer attention, const Matrix& next) {
    if (attention.shape.head_size % kGroup == 0 && !next.input_order && !coarse_) {
      // Each task stages its own heads, which saves a barrier.
      attention.staged = ReserveStaged(context_, workspace_.staged_intermediate, next, rows_);
      plan.Run(context_, attention);
      return attention.staged;
    }
    attention.output = Reserve(workspace_.attended, next.inputs);
    plan.Run(context_, attention);
    return Stage(context_, attention.output, rows_, {}, next, &workspace_.staged_intermediate);
  }

  // The feed-forward's first product, staged for its second.
  Staged Expand(const Branch& branch) {
    const Staged& input = shares_input_ ? shared_ : normed_;
    if (IsQuantized(branch.input.format) != IsQuantized(branch.output.format) || branch.output.input_order) {
      // Their row tiles or their orders differ, so the first product cannot stage for the second.
      float* values = Reserve(workspace_.qkv, branch.input.outputs);
      Multiply(context_, {input, branch.input, transformer_.activation, values, false, {}});
      return Stage(context_, values, rows_, {}, branch.output, &workspace_.staged_intermediate);
    }
    const Staged inner = ReserveStaged(context_, workspace_.staged_intermediate, branch.output, rows_);
    Multiply(context_, {input, branch.input, transformer_.activation, nullptr, false, inner});
    return inner;
  }

  // Without a branch norm, the product accumulates straight into the residual stream.
  void AddToResidual(const Branch& branch, const Staged& inner, const Branch* next) {
    const bool direct = !branch.branch_norm.weight;
    float* result = direct ? own_hidden_ : Reserve(workspace_.branch, width_);
    Multiply(context_, {inner, branch.output, Activation::kNone, result, direct, {}});
    if (direct && !branch.post_norm.weight) return;
    // If the next branch has no norm of its own, as with post-norms, each row is staged while it is at hand.
    input_is_staged_ = next && !transformer_.parallel_residual && !next->norm.weight && !next->input.input_order;
    if (input_is_staged_) normed_ = ReserveStaged(context_, workspace_.staged_input, next->input, rows_);
    context_.ForEachRow(rows_, width_, [&](size_t row, int) {
      float* hidden = own_hidden_ + row * width_;
      if (!direct) {
        float* addend = result + row * width_;
        context_.kernels.normalize(addend, width_, branch.branch_norm, addend);
        for (int i = 0; i < width_; ++i) hidden[i] += addend[i];
      }
      if (branch.post_norm.weight) context_.kernels.normalize(hidden, width_, branch.post_norm, hidden);
      if (input_is_staged_) context_.kernels.stage_row(hidden, width_, normed_, row);
    });
  }

  // `target` may be `source`, since the wanted rows increase.
  void GatherWantedRows(const float* source, size_t width, float* target) const {
    for (int row = 0; row < step_.wanted_count; ++row) {
      std::memmove(target + row * width, source + step_.wanted_rows[row] * width, sizeof(float) * width);
    }
  }

  Context& context_;
  Workspace& workspace_;
  const Transformer& transformer_;
  const Step& step_;
  const int width_;
  const bool gives_sums_;
  const bool shares_input_;
  const CoarseKernels* const coarse_;
  float* const output_;
  int rows_;
  float* const own_hidden_;
  const float* hidden_;  // The residual stream. A part adds nothing to it, so it reads the caller's rows.
  Staged normed_;
  bool input_is_staged_ = false;       // The last branch has made `normed_` for the next.
  Staged shared_;                      // The same rows, for the feed-forward of a parallel residual.
  std::optional<AttentionPlan> plan_;  // The first attention branch makes it and the rotations, for all layers.
  float* rotations_ = nullptr;
  std::optional<CrossAttentionPlan> cross_plan_;
};

}  // namespace

void RunTransformer(Context& context, const Transformer& transformer, const Step& step, const float* input,
                    float* output, const std::optional<Part>& part) {
  Pass pass(context, transformer, step, input, output, part);
  ForEachBranch(transformer, part, [&](int layer, BranchKind kind) { pass.RunBranch(layer, kind); });
  pass.Finish();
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
