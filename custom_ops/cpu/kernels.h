// The boundary between planning (who computes what, on which thread) and SIMD code.
//
// Every kernel adds up a given output in one fixed order, whatever else is in the batch. That is why
// batching, chunking and pre-emption do not change a single bit of an answer.
#pragma once

#include "core/types.h"

namespace paddle_infer {

// Activations in the form that a matrix format multiplies: [row tile][group][row in tile][record].
// A record is 32 inputs as float32, as bfloat16, or as int8 with a scale.
struct Staged {
  uint8_t* records = nullptr;
  Format format = Format::kFloat32;
  int rows = 0;
  int groups = 0;
};

struct StagingShape {
  int tile_rows;
  int record_bytes;
  int block_bytes = 192 << 10;  // A block of rows stays in a core's L2 cache while the weights stream past it.
};

struct Product {
  Staged input;
  Matrix matrix;
  Activation activation = Activation::kNone;  // Of the gate, if the matrix is gated.
  float* output = nullptr;                    // [rows, outputs]. If null, the result goes to `next`.
  bool accumulate = false;                    // Add to `output`: the residual connection.
  Staged next;                                // Quantised if `input` is, and only then.
};

// One layer's attention. The cache is [block][kv head][keys, values][32 * padded head size], with the keys
// of a block transposed a vector's worth at a time, so that neighbouring lanes are neighbouring tokens.
struct AttentionLayer {
  AttentionShape shape;
  const float* qkv = nullptr;        // [tokens, (heads + 2 * kv heads) * head size]
  const float* rotations = nullptr;  // [tokens, rotary size]: cosines, then sines.
  Norm query_norm;
  Norm key_norm;
  float scale = 1;
  int window = 0;  // 0: none.
  void* cache = nullptr;
  CacheFormat cache_format = CacheFormat::kFloat32;
  float* output = nullptr;               // [tokens, heads * head size]
  int row_width = 0;                     // Of `qkv`, if it has only queries, or only keys and values.
  Staged staged = {};                    // If `output` is null, the result goes here. A head must then be whole groups.
  const float* position_bias = nullptr;  // Optional; see AttentionShape.
};

// Keys are taken in chunks that start at multiples of this.
constexpr int kChunkKeys = 4 * kBlockTokens;

// The size of what one query row makes of one chunk.
static constexpr int SummaryFloats(int head_size) { return RoundUp(head_size, kHeadAlignment) + 2 * kHeadAlignment; }

// Shared by tasks that differ only in their part of the keys. The last of them to finish writes the output.
struct AttentionSplit {
  int parts;
  int finished;
  float* summaries;  // [chunks of the sequence, query rows, SummaryFloats]
};

// Some consecutive tokens of one sequence, for some query heads of one KV head.
struct AttentionTask {
  const int32_t* blocks;
  Range rows;         // In the packed step.
  int first_index;    // Of rows.begin, within its sequence.
  int prefix_length;  // Tokens before this index all see each other.
  int kv_head;
  Range heads;
  const int32_t* next_blocks = nullptr;  // For the last KV head: the next sequence's, to prefetch from.
  AttentionSplit* split = nullptr;
  int part = 0;  // Only the last part reads the keys of `rows`.
};

constexpr int kMaxQueryRows = 96;  // Tokens times heads in one task.

// With this first index, all of a task's queries lie within its bidirectional prefix, however short that is.
constexpr int kBeforeAllKeys = -kMaxQueryRows;

static constexpr size_t AttentionScratchFloats(int head_size) {
  // Queries, two sets of summaries, and a chunk of keys and values in float32.
  return (kMaxQueryRows + 2 * kChunkKeys) * RoundUp(head_size, kHeadAlignment) +
         2 * kMaxQueryRows * SummaryFloats(head_size);
}

// Coarse attention takes so many queries in a task, and keys in chunks of so many.
constexpr int kCoarseQueries = 48;
constexpr int kCoarseKeys = 128;
constexpr int kMostCoarseHeadSize = 128;
constexpr int kCoarseHeadRows = 5;  // Of a head's padded size, before its chunks.

// `size` is the padded one, and `depth` the terms in a word.
static constexpr size_t CoarseChunkFloats(int size, int depth) { return kCoarseKeys * (2 * size / depth + 3) + size; }
static constexpr size_t CoarseHeadFloats(int size, int depth, int tokens) {
  return kCoarseHeadRows * size + CeilDiv(tokens, kCoarseKeys) * CoarseChunkFloats(size, depth);
}

// Some rows of one head of a sequence whose tokens all see each other.
struct CoarseTask {
  Range sequence;
  Range rows;
  int head;
  float* packed;  // CoarseHeadFloats, shared by the head's tasks.
};

// In the order in which they run.
struct CoarseKernels {
  using Kernel = void (*)(const AttentionLayer& layer, const CoarseTask& task);
  int depth;
  Kernel measure;  // Optional. It takes the whole sequence.
  Kernel pack;     // A chunk of keys and values.
  Kernel attend;   // Writes `layer.output`.
};

// How to pick a token. The filters apply in this order, and keep all tokens that tie at their edge.
struct Draw {
  float temperature;  // 0: the first of the largest logits.
  int top_k;          // 0: no limit.
  float top_p;
  float min_p;
  double uniform;
};

static constexpr size_t DrawScratchFloats(int vocabulary) { return 2 * (static_cast<size_t>(vocabulary) + 512); }

struct Kernels {
  const char* name;
  StagingShape (*staging_shape)(Format format);
  // Packs one panel from 32 rows of floats, padded to whole groups. False if a value does not fit the format.
  bool (*pack_panel)(const float* rows, int groups, Format format, uint8_t* panel);
  void (*widen)(const void* values, Format format, int count, float* output);
  void (*normalize)(const float* input, int width, const Norm& norm, float* output);
  void (*stage_row)(const float* input, int width, const Staged& staged, int row);
  // `rows` starts on a row tile.
  void (*multiply)(const Product& product, Range rows, Range strips);
  void (*store_keys_and_values)(const AttentionLayer& layer, const AttentionTask& task);
  void (*attend)(const AttentionLayer& layer, const AttentionTask& task, float* scratch);
  // -1 if a logit is not finite.
  int (*draw_token)(const float* logits, int vocabulary, const Draw& draw, float* scratch);
  // It is null, or gives null, where the instruction set has no such dot products.
  const CoarseKernels* (*coarse_attention)(Format format);
};

// The best kernels for this processor, or those that PADDLE_INFER_ISA names. Throws if it names none.
const Kernels& ActiveKernels();

// Space-separated, best first.
const char* SupportedInstructionSets();

// Whether weights that are read once stream faster past the outer caches. Xeons then read at a third of the speed.
bool BypassesCachesQuickly();

// Whether widening float16 takes this processor longer than reading it from memory.
bool WidensFloat16Slowly();

}  // namespace paddle_infer
