// One step of paged attention: its description, its random data, and what it must leave in the cache and the output.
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

  Element RowElement() const { return float_rows ? Element::kFloat32 : element; }
  float Scale() const { return scale ? scale : 1 / std::sqrt(static_cast<float>(shape.head_size)); }

  std::string Name() const {
    char text[192];
    std::snprintf(text, sizeof text, " attention, %d/%d heads of %d, rotary %d, cap %g, window %d, scale %g, tokens",
                  shape.heads, shape.kv_heads, shape.head_size, shape.rotary_size, shape.soft_cap, window, Scale());
    std::string name = NameOf(element) + text;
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
    scratch_ = Allocate(cuda::AttentionScratchBytes(job.shape, job.step));
    job.scratch = scratch_.get();
  }

  cuda::PagedAttention job;
  std::vector<float> frequencies;

 private:
  std::vector<Buffer<int32_t>> integers_;
  std::vector<Buffer<float>> floats_;
  std::shared_ptr<void> scratch_;
};

class PagedTrial {
 public:
  explicit PagedTrial(const PagedCase& c)
      : indices(c.sequences),
        case_(c),
        shape_(c.shape),
        size_(shape_.head_size),
        padded_size_(RoundUp(size_, kHeadAlignment)),
        row_heads_(shape_.heads + 2 * shape_.kv_heads),
        query_norm_(c.norms, size_),
        key_norm_(c.norms, size_),
        bias_(RandomFloats(c.biased ? row_heads_ * size_ : 0, 0.5f)),
        cache_(indices.blocks * BlockSize(), NAN) {
    for (size_t i = 0; i < indices.positions.size() * row_heads_; ++i) {
      const std::vector<float> head = Rounded(RandomHead(i % row_heads_), c.RowElement());
      qkv_.insert(qkv_.end(), head.begin(), head.end());
    }
    for (size_t sequence = 0; sequence < c.sequences.size(); ++sequence) {
      for (int index = 0; index < c.sequences[sequence].past; ++index) {
        for (int head = shape_.heads; head < row_heads_; ++head) Cache(sequence, index, head, RandomHead(head));
      }
    }
  }

  // Callers may spoil these before Run.
  StepIndices indices;

  void Run() {
    PagedJob paged(case_, indices);
    cuda::PagedAttention& job = paged.job;
    const ValuesBuffer qkv(qkv_, case_.RowElement()), cache(cache_, case_.element);
    const ValuesBuffer output(std::vector<float>(job.step.tokens * shape_.heads * size_, kUnwritten),
                              qkv.values().element);
    const Buffer<float> bias(bias_);
    job.qkv = qkv.values();
    job.bias = bias.data();
    job.query_norm = query_norm_.OnDevice();
    job.key_norm = key_norm_.OnDevice();
    job.cache = cache.values();
    job.output = output.values();
    cuda::Attend(TheStream(), job);
    actual_cache = cache.Download();
    actual_output = output.Download();
    frequencies_ = paged.frequencies;
    rotary_scale_ = job.rotary_scale;
  }

  // The `unsound` sequences must give NaN, and cache nothing.
  void Compare(const std::vector<int>& unsound = {}) {
    const bool exact = case_.scores == Scores::kEqual && case_.float_rows;
    // The weights and the outputs are rounded, and a query on the edge may round the other way.
    HeadComparison comparison(case_.Name(), 2e-5 + (exact ? 0 : 3 * RoundingOf(case_.element)));
    for (int sequence = 0, token = 0; sequence < static_cast<int>(case_.sequences.size()); ++sequence) {
      const SequenceLengths lengths = case_.sequences[sequence];
      const bool sound = !std::count(unsound.begin(), unsound.end(), sequence);
      for (int index = lengths.past; index < lengths.past + lengths.tokens; ++index, ++token) {
        for (int head = shape_.heads; sound && head < row_heads_; ++head)
          Cache(sequence, index, head, Finished(token, head));
        if (case_.wanted_only && !std::count(case_.wanted_rows.begin(), case_.wanted_rows.end(), token)) continue;
        for (int head = 0; head < shape_.heads; ++head) {
          comparison.Add(token, head, &actual_output[(token * shape_.heads + head) * size_],
                         sound ? Expected(sequence, index, token, head) : NoAnswer(size_));
        }
      }
    }
    ExpectClose(actual_cache, cache_, 1e-6 + 2 * RoundingOf(case_.element), "the cache after " + case_.Name());
    comparison.Report();
  }

