// Replayed graphs, against the same steps launched kernel by kernel on a twin cache; and stacks of mixed formats.
#include "cuda/graphs.h"

#include <list>

#include "tools/cuda_check/checks/attention_case.h"
#include "tools/cuda_check/device_matrix.h"

namespace paddle_infer::check {
namespace {

constexpr int kWidth = 32, kLayers = 2, kCacheBlocks = 48, kReach = 20;
constexpr AttentionShape kShape = {2, 1, 16, 16};

class TinyModel {
 public:
  explicit TinyModel(Format format) : TinyModel(std::vector<Format>{format}) {}

  // The matrices take the formats in turn, and the first decides the cache's.
  explicit TinyModel(std::vector<Format> formats) : formats_(std::move(formats)) {
    for (int i = 0; i < kLayers; ++i) {
      Layer layer = {};
      layer.attention = NewBranch((kShape.heads + 2 * kShape.kv_heads) * kShape.head_size, kWidth, false);
      layer.feed_forward = NewBranch(40, 40, true);
      layers_.push_back(layer);
    }
  }

  Element CacheElement() const { return formats_[0] == Format::kFloat32 ? Element::kFloat32 : Element::kBFloat16; }
  static size_t LayerCacheSize() {
    return size_t{kCacheBlocks} * 2 * kBlockTokens * RoundUp(kShape.head_size, kHeadAlignment);
  }
  double Tolerance() const { return 1e-5 + 4 * RoundingOf(CacheElement()); }  // Padding may change a kernel's plan.

  cuda::Stack On(const ValuesBuffer& cache) const {
    cuda::Stack stack = {{}, kCacheBlocks, scales_.data(), windows_.data()};
    Transformer& transformer = stack.transformer;
    transformer.width = kWidth;
    transformer.attention = kShape;
    transformer.attention.position_bias_reach = crosses() ? kReach : 0;
    transformer.cross_attention = crosses();
    transformer.activation = Activation::kSilu;
    transformer.rotary_frequencies = frequencies_.data();
    transformer.rotary_scale = 1;
    transformer.cache_format = CacheElement() == Element::kFloat32 ? CacheFormat::kFloat32 : CacheFormat::kEither16;
    transformer.layers = layers_;
    for (int i = 0; i < kLayers; ++i) {
      transformer.layers[i].cache =
          static_cast<uint8_t*>(cache.values().data) + i * LayerCacheSize() * BytesOf(CacheElement());
    }
    return stack;
  }

  // Makes it a decoder like T5's.
  void AddCrossAttentionAndBias() {
    position_bias_.emplace(RandomFloats(kShape.heads * (2 * kReach + 1)));
    for (Layer& layer : layers_) {
      layer.cross_attention = NewBranch(kWidth, kWidth, false);
      layer.position_bias = position_bias_->data();
    }
  }
  bool crosses() const { return position_bias_.has_value(); }

  // Gives a stack of this model the same weights in float32.
  void Widen(cuda::Stack& stack) {
    auto source = matrices_.begin();
    for (Layer& layer : stack.transformer.layers) {
      for (Matrix* matrix :
           {&layer.attention.input, &layer.attention.output, &layer.feed_forward.input, &layer.feed_forward.output}) {
        const Matrix shape = ShapeOf(Format::kFloat32, matrix->outputs, matrix->inputs, matrix->gated);
        *matrix = matrices_.emplace_back(shape, source++->weights).Usable();
      }
    }
  }

 private:
  Branch NewBranch(int inner_outputs, int inner_inputs, bool gated) {
    const auto matrix = [&](int outputs, int inputs, bool halves) {
      const Matrix shape = ShapeOf(formats_[matrices_.size() % formats_.size()], outputs, inputs, halves);
      return matrices_.emplace_back(shape, RandomFloats(WeightCount(shape), 0.3f)).Usable();
    };
    return {{norm_.data(), nullptr, 1e-5f, false},
            matrix(inner_outputs, kWidth, gated),
            matrix(kWidth, inner_inputs, false)};
  }

