#include "cuda/first_use.h"

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "core/half.h"
#include "cuda/rows.h"

namespace paddle_infer::cuda {
namespace {

// Makes inputs on the device, and keeps them for as long as it lives.
class Inputs {
 public:
  explicit Inputs(const Resources& resources) : resources_(resources) {}

  template <typename T>
  T* Copy(const std::vector<T>& host) {
    void* const target = kept_.emplace_back(resources_.Allocate(host.size() * sizeof(T))).get();
    Upload(resources_.stream(), target, host.data(), host.size() * sizeof(T));
    return static_cast<T*>(target);
  }

  // From -1 to 1.
  Values Random(int count, Element element) {
    std::vector<float> host(count);
    for (float& value : host) value = (Byte() - 128) / 128.0f;
    const Values values = {kept_.emplace_back(resources_.Allocate(count * BytesOf(element))).get(), element};
    AddBiasAndActivate(resources_.stream(), {1, count, {Copy(host)}, nullptr, Activation::kNone, false, values});
    return values;
  }

  const float* RandomFloats(int count) { return static_cast<const float*>(Random(count, Element::kFloat32).data); }

  uint8_t Byte() { return random_() >> 16; }

 private:
  const Resources& resources_;
  std::vector<Memory> kept_;
  std::minstd_rand random_;
};

// Returns the fast function's fault, or nothing. Each function fills `count` floats. `tolerance` is relative to the
// largest, and NaN never agrees.
std::string Compare(const Resources& resources, int count, float tolerance, const std::function<void(Values)>& fast,
                    const std::function<void(Values)>& plain) {
  const auto result_of = [&](const std::function<void(Values)>& compute) {
    const Rows output = NewRows(resources, 1, count, Element::kFloat32);
    FillWithZeros(resources.stream(), output.floats(), count * sizeof(float));
    compute(output);
    std::vector<float> host(count);
    Download(resources.stream(), host.data(), output.floats(), count * sizeof(float));
    return host;
  };
  std::vector<float> actual;
  try {
    actual = result_of(fast);
  } catch (const CudaError& error) {
    return std::string("does not run (") + error.what() + ")";
  }
  const std::vector<float> expected = result_of(plain);
  float largest = 0;
  for (float value : expected) largest = std::fmax(largest, std::fabs(value));
  for (int i = 0; i < count; ++i) {
    if (!(std::fabs(actual[i] - expected[i]) <= tolerance * largest)) return "disagrees with the plain kernel";
  }
  return "";
}

// Random levels. The scales are powers of two and the offsets whole levels, so that unpacking rounds no weight.
std::vector<uint8_t> RandomTiles(const Matrix& matrix, Inputs& inputs) {
  std::vector<uint8_t> tiles(MatrixBytes(matrix));
  for (uint8_t& byte : tiles) byte = inputs.Byte();
  const Format format = matrix.format;
  const int levels = 1 << ValueBits(format);
  const size_t period = HasGroupScales(format) ? TileBytes(format) : PanelBytes(matrix);
  for (size_t start = 0; start < tiles.size(); start += period) {
    for (int column = 0; column < kPanel; ++column) {
      const auto store = [&](size_t at, auto value) {
        std::memcpy(&tiles[start + at + column * sizeof value], &value, sizeof value);
      };
      const float scale = std::ldexp(1.0f / levels, -2 - inputs.Byte() % 3);
      HasGroupScales(format) ? store(TileScalesAt(format), FloatToHalf(scale))
                             : store(period - kPanelScaleBytes, scale);
      if (HasOffsets(format)) store(TileOffsetsAt(format), FloatToHalf(scale * (inputs.Byte() % levels - levels / 2)));
    }
  }
  return tiles;
}

// Two blocks of outputs in two splits, each of which goes round the stages, with a tail in every direction.
std::string FindProductFault(const Resources& resources, Format format, int tile) {
  const ProductTile shape = kProductTiles[tile];
  Inputs inputs(resources);
  Linear job;
  job.rows = shape.rows - 1;
  job.matrix = {nullptr, nullptr, format, shape.outputs / 2 + 12, 10 * 16384 / shape.outputs - 24, true};
  job.matrix.tiles = inputs.Copy(RandomTiles(job.matrix, inputs));
  job.matrix.bias = inputs.RandomFloats(PlainRowCount(job.matrix));
  job.input = inputs.Random(job.rows * job.matrix.inputs, Element::kBFloat16);
  job.activation = Activation::kSilu;
  const auto into = [&](Values output) { return job.output = output, job; };
  return Compare(
      resources, job.rows * job.matrix.outputs, 1e-3f,
      [&](Values output) { MultiplyWeightOnly(resources, into(output), {tile, 2}); },
      [&](Values output) { MultiplyDensely(resources, into(output)); });
}

// Two sequences of `tokens` each, one of which is longer than the window.
std::string FindAttentionFault(const Resources& resources, const PagedAttention& real, int tokens,
                               const AttentionPlan& plan) {
  constexpr int kHeads = 4, kTableWidth = 10, kSequences = 2, kReach = 40;
  const int size = real.shape.head_size, rows = kSequences * tokens;
  Inputs inputs(resources);
  const auto integers = [&](const std::vector<int32_t>& host) { return inputs.Copy(host); };
  std::vector<int32_t> positions(rows), tables(kSequences * kTableWidth);
  for (int i = 0; i < rows; ++i) positions[i] = i;
  for (size_t i = 0; i < tables.size(); ++i) tables[i] = 7 * i % tables.size();

  PagedAttention job;
  job.shape = {kHeads, 1, size, real.shape.rotary_size, real.shape.soft_cap};
  job.step = {rows,
              kSequences,
              integers(positions),
              integers({0, tokens, rows}),
              integers({kTableWidth * kBlockTokens - 3 - tokens, 5}),
              integers({0, 0}),
              integers(tables),
              kTableWidth};
  job.cross = real.cross;
  job.step.cross_block_tables = job.step.block_tables;
  job.step.cross_table_width = kTableWidth;
  job.step.cross_lengths = job.step.past_lengths;
  if (real.position_bias) {
    job.position_bias = inputs.RandomFloats(kHeads * (2 * kReach + 1));
    job.shape.position_bias_reach = kReach;
  }
  job.qkv = inputs.Random(rows * (kHeads + 2) * size, real.cache.element);
  job.rotary_frequencies = inputs.RandomFloats(size);
  job.scale = inputs.Copy(std::vector<float>{4 / std::sqrt(static_cast<float>(size))});
  job.window = integers({270});
  job.cache_blocks = tables.size();
  // The fast kernel runs first, so it finds no keys of this step that it did not store itself.
  job.cache = inputs.Random(job.cache_blocks * 2 * kBlockTokens * RoundUp(size, kHeadAlignment), real.cache.element);
  const auto into = [&](Values output) { return job.output = output, job; };
  // Only the tensor cores round the weights, to 8 bits at worst.
  return Compare(
      resources, rows * kHeads * size, 1e-2f, [&](Values output) { Attend(resources, into(output), plan); },
      [&](Values output) { Attend(resources, into(output), {}); });
}

}  // namespace

bool TrustsProduct(const Resources& resources, Format format, int tile) {
  const std::string kernel = FormatName(format) + " products of " + std::to_string(kProductTiles[tile].rows) +
                             " rows by " + std::to_string(kProductTiles[tile].outputs) + " outputs";
  return resources.card().Trusts(kernel, resources.stream(),
                                 [&] { return FindProductFault(resources.ForOneUse(), format, tile); });
}

AttentionPlan TrustedPlan(const Resources& resources, const PagedAttention& job) {
  Card& card = resources.card();
  AttentionPlan plan = PlanAttention(card, job);
  const auto trusts = [&](const std::string& kind, int tokens, const AttentionPlan& trial) {
    const std::string kernel = kind + (job.cache.element == Element::kFloat16 ? " on float16" : " on bfloat16") +
                               " heads of " + std::to_string(job.shape.head_size) +
                               (job.cross ? " of an encoder" : "") + (job.position_bias ? " with a position bias" : "");
    return card.Trusts(kernel, resources.stream(),
                       [&] { return FindAttentionFault(resources.ForOneUse(), job, tokens, trial); });
  };
  if (const std::optional<int> tile = plan.prefill_tile) {
    const int rows = kPrefillTiles[*tile].rows;
    // With four heads, each sequence fills a tile and starts another.
    if (!trusts("prefill attention of " + std::to_string(rows) + " rows", rows / 4 + 3, {tile, {}})) {
      plan.prefill_tile.reset();
    }
  }
  if (plan.decode_splits && !trusts("decode attention", 1, {{}, 2})) plan.decode_splits.reset();
  return plan;
}

}  // namespace paddle_infer::cuda
