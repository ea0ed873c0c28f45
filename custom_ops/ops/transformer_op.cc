// The op that runs a whole stack of layers. Each weight is one tensor, stacked over the layers.
// With the options `branches` and `layer`, it runs only that part, and returns a tensor-parallel rank's partial sums.
#include <algorithm>

#include "cpu/transformer.h"
#include "ops/gpu/lasting.h"
#include "ops/options.h"
#include "ops/paging.h"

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
    if (const Tensor* axes = options.OptionalTensor("rotary_axes")) {
      transformer.rotary_axes = Floats(*axes, "rotary_axes", {frequencies->numel()});
    }
  }
}

void ReadPositionBias(Options& options, Transformer& transformer) {
  if (!options.Has("position_bias_reach")) return;
  AttentionShape& shape = transformer.attention;
  shape.position_bias_reach = options.Size("position_bias_reach");
  const int64_t layers = transformer.layers.size(), size = int64_t{shape.heads} * (2 * shape.position_bias_reach + 1);
  const float* values = Floats(options.RequiredTensor("position_bias"), "position_bias", {layers, size});
  for (int layer = 0; layer < layers; ++layer) transformer.layers[layer].position_bias = values + layer * size;
}

void ReadCrossAttention(Options& options, Transformer& transformer) {
  transformer.cross_attention = options.Flag("cross_attention");
  if (!transformer.cross_attention) return;
  Require(!transformer.parallel_residual, "a parallel residual has no cross-attention");
  Require(!options.Flag("discards_cache"), "a stack with cross-attention must keep its cache");
  const int layers = transformer.layers.size(), queries = transformer.attention.heads * transformer.attention.head_size;
  const std::vector<Branch> branches =
      ReadBranches(options, "cross_attention", layers, transformer.width, queries, queries, false);
  for (int layer = 0; layer < layers; ++layer) transformer.layers[layer].cross_attention = branches[layer];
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

  const PagedCache paged = ReadCache(cache, shape.kv_heads, shape.head_size, options.WeightFormat());
  transformer.cache_format = paged.format;
  // A stack may be one of several on the same cache. One that keeps nothing reuses a single layer of it.
  const int first_cache_layer = Min<float>(options.Number("first_cache_layer", 0), kMaxSize);
  const int cache_stride = options.Flag("discards_cache") ? 0 : 1;
  Require(first_cache_layer + (layers - 1) * cache_stride < paged.layers, "the cache has too few layers");
  stack.cache_blocks = paged.blocks;
  transformer.coarse_attention = options.Flag("coarse_attention");
  Require(!transformer.coarse_attention || cache_stride == 0, "a stack with coarse attention keeps no cache");

  transformer.layers.reserve(layers);
  for (int layer = 0; layer < layers; ++layer) {
    transformer.layers.push_back({attention[layer], feed_forward[layer], AtLayer(query_norm, layer, shape.head_size),
                                  AtLayer(key_norm, layer, shape.head_size), 1, 0,
                                  paged.Layer(first_cache_layer + layer * cache_stride)});
  }
  ReadPositionBias(options, transformer);
  ReadCrossAttention(options, transformer);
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

// A GPU keeps a float16 matrix's inputs and outputs in float16, whose range those of T5's feed-forward exceed. A
// position bias and RMS norms tell T5's stacks from others. The backend refuses them too, so only an export comes this
// far.
bool OverflowsFloat16(const Transformer& transformer) {
  return std::any_of(transformer.layers.begin(), transformer.layers.end(), [](const Layer& layer) {
    const Branch& branch = layer.feed_forward;
    return layer.position_bias && !branch.norm.centered && branch.output.format == Format::kFloat16;
  });
}

void ReadScalesAndWindows(cuda::Stack& stack) {
  for (size_t index = 0; index < stack.transformer.layers.size(); ++index) {
    Require(stack.windows[index] >= 0, "windows must not be negative");
    stack.transformer.layers[index].attention_scale = stack.attention_scales[index];
    stack.transformer.layers[index].window = stack.windows[index];
  }
}

// On a device, the kernels guard the axes.
void ReadRotaryPositions(const Tensor& positions, const Transformer& transformer, bool on_device, Step& step) {
  step.rotary_positions = Integers(positions, "rotary_positions", {step.tokens, kAnySize});
  step.axis_count = Min<int64_t>(positions.dims()[1], kMaxSize);
  Require(step.axis_count > 0 && step.axis_count <= kMaxHeadSize, "rotary_positions must have from 1 to ", kMaxHeadSize,
          " columns");
  for (int i = 0; !on_device && i < transformer.attention.rotary_size / 2; ++i) {
    const float axis = transformer.rotary_axes[i];
    Require(axis >= 0 && axis < step.axis_count, "rotary_positions has no column for the axis ", axis);
  }
}

void CheckPrefixesAndWantedRows(const Step& step) {
  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    const int length = step.past_lengths[sequence] + (step.offsets[sequence + 1] - step.offsets[sequence]);
    const int prefix = step.prefix_lengths[sequence];
    Require(prefix >= 0 && prefix <= length, "sequence ", sequence, " ends inside its bidirectional prefix");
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
    const bool crosses = transformer.cross_attention;
    Require(!part || !crosses, "a stack with cross-attention cannot be split among ranks");
    const Tensor* cross_block_tables = crosses ? &options.RequiredTensor("cross_block_tables") : nullptr;
    const Tensor* cross_lengths = crosses ? &options.RequiredTensor("cross_lengths") : nullptr;
    const Tensor* rotary_positions = transformer.rotary_axes ? &options.RequiredTensor("rotary_positions") : nullptr;
    options.RequireAllRead();
    Require(!device || !OverflowsFloat16(transformer),
            "a T5 model overflows float16 on a GPU; export it with bfloat16, float32 or int8 weights, or use the CPU");

    const float* input = Floats(hidden, "hidden", {kAnySize, transformer.width});
    Step step;
    step.tokens = hidden.dims()[0];
    // A feed-forward alone needs nothing else of the step. In the last layer it is given only the wanted rows, if any.
    if (!part || part->attention) {
      Require(input, "the step has no tokens");
      step.positions = Integers(positions, "positions", {step.tokens});
      const bool on_device = device.has_value();
      ReadSequences(offsets, past_lengths, block_tables, stack.cache_blocks, on_device, step);
      if (crosses) ReadCrossBlocks(*cross_block_tables, *cross_lengths, stack.cache_blocks, on_device, step);
      if (rotary_positions) ReadRotaryPositions(*rotary_positions, transformer, on_device, step);
      step.prefix_lengths = Integers(prefix_lengths, "prefix_lengths", {step.sequences});
      step.wanted_rows = Integers(wanted_rows, "wanted_rows", {kAnySize});
      step.wanted_count = wanted_rows.numel();
      if (device) {
        Require(step.wanted_count <= step.tokens, "wanted_rows must increase and lie within the step");
        RequireAligned(transformer.layers.front().cache, "cache", kDeviceAlignment);
      } else {
        CheckPrefixesAndWantedRows(step);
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
