#include "cuda/transformer.h"

#include "cuda/attention.h"
#include "cuda/first_use.h"
#include "cuda/rows.h"

namespace paddle_infer::cuda {
namespace {

Values Floats(const float* data) { return {const_cast<float*>(data), Element::kFloat32}; }

// One call's way through its branches. Only the first branch's input needs a kernel of its own: the kernel that adds a
// branch to the residual stream also makes the next one's.
class Pass {
 public:
  Pass(const Resources& resources, const Stack& stack, const Step& step, const float* input, float* output,
       const std::optional<Part>& part)
      : resources_(resources),
        stream_(resources.stream()),
        stack_(stack),
        transformer_(stack.transformer),
        step_(step),
        width_(transformer_.width),
        gives_sums_(part.has_value()),
        shares_input_(SharesInput(transformer_, part)),
        output_(output),
        rows_(step.tokens),
        all_rows_(!part && step.wanted_count < rows_ ? resources.Allocate(sizeof(float) * rows_ * width_) : nullptr),
        hidden_(all_rows_ ? static_cast<float*>(all_rows_.get()) : output) {
    if (!gives_sums_) {
      // The caller's rows must stay as they are, so the residual stream starts as a copy.
      AddBiasAndActivate(stream_, {rows_, width_, Floats(input), nullptr, Activation::kNone, false, Floats(hidden_)});
    }
    const BranchKind kind = part && !part->attention ? BranchKind::kFeedForward : BranchKind::kAttention;
    const Branch& first = NormingBranch(transformer_, part ? part->layer : 0, kind);
    normed_ = Normalize(resources, input, rows_, first.norm, first.input);
  }

  void RunBranch(int layer, BranchKind kind) {
    if (rows_ == 0) return;
    const Branch& branch = transformer_.layers[layer].branch(kind);
    const bool attention = kind != BranchKind::kFeedForward;
    const Rows inner = attention ? Attend(layer, kind) : Expand(branch);
    if (rows_ == 0) return;
    if (gives_sums_ && (attention || !shares_input_)) {
      // A part's first branch has nothing to be added to.
      return MultiplyAndActivate(resources_, {inner, rows_, branch.output, Activation::kNone, Floats(output_)});
    }
    const Rows projected = Multiply(resources_, inner, rows_, branch.output);
    ResidualNorm add = {rows_, width_, hidden_, projected, branch.output.bias, {}, {}, {}, {}};
    if (!gives_sums_) {
      add.branch_norm = branch.branch_norm;
      add.post_norm = branch.post_norm;
      if (const Branch* next = NextToNormalize(layer, kind)) {
        if (normed_.element != InputElementOf(next->input.format)) normed_ = NewInput(next->input);
        add.next_norm = next->norm;
        add.normed = normed_;
      }
    }
    AddAndNormalize(stream_, add);
  }

 private:
  // Rows are dropped after the layer's last attention, which finds each row's sequence by the step's offsets.
  Rows Attend(int index, BranchKind kind) {
    const bool is_last = kind == BranchKind::kCrossAttention || !transformer_.cross_attention;
    const bool drops_rows = is_last && DropsRows(transformer_, step_, index);
    const Rows attended = AttendAll(index, kind, drops_rows);
    if (!drops_rows) return attended;
    rows_ = step_.wanted_count;
    if (rows_ == 0) return {};
    const Rows wanted = WantedRows(attended, transformer_.layers[index].branch(kind).output.inputs);
    if (!gives_sums_) {
      // From here on the residual stream is the output itself.
      GatherRows(stream_, Floats(hidden_), step_.tokens, width_, step_.wanted_rows, rows_, Floats(output_));
      hidden_ = output_;
    }
    if (shares_input_) normed_ = WantedRows(normed_, width_);
    return wanted;
  }

  // A row for each token, though with `drops_rows` only the wanted ones need have values.
  Rows AttendAll(int index, BranchKind kind, bool drops_rows) const {
    const Layer& layer = transformer_.layers[index];
    const Branch& branch = layer.branch(kind);
    const AttentionShape& shape = transformer_.attention;
    const Rows qkv = Multiply(resources_, normed_, rows_, branch.input);
    const Rows attended = NewInput(branch.output);
    PagedAttention job;
    job.cross = kind == BranchKind::kCrossAttention;
    job.shape = job.cross ? AttentionShape{shape.heads, shape.kv_heads, shape.head_size} : shape;
    job.step = step_;
    job.qkv = qkv;
    job.bias = branch.input.bias;
    if (!job.cross) {
      job.query_norm = layer.query_norm;
      job.key_norm = layer.key_norm;
      job.rotary_frequencies = transformer_.rotary_frequencies;
      job.long_rotary_frequencies = transformer_.long_rotary_frequencies;
      job.rotary_axes = transformer_.rotary_axes;
      job.rotary_scale = transformer_.rotary_scale;
      job.window = stack_.windows + index;
      job.position_bias = layer.position_bias;
    }
    job.scale = stack_.attention_scales + index;
    job.cache = {layer.cache, CacheElementOf(transformer_.cache_format)};
    job.cache_blocks = stack_.cache_blocks;
    job.output = attended;
    job.wanted_only = drops_rows;
    cuda::Attend(resources_, job, TrustedPlan(resources_, job));
    return attended;
  }

  Rows Expand(const Branch& branch) const {
    Rows input = normed_;
    if (input.element != InputElementOf(branch.input.format)) {
      // With a parallel residual, the input was made for the attention's matrix.
      input = NewInput(branch.input);
      AddBiasAndActivate(stream_, {rows_, width_, normed_, nullptr, Activation::kNone, false, input});
    }
    const Rows inner = NewInput(branch.output);
    MultiplyAndActivate(resources_, {input, rows_, branch.input, transformer_.activation, inner});
    return inner;
  }

  // Each matrix has its own format, and so its own type of input.
  Rows NewInput(const Matrix& matrix) const {
    return NewRows(resources_, rows_, matrix.inputs, InputElementOf(matrix.format));
  }

  Rows WantedRows(const Rows& source, int width) const {
    const Rows target = NewRows(resources_, step_.wanted_count, width, source.element);
    GatherRows(stream_, source, step_.tokens, width, step_.wanted_rows, step_.wanted_count, target);
    return target;
  }

  // The branch after this one. Null if there is none, or if it reads this one's input.
  const Branch* NextToNormalize(int layer, BranchKind kind) const {
    const bool none = kind == BranchKind::kFeedForward ? layer + 1u == transformer_.layers.size() : shares_input_;
    return none ? nullptr : &NextBranch(transformer_, layer, kind);
  }

  const Resources& resources_;
  const Stream stream_;
  const Stack& stack_;
  const Transformer& transformer_;
  const Step& step_;
  const int width_;
  const bool gives_sums_;
  const bool shares_input_;
  float* const output_;
  int rows_;
  const Memory all_rows_;
  float* hidden_;  // What branches are added to: the residual stream, or a part's sums.
  Rows normed_;
};

}  // namespace

void RunTransformer(const Resources& resources, const Stack& stack, const Step& step, const float* input, float* output,
                    const std::optional<Part>& part) {
  Pass pass(resources, stack, step, input, output, part);
  ForEachBranch(stack.transformer, part, [&](int layer, BranchKind kind) { pass.RunBranch(layer, kind); });
}

}  // namespace paddle_infer::cuda
