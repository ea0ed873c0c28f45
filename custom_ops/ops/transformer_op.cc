// The op that runs a whole stack of layers. Each weight is one tensor, stacked over the layers.
// With the options `branches` and `layer`, it runs only that part, and returns a tensor-parallel rank's partial sums.
#include "cpu/transformer.h"
#include "ops/gpu/lasting.h"
#include "ops/options.h"

namespace paddle_infer {
namespace {

using Tensors = std::vector<Tensor>;
using Shapes = std::vector<Shape>;

constexpr const char* kOpName = "paddle_infer_transformer";

// The branch of each layer.
std::vector<Branch> ReadBranches(Options& options, const std::string& name, int layers, int width, int input_outputs,
                                 int output_inputs, bool gated) {
  const Norm norm = options.StackedNorm(name + ".norm", layers, width);
  const std::vector<Matrix> inputs = options.StackedMatrices(name + ".input", layers, input_outputs, width, gated);
  const std::vector<Matrix> outputs = options.StackedMatrices(name + ".output", layers, width, output_inputs);
  const Norm branch_norm = options.StackedNorm(name + ".branch_norm", layers, width);
  const Norm post_norm = options.StackedNorm(name + ".post_norm", layers, width);
  std::vector<Branch> branches(layers);
  for (int layer = 0; layer < layers; ++layer) {
    branches[layer] = {AtLayer(norm, layer, width), inputs[layer], outputs[layer], AtLayer(branch_norm, layer, width),
                       AtLayer(post_norm, layer, width)};
  }
  return branches;
}

void ReadAttention(Options& options, Transformer& transformer) {
  AttentionShape& shape = transformer.attention;
  shape = {options.Size("heads"), options.Size("kv_heads"), options.Size("head_size"), 0,
           options.Number("soft_cap", 0)};
  Require(shape.heads % shape.kv_heads == 0, "heads must be a multiple of kv_heads");
  Require(shape.head_size <= kMaxHeadSize, "head_size must be at most ", kMaxHeadSize);
  Require(shape.heads <= kMaxSize / shape.head_size, "there are too many heads");
  transformer.rotary_scale = options.Number("rotary_scale", 1);
  if (const Tensor* frequencies = options.OptionalTensor("rotary_frequencies")) {
    transformer.rotary_frequencies = Floats(*frequencies, "rotary_frequencies", {kAnySize});
    shape.rotary_size = 2 * frequencies->numel();
    Require(shape.rotary_size <= shape.head_size, "rotary_frequencies covers more than a head");
    if (const Tensor* others = options.OptionalTensor("long_rotary_frequencies")) {
      transformer.long_rotary_frequencies = Floats(*others, "long_rotary_frequencies", {frequencies->numel()});
    }
  }
}

// Reads no tensor's contents, so the layers do not have their scales and windows yet.
cuda::Stack ReadStack(Options& options, Tensor& cache) {
  cuda::Stack stack;
  Transformer& transformer = stack.transformer;
  const int layers = options.Size("layers");
  const int width = transformer.width = options.Size("width");
  transformer.activation = options.ActivationFunction();
  transformer.parallel_residual = options.Flag("parallel_residual");
  ReadAttention(options, transformer);
  const AttentionShape& shape = transformer.attention;

  const int intermediate = options.Size("intermediate");
  const std::vector<Branch> attention =
      ReadBranches(options, "attention", layers, width, (shape.heads + 2 * shape.kv_heads) * shape.head_size,
                   shape.heads * shape.head_size, false);
  const std::vector<Branch> feed_forward =
      ReadBranches(options, "feed_forward", layers, width, intermediate, intermediate, options.Flag("gated"));
  Require(!transformer.parallel_residual || !feed_forward[0].norm.weight,
          "a parallel residual has no feed_forward.norm");
  const Norm query_norm = options.StackedNorm("query_norm", layers, shape.head_size);
  const Norm key_norm = options.StackedNorm("key_norm", layers, shape.head_size);
  stack.attention_scales = Floats(options.RequiredTensor("attention_scales"), "attention_scales", {layers});
  stack.windows = Integers(options.RequiredTensor("windows"), "windows", {layers});

  const bool half_cache = cache.dtype() == DataType::FLOAT16;
  if (half_cache) {
    // Weights coarser than float16 lose nothing more to a bfloat16 cache.
    const bool fine = options.WeightFormat() == Format::kFloat32 || options.WeightFormat() == Format::kFloat16;
    transformer.cache_format = fine ? CacheFormat::kFloat16 : CacheFormat::kEither16;
  }
  const void* blocks =
      CheckedData(cache, "cache", half_cache ? DataType::FLOAT16 : DataType::FLOAT32,
                  {kAnySize, kAnySize, shape.kv_heads, 2, kBlockTokens * RoundUp(shape.head_size, kHeadAlignment)});
  // A stack may be one of several on the same cache. One that keeps nothing reuses a single layer of it.
  const int first_cache_layer = Min<float>(options.Number("first_cache_layer", 0), kMaxSize);
  const int cache_stride = options.Flag("discards_cache") ? 0 : 1;
  Require(first_cache_layer + (layers - 1) * cache_stride < cache.dims()[0], "the cache has too few layers");
  const size_t layer_bytes = cache.numel() / cache.dims()[0] * (half_cache ? 2 : 4);
  stack.cache_blocks = cache.dims()[1];

  transformer.layers.reserve(layers);
  for (int layer = 0; layer < layers; ++layer) {
    transformer.layers.push_back(
        {attention[layer], feed_forward[layer], AtLayer(query_norm, layer, shape.head_size),
         AtLayer(key_norm, layer, shape.head_size), 1, 0,
         static_cast<uint8_t*>(const_cast<void*>(blocks)) + (first_cache_layer + layer * cache_stride) * layer_bytes});
  }
  return stack;
}

std::optional<Part> ReadPart(Options& options, int layers) {
  const int branches = options.Choice("branches", {"all", "attention", "feed_forward", "both"});
  if (branches == 0) return std::nullopt;
  return Part{options.Index("layer", layers), branches != 2, branches != 1};
}

// Only the last layer's attention drops rows.
bool GivesWantedRows(const std::optional<Part>& part, int layers) {
  return !part || (part->attention && part->layer == layers - 1);
}

void ReadScalesAndWindows(cuda::Stack& stack) {
  for (size_t index = 0; index < stack.transformer.layers.size(); ++index) {
    Require(stack.windows[index] >= 0, "windows must not be negative");
    stack.transformer.layers[index].attention_scale = stack.attention_scales[index];
    stack.transformer.layers[index].window = stack.windows[index];
  }
}

// What shapes alone tell of the indices. On a GPU that is all the host can know, and the kernels guard the rest.
void CheckCounts(const Step& step, int cache_blocks) {
  Require(step.sequences > 0 && step.sequences <= step.tokens, "there must be a sequence, and a token for each");
  Require(step.tokens <= int64_t{step.sequences} * step.table_width * kBlockTokens,
          "a sequence does not fit its block table");
  Require(step.wanted_count <= step.tokens, "wanted_rows must increase and lie within the step");
  Require(cache_blocks > 0, "the cache has no blocks");
}

void CheckIndices(const Step& step, int64_t cache_blocks) {
  Require(step.offsets[0] == 0 && step.offsets[step.sequences] == step.tokens,
          "offsets must run from 0 to the number of tokens");
  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    const int64_t count = int64_t{step.offsets[sequence + 1]} - step.offsets[sequence];
    const int64_t past = step.past_lengths[sequence];
    const int prefix = step.prefix_lengths[sequence];
    Require(count > 0, "offsets must increase");
    Require(past >= 0 && past + count <= int64_t{step.table_width} * kBlockTokens, "sequence ", sequence,
            " does not fit its block table");
    Require(prefix >= 0 && prefix <= past + count, "sequence ", sequence, " ends inside its bidirectional prefix");
    const int32_t* blocks = step.block_tables + static_cast<size_t>(sequence) * step.table_width;
    for (int i = 0; i < CeilDiv(past + count, kBlockTokens); ++i) {
      Require(blocks[i] >= 0 && blocks[i] < cache_blocks, "block ", blocks[i], " is outside the cache");
    }
  }
  for (int i = 0, previous = -1; i < step.wanted_count; previous = step.wanted_rows[i++]) {
    Require(step.wanted_rows[i] > previous && step.wanted_rows[i] < step.tokens,
            "wanted_rows must increase and lie within the step");
  }
}

Tensors Run(const Tensor& hidden, const Tensor& positions, const Tensor& offsets, const Tensor& past_lengths,
            const Tensor& prefix_lengths, const Tensor& block_tables, const Tensor& wanted_rows, Tensor& cache,
            const Tensors& tensors, const std::string& text) {
  return Guarded(kOpName, [&] {
    const std::optional<Device> device = DeviceOf(
        {&hidden, &positions, &offsets, &past_lengths, &prefix_lengths, &block_tables, &wanted_rows, &cache}, tensors);
    Options options(text, tensors, device);
    cuda::Stack stack = ReadStack(options, cache);
    const Transformer& transformer = stack.transformer;
    const int layers = transformer.layers.size();
    const std::optional<Part> part = ReadPart(options, layers);
    Require(!part || !part->attention || !part->feed_forward || transformer.parallel_residual,
            "only a parallel residual can run both branches at once");
    options.RequireAllRead();

    const float* input = Floats(hidden, "hidden", {kAnySize, transformer.width});
    Step step;
    step.tokens = hidden.dims()[0];
    // A feed-forward alone needs nothing else of the step. In the last layer it is given only the wanted rows, if any.
    if (!part || part->attention) {
      Require(input, "the step has no tokens");
      step.positions = Integers(positions, "positions", {step.tokens});
      step.past_lengths = Integers(past_lengths, "past_lengths", {kAnySize});
      step.sequences = past_lengths.numel();
      step.offsets = Integers(offsets, "offsets", {step.sequences + 1});
      step.prefix_lengths = Integers(prefix_lengths, "prefix_lengths", {step.sequences});
      step.block_tables = Integers(block_tables, "block_tables", {step.sequences, kAnySize});
      step.table_width = block_tables.dims()[1];
      step.wanted_rows = Integers(wanted_rows, "wanted_rows", {kAnySize});
      step.wanted_count = wanted_rows.numel();
      if (device) {
        CheckCounts(step, stack.cache_blocks);
        RequireAligned(transformer.layers.front().cache, "cache", kDeviceAlignment);
      } else {
        CheckIndices(step, stack.cache_blocks);
        ReadScalesAndWindows(stack);
      }
    }

    const Shape shape = {GivesWantedRows(part, layers) ? step.wanted_count : step.tokens, transformer.width};
    Tensor output = device ? device->NewTensor(shape) : NewTensor(shape);
    if (step.tokens == 0) return Tensors{output};
    float* values = shape[0] ? output.data<float>() : nullptr;
    if (!device) {
      Context context;
      RunTransformer(context, transformer, step, input, values, part);
    } else if (part) {
      cuda::RunTransformer(*device, stack, step, input, values, part);
    } else {
      RunWithGraphs(*device, {text, tensors, cache}, stack, step, input, values);
    }
    return Tensors{output};
  });
}

Shapes OutputShape(const Shape& hidden, const Shape&, const Shape&, const Shape&, const Shape&, const Shape&,
                   const Shape& wanted_rows, const Shape&, const Shapes&, const std::string& text) {
  return Guarded(kOpName, [&] {
    Options options(text);
    const int layers = options.Size("layers");
    return Shapes{
        {GivesWantedRows(ReadPart(options, layers), layers) ? wanted_rows.at(0) : hidden.at(0), hidden.at(1)}};
  });
}

std::vector<DataType> OutputType(const DataType&, const DataType&, const DataType&, const DataType&, const DataType&,
                                 const DataType&, const DataType&, const DataType&, const std::vector<DataType>&) {
  return {DataType::FLOAT32};
}

}  // namespace
}  // namespace paddle_infer

PD_BUILD_OP(paddle_infer_transformer)
    .Inputs({"hidden", "positions", "offsets", "past_lengths", "prefix_lengths", "block_tables", "wanted_rows", "cache",
             paddle::Vec("tensors")})
    .Outputs({"output", "cache_out"})
    .Attrs({"options: std::string"})
    .SetInplaceMap({{"cache", "cache_out"}})
    .SetKernelFn(PD_KERNEL(paddle_infer::Run))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_infer::OutputShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_infer::OutputType));