  size_t BlockSize() const { return size_t{2} * shape_.kv_heads * kBlockTokens * padded_size_; }

  std::vector<float> actual_cache, actual_output;

 private:
  // Here and below, `head` counts query heads, then key heads, then value heads.
  bool IsValue(int head) const { return head >= shape_.heads + shape_.kv_heads; }

  std::vector<float> RandomHead(int head) const {
    std::vector<float> values = RandomFloats(size_);
    if (IsValue(head) || case_.scores == Scores::kRandom) return values;
    const bool query = head < shape_.heads;
    for (float& value : values) {
      value = case_.scores == Scores::kEqual && query ? 0 : std::round(value);
      if (case_.scores == Scores::kNegative) value = (std::abs(value) + 1) * (query ? 1 : -1);
    }
    return values;
  }

  std::vector<float> Finished(int token, int head) const {
    const float* const first = &qkv_[(token * row_heads_ + head) * size_];
    Head values(first, first + size_);
    for (int i = 0; case_.biased && i < size_; ++i) values[i] += bias_[head * size_ + i];
    if (!IsValue(head)) {
      values = (head < shape_.heads ? query_norm_ : key_norm_).Apply(values);
      values = Rotated(values, indices.positions[token], frequencies_, rotary_scale_);
    }
    return Rounded({values.begin(), values.end()}, case_.element);
  }

  // -1 if its block is outside the cache.
  ptrdiff_t Slot(int sequence, int index, int head) const {
    const int block = indices.tables[sequence * indices.width + index / kBlockTokens];
    if (block < 0 || block >= indices.blocks) return -1;
    const int part = (head - shape_.heads) % shape_.kv_heads * 2 + IsValue(head);
    return block * BlockSize() + (part * kBlockTokens + index % kBlockTokens) * padded_size_;
  }

  void Cache(int sequence, int index, int head, std::vector<float> values) {
    values = Rounded(values, case_.element);
    values.resize(padded_size_);
    const ptrdiff_t slot = Slot(sequence, index, head);
    if (slot >= 0) std::copy(values.begin(), values.end(), cache_.begin() + slot);
  }

  // It reads the cache that the kernel wrote, which is compared too, so that both round keys and values alike.
  Attended Expected(int sequence, int index, int token, int head) const {
    const SequenceLengths lengths = case_.sequences[sequence];
    const int key_head = shape_.heads + head / (shape_.heads / shape_.kv_heads);
    std::vector<KeyAndValue> seen;
    for (int key = 0; key < lengths.past + lengths.tokens; ++key) {
      if (!Sees(index, key, lengths.prefix, case_.window)) continue;
      const ptrdiff_t slot = Slot(sequence, key, key_head);
      if (slot < 0) return NoAnswer(size_);
      seen.push_back({&actual_cache[slot], &actual_cache[Slot(sequence, key, key_head + shape_.kv_heads)]});
    }
    const std::vector<float> query = Finished(token, head);
    return AttendPlainly({query.begin(), query.end()}, seen, case_.Scale(), shape_.soft_cap);
  }

  const PagedCase case_;
  const AttentionShape shape_;
  const int size_, padded_size_, row_heads_;
  const HeadNorm query_norm_, key_norm_;
  std::vector<float> bias_, cache_, qkv_, frequencies_;
  float rotary_scale_ = 1;
};

}  // namespace paddle_infer::check