  const std::vector<Format> formats_;
  const Buffer<float> norm_{std::vector<float>(kWidth, 1)}, scales_{std::vector<float>(kLayers, 0.25f)};
  const Buffer<float> frequencies_{RandomFloats(kShape.rotary_size / 2)};
  const Buffer<int32_t> windows_{std::vector<int32_t>(kLayers, 0)};
  std::optional<Buffer<float>> position_bias_;
  std::list<DeviceMatrix> matrices_;
  std::vector<Layer> layers_;
};

// Every step has new rows, lengths, positions and block tables, in new buffers.
class Twins {
 public:
  Twins(const TinyModel& model, std::shared_ptr<cuda::GraphBuffers> buffers, cuda::Card& card = cuda::CardAt(0))
      : Twins(model, std::move(buffers), card, RandomFloats(kLayers * TinyModel::LayerCacheSize())) {}

  void Decode(int rows, int longest = 90) {
    PagedCase c = {kShape, {}};
    for (int row = 0; row < rows; ++row) c.sequences.push_back({1, row == 0 ? longest : RandomInt(0, 90)});
    Run(c);
  }

  void Run(PagedCase c) {
    const StepIndices indices(c.sequences);
    const int tokens = indices.positions.size();
    c.wanted_rows.resize(tokens);
    std::iota(c.wanted_rows.begin(), c.wanted_rows.end(), 0);
    PagedJob paged(c, indices);
    // An encoder's blocks, which no sequence writes.
    std::vector<int32_t> tables(c.sequences.size() * cross_table_width), lengths(c.sequences.size());
    for (int32_t& block : tables) block = RandomInt(Min(indices.blocks, kCacheBlocks - 1), kCacheBlocks - 1);
    for (int32_t& length : lengths) length = RandomInt(1, cross_table_width * kBlockTokens);
    const Buffer<int32_t> cross_tables(tables), cross_lengths(lengths);
    if (model_.crosses()) {
      paged.job.step.cross_block_tables = cross_tables.data();
      paged.job.step.cross_lengths = cross_lengths.data();
      paged.job.step.cross_table_width = cross_table_width;
    }
    const Buffer<float> input(RandomFloats(tokens * kWidth)), actual(input.size()), expected(input.size());
    graphs.Run(OpResources(card_), model_.On(replayed_), paged.job.step, input.data(), actual.data());
    cuda::RunTransformer(OpResources(card_), model_.On(launched_), paged.job.step, input.data(), expected.data());
    const std::vector<float> rows = expected.Download();
    const std::string what = NameOf(model_.CacheElement()) + " step of " + std::to_string(tokens) + " rows";
    Expect(std::all_of(rows.begin(), rows.end(), [](float value) { return std::isfinite(value); }),
           what + " is finite");
    ExpectClose(actual.Download(), rows, model_.Tolerance(), "the output of a " + what);
    // All of it, so that a write by a padding row would show.
    ExpectClose(replayed_.Download(), launched_.Download(), model_.Tolerance(), "the cache after a " + what);
  }

  cuda::DecodeGraphs graphs;
  int cross_table_width = 1;

 private:
  Twins(const TinyModel& model, std::shared_ptr<cuda::GraphBuffers> buffers, cuda::Card& card,
        const std::vector<float>& cache)
      : graphs(std::move(buffers)),
        model_(model),
        card_(card),
        replayed_(cache, model.CacheElement()),
        launched_(cache, model.CacheElement()) {}

