// Describes one step of paged attention, and lays out its indices.
#pragma once

#include <numeric>

#include "cuda/attention.h"
#include "tools/cuda_check/checks/attention_reference.h"

namespace paddle_infer::check {

struct SequenceLengths {
  int tokens;
  int past = 0;
  int prefix = 0;
};

enum class Scores {
  kRandom,
  kEqual,     // Every weight is exactly one, so that a single wrong key among thousands shows in any element type.
  kIntegers,  // Products are exact, however large the scale.
  kNegative,  // Likewise, and all are below zero.
};

struct PagedCase {
  AttentionShape shape;
  std::vector<SequenceLengths> sequences;
  Element element = Element::kFloat32;
  int window = 0;
  Scores scores = Scores::kRandom;
  float scale = 0;  // 0: the usual one.
  HeadNormKind norms = HeadNormKind::kNone;
  bool biased = false;
  bool float_rows = false;  // The inputs and outputs are float32, whatever the cache is.
  bool wanted_only = false;
  std::vector<int32_t> wanted_rows = {};
  int reach = 0;       // Of a position bias. 0: none.
  bool cross = false;  // Each sequence's past is an encoder's, and is all that its tokens see.

  Element RowElement() const { return float_rows ? Element::kFloat32 : element; }
  float Scale() const { return scale ? scale : 1 / std::sqrt(static_cast<float>(shape.head_size)); }

  std::string Name() const {
    char text[192];
    std::snprintf(
        text, sizeof text, " attention, %d/%d heads of %d, rotary %d, cap %g, window %d, scale %g, reach %d, tokens",
        shape.heads, shape.kv_heads, shape.head_size, shape.rotary_size, shape.soft_cap, window, Scale(), reach);
    std::string name = NameOf(element) + (cross ? " cross" : "") + text;
    for (const SequenceLengths& sequence : sequences) {
      std::snprintf(text, sizeof text, " %d+%d(%d)", sequence.past, sequence.tokens, sequence.prefix);
      name += text;
    }
    return name;
  }
};

// The step's indices. Blocks are shuffled, some are spare, and a table's unused entries point far outside the cache.
struct StepIndices {
  explicit StepIndices(const std::vector<SequenceLengths>& sequences) {
    for (const SequenceLengths& sequence : sequences) {
      // Positions need not be indices, and large ones need an exact reduction of the angle.
      const int first_position = sequence.past + RandomInt(0, 1) * RandomInt(0, 200000);
      for (int i = 0; i < sequence.tokens; ++i) positions.push_back(first_position + i);
      offsets.push_back(positions.size());
      pasts.push_back(sequence.past);
      prefixes.push_back(sequence.prefix);
      width = Max(width, CeilDiv(sequence.past + sequence.tokens, kBlockTokens));
      blocks += CeilDiv(sequence.past + sequence.tokens, kBlockTokens);
    }
    width += RandomInt(0, 2);
    std::vector<int32_t> free(blocks);
    std::iota(free.begin(), free.end(), 0);
    std::shuffle(free.begin(), free.end(), random_engine);
    for (const SequenceLengths& sequence : sequences) {
      for (int entry = 0; entry < width; ++entry) {
        const bool used = entry * kBlockTokens < sequence.past + sequence.tokens;
        tables.push_back(used ? free.back() : INT32_MAX);
        if (used) free.pop_back();
      }
    }
    spare_block = free.front();
  }

  std::vector<int32_t> positions, offsets = {0}, pasts, prefixes, tables;
  int width = 0;
  int blocks = 1;
  int spare_block;
};

// A step on the device, but for its rows, cache and weights.
class PagedJob {
 public:
  PagedJob(const PagedCase& c, const StepIndices& indices) {
    const auto keep = [&](const std::vector<int32_t>& host) { return integers_.emplace_back(host).data(); };
    job.shape = c.shape;
    job.step = {static_cast<int>(indices.positions.size()),
                static_cast<int>(c.sequences.size()),
                keep(indices.positions),
                keep(indices.offsets),
                keep(indices.pasts),
                keep(indices.prefixes),
                keep(indices.tables),
                indices.width,
                keep(c.wanted_rows),
                static_cast<int>(c.wanted_rows.size())};
    job.window = keep({c.window});
    job.wanted_only = c.wanted_only;
    job.cache_blocks = indices.blocks;
    for (int i = 0; i < c.shape.rotary_size; i += 2)
      frequencies.push_back(std::pow(1e4, -1.0 * i / c.shape.rotary_size));
    job.rotary_frequencies = floats_.emplace_back(frequencies).data();
    job.rotary_scale = 1.125f;
    job.scale = floats_.emplace_back(std::vector<float>{c.Scale()}).data();
    if (c.reach > 0) {
      position_bias = RandomFloats(c.shape.heads * (2 * c.reach + 1), 3);
      job.position_bias = floats_.emplace_back(position_bias).data();
      job.shape.position_bias_reach = c.reach;
    }
    if (c.cross) {
      job.cross = true;
      std::swap(job.step.block_tables, job.step.cross_block_tables);
      std::swap(job.step.table_width, job.step.cross_table_width);
      std::swap(job.step.past_lengths, job.step.cross_lengths);
    }
  }

  cuda::PagedAttention job;
  std::vector<float> frequencies, position_bias;

 private:
  std::vector<Buffer<int32_t>> integers_;
  std::vector<Buffer<float>> floats_;
};

}  // namespace paddle_infer::check
