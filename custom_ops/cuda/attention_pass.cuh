// What the attention kernels share: where things lie, which keys a query sees, and how a block finds its work.
//
// The step's indices are on the device, where nobody has checked them. Kernels read them only through this file.
#pragma once

#include <cmath>

#include "cuda/attention.h"
#include "cuda/instructions.cuh"
#include "cuda/runs.cuh"

namespace paddle_infer::cuda::attention {

// The largest score before any key is seen. It is finite, so that a masked score minus it is not NaN.
constexpr float kNoScore = -1e38f;

__device__ inline bool Contains(Range range, int index) { return index >= range.begin && index < range.end; }

// What one query adds to its scores.
struct PositionBias {
  int centre;  // In the layer's table: the entry of the query's head for the distance 0.
  int index;   // Of the query, in its sequence.
};

// Turns a query's product with a key into a score, in powers of two.
class Scorer {
 public:
  __device__ Scorer(float scale, float soft_cap)
      : factor_(soft_cap > 0 ? scale / soft_cap : scale * kLog2E), cap_(soft_cap * kLog2E) {}

  __device__ float operator()(float product) const {
    return cap_ > 0 ? tanhf(product * factor_) * cap_ : product * factor_;
  }

  // The two halves of it, for the tensor-core kernels, which choose once for many scores and are short of instructions.
  __device__ bool caps() const { return cap_ > 0; }
  __device__ float Uncapped(float product) const { return product * factor_; }
  __device__ float Capped(float product) const {
    return (1 - 2 * FastReciprocal(FastExp2(product * (factor_ * (2 * kLog2E))) + 1)) * cap_;
  }

 private:
  static constexpr float kLog2E = 1.44269504088896341f;
  float factor_;
  float cap_;
};

struct Sequence {
  int first_token = 0;  // In the step.
  int tokens = 0;       // 0 if its offsets or lengths make no sense.
  int past_length = 0;
  int prefix_length = 0;
  int window = 0;
  const int32_t* blocks = nullptr;

  // `token` counts from its first one in this step. Both ends only ever move forward from token to token.
  __device__ Range VisibleKeys(int token) const {
    const int index = past_length + token;
    if (index < prefix_length) return {0, prefix_length};
    return {window > 0 ? Greater(0, index + 1 - window) : 0, index + 1};
  }
};

// Consecutive query rows of one sequence and KV head. Each token has a row for each head of the group.
struct QueryTile {
  Sequence sequence;
  int first_row = 0;  // Within the sequence.
  int rows = 0;
};

// A token for the decode kernels.
struct LoneToken {
  int token = 0;  // In the step.
  int index = 0;  // In its sequence.
  Range visible = {0, 0};
  const int32_t* blocks = nullptr;  // Null: there is no such token.
};

// Deals the table entries that hold `keys` out to splits, in rounds of one for each of a block's warps. A short
// sequence leaves the last splits unused.
class SplitPlan {
 public:
  __device__ SplitPlan(Range keys, int splits, int warps)
      : first_(keys.begin / kBlockTokens),
        end_((keys.end - 1) / kBlockTokens + 1),
        length_(((end_ - first_ - 1) / (splits * warps) + 1) * warps) {}

  __device__ int Used() const { return (end_ - first_ - 1) / length_ + 1; }
  __device__ Range Entries(int split) const {
    return {first_ + split * length_, Lesser(end_, first_ + (split + 1) * length_)};
  }

 private:
  int first_;
  int end_;
  int length_;
};

// As many splits as fill the card, but enough to keep one long sequence from holding up a batch of short ones.
inline int SplitCount(int filling, int table_width, int warps) {
  constexpr int kLongestSplit = 64;  // In table entries.
  const int wanted = Max(filling, CeilDiv(table_width, kLongestSplit));
  return Max(1, Min(Min(wanted, kMostAttentionSplits), CeilDiv(table_width, warps)));
}

// Which kernels a step needs. Every sequence has a token, so the shapes tell which kinds of sequence there may be.
struct Route {
  // Up to so many tokens beyond one for each sequence, such as drafts to verify, are each decoded on their own:
  // tiles do not split their keys, and a few of them would leave most of the card idle through a long context.
  static constexpr int kMostExtraTokens = 15;

  explicit Route(const Step& step)
      : prefills(step.tokens - step.sequences > kMostExtraTokens),
        decodes_all(step.tokens > step.sequences && !prefills),
        lone_tokens(decodes_all                       ? step.tokens
                    : prefills && step.sequences == 1 ? 0
                                                      : step.sequences) {}

  __device__ bool Serves(const Sequence& sequence) const {
    return sequence.tokens == 1 ? lone_tokens > 0 : prefills || decodes_all;
  }

  bool prefills;
  bool decodes_all;
  int lone_tokens;  // At most.
};

// One layer's work, as the kernels see it. In cross-attention, the step's block tables are its cross ones.
struct Pass : PagedAttention {
  Route route;
  int group = 0;                  // Query heads for each KV head.
  int padded_size = 0;            // Of a head. The padding is zeros.
  bool inputs_hold_runs = false;  // As HoldsRuns says, of all that makes a head, and of each half of its rotary part.
  bool output_holds_runs = false;
  Values queries;  // [tokens][heads][padded size], in the cache's type. Absent if StoreHeads does not run.