  const TinyModel& model_;
  cuda::Card& card_;
  const ValuesBuffer replayed_, launched_;
};

KERNEL_CHECK(GraphsFollowNewInputs) {
  const std::vector<Format> mixed = {Format::kInt4, Format::kUInt8, Format::kFloat16, Format::kUInt4, Format::kFloat32};
  for (const std::vector<Format>& formats : {{Format::kFloat32}, {Format::kBFloat16}, mixed}) {
    const TinyModel model(formats);
    Twins twins(model, std::make_shared<cuda::GraphBuffers>());
    // Three rows are padded to four, after a step that left a real sequence in the fourth.
    for (int rows : {4, 4, 3, 4, 3}) twins.Decode(rows);
    Expect(twins.graphs.graph_count() == 1, "steps on one rung share a graph");
    twins.Run({kShape, {{3, 5}, {1, 2}}});
    twins.Run({kShape, {{3, 5}, {1, 2}}});
    Expect(twins.graphs.graph_count() == 1, "a step that does not only decode is not captured");
    for (int turn = 0; turn < 3; ++turn) twins.Decode(1, 1100 + turn), twins.Decode(3);
    Expect(twins.graphs.graph_count() == 2, "a wider table has its own graph");
  }
}

KERNEL_CHECK(GraphsFollowNewEncoders) {
  for (Format format : {Format::kFloat32, Format::kBFloat16}) {
    TinyModel model(format);
    model.AddCrossAttentionAndBias();
    Twins twins(model, std::make_shared<cuda::GraphBuffers>());
    for (int rows : {4, 4, 3, 4}) twins.cross_table_width = RandomInt(1, 5), twins.Decode(rows);
    Expect(twins.graphs.graph_count() == 1, "encoders of other lengths share a graph");
    twins.cross_table_width = 33;
    for (int rows : {3, 3}) twins.Decode(rows);
    Expect(twins.graphs.graph_count() == 2, "a wider cross table has its own graph");
  }
}

// Every format comes at every place of a layer. Half of the stacks have a parallel residual.
KERNEL_CHECK(StacksOfMixedFormats) {
  std::vector<Format> formats(std::begin(kAllFormats), std::end(kAllFormats));
  PagedCase c = {kShape, {{3, 5}, {1, 2}}};
  c.wanted_rows = {2, 3};
  for (size_t turn = 0; turn < formats.size(); ++turn) {
    std::rotate(formats.begin(), formats.begin() + 1, formats.end());
    TinyModel model(formats);
    const PagedJob paged(c, StepIndices(c.sequences));
    const std::vector<float> cached = RandomFloats(kLayers * TinyModel::LayerCacheSize());
    const Buffer<float> input(RandomFloats(paged.job.step.tokens * kWidth));
    const auto run = [&](bool widened) {
      const ValuesBuffer cache(cached, model.CacheElement());
      cuda::Stack stack = model.On(cache);
      stack.transformer.parallel_residual = turn >= formats.size() / 2;
      if (widened) model.Widen(stack);
      const Buffer<float> output(c.wanted_rows.size() * kWidth);
      cuda::RunTransformer(OpResources(), stack, paged.job.step, input.data(), output.data());
      return output.Download();
    };
    // As for a whole model in bfloat16, whose rounding of the inputs is all that differs.
    ExpectClose(run(false), run(true), 0.03, "a stack that starts with " + cuda::FormatName(formats[0]));
  }
}

KERNEL_CHECK(GraphsShareBuffers) {
  const auto buffers = std::make_shared<cuda::GraphBuffers>();
  const TinyModel first_model(Format::kInt8), second_model(Format::kInt8);
  Twins first(first_model, buffers), second(second_model, buffers);
  first.Decode(9);
  const size_t bytes = buffers->bytes();
  for (int rows : {12, 10, 11}) second.Decode(rows), first.Decode(rows);
  Expect(first.graphs.graph_count() == 1 && second.graphs.graph_count() == 1, "each model has a graph");
  Expect(bytes > 0 && buffers->bytes() == bytes, "a second model takes no more memory");
}

KERNEL_CHECK(GraphsKeepToTheirMemory) {
  cuda::Card small({"a card with 12 KB for graphs", 1, 40 * 12 << 10});
  const auto buffers = std::make_shared<cuda::GraphBuffers>();
  const TinyModel model(Format::kFloat32);
  Twins twins(model, buffers, small);
  for (int rows : {1, 1, 14, 14, 14, 1}) twins.Decode(rows);
  Expect(twins.graphs.graph_count() == 1, "only the rung that fits is captured");
  Expect(buffers->bytes() <= small.GraphBufferBytes(), "the buffers stay within their limit");
}

}  // namespace
}  // namespace paddle_infer::check
