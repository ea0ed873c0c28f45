// Attention over the paged cache. Each chunk of keys is summarised on its own, and a row's summaries are merged
// in order, so its arithmetic depends neither on its tile nor on which thread takes which chunk.
#pragma once

#include "cpu/kernels/attention_tile.h"
#include "cpu/kernels/staging.h"
#if defined(ISA_HAS_AMX)
#include "cpu/kernels/amx_attention.h"
#endif

namespace paddle_infer::ISA {

// Adds the summaries of a later chunk to `merged`.
inline void Merge(Summaries later, int rows, int head_size, Summaries merged) {
  for (int row = 0; row < rows; ++row) {
    const float rise = later.largest(row) - merged.largest(row);
    const Floats decay = Exp2(-Abs(Splat(rise)));
    const Floats old_share = Splat(rise) > 0.0f ? decay : Splat(1);
    const Floats new_share = Splat(rise) > 0.0f ? Splat(1) : decay;
    const auto merge = [&](const float* addend, float* sum) {
      Store(sum, MulAdd(Load(sum), old_share, Load(addend) * new_share));
    };
    merged.largest(row) = Max(merged.largest(row), later.largest(row));
    merge(later.totals(row), merged.totals(row));
    for (int i = 0; i < head_size; i += kLanes) merge(later.values(row) + i, merged.values(row) + i);
  }
}

INLINE Range VisibleKeys(int index, int prefix_length, int window) {
  if (index < prefix_length) return {0, prefix_length};
  return {window > 0 ? Max(0, index + 1 - window) : 0, index + 1};
}

// One task's query rows, token by token and within a token head by head.
template <typename Coding>
class QueryRows {
 public:
  QueryRows(const AttentionLayer& layer, const AttentionTask& task, float* scratch)
      : layer_(layer),
        task_(task),
        cache_(layer, task),
        heads_(task.heads.end - task.heads.begin),
        rows_((task.rows.end - task.rows.begin) * heads_),
        queries_(scratch),
        merged_{queries_ + rows_ * cache_.padded_size, SummaryFloats(layer.shape.head_size)},
        tile_(merged_.From(rows_)),
        widened_(tile_.values(Min(rows_, kTileRows))) {
    PrepareQueries();
    // Both ends of the visible range only ever move forward from row to row.
    keys_ = {views_[0].keys.begin, views_[rows_ - 1].keys.end};
    chunks_ = {keys_.begin / kChunkKeys, CeilDiv(keys_.end, kChunkKeys)};
  }

  void Attend() {
    if (!task_.split) {
      for (int chunk = chunks_.begin; chunk < chunks_.end; ++chunk) Summarize(chunk);
      return WriteOutputs();
    }
    // The last part takes all the step's own keys, so that it alone needs them cached.
    const int parts = task_.split->parts;
    const int count = task_.first_index / kChunkKeys + 1 - chunks_.begin;
    const int end = task_.part == parts - 1 ? chunks_.end : chunks_.begin + count * (task_.part + 1) / parts;
    for (int chunk = chunks_.begin + count * task_.part / parts; chunk < end; ++chunk) Summarize(chunk);
    if (__atomic_add_fetch(&task_.split->finished, 1, __ATOMIC_ACQ_REL) < parts) return;
    task_.split->finished = 0;  // For the next layer.
    for (int chunk = chunks_.begin; chunk < chunks_.end; ++chunk) {
      for (int row = 0; row < rows_; row += kTileRows) {
        const Range keys = KeysOfTile(chunk, row);
        if (keys.begin < keys.end) MergeTile(Kept(chunk, row), chunk, row);
      }
    }
    WriteOutputs();
  }

 private:
  static constexpr int kTileRows = Summarizer<Coding>::kRows;

  float* OutputOf(size_t token, int head) const {
    return layer_.output + (token * layer_.shape.heads + head) * layer_.shape.head_size;
  }

  const float* BiasesOf(size_t head) const {
    return layer_.position_bias ? layer_.position_bias + head * (2 * layer_.shape.position_bias_reach + 1) : nullptr;
  }

  void PrepareQueries() {
    const int stride = cache_.padded_size;
    const int width = heads_ * layer_.shape.head_size;
    // A head's rows lie too far apart for the processor to foresee them. Fetched all at once, they would evict each
    // other, as they often fall in the same cache sets.
    constexpr int kTokensAhead = 6;
    const auto prefetch = [&](int token) __attribute__((always_inline)) {
      if (token < task_.rows.end) PrefetchFloats(HeadOf(layer_, token, task_.heads.begin), width);
    };
    for (int i = 0; i < kTokensAhead; ++i) prefetch(task_.rows.begin + i);
    for (int token = task_.rows.begin, row = 0; token < task_.rows.end; ++token) {
      const int index = task_.first_index + token - task_.rows.begin;
      prefetch(token + kTokensAhead);
      if (layer_.output) PrefetchFloats(OutputOf(token, task_.heads.begin), width);
      for (int head = task_.heads.begin; head < task_.heads.end; ++head, ++row) {
        PrepareFactors<Coding>(layer_, token, head, layer_.query_norm, layer_.scale * kLog2E, queries_ + row * stride);
        views_[row] = {VisibleKeys(index, task_.prefix_length, layer_.window), BiasesOf(head),
                       layer_.shape.position_bias_reach - index};
      }
    }
  }