  __device__ Sequence SequenceAt(int index) const {
    const int begin = step.offsets[index], end = step.offsets[index + 1];
    const int past = (cross ? step.cross_lengths : step.past_lengths)[index];
    const int prefix = step.prefix_lengths ? step.prefix_lengths[index] : 0;
    if (begin < 0 || end <= begin || end > step.tokens) return {};
    const int count = end - begin, capacity = step.table_width * kBlockTokens;
    const int32_t* const blocks = step.block_tables + static_cast<size_t>(index) * step.table_width;
    // The encoder's rows are a bidirectional prefix, and the tokens get indices before its first.
    if (cross) return past > 0 && past <= capacity ? Sequence{begin, count, -count, past, 0, blocks} : Sequence{};
    if (past < 0 || past > capacity - count || prefix < 0 || prefix > past + count) return {};
    return {begin, count, past, prefix, window ? *window : 0, blocks};
  }

  // The last sequence whose start is at most `target`, or the first one.
  template <typename Start>
  __device__ int Bisect(int target, const Start& start_of) const {
    int low = 0;
    for (int high = step.sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      (start_of(middle) <= target ? low : high) = middle;
    }
    return low;
  }

  __device__ int SequenceOf(int token) const {
    return Bisect(token, [&](int index) { return step.offsets[index]; });
  }

  // `number` is a token's if all are decoded, and else a sequence's.
  __device__ LoneToken LoneTokenAt(int number) const {
    const Sequence sequence = SequenceAt(route.decodes_all ? SequenceOf(number) : number);
    const int index = route.decodes_all ? number - sequence.first_token : 0;
    if (route.decodes_all ? !Contains({0, sequence.tokens}, index) : sequence.tokens != 1) return {};
    return {sequence.first_token + index, sequence.past_length + index, sequence.VisibleKeys(index), sequence.blocks};
  }

  // Tiles are numbered as if every sequence began one more, so a sequence's first follows from its offset alone and
  // no kernel has to plan. The numbers left over, and those of sequences with a single token, give no rows.
  // Nor does a tile that nobody wants. Whole warps must call TileAt.
  int TileCount(int tile_rows) const { return step.tokens * group / tile_rows + step.sequences; }

  __device__ QueryTile TileAt(int number, int tile_rows) const {
    const auto first_tile = [&](int index) { return int64_t{step.offsets[index]} * group / tile_rows + index; };
    const int index = Bisect(number, first_tile);
    const Sequence sequence = SequenceAt(index);
    const int64_t first_row = (number - first_tile(index)) * tile_rows;
    const int rows = sequence.tokens * group;
    if (sequence.tokens < 2 || first_row < 0 || first_row >= rows) return {};
    const int begin = static_cast<int>(first_row), end = Lesser(rows, begin + tile_rows);
    const Range tokens = {sequence.first_token + begin / group, sequence.first_token + (end - 1) / group + 1};
    if (wanted_only && !WantsAny(tokens)) return {};
    return {sequence, begin, end - begin};
  }

  __device__ bool WantsAny(Range tokens) const {
    bool found = false;
    for (int i = threadIdx.x % kWarp; i < step.wanted_count; i += kWarp) found |= Contains(tokens, step.wanted_rows[i]);
    return __ballot_sync(kAllLanes, found) != 0;
  }

  // The keys that some of a tile's rows see, from `first` to `last`.
  __device__ Range VisibleKeys(const QueryTile& tile, int first, int last) const {
    return {tile.sequence.VisibleKeys((tile.first_row + first) / group).begin,
            tile.sequence.VisibleKeys((tile.first_row + last) / group).end};
  }

  __device__ PositionBias BiasOf(int head, int index) const {
    return {head * (2 * shape.position_bias_reach + 1) + shape.position_bias_reach, index};
  }
  __device__ PositionBias BiasOf(const QueryTile& tile, int kv_head, int row) const {
    const int own = tile.first_row + row;
    return BiasOf(kv_head * group + own % group, tile.sequence.past_length + own / group);
  }
  // Only if there is a position bias. It is divided by the scale, so that a product's sum can start from it.
  __device__ float BiasAt(PositionBias query, int key) const {
    const int reach = shape.position_bias_reach;
    return position_bias[query.centre + Greater(-reach, Lesser(reach, key - query.index))] * FastReciprocal(*scale);
  }

  // By which a token turns the pair of elements that has this frequency.
  __device__ float AngleOf(size_t token, int frequency) const {
    int32_t position = step.positions[token];
    if (rotary_axes) {
      const float axis = rotary_axes[frequency];
      if (!(axis >= 0 && axis < step.axis_count)) return NAN;
      position = step.rotary_positions[token * step.axis_count + static_cast<int>(axis)];
    }
    const bool is_long = long_rotary_frequencies && position < 0;
    return (is_long ? -1 - position : position) * (is_long ? long_rotary_frequencies : rotary_frequencies)[frequency];
  }

  __device__ int RowSize() const { return (shape.heads + (cross ? 0 : 2 * shape.kv_heads)) * shape.head_size; }

  __device__ bool HasBlock(int block) const { return block >= 0 && block < cache_blocks; }
  __device__ int BlockElements() const { return kBlockTokens * padded_size; }

  // The values follow, BlockElements later.
  __device__ size_t KeysIndex(int block, int kv_head) const {
    return (static_cast<size_t>(block) * shape.kv_heads + kv_head) * 2 * BlockElements();
  }

  // Among the step's [tokens][heads]. `row` counts on from the first of `token`'s, into later tokens.
  __device__ size_t HeadIndex(int kv_head, int token, int row) const {
    return static_cast<size_t>(token + row / group) * shape.heads + kv_head * group + row % group;
  }
  __device__ size_t QueryIndex(int kv_head, int token, int row) const {
    return HeadIndex(kv_head, token, row) * padded_size;
  }
  __device__ size_t OutputIndex(int kv_head, int token, int row) const {
    return HeadIndex(kv_head, token, row) * shape.head_size;
  }
};

}  // namespace paddle_infer::cuda::attention
