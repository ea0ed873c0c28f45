// Runs a step of paged attention on random data, and compares what it leaves in the cache and the output.
#pragma once

#include "tools/cuda_check/checks/attention_case.h"

namespace paddle_infer::check {

enum class Kernels {
  kPlanned,
  kOtherPlan,  // The other tile of the same depth, if there is one, and any number of splits.
  kPlain,
};

inline cuda::AttentionPlan PlanOf(Kernels kernels, const cuda::PagedAttention& job) {
  if (kernels == Kernels::kPlain) return {};
  cuda::AttentionPlan plan = cuda::PlanAttention(cuda::CardAt(0), job);
  if (kernels == Kernels::kPlanned) return plan;
  if (plan.decode_splits) plan.decode_splits = RandomInt(0, 3) ? RandomInt(1, 5) : cuda::kMostAttentionSplits;
  const std::optional<int> planned = plan.prefill_tile;
  for (int tile = 0; planned && tile < static_cast<int>(std::size(cuda::kPrefillTiles)); ++tile) {
    if (tile != planned && cuda::kPrefillTiles[tile].depth == cuda::kPrefillTiles[*planned].depth)
      plan.prefill_tile = tile;
  }
  return plan;
}

// A float32 cache has only the plain kernels.
inline std::vector<Kernels> KernelsFor(Element cache) {
  if (cache == Element::kFloat32) return {Kernels::kPlanned};
  return {Kernels::kPlanned, Kernels::kOtherPlan, Kernels::kPlain};
}

class PagedTrial {
 public:
  explicit PagedTrial(const PagedCase& c)
      : indices(c.sequences),
        case_(c),
        shape_(c.shape),
        size_(shape_.head_size),
        padded_size_(RoundUp(size_, kHeadAlignment)),
        all_heads_(shape_.heads + 2 * shape_.kv_heads),
        row_heads_(c.cross ? shape_.heads : all_heads_),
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
        for (int head = shape_.heads; head < all_heads_; ++head) Cache(sequence, index, head, RandomHead(head));
      }
    }
  }

  // Callers may spoil these before Run.
  StepIndices indices;

  void Run(Kernels kernels = Kernels::kPlanned) {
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
    cuda::Attend(OpResources(), job, PlanOf(kernels, job));
    name_ = case_.Name() + ", kernels " + std::to_string(static_cast<int>(kernels));
    actual_cache = cache.Download();
    actual_output = output.Download();
    position_bias_ = paged.position_bias;
    frequencies_ = paged.frequencies;
    rotary_scale_ = job.rotary_scale;
  }

  // The `unsound` sequences must give NaN, and cache nothing.
  void Compare(const std::vector<int>& unsound = {}) {
    const bool exact = case_.scores == Scores::kEqual && case_.float_rows;
    // The weights and the outputs are rounded, and a query on the edge may round the other way.
    HeadComparison comparison(name_, 2e-5 + (exact ? 0 : 3 * RoundingOf(case_.element)));
    for (int sequence = 0, token = 0; sequence < static_cast<int>(case_.sequences.size()); ++sequence) {
      const SequenceLengths lengths = case_.sequences[sequence];
      const bool sound = !std::count(unsound.begin(), unsound.end(), sequence);
      for (int index = lengths.past; index < lengths.past + lengths.tokens; ++index, ++token) {
        if (case_.wanted_only && !std::count(case_.wanted_rows.begin(), case_.wanted_rows.end(), token)) continue;
        for (int head = 0; head < shape_.heads; ++head) {
          comparison.Add(token, head, &actual_output[(token * shape_.heads + head) * size_],
                         sound ? Expected(sequence, index, token, head) : NoAnswer(size_));
        }
      }
    }
    CacheStep(unsound);
    ExpectClose(actual_cache, cache_, 1e-6 + 2 * RoundingOf(case_.element), "the cache after " + name_);
    comparison.Report();
  }

  // Caches the step's keys and values with WriteCache, and compares. The case must have no rotary, norms or bias.
  void CheckWriting(const std::vector<int>& unsound = {}) {
    PagedJob paged(case_, indices);
    paged.job.step.positions = paged.job.step.prefix_lengths = nullptr;
    std::vector<float> rows;
    for (auto row = qkv_.begin(); row != qkv_.end(); row += row_heads_ * size_) {
      rows.insert(rows.end(), row + shape_.heads * size_, row + row_heads_ * size_);
    }
    const Buffer<float> source(rows);
    const ValuesBuffer cache(cache_, case_.element);
    const CacheFormat half = case_.element == Element::kFloat16 ? CacheFormat::kFloat16 : CacheFormat::kEither16;
    cuda::WriteCache(OpResources().stream(),
                     {shape_.kv_heads, size_, paged.job.step, source.data(), cache.values().data,
                      case_.element == Element::kFloat32 ? CacheFormat::kFloat32 : half, indices.blocks});
    CacheStep(unsound);
    ExpectClose(cache.Download(), cache_, 0, "the cache after writing for " + case_.Name());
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

  void CacheStep(const std::vector<int>& unsound) {
    for (int sequence = 0, token = 0; sequence < static_cast<int>(case_.sequences.size()); ++sequence) {
      const SequenceLengths lengths = case_.sequences[sequence];
      const bool sound = !std::count(unsound.begin(), unsound.end(), sequence);
      for (int index = lengths.past; index < lengths.past + lengths.tokens; ++index, ++token) {
        for (int head = shape_.heads; sound && head < row_heads_; ++head)
          Cache(sequence, index, head, Finished(token, head));
      }
    }
  }

  // It reads the cache that the kernel wrote, which is compared too, so that both round keys and values alike.
  Attended Expected(int sequence, int index, int token, int head) const {
    const SequenceLengths lengths = case_.sequences[sequence];
    const int key_head = shape_.heads + head / (shape_.heads / shape_.kv_heads);
    std::vector<KeyAndValue> seen;
    for (int key = 0; key < lengths.past + (case_.cross ? 0 : lengths.tokens); ++key) {
      if (!Sees(index, key, lengths.prefix, case_.window)) continue;
      const ptrdiff_t slot = Slot(sequence, key, key_head);
      if (slot < 0) return NoAnswer(size_);
      seen.push_back({&actual_cache[slot], &actual_cache[Slot(sequence, key, key_head + shape_.kv_heads)]});
      if (const int reach = case_.reach) {
        seen.back().bias = position_bias_[head * (2 * reach + 1) + reach + std::clamp(key - index, -reach, reach)];
      }
    }
    const std::vector<float> query = Finished(token, head);
    return AttendPlainly({query.begin(), query.end()}, seen, case_.Scale(), shape_.soft_cap);
  }

  const PagedCase case_;
  const AttentionShape shape_;
  const int size_, padded_size_, all_heads_, row_heads_;
  const HeadNorm query_norm_, key_norm_;
  std::vector<float> bias_, cache_, qkv_, frequencies_, position_bias_;
  float rotary_scale_ = 1;
  std::string name_;
};

}  // namespace paddle_infer::check