  int TileRows(int row) const { return Min(kTileRows, rows_ - row); }

  // What the tile that starts at `row` sees of a chunk, counted from the chunk's start. It may be nothing.
  Range KeysOfTile(int chunk, int row) const {
    const int first = chunk * kChunkKeys;
    return {Max(0, views_[row].keys.begin - first), Min(kChunkKeys, views_[row + TileRows(row) - 1].keys.end - first)};
  }

  // Where a split task keeps a tile's summaries until all parts are done.
  Summaries Kept(int chunk, int row) const {
    return Summaries{task_.split->summaries, merged_.stride}.From(chunk * rows_ + row);
  }

  bool StartsTile(int chunk, int row) const { return views_[row].keys.begin / kChunkKeys == chunk; }

  void MergeTile(Summaries later, int chunk, int row) const {
    if (!StartsTile(chunk, row)) return Merge(later, TileRows(row), layer_.shape.head_size, merged_.From(row));
    std::memcpy(merged_.values(row), later.data, sizeof(float) * TileRows(row) * later.stride);
  }

  void Summarize(int index) {
    const Chunk<Coding> chunk = cache_.ChunkOf(index, keys_);
    if constexpr (kAttentionWidensOnce && sizeof(typename Coding::Word) == 2) {
      // The copy pays for itself from the fourth tile on.
      if (rows_ > 3 * kTileRows) return SummarizeTiles<false>(index, WidenChunk(chunk, keys_, widened_));
    }
    SummarizeTiles<true>(index, chunk);
  }

  template <bool kPrefetch, typename ChunkCoding>
  void SummarizeTiles(int index, const Chunk<ChunkCoding>& chunk) {
    for (int row = 0; row < rows_; row += kTileRows) {
      const Range keys = KeysOfTile(index, row);
      if (keys.begin >= keys.end) continue;
      const bool merges = !task_.split && !StartsTile(index, row);
      const Summaries target = task_.split ? Kept(index, row) : merges ? tile_ : merged_.From(row);
      const auto run = [&](auto prefetches) {
        summarizer_.template Run<prefetches.value>(layer_.shape, chunk, keys, queries_ + row * cache_.padded_size,
                                                   views_ + row, TileRows(row), target);
      };
      row == 0 ? run(Constant<kPrefetch>{}) : run(Constant<false>{});
      if (merges) MergeTile(tile_, index, row);
    }
  }

  INLINE float InverseTotal(int row) const { return 1 / SumLanes(Load(merged_.totals(row))); }

  void WriteOutputs() const {
    if (!layer_.output) return StageOutputs();
    const int size = layer_.shape.head_size;
    for (int token = task_.rows.begin, row = 0; token < task_.rows.end; ++token) {
      for (int head = task_.heads.begin; head < task_.heads.end; ++head, ++row) {
        float* const output = OutputOf(token, head);
        const float* const values = merged_.values(row);
        const float inverse = InverseTotal(row);
        for (int i = 0; i < size; i += kLanes) StoreUpTo(output + i, size - i, Load(values + i) * inverse);
      }
    }
  }

  // Groups wait until there are enough to stage together.
  void StageOutputs() const {
    const int groups = layer_.shape.head_size / kGroup;
    alignas(kCacheLine) float waiting[kMostGroupsAtOnce * kGroup];
    uint8_t* targets[kMostGroupsAtOnce];
    int count = 0;
    for (int token = task_.rows.begin, row = 0; token < task_.rows.end; ++token) {
      const RowRecords records = RecordsOf(layer_.staged, token);
      for (int head = task_.heads.begin; head < task_.heads.end; ++head, ++row) {
        const float inverse = InverseTotal(row);
        for (int group = 0; group < groups; ++group) {
          const float* const values = merged_.values(row) + group * kGroup;
          UNROLL for (int i = 0; i < kGroup; i += kLanes)
              Store(waiting + count * kGroup + i, Load(values + i) * inverse);
          targets[count++] = records.Group(head * groups + group);
          if (count == kMostGroupsAtOnce) StageGroups(waiting, std::exchange(count, 0), layer_.staged.format, targets);
        }
      }
    }
    StageGroups(waiting, count, layer_.staged.format, targets);
  }

  const AttentionLayer& layer_;
  const AttentionTask& task_;
  const HeadCache<Coding> cache_;
  const int heads_;
  const int rows_;
  float* const queries_;
  const Summaries merged_;
  const Summaries tile_;
  float* const widened_;
  Summarizer<Coding> summarizer_;
  View views_[kMaxQueryRows];
  Range keys_;  // What any row sees.
  Range chunks_;
};

inline void Attend(const AttentionLayer& layer, const AttentionTask& task, float* scratch) {
  WithCoding(layer.cache_format, [&](auto coding) { QueryRows<decltype(coding)>(layer, task, scratch).Attend(); });
}

}  // namespace paddle_infer::ISA
